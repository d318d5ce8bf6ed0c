//! The loading warps. Weights never change, so their loader runs ahead of the previous kernel's end.

use core::ops::Range;

use super::inner_loop::InnerLoop;
use super::ring::Ring;
use super::schedule::{self, Schedule, Tile};
use super::shared::XTile;
use super::{rejoin, rolled, token_scale_place, unroll};
use crate::arch;
use crate::layout::STEP_X_BYTES;
use crate::params::{can_share_x, scale_warps, Budget, GemmParams, SCALE_BLOCK, SCALE_STEPS};

/// Fills the ring with codes and records.
#[cfg_attr(target_os = "cuda", inline(always))]
pub unsafe fn weights<L: InnerLoop, const R: usize>(params: &GemmParams) {
    let GemmParams { problem, split, shared, .. } = params;
    let tokens = 2 * R as u32;
    let packed = &problem.packed;
    let record = &packed.record;
    let has_records = L::METHOD.reads_records(L::FORMAT);
    let step_bytes = L::FORMAT.step_bytes();
    let tile_bytes = packed.steps * step_bytes;
    let tile_record_bytes = packed.groups * record.bytes;
    let group_of = |column: u32| column >> record.group_shift;
    let slice = schedule::slice(params);
    let streaming = split.streaming != 0;
    let mut ring = Ring::new(params);
    let mut schedule = Schedule::new(params, tokens);
    let mut next = schedule.next_tile();
    Ring::wait_for_set_up(params, Budget::of(L::METHOD, tokens));
    while let Some(tile) = next {
        let row_tiles = tile.row_tiles;
        let first_tile = (tile.expert * packed.row_tiles + tile.row_tile) as u64;
        let codes = packed.codes + first_tile * tile_bytes as u64;
        let records = packed.records + first_tile * tile_record_bytes as u64;
        let mut step = slice.start;
        while step < slice.end {
            arch::keep_rolled();
            let steps = split.stage_steps.min(slice.end - step);
            let group = group_of(step * L::FORMAT.step_k());
            let groups = group_of((step + steps) * L::FORMAT.step_k() - 1) + 1 - group;
            let code_bytes = steps * step_bytes;
            let record_bytes = if has_records { groups * record.bytes } else { 0 };

            ring.wait_until_empty();
            if arch::elect_one() {
                ring.full().arrive_expecting(row_tiles * (code_bytes + record_bytes));
                rolled(
                    row_tiles,
                    #[inline(always)]
                    |member| {
                        let to = ring.stage() + shared.codes + member * split.stage_steps * step_bytes;
                        let from = codes + (member * tile_bytes + step * step_bytes) as u64;
                        arch::bulk_load(to.raw(), from, code_bytes, ring.full().raw(), streaming);
                        if has_records {
                            let to = ring.stage() + shared.records + member * shared.record_room;
                            let from = records + (member * tile_record_bytes + group * record.bytes) as u64;
                            arch::bulk_load(to.raw(), from, record_bytes, ring.full().raw(), streaming);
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

/// The arrivals that fill a stage: the weights' warp's, x's, and each lane's that copies block scales.
#[inline(always)]
pub fn arrivals<L: InnerLoop, const R: usize>(x_is_resident: bool) -> u32 {
    let scale_warps =
        if L::METHOD.has_block_scales() { scale_warps(L::METHOD, 2 * R as u32).max(1) } else { 0 };
    1 + if x_is_resident { 0 } else { 1 + 32 * scale_warps }
}

/// Fills the ring with x, and with its block scales. `role` is 0 in x's warp, and counts the scale warps.
#[cfg_attr(target_os = "cuda", inline(always))]
pub unsafe fn activations<L: InnerLoop, const R: usize>(
    params: &GemmParams,
    maps: &[[u64; 16]; 2],
    role: u32,
    lane: u32,
) {
    let split = &params.split;
    let tokens = 2 * R as u32;
    let is_alone = scale_warps(L::METHOD, tokens) == 0;
    let loads_x = is_alone || role == 0;
    let loads_scales = L::METHOD.has_block_scales() && (is_alone || role != 0);
    let ranks = (1 << split.cluster()) - 1;
    let slice = schedule::slice(params);
    let mut ring = Ring::new(params);
    let mut schedule = Schedule::new(params, tokens);
    let mut next = schedule.next_tile();
    Ring::wait_for_set_up(params, Budget::of(L::METHOD, tokens));
    while let Some(tile) = next {
        let is_tail = tile.tokens < tokens && split.tail_rows != 0;
        let map = &maps[is_tail as usize];
        let rows = if is_tail { split.tail_rows } else { tokens >> split.share_shift };
        let part = schedule::sharing_rank(params) * rows;
        let loaded_bytes = (rows * STEP_X_BYTES) << split.share_shift;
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
                block_scales::<L, R>(params, &ring, &tile, step..slice.end, role, lane);
            }
            ring.wait_until_empty();
            if loads_x && arch::elect_one() {
                ring.full().arrive_expecting(steps * loaded_bytes);
                rolled(
                    steps,
                    #[inline(always)]
                    |member| {
                        let to =
                            XTile::new(ring.stage()).skip_rows(member * tokens).skip_rows(part).start().raw();
                        let column = (step + member) * L::FORMAT.step_k();
                        let row = tile.token + part;
                        if !can_share_x(tokens) || split.share_shift == 0 {
                            arch::tile_load(to, map, column, row, ring.full().raw());
                        } else {
                            arch::tile_multicast(to, map, column, row, ring.full().raw(), ranks);
                        }
                    },
                );
            }
            rejoin();
            if loads_scales {
                ring.full().arrive_after_async_copies();
            }
            ring.advance();
            step += steps;
        }
        next = schedule.next_tile();
    }
}

/// Copies this warp's part of the token scales for the first [`SCALE_STEPS`] of `steps`, eight tokens at a time.
#[cfg_attr(target_os = "cuda", inline(always))]
unsafe fn block_scales<L: InnerLoop, const R: usize>(
    params: &GemmParams,
    ring: &Ring,
    tile: &Tile,
    steps: Range<u32>,
    role: u32,
    lane: u32,
) {
    let problem = &params.problem;
    let tokens = 2 * R as u32;
    let count = tokens / scale_warps(L::METHOD, tokens).max(1);
    let lane = arch::pin(lane);
    let step = lane % SCALE_STEPS;
    let first = role.saturating_sub(1) * count + lane / SCALE_STEPS;
    // Padding repeats a real scale. Its sums are zero or never stored.
    let block = (steps.start + step).min((problem.x.columns - 1) / SCALE_BLOCK);
    let to = ring.token_scales(step, tokens) + 4 * if tokens == 8 { first } else { token_scale_place(first) };
    let from = problem.block_scales.at(tile.token, block);
    let last = tile.tokens - 1;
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
                        arch::async_copy_4(to.raw(), from + token as u64 * pitch as u64);
                    }
                });
            },
        );
    }
    rejoin();
}
