//! Plain weights, decoded for the CPU back end.

use super::PlainWeights;
use crate::format::Decode;

impl Decode for PlainWeights {
    #[inline(always)]
    fn decode_row(&self, row: usize, _: &mut [u8], out: &mut [f32]) {
        self.read_row(row, &mut out[..self.shape[1]]);
    }

    fn scale_after_sum(&self, _: usize) -> f32 {
        1.0
    }
}
