//! Plain weights as numbers.

use super::{PlainValues, PlainWeights};
use crate::format::Decode;

impl Decode for PlainWeights {
    fn value(&self, row: usize, column: usize) -> f64 {
        let at = row * self.shape[1] + column;
        match &self.values {
            PlainValues::F16(values) => values[at].into(),
            PlainValues::Bf16(values) => values[at].into(),
            PlainValues::F32(values) => values[at].into(),
        }
    }

    #[inline(always)]
    fn decode_row(&self, row: usize, _: &mut [u8], out: &mut [f32]) {
        self.read_row(row, &mut out[..self.shape[1]]);
    }

    fn scale_after_sum(&self, _: usize) -> f32 {
        1.0
    }
}
