//! The Hopper product: two warps fill a ring of stages, and each warpgroup multiplies one row tile of it.

use super::backlog::{Backlog, Staging};
use super::epilogue::{each, Epilogue, Place};
use super::format::Format;
use super::reduce::Exchange;
use super::ring::Ring;
use super::schedule::{self, Schedule, Tile};
use super::{load, multiply, resident, store, take_turn, zeros, Seat};
use crate::arch;
use crate::params::{burst_steps, GemmParams, HopperParams, CHUNK_TOKENS, MOST_TURN_TOKENS};

/// The stages of a wide tile that the first warpgroup multiplies before it looks ahead, which are enough to
/// store a backlog. Each other warpgroup takes a few more, so that they do not all pause together.
const LEAD_STAGES: u32 = 5;
const LEAD_STAGGER: u32 = 3;

/// A block's whole work. Each thread has `R` sums.
#[cfg_attr(target_os = "cuda", inline(always))]
pub unsafe fn gemm<F: Format, const R: usize>(all: &HopperParams) {
    // A copy tells the compiler that no instruction changes these. Otherwise it loads them again in each arm
    // of a branch, and ptxas no longer sees that they are the same in every lane.
    let params = &{ all.gemm };
    // The shuffle tells ptxas that the roles divide by whole warps.
    let (warp, lane) = (arch::shuffle(arch::thread_index() / 32, 0), arch::thread_index() % 32);
    let tokens = 2 * R as u32;
    let warps = 4 * params.split.warpgroups();
    let resident = resident::is_used::<F>(params, tokens);
    let scale_warps = load::scale_warps::<F>(tokens);
    // The loaders give their registers to the multipliers. Block scales leave those none to spare.
    if warp >= warps {
        match tokens {
            256 if F::HAS_BLOCK_SCALES => arch::release_registers::<24>(),
            129.. => arch::release_registers::<40>(),
            64..=128 => arch::release_registers::<56>(),
            _ => {}
        }
        if warp == warps {
            load::weights::<F>(params, tokens);
        } else if warp <= warps + 1 + scale_warps && !resident {
            load::activations::<F, R>(params, &all.x_maps, warp - warps - 1, lane);
        } else {
            Ring::wait_for_set_up(params, tokens);
        }
    } else {
        let scale_arrivals = if F::HAS_BLOCK_SCALES { 32 * scale_warps.max(1) } else { 0 };
        let x_arrivals = if resident { 0 } else { 1 + scale_arrivals };
        Ring::set_up(params, warp, 1 + x_arrivals);
        Ring::wait_for_set_up(params, tokens);
        match tokens {
            256 if F::HAS_BLOCK_SCALES => arch::claim_registers::<240>(),
            129.. => arch::claim_registers::<232>(),
            65..=128 => arch::claim_registers::<152>(),
            64 => arch::claim_registers::<104>(),
            _ => {}
        }
        compute::<F, R>(params, &all.y_map, warp / 4, Seat { warp: warp % 4, lane });
    }
    if params.split.share_shift != 0 {
        // The other blocks may still arrive on this block's barriers.
        arch::sync_warp();
        arch::sync_cluster();
    }
}

#[inline(always)]
unsafe fn compute<F: Format, const R: usize>(
    params: &GemmParams,
    y_map: &[u64; 16],
    warpgroup: u32,
    seat: Seat,
) {
    let (problem, tokens) = (&params.problem, 2 * R as u32);
    let resident = resident::is_used::<F>(params, tokens);
    let (mut ring, mut schedule) = (Ring::new(params), Schedule::new(params, tokens));
    let mut resident_scale = 0.0;
    if resident {
        resident_scale = resident::quantize(params, F::CODES, 4 * warpgroup + seat.warp, seat.lane);
    }

    let slice_index = schedule::slice_index(params);
    let steps = arch::pin(schedule::slice(params).len() as u32);
    let (stage_steps, member) = (params.split.stage_steps, warpgroup >> params.split.k_shift);
    let staging = || Staging { params, map: y_map, warpgroup: arch::pin(warpgroup), seat: seat.pinned() };

    // The tensor cores would idle through any work between two wide tiles. So storing the last tile, finding
    // the next, and reading the epilogue's numbers all go between steps, while another warpgroup multiplies.
    let looks_ahead = tokens > MOST_TURN_TOKENS;
    let defers_stores = looks_ahead && F::HAS_SPARE_REGISTERS;
    let mut ahead = if looks_ahead { schedule.next_tile() } else { None };
    let (mut backlog, mut lead_stages) = (Backlog::<R>::empty(), 0);
    while let Some(tile) = if looks_ahead { ahead } else { schedule.next_tile() } {
        let row_tile = tile.row_tile + member;
        if member >= tile.row_tiles {
            multiply::pass(params, &mut ring, steps, tokens, seat.lane);
            Exchange::<R>::new(params, slice_index, warpgroup, seat).stay_out();
            if looks_ahead {
                ahead = schedule.next_tile();
            }
            continue;
        }
        let (mut sums, lead_steps) = (zeros(), lead_stages * stage_steps);
        if lead_stages != 0 {
            multiply::steps::<F, R>(
                params,
                &mut ring,
                &mut sums,
                0..lead_steps,
                warpgroup,
                seat,
                #[inline(always)]
                || {
                    if defers_stores && !backlog.is_empty() {
                        backlog.store_next(staging());
                    }
                },
            );
        }

        // What the epilogue reads is asked for now, so that it has come when the sums are ready.
        let place = Place { token: tile.token, tokens: tile.tokens };
        let mut epilogue = Epilogue::<R>::new(problem, tile.expert, row_tile, place, seat);
        if looks_ahead {
            ahead = schedule.next_tile();
        }
        take_turn();
        if !F::HAS_BLOCK_SCALES {
            epilogue.load_token_scales(arch::pin(seat.lane));
        }
        if resident {
            epilogue.set_token_scale(resident_scale);
        }
        multiply::steps::<F, R>(params, &mut ring, &mut sums, lead_steps..steps, warpgroup, seat, || {});
        if looks_ahead {
            let stages = steps / burst_steps(F::CODES, tokens);
            lead_stages = (LEAD_STAGES + LEAD_STAGGER * warpgroup).min(stages - 1);
        }

        each::<R, _>(
            #[inline(always)]
            |i| sums[i] = F::settle(sums[i]),
        );
        let (warpgroup, seat) = (arch::pin(warpgroup), seat.pinned());
        F::rearrange(&mut sums, arch::shared_base() + params.shared.swap, warpgroup, seat);
        let owned = Exchange::<R>::new(params, arch::pin(slice_index), warpgroup, seat)
            .reduce(&mut sums, place.tokens);
        if owned == 0 {
            // Only a divided K leaves a warp nothing to finish, and then this is the block's only tile.
            break;
        }
        let pairs = epilogue.finish(&sums, seat);
        if tokens <= CHUNK_TOKENS {
            store::directly::<R>(&problem.output, &pairs, epilogue.channel(seat), place, seat);
        } else {
            backlog = Backlog::new(pairs, row_tile, place, owned);
            let goes_on = matches!(ahead, Some(Tile { row_tiles, .. }) if member < row_tiles);
            backlog.store_all_but(if defers_stores && goes_on { lead_stages } else { 0 }, staging());
        }
    }
    // A block with no tile waits too, or the next kernel could overtake the previous one.
    take_turn();
    if tokens > CHUNK_TOKENS {
        arch::wait_for_tile_stores::<0>();
    }
}
