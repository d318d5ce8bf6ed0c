//! Where a thread is, and exchanges within its warp. Grids and blocks are one-dimensional.

use core::arch::asm;

#[cfg(feature = "nvptx")]
use super::nvptx::{block_idx_x, dynamic_shared_mem, grid_dim_x, thread_idx_x};
#[cfg(not(feature = "nvptx"))]
use cuda_std::{
    shared::dynamic_shared_mem,
    thread::{block_idx_x, grid_dim_x, thread_idx_x},
};

/// This thread's index in its block.
#[inline(always)]
pub fn thread_index() -> u32 {
    thread_idx_x()
}

/// This block's index in the grid. A cluster's blocks are consecutive.
#[inline(always)]
pub fn block_index() -> u32 {
    block_idx_x()
}

/// The number of blocks in the grid.
#[inline(always)]
pub fn block_count() -> u32 {
    grid_dim_x()
}

/// The address of dynamic shared memory. It is declared at a multiple of 1024, which swizzled tiles need.
#[inline(always)]
#[allow(clippy::pointers_in_nomem_asm_block)]
pub fn shared_base() -> u32 {
    let address: u64;
    let generic = dynamic_shared_mem::<u8>();
    // SAFETY: converts an address without reading it.
    unsafe {
        asm!("cvta.to.shared.u64 {}, {};", out(reg64) address, in(reg64) generic, options(pure, nomem))
    };
    address as u32
}

/// Ends the launch with an error.
#[inline(always)]
pub fn trap() {
    // SAFETY: touches no memory.
    unsafe { asm!("trap;") };
}

/// `value` as `lane` holds it.
///
/// # Safety
/// The whole warp calls it together.
#[inline(always)]
pub unsafe fn shuffle(value: u32, lane: u32) -> u32 {
    let theirs;
    asm!("shfl.sync.idx.b32 {}, {}, {}, 31, -1;", out(reg32) theirs, in(reg32) value, in(reg32) lane);
    theirs
}

/// `value` as one of the caller's four neighbouring lanes holds it.
///
/// # Safety
/// The whole warp calls it together.
#[inline(always)]
pub unsafe fn shuffle_in_quad(value: u32, member: u32) -> u32 {
    let theirs;
    asm!("shfl.sync.idx.b32 {}, {}, {}, 0x1c1f, -1;", out(reg32) theirs, in(reg32) value, in(reg32) member);
    theirs
}

/// The largest `value` in the warp.
///
/// # Safety
/// The whole warp calls it together.
#[inline(always)]
pub unsafe fn warp_max(value: u32) -> u32 {
    let largest;
    asm!("redux.sync.max.u32 {}, {}, -1;", out(reg32) largest, in(reg32) value);
    largest
}

/// The wrapping sum of the warp's `value`s.
///
/// # Safety
/// The whole warp calls it together.
#[inline(always)]
pub unsafe fn warp_sum(value: u32) -> u32 {
    let sum;
    asm!("redux.sync.add.u32 {}, {}, -1;", out(reg32) sum, in(reg32) value);
    sum
}

/// True in one lane of the warp, the same one each time. It tells ptxas that what follows needs no loop
/// over lanes.
///
/// # Safety
/// The whole warp calls it together. Hopper only.
#[inline(always)]
pub unsafe fn elect_one() -> bool {
    let elected: u32;
    asm!("{{ .reg .pred p; elect.sync _|p, -1; selp.u32 {}, 1, 0, p; }}", out(reg32) elected);
    elected != 0
}

/// Lowers each thread's registers to `KEEP`, for other warpgroups to claim.
///
/// # Safety
/// The whole warpgroup calls it together, in a kernel with launch bounds. Hopper only.
#[inline(always)]
pub unsafe fn release_registers<const KEEP: u32>() {
    asm!("setmaxnreg.dec.sync.aligned.u32 {};", const KEEP);
}

/// Raises each thread's registers to `TOTAL`, waiting until the block has released enough.
///
/// # Safety
/// As for [`release_registers`].
#[inline(always)]
pub unsafe fn claim_registers<const TOTAL: u32>() {
    asm!("setmaxnreg.inc.sync.aligned.u32 {};", const TOTAL);
}

/// `value`, fixed at this point of the program: the compiler computes it earlier and its users later.
#[inline(always)]
pub fn pin(mut value: u32) -> u32 {
    // SAFETY: emits no instruction.
    unsafe { asm!("// {}", inout(reg32) value, options(nomem)) };
    value
}

/// At the top of a loop's body, keeps ptxas from unrolling it.
#[inline(always)]
pub fn keep_rolled() {
    // SAFETY: emits no instruction.
    unsafe { asm!(".pragma \"nounroll\";", options(nomem)) };
}
