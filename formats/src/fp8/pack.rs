//! What the packer takes from FP8 weights.

use super::{Fp8Scales, Fp8Weights};
use crate::format::{FP8_BLOCK, Groups, Pack, RowCodes, RowScales};

impl Pack for Fp8Weights {
    fn record_groups(&self) -> &Groups {
        &Groups::Size(FP8_BLOCK)
    }

    fn flipped_bits(&self) -> u8 {
        0
    }

    fn row_codes(&self, row: usize) -> RowCodes<'_> {
        RowCodes::dense(bytemuck::cast_slice(self.row(row)))
    }

    fn row_scales(&self, row: usize) -> RowScales<'_> {
        match &self.scales {
            Fp8Scales::Tensor(_) | Fp8Scales::Channel(_) => RowScales::channel(self.scale(row, 0)),
            Fp8Scales::Block(scales) => {
                let blocks = self.shape[1].div_ceil(FP8_BLOCK);
                RowScales::blocks(&scales[row * blocks..][..blocks])
            }
        }
    }
}
