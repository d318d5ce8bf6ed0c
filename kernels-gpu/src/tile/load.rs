//! The loading warps. Weights never change, so their loader runs ahead of the previous kernel's end.

use core::ops::Range;

use super::format::Format;
use super::ring::Ring;
use super::schedule::{self, Schedule, Tile};
use super::{rejoin, rolled, token_scale_place, unroll};
use crate::arch;
use crate::layout::STEP_X_BYTES;
use crate::params::{GemmParams, CHUNK_TOKENS, SCALE_BLOCK, SCALE_STEPS};

/// Fills the ring with codes and records.
#[inline(always)]
pub unsafe fn weights<F: Format>(params: &GemmParams, tokens: u32) {
    let (packed, split, shared) = (&params.problem.packed, &params.split, &params.shared);
    let (step_bytes, record) = (F::CODES.step_bytes(), &packed.record);
    let (tile_bytes, tile_record_bytes) = (packed.steps * step_bytes, packed.groups * record.bytes);
    let group_of = |column: u32| column >> record.group_shift;
    let (slice, streaming) = (schedule::slice(params), split.streaming != 0);
    let (mut ring, mut schedule) = (Ring::new(params), Schedule::new(params, tokens));
    let mut next = schedule.next_tile();
    Ring::wait_for_set_up(params, tokens);
    while let Some(tile) = next {
        let row_tiles = tile.row_tiles;
        let first_tile = (tile.expert * packed.row_tiles + tile.row_tile) as u64;
        let codes = packed.codes + first_tile * tile_bytes as u64;
        let records = packed.records + first_tile * tile_record_bytes as u64;
        let mut step = slice.start;
        while step < slice.end {
            arch::keep_rolled();
            let steps = split.stage_steps.min(slice.end - step);
            let group = group_of(step * F::CODES.step_k());
            let groups = group_of((step + steps) * F::CODES.step_k() - 1) + 1 - group;
            let (code_bytes, record_bytes) =
                (steps * step_bytes, if F::HAS_RECORDS { groups * record.bytes } else { 0 });

            ring.wait_until_empty();
            if arch::elect_one() {
                arch::mbarrier_arrive_expecting(ring.full(), row_tiles * (code_bytes + record_bytes));
                rolled(
                    row_tiles,
                    #[inline(always)]
                    |member| {
                        let to = ring.stage() + shared.codes + member * split.stage_steps * step_bytes;
                        let from = codes + (member * tile_bytes + step * step_bytes) as u64;
                        arch::bulk_load(to, from, code_bytes, ring.full(), streaming);
                        if F::HAS_RECORDS {
                            let to = ring.stage() + shared.records + member * shared.record_room;
                            let from = records + (member * tile_record_bytes + group * record.bytes) as u64;
                            arch::bulk_load(to, from, record_bytes, ring.full(), streaming);
                        }
                    },
                );
            }
            ring.advance();
            step += steps;
        }
        next = schedule.next_tile();
    }
}

/// The warps, besides x's, that copy block scales. Wide tiles have two to spare, and too many scales for
/// x's warp to keep up.
#[inline(always)]
pub fn scale_warps<F: Format>(tokens: u32) -> u32 {
    if F::HAS_BLOCK_SCALES && tokens >= 128 {
        2
    } else {
        0
    }
}

/// Fills the ring with x, and with its block scales. `role` is 0 in x's warp, and counts the scale warps.
#[inline(always)]
pub unsafe fn activations<F: Format, const R: usize>(
    params: &GemmParams,
    maps: &[[u64; 16]; 2],
    role: u32,
    lane: u32,
) {
    let (split, tokens) = (&params.split, 2 * R as u32);
    let loads_x = scale_warps::<F>(tokens) == 0 || role == 0;
    let loads_scales = F::HAS_BLOCK_SCALES && (scale_warps::<F>(tokens) == 0 || role != 0);
    let (step_bytes, ranks) = (tokens * STEP_X_BYTES, (1 << split.cluster()) - 1);
    let slice = schedule::slice(params);
    let (mut ring, mut schedule) = (Ring::new(params), Schedule::new(params, tokens));
    let mut next = schedule.next_tile();
    Ring::wait_for_set_up(params, tokens);
    while let Some(tile) = next {
        let is_tail = tile.tokens < tokens && split.tail_rows != 0;
        let (map, rows) =
            (&maps[is_tail as usize], if is_tail { split.tail_rows } else { tokens >> split.share_shift });
        let (part, loaded_bytes) =
            (schedule::sharing_rank(params) * rows, (rows * STEP_X_BYTES) << split.share_shift);
        if arch::elect_one() {
            arch::prefetch_map(map);
        }
        arch::wait_for_previous_kernel();
        let mut step = slice.start;
        while step < slice.end {
            arch::keep_rolled();
            let steps = split.stage_steps.min(slice.end - step);
            // The scales have a ring of their own, so they need not wait for the stage.
            if loads_scales && (step - slice.start) % SCALE_STEPS == 0 {
                block_scales::<F, R>(params, &ring, &tile, step..slice.end, role, lane);
            }
            ring.wait_until_empty();
            if loads_x && arch::elect_one() {
                arch::mbarrier_arrive_expecting(ring.full(), steps * loaded_bytes);
                rolled(
                    steps,
                    #[inline(always)]
                    |member| {
                        let to = ring.stage() + member * step_bytes + part * STEP_X_BYTES;
                        let (column, row) = ((step + member) * F::CODES.step_k(), tile.token + part);
                        if tokens < CHUNK_TOKENS || split.share_shift == 0 {
                            arch::tile_load(to, map, column, row, ring.full());
                        } else {
                            arch::tile_multicast(to, map, column, row, ring.full(), ranks);
                        }
                    },
                );
            }
            rejoin();
            if loads_scales {
                arch::arrive_after_async_copies(ring.full());
            }
            ring.advance();
            step += steps;
        }
        next = schedule.next_tile();
    }
}

/// Copies this warp's part of the token scales for the first [`SCALE_STEPS`] of `steps`, eight tokens at a time.
#[inline(always)]
unsafe fn block_scales<F: Format, const R: usize>(
    params: &GemmParams,
    ring: &Ring,
    tile: &Tile,
    steps: Range<u32>,
    role: u32,
    lane: u32,
) {
    let (problem, tokens) = (&params.problem, 2 * R as u32);
    let count = tokens / scale_warps::<F>(tokens).max(1);
    let lane = arch::pin(lane);
    let (step, first) = (lane % SCALE_STEPS, role.saturating_sub(1) * count + lane / SCALE_STEPS);
    // Padding repeats a real scale. Its sums are zero or never stored.
    let block = (steps.start + step).min((problem.x.columns - 1) / SCALE_BLOCK);
    let to = ring.token_scales(step, tokens) + 4 * if tokens == 8 { first } else { token_scale_place(first) };
    let (from, last) = (problem.block_scales.at(tile.token, block), tile.tokens - 1);
    let pitch = problem.block_scales.token_pitch as u32;
    if steps.start + step < steps.end {
        rolled(
            (count + 31) / 32,
            #[inline(always)]
            |round| {
                unroll!(for eight in 4 => {
                    let skipped = 8 * eight as u32;
                    if skipped < tokens {
                        let token = (first + 32 * round + skipped).min(last);
                        let to = to + 4 * (32 * round + token_scale_place(skipped));
                        arch::async_copy_4(to, from + token as u64 * pitch as u64);
                    }
                });
            },
        );
    }
    rejoin();
}
