//! Quantises a few tokens inside the product, which saves a launch where launches are most of the time.
//!
//! Every block finds each token's scale over all of K, then writes its own slice as TMA would have.

use super::inner_loop::InnerLoop;
use super::shared::{Shared, XTile};
use super::{rejoin, schedule, take_turn, unroll, zeros, MULTIPLIERS_BARRIER};
use crate::arch;
use crate::layout::{Quantizer, STEP_X_BYTES};
use crate::params::{resident_quantizer, GemmParams, RESIDENT_TOKENS, VECTOR};
use crate::prologue::quantize::{self, largest_magnitude, widen_magnitude};

/// Whether the block quantises x into shared memory itself.
#[inline(always)]
pub fn is_used<L: InnerLoop, const R: usize>(params: &GemmParams) -> bool {
    resident_quantizer(L::FORMAT, L::METHOD, 2 * R as u32).is_some()
        && params.problem.x.number.size_shift() == 1
}

/// All multiplying warps call it. If [`is_used`], it returns the scale of the token whose number is this lane's.
#[inline(always)]
pub unsafe fn quantize<L: InnerLoop, const R: usize>(params: &GemmParams, warp: u32, lane: u32) -> f32 {
    match resident_quantizer(L::FORMAT, L::METHOD, 2 * R as u32) {
        Some(quantizer) if is_used::<L, R>(params) => fill(params, quantizer, warp, lane),
        _ => 0.0,
    }
}

/// Loads that each thread keeps in flight.
const DEPTH: usize = 4;

#[cfg_attr(target_os = "cuda", inline(always))]
unsafe fn fill(params: &GemmParams, quantizer: Quantizer, warp: u32, lane: u32) -> f32 {
    let x = &params.problem.x;
    let m = params.problem.m;
    let warps = 4 * params.split.warpgroups();
    let panel = XTile::new(Shared::at(params.shared.resident));
    let maxima = Shared::at(params.shared.scratch);
    let scales = maxima + 4 * 16;
    let slice = schedule::slice(params);

    // Rows past M, and columns past K, stay zero.
    let mut offset = 16 * (32 * warp + lane);
    while offset < slice.len() as u32 * RESIDENT_TOKENS * STEP_X_BYTES {
        (panel.start() + offset).store_u32x4(zeros());
        offset += 16 * 32 * warps;
    }
    rejoin();

    // A team of warps takes each token.
    let mut team_shift = warps.trailing_zeros();
    while team_shift != 0 && warps >> team_shift < m {
        team_shift -= 1;
    }
    let team = 1 << team_shift;
    let teams = warps >> team_shift;
    let first_token = warp >> team_shift;
    let member = warp & (team - 1);
    let first_column = VECTOR * (32 * member + lane);
    let stride = VECTOR * 32 * team;
    let load = |token: u32, column: u32| {
        let mut vectors: [[u32; 4]; DEPTH] = [zeros(), zeros(), zeros(), zeros()];
        unroll!(for i in DEPTH => {
            vectors[i] = arch::load_global_u32x4(x.at(token, (column + i as u32 * stride).min(x.columns - VECTOR)));
        });
        vectors
    };
    take_turn();

    let mut token = first_token;
    while token < m {
        let mut largest = 0;
        let mut column = first_column;
        while column < x.columns {
            let vectors = load(token, column);
            unroll!(for i in DEPTH => { largest = largest.max(largest_magnitude(vectors[i])) });
            column += DEPTH as u32 * stride;
        }
        largest = arch::warp_max(largest);
        if lane == 0 {
            (maxima + 4 * (token * team + member)).store_u32(largest);
        }
        rejoin();
        token += teams;
    }
    arch::sync_threads(MULTIPLIERS_BARRIER, 32 * warps);

    let start = slice.start * STEP_X_BYTES;
    let end = x.columns.min(slice.end * STEP_X_BYTES);
    token = first_token;
    while token < m {
        let largest = arch::warp_max((maxima + 4 * (token * team + (lane & (team - 1)))).load_u32());
        let scale = quantize::scale(quantizer, widen_magnitude(x.number, largest));
        if member == 0 && lane == 0 {
            (scales + 4 * token).store_u32(scale.to_bits());
        }
        let mut column = start + first_column;
        while column < end {
            let vector = arch::load_global_u32x4(x.at(token, column));
            let step = panel.skip_rows((column - start) / STEP_X_BYTES * RESIDENT_TOKENS);
            step.byte(token, column % STEP_X_BYTES)
                .store_u32x2(quantize::codes(quantizer, x.number, vector, scale));
            column += stride;
        }
        rejoin();
        token += teams;
    }
    arch::fence_async_proxy();
    arch::sync_threads(MULTIPLIERS_BARRIER, 32 * warps);
    f32::from_bits((scales + 4 * lane.min(m - 1)).load_u32())
}
