//! Which strips and spans a block and its warps take.

use crate::arch;
use crate::params::{DecodeSplit, DECODE_WARPS};

/// One multiplying warp's part of the work. All but the lane is the same throughout the warp.
#[derive(Clone, Copy)]
pub struct Share {
    pub warp: u32,
    pub lane: u32,
    /// The block's place in its pair.
    pub rank: u32,
    /// The block's first strip in the layer, and how many it has.
    pub block_strip: u32,
    pub block_strips: u32,
    /// The block's first span of K, and how many it has.
    pub block_span: u32,
    pub block_spans: u32,
    /// The warp's first strip in the block, and how many it has, from 1 to 4.
    pub strip: u32,
    pub strips: u32,
    /// Which span of each round it takes.
    pub turn: u32,
    /// The block's rounds, and those in which this warp has a span.
    pub block_rounds: u32,
    pub rounds: u32,
}

/// The start and the length of part `index`, where each has `each` and the first `fuller` have one more.
#[inline(always)]
fn part(index: u32, each: u32, fuller: u32) -> (u32, u32) {
    (index * each + index.min(fuller), each + (index < fuller) as u32)
}

impl Share {
    #[inline(always)]
    pub fn of(split: &DecodeSplit, warp: u32) -> Self {
        let DecodeSplit { pair_shift, k_shift, spans, .. } = *split;
        let rank = arch::block_index() & pair_shift;
        let (block_strip, block_strips) = part(arch::block_index() >> pair_shift, split.strips, split.fuller);
        let (block_span, block_spans) = part(rank, spans >> pair_shift, spans & pair_shift);
        // Warps w and w + 4 share a scheduler, so each scheduler gets one of the fuller warps before any gets two.
        let team_shift = DECODE_WARPS.trailing_zeros() - k_shift;
        let (strip, strips) =
            part(warp >> k_shift, block_strips >> team_shift, block_strips & ((1 << team_shift) - 1));
        let last_turn = (1 << k_shift) - 1;
        let turn = warp & last_turn;
        Share {
            warp,
            lane: arch::thread_index() % 32,
            rank,
            block_strip,
            block_strips,
            block_span,
            block_spans,
            strip,
            strips,
            turn,
            block_rounds: (block_spans + last_turn) >> k_shift,
            rounds: (block_spans + last_turn - turn) >> k_shift,
        }
    }
}
