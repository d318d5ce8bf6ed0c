//! FP8 weights, decoded for the CPU back end.

use super::{Fp8Scales, Fp8Weights};
use crate::format::{Decode, FP8_BLOCK};

impl Decode for Fp8Weights {
    #[inline(always)]
    fn decode_row(&self, row: usize, _: &mut [u8], out: &mut [f32]) {
        for (out, value) in out.iter_mut().zip(self.row(row)) {
            *out = value.finite_to_f32();
        }
        if self.scales.are_by_block() {
            for (block, out) in out[..self.shape[1]].chunks_mut(FP8_BLOCK).enumerate() {
                let scale = self.scale(row, block);
                out.iter_mut().for_each(|out| *out *= scale);
            }
        }
    }

    fn scale_after_sum(&self, row: usize) -> f32 {
        match self.scales {
            Fp8Scales::Tensor(_) | Fp8Scales::Channel(_) => self.scale(row, 0),
            Fp8Scales::Block(_) => 1.0,
        }
    }
}
