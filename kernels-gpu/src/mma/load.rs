//! Fills a stage with `cp.async`. A warp copies its own weights, and the warps of a turn share its x.

use core::marker::PhantomData;

use super::{Share, STRIPS, THREADS};
use crate::arch;
use crate::layout::STEP_X_BYTES;
use crate::params::{mma_code_bytes, mma_stage_bytes, MmaParams};
use crate::tile::expand::{word_loads, Expand};
use crate::tile::shared::{Shared, XTile};

pub struct Loader<'a, E, const R: usize> {
    params: &'a MmaParams,
    share: Share,
    weights: PhantomData<E>,
}

impl<'a, E: Expand, const R: usize> Loader<'a, E, R> {
    const TOKENS: u32 = 2 * R as u32;
    const X_BYTES: u32 = Self::TOKENS * STEP_X_BYTES;

    #[inline(always)]
    pub fn new(params: &'a MmaParams, share: Share) -> Self {
        Loader { params, share, weights: PhantomData }
    }

    /// The addresses of this warp's x, and of its codes, in a stage. Its records follow the codes.
    #[inline(always)]
    pub fn stage(&self, index: u32) -> (XTile, Shared) {
        let MmaParams { record_bytes, k_shift, .. } = *self.params;
        let stage = Shared::at(index * mma_stage_bytes(E::FORMAT, record_bytes, Self::TOKENS, k_shift));
        let warp_bytes = mma_code_bytes(E::FORMAT) + record_bytes;
        (
            XTile::new(stage).skip_rows(self.share.turn * Self::TOKENS),
            stage + (Self::X_BYTES << k_shift) + self.share.warp * warp_bytes,
        )
    }

    #[inline(always)]
    pub unsafe fn load(&self, stage: u32, step: u32) {
        let (x, codes) = self.stage(stage);
        if self.share.has_rows {
            self.load_weights(codes, step);
        }
        self.load_x(x, step);
    }

    #[cfg_attr(target_os = "cuda", inline(always))]
    unsafe fn load_weights(&self, to: Shared, step: u32) {
        let packed = &self.params.problem.packed;
        let share = &self.share;
        let step_index = share.row_tile as u64 * packed.steps as u64 + step as u64;
        let from =
            packed.codes + step_index * E::FORMAT.step_bytes() as u64 + 16 * share.seat.thread() as u64;
        let loads = word_loads(E::FORMAT);
        for i in 0..STRIPS as u32 * loads {
            let offset = 16 * (32 * (i / loads) + 128 * (i % loads));
            arch::async_copy_16((to + 16 * (32 * i + share.seat.lane)).raw(), from + offset as u64, 16);
        }
        if E::METHOD.reads_records(E::FORMAT) {
            let group = (step * E::FORMAT.step_k()) >> packed.record.group_shift;
            let index = share.row_tile as u64 * packed.groups as u64 + group as u64;
            let from = packed.records + index * packed.record.bytes as u64;
            let mut offset = 16 * share.seat.lane;
            while offset < self.params.record_bytes {
                arch::async_copy_16(
                    (to + mma_code_bytes(E::FORMAT) + offset).raw(),
                    from + offset as u64,
                    16,
                );
                offset += 16 * 32;
            }
        }
    }

    /// Past M and K it writes zeros, and reads nothing.
    #[cfg_attr(target_os = "cuda", inline(always))]
    unsafe fn load_x(&self, to: XTile, step: u32) {
        let x = &self.params.problem.x;
        let share = &self.share;
        let k_shift = self.params.k_shift;
        let column_byte = step * STEP_X_BYTES + share.seat.lane % 8 * 16;
        let bytes = (x.columns * E::FORMAT.x.bytes()).saturating_sub(column_byte).min(16);
        let mut token = (32 * (share.warp >> k_shift) + share.seat.lane) / 8;
        while token < Self::TOKENS {
            let exists = token < share.place.tokens && bytes != 0;
            let from =
                if exists { x.at(share.place.token + token, 0) + column_byte as u64 } else { x.address };
            arch::async_copy_16(
                to.byte(token, column_byte % STEP_X_BYTES).raw(),
                from,
                if exists { bytes } else { 0 },
            );
            token += (THREADS / 8) >> k_shift;
        }
    }
}
