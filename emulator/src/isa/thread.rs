//! Where a thread is, and exchanges within its warp.

use std::panic::Location;

use crate::error::fault;
use crate::machine::warp::collective;
use crate::machine::{WARP, step};

/// `%tid.x`.
#[track_caller]
pub fn thread_index() -> u32 {
    step(Location::caller(), |cluster| Ok(cluster.thread_index()))
}

/// `%ctaid.x`.
#[track_caller]
pub fn block_index() -> u32 {
    step(Location::caller(), |cluster| Ok(cluster.blocks[cluster.rank].index[0]))
}

/// `%nctaid.x`.
#[track_caller]
pub fn block_count() -> u32 {
    step(Location::caller(), |cluster| Ok(cluster.shape.grid[0]))
}

/// The address of dynamic shared memory. As on Hopper, it holds the block's rank from bit 24.
#[track_caller]
pub fn shared_base() -> u32 {
    step(Location::caller(), |cluster| Ok(cluster.shared_base()))
}

/// `trap`.
#[track_caller]
pub fn trap() {
    step(Location::caller(), |_| fault!(Panic, "the kernel trapped"))
}

/// `shfl.sync.idx`.
#[track_caller]
pub unsafe fn shuffle(value: u32, lane: u32) -> u32 {
    collective(Location::caller(), "shfl.sync", [value, lane], |cluster, inputs, outputs| {
        for (output, input) in outputs.iter_mut().zip(inputs) {
            output[0] = inputs[input[1] as usize % WARP][0];
        }
        cluster.require_whole_warp()
    })[0]
}

/// The same in segments of four lanes.
#[track_caller]
pub unsafe fn shuffle_in_quad(value: u32, member: u32) -> u32 {
    // SAFETY: the caller's promise.
    unsafe { shuffle(value, thread_index() & !3 | member & 3) }
}

/// `redux.sync.max.u32`.
#[track_caller]
pub unsafe fn warp_max(value: u32) -> u32 {
    collective(Location::caller(), "redux.sync", [value], |cluster, inputs, outputs| {
        outputs.fill([inputs.iter().fold(0, |largest, input| input[0].max(largest)); 4]);
        cluster.require_whole_warp()
    })[0]
}

/// `redux.sync.add.u32` with a full mask.
#[track_caller]
pub unsafe fn warp_sum(value: u32) -> u32 {
    collective(Location::caller(), "redux.sync", [value], |cluster, inputs, outputs| {
        outputs.fill([inputs.iter().fold(0, |sum, input| input[0].wrapping_add(sum)); 4]);
        cluster.require_whole_warp()
    })[0]
}

/// `elect.sync`. PTX does not say which lane wins, so the seed does.
#[track_caller]
pub unsafe fn elect_one() -> bool {
    collective(Location::caller(), "elect.sync", [], |cluster, _, outputs| {
        outputs.fill([0; 4]);
        outputs[cluster.elected_lane][0] = 1;
        cluster.require_hopper()?;
        cluster.require_whole_warp()
    })[0]
        != 0
}

/// `setmaxnreg.dec`.
#[track_caller]
pub unsafe fn release_registers<const KEEP: u32>() {
    step(Location::caller(), |cluster| cluster.set_registers(KEEP, false));
}

/// `setmaxnreg.inc`.
#[track_caller]
pub unsafe fn claim_registers<const TOTAL: u32>() {
    step(Location::caller(), |cluster| cluster.set_registers(TOTAL, true));
}

/// `value`. On the GPU it only restrains the compiler.
pub fn pin(value: u32) -> u32 {
    value
}

/// Nothing. On the GPU it only restrains the compiler.
pub fn keep_rolled() {}
