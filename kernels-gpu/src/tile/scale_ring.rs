//! The token scales of a swapped product, in runs of four steps. A run has 16 bytes for each token, as a box of TMA's does.

use super::schedule::Tile;
use super::shared::Shared;
use super::{rejoin, unroll};
use crate::arch;
use crate::params::{GemmParams, SCALE_BLOCK, SCALE_STEPS};

/// The bytes from one token's scales to the next one's.
pub const TOKEN_BYTES: u32 = 4 * SCALE_STEPS;
/// A warp copies eight tokens' scales at a time, and has at most 128 tokens.
const MOST_ROUNDS: usize = 16;

/// One role's position. It counts steps, but skips some between tiles, so that its runs are those of K.
#[derive(Clone, Copy)]
pub struct ScaleRing(u32);

impl ScaleRing {
    #[inline(always)]
    pub fn new() -> Self {
        ScaleRing(0)
    }

    #[inline(always)]
    pub fn begin(&mut self, tile: &Tile) {
        self.0 = self.0.wrapping_add(SCALE_STEPS - 1) / SCALE_STEPS * SCALE_STEPS
            + tile.part.first_step % SCALE_STEPS;
    }

    #[inline(always)]
    pub fn advance(&mut self, steps: u32) {
        self.0 = self.0.wrapping_add(steps);
    }

    /// The first token's scale for the current step, in a tile of `tokens`.
    #[inline(always)]
    pub fn address(self, params: &GemmParams, tokens: u32) -> Shared {
        self.run(params, tokens) + 4 * (self.0 % SCALE_STEPS)
    }

    #[inline(always)]
    pub fn run(self, params: &GemmParams, tokens: u32) -> Shared {
        let first_step = self.0 & params.shared.scale_mask & !(SCALE_STEPS - 1);
        Shared::at(params.shared.token_scales) + 4 * first_step * tokens
    }

    /// Where TMA cannot, starts to copy the run that has `step`: this warp's share, as one of `warps`.
    #[cfg_attr(target_os = "cuda", inline(always))]
    pub unsafe fn copy(
        self,
        params: &GemmParams,
        tokens: u32,
        tile: &Tile,
        step: u32,
        (warp, warps): (u32, u32),
        lane: u32,
    ) {
        let problem = &params.problem;
        let lane = arch::pin(lane);
        // Padding repeats a real scale. Its sums are zero or never stored.
        let block =
            (step - step % SCALE_STEPS + lane % SCALE_STEPS).min((problem.x.columns - 1) / SCALE_BLOCK);
        let from = problem.block_scales.at(tile.token, block);
        let to = self.run(params, tokens) + 4 * lane + 8 * warp * TOKEN_BYTES;
        let (first, last) = (8 * warp + lane / SCALE_STEPS, tile.tokens - 1);
        // A loop would take longer than x does to arrive, and the stage waits for both.
        unroll!(for round in MOST_ROUNDS => {
            let skipped = 8 * round as u32 * warps;
            if skipped < tokens {
                let offset = (first + skipped).min(last) as u64 * problem.block_scales.token_pitch as u32 as u64;
                arch::async_copy_4((to + skipped * TOKEN_BYTES).raw(), from + offset);
            }
        });
        rejoin();
    }
}
