//! Ordinary loads and stores, and the warp's matrix loads and stores.

use std::panic::Location;

use bytemuck::{bytes_of, bytes_of_mut};

use crate::error::blame;
use crate::machine::warp::collective;
use crate::machine::{WARP, step, until};

macro_rules! access {
    ($($load:ident, $store:ident: $value:ty as $stored:ty, $read:ident, $write:ident, $address:ty;)*) => {$(
        /// `ld`.
        #[track_caller]
        pub unsafe fn $load(address: $address) -> $value {
            let mut value = <$stored>::default();
            step(Location::caller(), |cluster| cluster.$read(address, bytes_of_mut(&mut value)));
            value.into()
        }

        /// `st`.
        #[track_caller]
        pub unsafe fn $store(address: $address, value: $value) {
            step(Location::caller(), |cluster| cluster.$write(address, bytes_of(&(value as $stored))));
        }
    )*};
}

access! {
    load_global_u8, store_global_u8: u32 as u8, load_global, store_global, u64;
    load_global_u16, store_global_u16: u32 as u16, load_global, store_global, u64;
    load_global_u32, store_global_u32: u32 as u32, load_global, store_global, u64;
    load_global_u32x2, store_global_u32x2: [u32; 2] as [u32; 2], load_global, store_global, u64;
    load_global_u32x4, store_global_u32x4: [u32; 4] as [u32; 4], load_global, store_global, u64;
    load_shared_u8, store_shared_u8: u32 as u8, load_shared, store_shared, u32;
    load_shared_u16, store_shared_u16: u32 as u16, load_shared, store_shared, u32;
    load_shared_u32, store_shared_u32: u32 as u32, load_shared, store_shared, u32;
    load_shared_u32x2, store_shared_u32x2: [u32; 2] as [u32; 2], load_shared, store_shared, u32;
    load_shared_u32x4, store_shared_u32x4: [u32; 4] as [u32; 4], load_shared, store_shared, u32;
}

/// `ldmatrix.x4`.
#[track_caller]
pub unsafe fn load_matrices(row_address: u32) -> [u32; 4] {
    collective(Location::caller(), "ldmatrix", [row_address], |cluster, inputs, outputs| {
        cluster.require_whole_warp()?;
        for (lane, input) in inputs.iter().enumerate() {
            let mut row = [0; 4];
            blame(cluster.lane_origin(lane), cluster.load_shared(input[0], bytes_of_mut(&mut row)))?;
            for (pair, word) in row.into_iter().enumerate() {
                outputs[lane % 8 * 4 + pair][lane / 8] = word;
            }
        }
        Ok(())
    })
}

/// `ldmatrix.x4.trans`.
#[track_caller]
pub unsafe fn load_matrices_transposed(row_address: u32) -> [u32; 4] {
    collective(Location::caller(), "ldmatrix.trans", [row_address], |cluster, inputs, outputs| {
        cluster.require_whole_warp()?;
        outputs.fill([0; 4]);
        for (lane, input) in inputs.iter().enumerate() {
            let mut row = [0u16; 8];
            blame(cluster.lane_origin(lane), cluster.load_shared(input[0], bytes_of_mut(&mut row)))?;
            for (column, element) in row.into_iter().enumerate() {
                outputs[4 * column + lane % 8 / 2][lane / 8] |= u32::from(element) << (lane % 2 * 16);
            }
        }
        Ok(())
    })
}

/// `stmatrix.x4`.
#[track_caller]
pub unsafe fn store_matrices(row_address: u32, words: [u32; 4]) {
    store_matrices_from(row_address, words, |row, column| (row, column));
}

/// `stmatrix.x4.trans`.
#[track_caller]
pub unsafe fn store_matrices_transposed(row_address: u32, words: [u32; 4]) {
    store_matrices_from(row_address, words, |row, column| (column, row));
}

/// `source` gives the row and column, in the registers, of each element that is stored.
#[track_caller]
fn store_matrices_from(row_address: u32, [a, b, c, d]: [u32; 4], source: fn(usize, usize) -> (usize, usize)) {
    collective(Location::caller(), "stmatrix", [a, b, c, d, row_address], |cluster, inputs, _| {
        cluster.require_hopper()?;
        cluster.require_whole_warp()?;
        for lane in 0..WARP {
            let row: [u16; 8] = std::array::from_fn(|index| {
                let (row, column) = source(lane % 8, index);
                (inputs[4 * row + column / 2][lane / 8] >> (column % 2 * 16)) as u16
            });
            let origin = cluster.lane_origin(lane);
            blame(origin, cluster.store_shared_as(origin.thread, inputs[lane][4], bytes_of(&row)))?;
        }
        Ok(())
    });
}

/// `st.async` of 16 bytes to another block.
#[track_caller]
pub unsafe fn send_u32x4(rank: u32, address: u32, words: [u32; 4], barrier: u32) {
    step(Location::caller(), |cluster| cluster.start_send(rank, address, words, barrier));
}

/// `red.global.max.u32`.
#[track_caller]
pub unsafe fn raise_global_u32(address: u64, value: u32) {
    step(Location::caller(), |cluster| {
        let mut old = [0; 4];
        cluster.load_global(address, &mut old)?;
        cluster.store_global(address, &u32::from_le_bytes(old).max(value).to_le_bytes())
    });
}

/// `atom.global.add.u32`.
#[track_caller]
pub unsafe fn add_global_u32(address: u64, value: u32) -> u32 {
    step(Location::caller(), |cluster| cluster.add_global(address, value))
}

/// `red.release.gpu.global.add.u32` of 1.
#[track_caller]
pub unsafe fn count_up(address: u64) {
    step(Location::caller(), |cluster| cluster.add_global(address, 1));
}

/// `ld.acquire.gpu`, until it gives at least `count`.
#[track_caller]
pub unsafe fn wait_for_count(address: u64, count: u32) {
    until(Location::caller(), |cluster| cluster.wait_for_count(address, count));
}

/// `st.release.gpu.global.u64`.
#[track_caller]
pub unsafe fn raise_flag(address: u64, value: u64) {
    step(Location::caller(), |cluster| cluster.raise_flag(address, value));
}

/// `ld.acquire.gpu`, until it gives `value`.
#[track_caller]
pub unsafe fn wait_for_flag(address: u64, value: u64) {
    until(Location::caller(), |cluster| cluster.wait_for_flag(address, value));
}

/// `atom.shared.add.u32`.
#[track_caller]
pub unsafe fn add_shared_u32(address: u32, value: u32) -> u32 {
    let mut before = 0u32;
    step(Location::caller(), |cluster| {
        cluster.load_shared(address, bytes_of_mut(&mut before))?;
        cluster.store_shared(address, bytes_of(&before.wrapping_add(value)))
    });
    before
}

/// Fills shared memory with what is NaN in every type. On the GPU it is nothing.
#[track_caller]
pub unsafe fn abandon_shared(address: u32, bytes: u32) {
    for offset in (0..bytes).step_by(16) {
        // SAFETY: the emulator checks the access.
        unsafe { store_shared_u32x4(address + offset, [u32::MAX; 4]) };
    }
    super::fence_async_proxy();
}
