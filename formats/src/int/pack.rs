//! What the packer takes from int4 and int8 weights.

use super::IntWeights;
use crate::format::{Groups, Pack, RowCodes, RowScales};

impl Pack for IntWeights {
    fn record_groups(&self) -> &Groups {
        &self.groups
    }

    fn flipped_bits(&self) -> u8 {
        0
    }

    fn row_codes(&self, row: usize) -> RowCodes<'_> {
        RowCodes::dense(self.codes.row(row))
    }

    fn row_scales(&self, row: usize) -> RowScales<'_> {
        let groups = row * self.group_count()..(row + 1) * self.group_count();
        let scales = &self.scales[groups.clone()];
        let addends = self.zeros().map_or(&[][..], |zeros| &zeros[groups.clone()]);
        let zero_points = self.zero_points().map_or(&[][..], |points| &points[groups]);
        if self.groups == Groups::PerChannel && addends.is_empty() {
            RowScales { zero_points, ..RowScales::channel(scales[0]) }
        } else {
            RowScales { zero_points, ..RowScales::groups(scales, addends) }
        }
    }
}
