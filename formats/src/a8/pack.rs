//! Which W8A8 and W4A8 weights have a kernel, and what the packer takes from them.

use lowbit_kernels::catalog::formats;
use lowbit_kernels::layout::Record;

use super::{A8Input, A8Weights};
use crate::format::{Groups, Int8Scaling, Pack, RowCodes, RowScales};

/// With more columns, a sum of weights times `q - z` could pass an i32.
const MOST_INT8_COLUMNS: usize = 1 << 16;

impl A8Weights {
    /// What keeps these weights from a kernel, if anything.
    pub(super) fn obstacle(&self) -> Option<&'static str> {
        let integers = &self.integers;
        let splits_a_step =
            matches!(integers.groups, Groups::Size(size) if size % formats::W4A8.step_k() as usize != 0);
        Some(match (integers.bits(), self.input) {
            _ if integers.zeros.is_some() => "they have floating-point zeros",
            (4, A8Input::E4m3(_)) if splits_a_step => "their group size is no multiple of 128",
            (4, A8Input::E4m3(_)) => return None,
            (4, A8Input::Int8(_)) => "4-bit codes need e4m3 x",
            (_, A8Input::E4m3(_)) => "8-bit codes need int8 x",
            (_, A8Input::Int8(Int8Scaling::AsymmetricToken)) => "each token has a zero point of its own",
            _ if integers.groups != Groups::PerChannel => "they have a scale for each group",
            _ if integers.zero_points.is_some() => "they have zero points",
            _ if self.shape()[1] > MOST_INT8_COLUMNS => "their K is over 65536",
            (_, A8Input::Int8(Int8Scaling::Token | Int8Scaling::Static { .. })) => return None,
        })
    }
}

impl Pack for A8Weights {
    fn record_groups(&self) -> &Groups {
        self.integers.record_groups()
    }

    /// Flipping the offset's bit turns a byte into two's complement. 4-bit codes stay unsigned.
    fn flipped_bits(&self) -> u8 {
        if self.integers.bits() == 8 { self.integers.middle_code() } else { 0 }
    }

    fn row_codes(&self, row: usize) -> RowCodes<'_> {
        self.integers.row_codes(row)
    }

    fn row_scales(&self, row: usize) -> RowScales<'_> {
        self.integers.row_scales(row)
    }

    /// Only an x with a zero point calls for it.
    fn write_records(&self, row: usize, place: u32, records: &mut [u8]) {
        let A8Input::Int8(scaling) = self.input else { return };
        let sum: i32 = self.integers.codes.row(row).iter().map(|&code| i32::from(code) - 128).sum();
        let offset = -sum * i32::from(scaling.fixed_zero_point());
        records.as_chunks_mut().0[Record::slot(place) as usize] = offset.to_le_bytes();
    }
}
