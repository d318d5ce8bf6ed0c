//! What the packer takes from sparse weights.

use super::SparseWeights;
use crate::format::{Groups, Pack, RowCodes, RowScales};

impl Pack for SparseWeights {
    fn record_groups(&self) -> &Groups {
        &Groups::PerChannel
    }

    fn flipped_bits(&self) -> u8 {
        0
    }

    fn row_codes(&self, row: usize) -> RowCodes<'_> {
        RowCodes { codes: bytemuck::cast_slice(self.kept_row(row)), places: self.positions.row(row) }
    }

    fn row_scales(&self, row: usize) -> RowScales<'_> {
        RowScales::channel(self.scales[row])
    }
}
