//! Quantises a few tokens inside the product, which saves a launch where launches are most of the time.
//!
//! Every block finds each token's scale over all of K, then writes its own slice as TMA would have.

use super::format::Format;
use super::{rejoin, schedule, take_turn, unroll, zeros, MULTIPLIERS_BARRIER};
use crate::arch;
use crate::layout::{swizzle, Codes, STEP_X_BYTES};
use crate::params::{GemmParams, RESIDENT_TOKENS};
use crate::quantize::{largest_magnitude, widen_magnitude, Quantizer, VECTOR};

/// Whether the block quantises x into shared memory itself.
#[inline(always)]
pub fn is_used<F: Format>(params: &GemmParams, tokens: u32) -> bool {
    let possible = F::CODES.x_bytes() == 1 && !F::HAS_BLOCK_SCALES && tokens == RESIDENT_TOKENS;
    possible && params.problem.x.number.size_shift() == 1
}

/// Loads that each thread keeps in flight.
const DEPTH: usize = 4;

/// All multiplying warps call it. It returns the scale of the token whose number is this lane's.
#[cfg_attr(target_os = "cuda", inline(always))]
pub unsafe fn quantize(params: &GemmParams, codes: Codes, warp: u32, lane: u32) -> f32 {
    let (x, m) = (&params.problem.x, params.problem.routing.m);
    let quantizer = if codes == Codes::Ternary { Quantizer::Int8 } else { Quantizer::E4m3 };
    let warps = 4 * params.split.warpgroups();
    let (panel, maxima) =
        (arch::shared_base() + params.shared.resident, arch::shared_base() + params.shared.scratch);
    let scales = maxima + 4 * 16;
    let (slice, step_bytes) = (schedule::slice(params), RESIDENT_TOKENS * STEP_X_BYTES);

    // Rows past M, and columns past K, stay zero.
    let mut offset = 16 * (32 * warp + lane);
    while offset < slice.len() as u32 * step_bytes {
        arch::store_shared_u32x4(panel + offset, zeros());
        offset += 16 * 32 * warps;
    }
    rejoin();

    // A team of warps takes each token.
    let mut team_shift = warps.trailing_zeros();
    while team_shift != 0 && warps >> team_shift < m {
        team_shift -= 1;
    }
    let (team, teams) = (1 << team_shift, warps >> team_shift);
    let (first_token, member) = (warp >> team_shift, warp & (team - 1));
    let (first_column, stride) = (VECTOR * (32 * member + lane), VECTOR * 32 * team);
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
        let (mut largest, mut column) = (0, first_column);
        while column < x.columns {
            let vectors = load(token, column);
            unroll!(for i in DEPTH => { largest = largest.max(largest_magnitude(vectors[i])) });
            column += DEPTH as u32 * stride;
        }
        largest = arch::warp_max(largest);
        if lane == 0 {
            arch::store_shared_u32(maxima + 4 * (token * team + member), largest);
        }
        rejoin();
        token += teams;
    }
    arch::sync_threads(MULTIPLIERS_BARRIER, 32 * warps);

    let (start, end) = (slice.start * STEP_X_BYTES, x.columns.min(slice.end * STEP_X_BYTES));
    token = first_token;
    while token < m {
        let largest =
            arch::warp_max(arch::load_shared_u32(maxima + 4 * (token * team + (lane & (team - 1)))));
        let scale = quantizer.scale(widen_magnitude(x.number, largest));
        if member == 0 && lane == 0 {
            arch::store_shared_u32(scales + 4 * token, scale.to_bits());
        }
        let mut column = start + first_column;
        while column < end {
            let vector = arch::load_global_u32x4(x.at(token, column));
            let within = swizzle(token * STEP_X_BYTES + column % STEP_X_BYTES, STEP_X_BYTES);
            let to = panel + (column - start) / STEP_X_BYTES * step_bytes + within;
            arch::store_shared_u32x2(to, quantizer.quantize(x.number, vector, scale));
            column += stride;
        }
        rejoin();
        token += teams;
    }
    arch::fence_async_proxy();
    arch::sync_threads(MULTIPLIERS_BARRIER, 32 * warps);
    f32::from_bits(arch::load_shared_u32(scales + 4 * lane.min(m - 1)))
}
