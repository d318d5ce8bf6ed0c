//! What the packer takes from e4m3 weights for 16-bit x.

use super::Fp8A16Weights;
use crate::Fp8Scales;
use crate::format::{Groups, Pack, RowCodes, RowScales};

impl Pack for Fp8A16Weights {
    fn record_groups(&self) -> &Groups {
        match self.scales() {
            Fp8Scales::Tensor(_) | Fp8Scales::Channel(_) => &Groups::PerChannel,
            Fp8Scales::Block(_) => self.matrix.record_groups(),
        }
    }

    fn flipped_bits(&self) -> u8 {
        0
    }

    fn row_codes(&self, row: usize) -> RowCodes<'_> {
        self.matrix.row_codes(row)
    }

    fn row_scales(&self, row: usize) -> RowScales<'_> {
        match self.matrix.row_scales(row) {
            channel @ RowScales { scales: [], .. } => channel,
            RowScales { scales, .. } => RowScales::groups(scales, &[]),
        }
    }
}
