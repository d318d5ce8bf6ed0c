//! What the packer takes from ternary weights.

use super::{TernaryWeights, ZERO_CODE};
use crate::format::{Groups, Pack, RowCodes, RowScales};

impl Pack for TernaryWeights {
    fn record_groups(&self) -> &Groups {
        &Groups::PerChannel
    }

    /// Flipping the offset's bit turns a code into two's complement.
    fn flipped_bits(&self) -> u8 {
        ZERO_CODE
    }

    fn row_codes(&self, row: usize) -> RowCodes<'_> {
        RowCodes::dense(self.codes.row(row))
    }

    fn row_scales(&self, row: usize) -> RowScales<'_> {
        RowScales::channel(self.scales[row])
    }
}
