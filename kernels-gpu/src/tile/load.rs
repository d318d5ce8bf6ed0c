//! The loading warps. Weights never change, so their loader runs ahead of the previous kernel's end.

use core::ops::Range;

use super::inner_loop::Kind;
use super::ring::Ring;
use super::scale_ring::{ScaleRing, TOKEN_BYTES};
use super::schedule::{self, Schedule, Tile};
use super::shared::XTile;
use super::{rejoin, rolled, token_scale_place, unroll};
use crate::arch;
use crate::layout::STEP_X_BYTES;
use crate::params::{can_share_x, scale_warps, Budget, GemmParams, HopperParams, SCALE_BLOCK, SCALE_STEPS};
use crate::target::Sm90a;

/// Fills the ring with codes and records.
#[cfg_attr(target_os = "cuda", inline(always))]
pub unsafe fn weights(kind: Kind, params: &GemmParams) {
    let Kind { format, method, tokens, .. } = kind;
    let GemmParams { problem, split, shared, .. } = params;
    let packed = &problem.packed;
    let record = &packed.record;
    let has_records = method.reads_records(format);
    let step_bytes = format.step_bytes();
    let tile_bytes = packed.tile_bytes;
    let tile_record_bytes = packed.groups * record.bytes;
    let group_of = |column: u32| column >> record.group_shift;
    let streaming = split.streaming != 0;
    let mut ring = Ring::new(params);
    let mut schedule = Schedule::new::<Sm90a>(params, kind);
    let mut next = schedule.next_tile();
    Ring::wait_for_set_up(params, Budget::of(method, tokens));
    while let Some(tile) = next {
        let row_tiles = tile.row_tiles;
        let first_tile = (tile.expert * packed.row_tiles + tile.row_tile) as u64;
        let mut codes =
            packed.codes + first_tile * tile_bytes as u64 + (tile.part.first_step * step_bytes) as u64;
        let records = packed.records + first_tile * tile_record_bytes as u64;
        let mut step = tile.part.first_step;
        while step < tile.part.end_step() {
            arch::keep_rolled();
            let steps = kind.steps_of_stage(split, tile.part.end_step() - step);
            let group = group_of(step * format.step_k());
            let groups = group_of((step + steps) * format.step_k() - 1) + 1 - group;
            let code_bytes = steps * step_bytes;
            let record_bytes = if has_records { groups * record.bytes } else { 0 };

            ring.wait_until_empty();
            if method.odd_halves().is_some() {
                if arch::elect_one() {
                    halves(kind, params, &ring, &tile, codes, records + (group * record.bytes) as u64);
                }
            } else if arch::elect_one() {
                ring.full().arrive_expecting(row_tiles * (code_bytes + record_bytes));
                let mut to = ring.stage() + shared.codes;
                let mut from = codes;
                let mut member = 0;
                while member != row_tiles {
                    arch::keep_rolled();
                    arch::bulk_load(to.raw(), from, code_bytes, ring.full().raw(), streaming);
                    if has_records {
                        let to = ring.stage() + shared.records + member * shared.record_room;
                        let from = records + (member * tile_record_bytes + group * record.bytes) as u64;
                        arch::bulk_load(to.raw(), from, record_bytes, ring.full().raw(), streaming);
                    }
                    to = to + kind.stage_steps(split) * step_bytes;
                    from += tile_bytes as u64;
                    member = arch::pin(member + 1);
                }
            }
            codes += code_bytes as u64;
            ring.advance();
            step += steps;
        }
        next = schedule.next_tile();
    }
}

/// Asks for one step of a block that has only half of one row tile. The addresses are those of its first row tile.
#[cfg_attr(target_os = "cuda", inline(always))]
unsafe fn halves(
    Kind { format, method, .. }: Kind,
    params: &GemmParams,
    ring: &Ring,
    tile: &Tile,
    codes: u64,
    records: u64,
) {
    let GemmParams { problem, split, shared, .. } = params;
    let (packed, step_bytes) = (&problem.packed, format.step_bytes());
    let (record_bytes, streaming) = (packed.record.bytes, split.streaming != 0);
    let skipped = if tile.starts_midway(method) { step_bytes / 2 } else { 0 };
    ring.full().arrive_expecting(tile.halves(method) * (step_bytes + record_bytes) / 2);
    let mut halves_before = 0;
    unroll!(for member in 3 => {
        let member = member as u32;
        if matches!(method.swapped_row_tiles(), Some(most) if member < most) && member < tile.row_tiles {
            let shift = (member == tile.halved_member(method)) as u32;
            let to = ring.stage() + shared.codes + halves_before * (step_bytes / 2);
            let from = codes + if member == 0 { skipped as u64 } else { member as u64 * packed.tile_bytes as u64 };
            arch::bulk_load(to.raw(), from, step_bytes >> shift, ring.full().raw(), streaming);
            // A record's halves are alike.
            let to = ring.stage() + shared.records + halves_before * (record_bytes / 2);
            let from = records + (member * packed.groups * record_bytes) as u64;
            arch::bulk_load(to.raw(), from, record_bytes >> shift, ring.full().raw(), streaming);
            halves_before += 2 >> shift;
        }
    });
}

/// Whether TMA brings x's block scales.
#[inline(always)]
fn maps_scales(kind: Kind, params: &GemmParams) -> bool {
    kind.method.swapped_row_tiles().is_some() && params.shared.has_scale_map != 0
}

/// The warps, besides x's, that copy block scales.
#[inline(always)]
pub fn copying_warps(kind: Kind, params: &GemmParams) -> u32 {
    if maps_scales(kind, params) {
        0
    } else {
        scale_warps(kind.method, kind.tokens)
    }
}

/// The arrivals that fill a stage: the weights' warp's, x's, and each lane's that copies block scales.
#[inline(always)]
pub fn arrivals(kind: Kind, params: &GemmParams, x_is_resident: bool) -> u32 {
    let copies = kind.method.has_block_scales() && !maps_scales(kind, params);
    let warps = if copies { scale_warps(kind.method, kind.tokens).max(1) } else { 0 };
    1 + if x_is_resident { 0 } else { 1 + 32 * warps }
}

/// Fills the ring with x, and with its block scales. `role` is 0 in x's warp, and counts the scale warps.
#[cfg_attr(target_os = "cuda", inline(always))]
pub unsafe fn activations(kind: Kind, params: &GemmParams, all: &HopperParams, role: u32, lane: u32) {
    let Kind { format, method, tokens, .. } = kind;
    let split = &params.split;
    let is_swapped = method.swapped_row_tiles().is_some();
    let is_alone = scale_warps(method, tokens) == 0;
    let loads_x = is_alone || role == 0;
    let maps_scales = maps_scales(kind, params);
    let loads_scales = method.has_block_scales() && !maps_scales && (is_alone || role != 0);
    let mut scales = ScaleRing::new();
    let ranks = (1 << split.cluster()) - 1;
    let mut ring = Ring::new(params);
    let mut schedule = Schedule::new::<Sm90a>(params, kind);
    let mut next = schedule.next_tile();
    Ring::wait_for_set_up(params, Budget::of(method, tokens));
    while let Some(tile) = next {
        let is_tail = tile.tokens < tokens && split.tail_rows != 0;
        let map = &all.x_maps[is_tail as usize];
        let rows = if is_tail { split.tail_rows } else { tokens >> split.share_shift };
        let part = schedule::sharing_rank(params) * rows;
        let loaded_bytes = (rows * STEP_X_BYTES) << split.share_shift;
        if arch::elect_one() {
            arch::prefetch_map(map);
            if maps_scales {
                arch::prefetch_map(&all.scale_map);
            }
            if params.shared.has_y_map != 0 {
                arch::prefetch_map(&all.y_map);
            }
        }
        scales.begin(&tile);
        arch::wait_for_previous_kernel();
        let mut step = tile.part.first_step;
        while step < tile.part.end_step() {
            arch::keep_rolled();
            let steps = kind.steps_of_stage(split, tile.part.end_step() - step);
            // The scales have a ring of their own, so they need not wait for the stage.
            if loads_scales && !is_swapped && (step - tile.part.first_step) % SCALE_STEPS == 0 {
                block_scales(kind, params, &ring, &tile, step..tile.part.end_step(), role, lane);
            }
            ring.wait_until_empty();
            let starts_run = is_swapped && (step == tile.part.first_step || step % SCALE_STEPS == 0);
            if loads_x && arch::elect_one() {
                let maps_run = maps_scales && starts_run;
                ring.full()
                    .arrive_expecting(steps * loaded_bytes + if maps_run { tokens * TOKEN_BYTES } else { 0 });
                if maps_run {
                    let to = scales.run(params, tokens).raw();
                    arch::tile_load(
                        to,
                        &all.scale_map,
                        step - step % SCALE_STEPS,
                        tile.token,
                        ring.full().raw(),
                    );
                }
                each_step(
                    kind,
                    steps,
                    #[inline(always)]
                    |member| {
                        let to =
                            XTile::new(ring.stage()).skip_rows(member * tokens).skip_rows(part).start().raw();
                        let column = (step + member) * format.step_k();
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
                if starts_run {
                    let warps = (role.saturating_sub(1), scale_warps(method, tokens).max(1));
                    scales.copy(params, tokens, &tile, step, warps, lane);
                }
                ring.full().arrive_after_async_copies();
            }
            scales.advance(steps);
            ring.advance();
            step += steps;
        }
        next = schedule.next_tile();
    }
}

/// Calls `body` for each of a stage's steps, with no loop where there is always one.
#[inline(always)]
fn each_step(kind: Kind, steps: u32, mut body: impl FnMut(u32)) {
    if kind.has_fixed_stages() && steps == 1 {
        body(0)
    } else {
        rolled(steps, body)
    }
}

/// Copies this warp's part of the token scales for the first [`SCALE_STEPS`] of `steps`, eight tokens at a time.
#[cfg_attr(target_os = "cuda", inline(always))]
unsafe fn block_scales(
    Kind { method, tokens, .. }: Kind,
    params: &GemmParams,
    ring: &Ring,
    tile: &Tile,
    steps: Range<u32>,
    role: u32,
    lane: u32,
) {
    let problem = &params.problem;
    let count = tokens / scale_warps(method, tokens).max(1);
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
                    if count % 32 == 0 || 32 * round + skipped < count {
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
