//! Quantises a few tokens inside the product, after any norm, which saves a launch where launches are most of the time.
//!
//! Every block finds each token's scale over all of K, then writes its own slice as TMA would have.

use core::ops::Range;

use super::inner_loop::InnerLoop;
use super::shared::{Shared, XTile};
use super::{rejoin, schedule, take_turn, unroll, zeros, MULTIPLIERS_BARRIER};
use crate::arch;
use crate::layout::{Quantizer, STEP_X_BYTES};
use crate::params::{resident_quantizer, GemmParams, Matrix, RESIDENT_TOKENS, VECTOR};
use crate::prologue::norm::{self, Floats, Totals};
use crate::prologue::quantize::{self, largest_magnitude, widen_magnitude, Rounding};
use crate::target::Target;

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
        Some(quantizer) if is_used::<L, R>(params) => {
            let team = Team::new(params, warp, lane);
            if params.problem.norm.factors == 0 {
                fill(params, &team, quantizer)
            } else {
                fill_normed(params, &team, quantizer)
            }
        }
        _ => 0.0,
    }
}

/// Loads that each thread keeps in flight.
const DEPTH: usize = 4;

/// The warps that take a token together, as one of their threads sees them. Over all tokens there are at most 16.
struct Team {
    /// Its warps, a power of two.
    size: u32,
    /// The block's teams, which take the tokens in turn.
    count: u32,
    first_token: u32,
    member: u32,
    lane: u32,
    /// The block's slice of x, and where that goes.
    columns: Range<u32>,
    panel: XTile,
}

impl Team {
    /// Also clears the panel: rows past M, and columns past K, stay zero.
    #[cfg_attr(target_os = "cuda", inline(always))]
    unsafe fn new(params: &GemmParams, warp: u32, lane: u32) -> Team {
        let warps = 4 * params.split.warpgroups;
        let panel = XTile::new(Shared::at(params.shared.resident));
        let slice = schedule::slice(params);
        let mut offset = 16 * (32 * warp + lane);
        while offset < slice.len() as u32 * RESIDENT_TOKENS * STEP_X_BYTES {
            (panel.start() + offset).store_u32x4(zeros());
            offset += 16 * 32 * warps;
        }
        rejoin();

        let mut shift = warps.trailing_zeros();
        while shift != 0 && warps >> shift < params.problem.m {
            shift -= 1;
        }
        Team {
            size: 1 << shift,
            count: warps >> shift,
            first_token: warp >> shift,
            member: warp & ((1 << shift) - 1),
            lane,
            columns: slice.start * STEP_X_BYTES..params.problem.x.columns.min(slice.end * STEP_X_BYTES),
            panel,
        }
    }

    /// Where this thread's first vector lies among the team's.
    #[inline(always)]
    fn first_column(&self) -> u32 {
        VECTOR * (32 * self.member + self.lane)
    }

    /// The columns that the team covers with one load from each thread.
    #[inline(always)]
    fn stride(&self) -> u32 {
        VECTOR * 32 * self.size
    }

    /// The column of the i-th of the loads from `column`. Past the end it is the last vector's again.
    #[inline(always)]
    fn column(&self, x: &Matrix, column: u32, i: usize) -> u32 {
        (column + i as u32 * self.stride()).min(x.columns - VECTOR)
    }

    #[inline(always)]
    unsafe fn load(&self, x: &Matrix, token: u32, column: u32) -> [[u32; 4]; DEPTH] {
        let mut vectors: [[u32; 4]; DEPTH] = [zeros(), zeros(), zeros(), zeros()];
        unroll!(for i in DEPTH => { vectors[i] = arch::load_global_u32x4(x.at(token, self.column(x, column, i))) });
        vectors
    }

    /// Writes a token's row of the panel, given the codes of the vector at a column.
    #[inline(always)]
    unsafe fn write(&self, token: u32, codes: impl Fn(u32) -> [u32; 2]) {
        let mut column = self.columns.start + self.first_column();
        while column < self.columns.end {
            let step = self.panel.skip_rows((column - self.columns.start) / STEP_X_BYTES * RESIDENT_TOKENS);
            step.byte(token, column % STEP_X_BYTES).store_u32x2(codes(column));
            column += self.stride();
        }
        rejoin();
    }
}

#[inline(always)]
unsafe fn sync_multipliers(params: &GemmParams) {
    arch::sync_threads(MULTIPLIERS_BARRIER, 128 * params.split.warpgroups);
}

#[cfg_attr(target_os = "cuda", inline(always))]
unsafe fn fill(params: &GemmParams, team: &Team, quantizer: Quantizer) -> f32 {
    let x = &params.problem.x;
    let m = params.problem.m;
    let lane = team.lane;
    let maxima = Shared::at(params.shared.scratch);
    let scales = maxima + 4 * 16;
    take_turn();

    let mut token = team.first_token;
    while token < m {
        let mut largest = 0;
        let mut column = team.first_column();
        while column < x.columns {
            let vectors = team.load(x, token, column);
            unroll!(for i in DEPTH => { largest = largest.max(largest_magnitude(vectors[i])) });
            column += DEPTH as u32 * team.stride();
        }
        largest = arch::warp_max(largest);
        if lane == 0 {
            (maxima + 4 * (token * team.size + team.member)).store_u32(largest);
        }
        rejoin();
        token += team.count;
    }
    sync_multipliers(params);

    token = team.first_token;
    while token < m {
        let largest =
            arch::warp_max((maxima + 4 * (token * team.size + (lane & (team.size - 1)))).load_u32());
        let scale = quantize::scale(quantizer, widen_magnitude(x.number, largest));
        if team.member == 0 && lane == 0 {
            (scales + 4 * token).store_u32(scale.to_bits());
        }
        team.write(
            token,
            #[inline(always)]
            |column| {
                quantize::codes(
                    Rounding::symmetric(Target::SM_90A, quantizer),
                    x.number,
                    arch::load_global_u32x4(x.at(token, column)),
                    scale,
                )
            },
        );
        token += team.count;
    }
    arch::fence_async_proxy();
    sync_multipliers(params);
    f32::from_bits((scales + 4 * lane.min(m - 1)).load_u32())
}

#[cfg_attr(target_os = "cuda", inline(always))]
unsafe fn fill_normed(params: &GemmParams, team: &Team, quantizer: Quantizer) -> f32 {
    let problem = &params.problem;
    let x = &problem.x;
    let parts = Shared::at(params.shared.scratch);
    find_parts(params, team, parts);
    sync_multipliers(params);

    // Each lane takes one warp's part, so a token's totals end in as many neighbouring lanes as a team has warps.
    let mut totals = Totals::from_words((parts + 8 * team.lane.min(problem.m * team.size - 1)).load_u32x2());
    let mut distance = 1;
    while distance < team.size {
        let [squares, largest] = totals.words();
        let other = team.lane ^ distance;
        totals =
            totals.join(Totals::from_words([arch::shuffle(squares, other), arch::shuffle(largest, other)]));
        distance *= 2;
    }
    let inverse_rms = norm::inverse_rms(&problem.norm, totals.squares);
    let scale = quantize::scale(quantizer, f32::from_bits(totals.largest) * inverse_rms);
    rejoin();
    let of_token = |value: f32, token: u32| f32::from_bits(arch::shuffle(value.to_bits(), token * team.size));

    let mut token = team.first_token;
    while token < problem.m {
        let inverse_rms = of_token(inverse_rms, token);
        let scale = of_token(scale, token);
        team.write(
            token,
            #[inline(always)]
            |column| {
                let vector = arch::load_global_u32x4(x.at(token, column));
                let values =
                    norm::weighted(norm::widened(x.number, vector), &norm::factors(&problem.norm, column));
                norm::codes(
                    Rounding::symmetric(Target::SM_90A, quantizer),
                    norm::times(values, inverse_rms),
                    scale,
                )
            },
        );
        token += team.count;
    }
    arch::fence_async_proxy();
    sync_multipliers(params);
    of_token(scale, team.lane.min(problem.m - 1))
}

/// Waits for the previous kernel, and leaves each warp's [`Totals`] for each of its tokens in `parts`.
#[cfg_attr(target_os = "cuda", inline(always))]
unsafe fn find_parts(params: &GemmParams, team: &Team, parts: Shared) {
    let problem = &params.problem;
    let x = &problem.x;
    // The first factors come while the previous kernel runs. For one token they are often all of them.
    let mut factors_column = team.first_column();
    let mut factors = load_factors(params, team, factors_column);
    take_turn();

    let mut token = team.first_token;
    while token < problem.m {
        let mut totals = Totals::NONE;
        let mut column = team.first_column();
        while column < x.columns {
            let vectors = team.load(x, token, column);
            if factors_column != column {
                factors_column = column;
                factors = load_factors(params, team, column);
            }
            unroll!(for i in DEPTH => {
                if column + i as u32 * team.stride() < x.columns {
                    let values = norm::widened(x.number, vectors[i]);
                    let largest = norm::largest_bits(&norm::weighted(values, &factors[i]));
                    totals = totals.join(Totals { squares: norm::squares(&values), largest });
                }
            });
            column += DEPTH as u32 * team.stride();
        }
        totals = totals.across_warp(team.lane);
        if team.lane == 0 {
            (parts + 8 * (token * team.size + team.member)).store_u32x2(totals.words());
        }
        rejoin();
        token += team.count;
    }
}

/// The factors of the vectors that [`Team::load`] gives.
#[inline(always)]
unsafe fn load_factors(params: &GemmParams, team: &Team, column: u32) -> [Floats; DEPTH] {
    let problem = &params.problem;
    let mut factors: [Floats; DEPTH] = [zeros(), zeros(), zeros(), zeros()];
    unroll!(for i in DEPTH => { factors[i] = norm::factors(&problem.norm, team.column(&problem.x, column, i)) });
    factors
}
