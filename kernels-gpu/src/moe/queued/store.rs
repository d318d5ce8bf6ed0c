//! Stores an item's outputs. Rounded ones go through shared memory, which turns them into whole vectors of each token's row.

use super::job::Item;
use crate::arch;
use crate::layout::{Format, Input, Quantizer, TILE_ROWS};
use crate::params::{
    Number, QueuedParams, MOST_QUEUED_TOKENS, OUTPUT_STAGING_BYTES, QUEUED_WARPGROUPS, SCALE_BLOCK, VECTOR,
};
use crate::prologue::quantize;
use crate::target::Target;
use crate::tile::fragment::{each_cell, Seat};
use crate::tile::shared::{Shared, XTile};
use crate::tile::{rejoin, unroll, MULTIPLIERS_BARRIER};

/// A thread's pairs of tokens: for down, each eight's two rows, and for gate and up, each eight's one channel.
pub type Outputs = [u32; MOST_QUEUED_TOKENS as usize / 4];

const MULTIPLIERS: u32 = 128 * QUEUED_WARPGROUPS;

#[cfg_attr(target_os = "cuda", inline(always))]
pub unsafe fn store<const TOKENS: u32>(
    params: &QueuedParams,
    format: Format,
    warp: u32,
    item: Item,
    outputs: &Outputs,
) {
    let chunk = |index: usize| {
        [outputs[4 * index], outputs[4 * index + 1], outputs[4 * index + 2], outputs[4 * index + 3]]
    };
    let has = |token: u32| token < TOKENS && (token == 0 || token < item.tokens);
    if !item.is_down {
        unroll!(for index in 4 => {
            if has(32 * index as u32) {
                store_inner(params, format, warp, item, index as u32, chunk(index));
            }
        });
        // This also keeps the next item out of the buffers.
        arch::sync_threads(MULTIPLIERS_BARRIER, MULTIPLIERS);
        if arch::thread_index() == 0 && params.down.tile_jobs != 0 {
            arch::count_up(params.sorted.finished_items(item.slot));
        }
        rejoin();
    } else if warp / 4 < item.row_tiles && params.down.slices == 1 {
        unroll!(for index in 8 => {
            if has(16 * index as u32) {
                store_down(params, warp, item, index as u32, chunk(index));
            }
        });
        sync_warpgroup(warp);
    }
}

/// A slice stays in f32, since slices may cancel. Its K is long, so its stores need not be whole vectors.
#[cfg_attr(target_os = "cuda", inline(always))]
pub unsafe fn store_slice<const R: usize>(
    params: &QueuedParams,
    item: Item,
    member: u32,
    seat: Seat,
    values: &[f32; R],
) {
    let y = &params.down.y;
    let column = (item.row_set * QUEUED_WARPGROUPS + member) * TILE_ROWS + seat.row();
    let first = y.at(item.slice * params.slice_rows + item.row + seat.token(), 0) + 4 * column as u64;
    each_cell!(for cell in R => {
        if (seat.token() + cell.token_offset() < item.tokens) & (column + 8 * (cell.row as u32) < y.columns) {
            let address = first + cell.token_offset() as u64 * y.pitch + 32 * cell.row as u64;
            arch::store_global_u32(address, values[cell.index()].to_bits());
        }
    });
    rejoin();
}

#[inline(always)]
unsafe fn sync_warpgroup(warp: u32) {
    arch::sync_threads(MULTIPLIERS_BARRIER + 1 + warp / 4, 128);
}

/// Stores 16 tokens of a warpgroup's 64 rows. Chunks take turns at two buffers, so one barrier serves each.
#[cfg_attr(target_os = "cuda", inline(always))]
unsafe fn store_down(params: &QueuedParams, warp: u32, item: Item, chunk: u32, words: [u32; 4]) {
    const BUFFER_BYTES: u32 = OUTPUT_STAGING_BYTES / QUEUED_WARPGROUPS / 2;
    let (y, lane, thread) = (&params.down.y, arch::thread_index() % 32, arch::thread_index() % 128);
    let buffer = XTile::new(Shared::at(params.shared.staging + (warp / 4 * 2 + chunk % 2) * BUFFER_BYTES));
    buffer.byte(lane / 16 * 8 + lane % 8, warp % 4 * 32 + (lane & 8) * 2).store_matrices_transposed(words);
    sync_warpgroup(warp);
    let vector = buffer.byte(thread / 8, thread % 8 * 16).load_u32x4();
    let column = (item.row_set * QUEUED_WARPGROUPS + warp / 4) * TILE_ROWS + thread % 8 * VECTOR;
    let first = y.at(item.row + thread / 8, column);
    if 16 * chunk + thread / 8 < item.tokens && column < y.columns {
        arch::store_global_u32x4(first + 16 * chunk as u64 * y.pitch, vector);
    }
    rejoin();
}

/// Stores 32 tokens of the block's 128 channels, which are one block of scales.
#[cfg_attr(target_os = "cuda", inline(always))]
unsafe fn store_inner(
    params: &QueuedParams,
    format: Format,
    warp: u32,
    item: Item,
    chunk: u32,
    words: [u32; 4],
) {
    let (y, thread) = (&params.gate_up.y, arch::thread_index());
    let buffer = Shared::at(params.shared.staging + chunk % 2 * (OUTPUT_STAGING_BYTES / 2));
    // The exclusive or spreads eight tokens over the banks.
    let place = |token: u32, vector: u32| buffer + 2 * SCALE_BLOCK * token + 16 * (vector ^ (token % 8));
    place(thread % 32, warp).store_matrices_transposed(words);
    arch::sync_threads(MULTIPLIERS_BARRIER, MULTIPLIERS);
    let vector = place(thread / 16, thread % 16).load_u32x4();
    let (token, column) = (32 * chunk + thread / 16, item.row_set * SCALE_BLOCK + thread % 16 * VECTOR);
    let exists = token < item.tokens && column < y.columns;
    if matches!(format.x, Input::Quantized(Quantizer::E4m3)) && y.number == Number::E4m3 {
        // Channels past the end are zeros.
        let scale = quantize::half_warps_scale(params.halves, vector);
        if exists {
            let codes = quantize::codes(
                quantize::Rounding::symmetric(Target::SM_90A, Quantizer::E4m3),
                params.halves,
                vector,
                scale,
            );
            arch::store_global_u32x2(y.at(item.row + token, column), codes);
            if thread % 16 == 0 {
                arch::store_global_u32(
                    params.inner_scales.at(item.row + token, item.row_set),
                    scale.to_bits(),
                );
            }
        }
    } else if exists {
        arch::store_global_u32x4(y.at(item.row + token, column), vector);
    }
    rejoin();
}
