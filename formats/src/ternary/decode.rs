//! Ternary weights, decoded for the CPU back end.

use super::{TernaryWeights, ZERO_CODE};
use crate::format::Decode;

impl Decode for TernaryWeights {
    #[inline(always)]
    fn decode_row(&self, row: usize, codes: &mut [u8], out: &mut [f32]) {
        self.codes.unpack_row(row, codes);
        for (out, &code) in out.iter_mut().zip(&*codes) {
            *out = f32::from(code) - f32::from(ZERO_CODE);
        }
    }

    fn scale_after_sum(&self, row: usize) -> f32 {
        self.scales[row]
    }
}
