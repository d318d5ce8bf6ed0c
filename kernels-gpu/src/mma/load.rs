//! One thread's copies for a round. Two warps copy their row tile's weights, and the whole block copies x.
//!
//! What lies past the tile's tokens, or past the block's part of K, is filled with zeros, so that the inner loop needs no branch.

use core::marker::PhantomData;

use super::tiles::x_row;
use super::{Kernel, Share, TURN_STEPS};
use crate::arch;
use crate::fp8::convert::widen_x;
use crate::layout::{swizzle, STEP_X_BYTES};
use crate::params::{mma_most_record_bytes, mma_x_bytes, MmaParams, MMA_THREADS};
use crate::target::Card;
use crate::tile::expand::Expand;
use crate::tile::schedule::Tile;
use crate::tile::shared::Shared;
use crate::tile::{pin_address, unroll, zeros};

/// The bytes of one copy from each thread of two warps.
const PAIR_BYTES: u32 = 64 * 16;
/// The most copies that a thread makes of a burst's x.
const MOST_PASSES: usize = 4;

pub struct Loader<'a, C, E, const R: usize> {
    params: &'a MmaParams,
    /// The first step of the next round, and the end of the block's part.
    step: u32,
    end: u32,
    /// How many steps later this warp's turn starts.
    lag: u32,
    /// This thread's place in the first step's codes and records, and among x's scales.
    codes: u64,
    records: u64,
    scales: u64,
    /// Its rows of x, and the tile's tokens from the first of those on.
    rows: [u32; MOST_PASSES],
    tokens: i32,
    /// Where its codes, its records and its first row go in a stage.
    to: [u32; 3],
    kernel: PhantomData<Kernel<C, E, R>>,
}

impl<'a, C: Card, E: Expand, const R: usize> Loader<'a, C, E, R> {
    const TOKENS: u32 = Kernel::<C, E, R>::TOKENS;
    const BURST_STEPS: u32 = Kernel::<C, E, R>::BURST_STEPS;
    const X_BYTES: u32 = Kernel::<C, E, R>::X_BYTES;
    /// The vectors of a token in a burst, and the tokens of one copy from each thread of the block.
    const VECTORS: u32 = Self::BURST_STEPS * STEP_X_BYTES / 16;
    const PASS_TOKENS: u32 = MMA_THREADS / Self::VECTORS;

    /// A warp with no rows loads the layer's last. Its sums are never stored.
    #[cfg_attr(target_os = "cuda", inline(always))]
    pub(super) unsafe fn new(params: &'a MmaParams, share: Share, tile: &Tile) -> Self {
        let (problem, thread) = (&params.gemm.problem, arch::pin(arch::thread_index()));
        let (packed, own) = (&problem.packed, thread % 64 * 16);
        let row_tile =
            tile.expert * packed.row_tiles + (tile.row_tile + share.member).min(packed.row_tiles - 1);
        let within = |array: u64, tile_bytes: u32| {
            pin_address(array + row_tile as u64 * tile_bytes as u64 + own as u64)
        };
        let row = |token: u32| x_row(params, tile.token + token.min(tile.tokens.saturating_sub(1)));
        let (token, vector) = (thread / Self::VECTORS, thread % Self::VECTORS);
        let mut rows = zeros();
        unroll!(for pass in MOST_PASSES => {
            if pass as u32 * Self::PASS_TOKENS < Self::TOKENS {
                rows[pass] = arch::pin(row(token + pass as u32 * Self::PASS_TOKENS));
            }
        });
        let x_to = vector / 8 * Self::X_BYTES + swizzle(token * STEP_X_BYTES + vector % 8 * 16, STEP_X_BYTES);
        Loader {
            params,
            step: tile.part.first_step,
            end: tile.part.end_step(),
            lag: share.turn * TURN_STEPS,
            codes: within(packed.codes, packed.tile_bytes),
            records: within(packed.records, packed.groups * packed.record.bytes),
            rows,
            tokens: tile.tokens as i32 - token as i32,
            scales: if E::METHOD.has_block_scales() {
                problem.block_scales.at(row(thread % Self::TOKENS), 0)
            } else {
                0
            },
            to: [share.codes(params, Kernel::<C, E, R>::KIND) + own, share.records(params) + own, x_to],
            kernel: PhantomData,
        }
    }

    /// Asks for the next round. The branch comes first, so that ptxas can spread the rest among the products.
    #[cfg_attr(target_os = "cuda", inline(always))]
    pub unsafe fn copy(&mut self, stage: Shared) {
        if self.params.gemm.split.k_shift != 0 {
            self.copy_x(stage, 1);
        }
        self.copy_weights(stage);
        self.copy_x(stage, 0);
        if E::METHOD.has_block_scales() {
            self.copy_scales(stage);
        }
        arch::commit_async_copies();
        self.step += Self::BURST_STEPS;
        if self.step % TURN_STEPS == 0 {
            self.step += TURN_STEPS * self.params.gemm.split.k_shift;
        }
    }

    #[cfg_attr(target_os = "cuda", inline(always))]
    unsafe fn copy_weights(&self, stage: Shared) {
        let (gemm, step) = (&self.params.gemm, self.step + self.lag);
        let bytes = if step < self.end { 16 } else { 0 };
        let from = self.codes + step as u64 * E::FORMAT.step_bytes() as u64;
        unroll!(for copy in 8 => {
            let offset = copy as u32 * PAIR_BYTES;
            if offset < Self::BURST_STEPS * E::FORMAT.step_bytes() {
                arch::async_copy_16((stage + self.to[0] + offset).raw(), from + offset as u64, bytes);
            }
        });
        let record = &gemm.problem.packed.record;
        let from =
            self.records + ((step * E::FORMAT.step_k()) >> record.group_shift) as u64 * record.bytes as u64;
        unroll!(for copy in 4 => {
            let offset = copy as u32 * PAIR_BYTES;
            let is_possible = offset < Self::BURST_STEPS * mma_most_record_bytes(E::FORMAT, E::METHOD);
            if is_possible && arch::thread_index() % 64 * 16 + offset < gemm.shared.record_room {
                arch::async_copy_16((stage + self.to[1] + offset).raw(), from + offset as u64, bytes);
            }
        });
    }

    #[cfg_attr(target_os = "cuda", inline(always))]
    unsafe fn copy_x(&self, stage: Shared, turn: u32) {
        let x = &self.params.gemm.problem.x;
        let row_bytes = (x.columns * E::FORMAT.x.bytes()).min(self.end * STEP_X_BYTES);
        let byte = (self.step + turn * TURN_STEPS) * STEP_X_BYTES + arch::thread_index() % Self::VECTORS * 16;
        let (first, bytes) = (x.address + byte as u64, row_bytes.saturating_sub(byte).min(16));
        self.for_each_vector(
            stage,
            turn,
            #[inline(always)]
            |pass, to| {
                let exists = ((pass as u32 * Self::PASS_TOKENS) as i32) < self.tokens;
                let from = first + self.rows[pass] as u64 * x.pitch as u32 as u64;
                arch::async_copy_16(to.raw(), from, if exists { bytes } else { 0 });
            },
        );
    }

    /// Padding repeats a real scale. Its sums are zero.
    #[inline(always)]
    unsafe fn copy_scales(&self, stage: Shared) {
        let (gemm, thread) = (&self.params.gemm, arch::thread_index());
        let block = (self.step + thread / Self::TOKENS * TURN_STEPS)
            .min((gemm.problem.x.columns - 1) / E::FORMAT.step_k());
        if thread < Self::TOKENS << gemm.split.k_shift {
            let from = self.scales + block as u64 * gemm.problem.block_scales.block_pitch;
            arch::async_copy_4((stage + gemm.shared.token_scales + 4 * thread).raw(), from);
        }
    }

    /// Widens the x that this thread has copied to a stage, once for all the warps.
    #[cfg_attr(target_os = "cuda", inline(always))]
    pub unsafe fn widen(&self, stage: Shared) {
        unroll!(for turn in 2 => {
            if turn != 0 && self.params.gemm.split.k_shift == 0 {
                return;
            }
            self.for_each_vector(stage, turn as u32, #[inline(always)] |_, at| {
                let (codes, mut halves): (_, [[u32; 4]; 2]) = (at.load_u32x4(), [zeros(), zeros()]);
                unroll!(for i in 4 => { [halves[0][i], halves[1][i]] = widen_x(codes[i]) });
                at.store_u32x4(halves[0]);
                (at + Self::X_BYTES).store_u32x4(halves[1]);
            });
        });
    }

    /// Calls `visit` with the number and the place of each of this thread's vectors of a turn's x.
    #[inline(always)]
    unsafe fn for_each_vector(&self, stage: Shared, turn: u32, visit: impl Fn(usize, Shared)) {
        let first = stage + self.to[2] + turn * mma_x_bytes(C::TARGET, E::FORMAT, Self::TOKENS);
        unroll!(for pass in MOST_PASSES => {
            let token = pass as u32 * Self::PASS_TOKENS;
            if token < Self::TOKENS {
                visit(pass, first + token * STEP_X_BYTES);
            }
        });
    }
}
