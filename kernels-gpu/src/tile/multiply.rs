//! A warpgroup's way through the ring's stages.

use core::ops::Range;

use super::format::{Burst, Format};
use super::ring::Ring;
use super::{resident, Seat};
use crate::arch;
use crate::layout::STEP_X_BYTES;
use crate::params::{burst_steps, GemmParams, MOST_TURN_TOKENS};

/// Adds this warpgroup's share of some steps of one tile to its sums, and calls `between` after each stage.
/// There is at least one step.
#[inline(always)]
pub unsafe fn steps<F: Format, const R: usize>(
    params: &GemmParams,
    ring: &mut Ring,
    sums: &mut [F::Sum; R],
    steps: Range<u32>,
    warpgroup: u32,
    seat: Seat,
    mut between: impl FnMut(),
) {
    let (split, shared, record) = (&params.split, &params.shared, &params.problem.packed.record);
    let tokens = 2 * R as u32;
    let (burst_steps, x_bytes) = (burst_steps(F::CODES, tokens), tokens * STEP_X_BYTES);
    let k_shift = if tokens <= MOST_TURN_TOKENS { split.k_shift } else { 0 };
    let (member, turn) = (warpgroup >> k_shift, warpgroup & ((1 << k_shift) - 1));
    let first_step = turn * burst_steps;
    let codes = shared.codes + (member * split.stage_steps + first_step) * F::CODES.step_bytes();
    let group = (first_step * F::CODES.step_k()) >> record.group_shift;
    let records = shared.records + member * shared.record_room + group * record.bytes;
    let (codes, records) = (arch::pin(codes), arch::pin(records));
    let resident = resident::is_used::<F>(params, tokens);

    // A narrow tile is bound by memory, and must not hold a stage while it waits for the next.
    let waits_ahead = F::WAITS_AHEAD && tokens > MOST_TURN_TOKENS;
    if waits_ahead {
        ring.wait_until_full();
    }
    let (mut format, mut step) = (F::new(), steps.start);
    loop {
        arch::keep_rolled();
        let stage = ring.stage();
        let x = if resident { arch::shared_base() + shared.resident + step * x_bytes } else { stage };
        if !waits_ahead {
            ring.wait_until_full();
        }
        let is_last = step + split.stage_steps >= steps.end;
        if tokens > MOST_TURN_TOKENS || step + first_step < steps.end {
            let burst = Burst {
                x: x + first_step * x_bytes,
                codes: stage + codes,
                record: stage + records,
                token_scales: ring.token_scales(first_step, tokens),
                member,
                seat,
                next: if waits_ahead { Some(ring.next_arrival(!is_last)) } else { None },
            };
            format.multiply(sums, burst, record);
        }
        ring.release(tokens, seat.lane);
        ring.advance();
        between();
        step += split.stage_steps;
        if is_last {
            return;
        }
    }
}

/// Keeps the ring turning for a warpgroup that has no rows in a tile.
#[inline(always)]
pub unsafe fn pass(params: &GemmParams, ring: &mut Ring, mut left: u32, tokens: u32, lane: u32) {
    while left != 0 {
        arch::keep_rolled();
        ring.wait_until_full();
        ring.release(tokens, lane);
        ring.advance();
        left -= left.min(params.split.stage_steps);
    }
}
