//! Sparse weights, decoded for the CPU back end.

use super::SparseWeights;
use crate::format::Decode;

impl Decode for SparseWeights {
    #[inline(always)]
    fn decode_row(&self, row: usize, positions: &mut [u8], out: &mut [f32]) {
        self.positions.unpack_row(row, positions);
        // The kept values convert as whole vectors into the first half, and then move out to their places.
        let kept = self.kept_row(row);
        for (out, value) in out.iter_mut().zip(kept) {
            *out = value.finite_to_f32();
        }
        for (group, &positions) in positions[..kept.len() / 2].iter().enumerate().rev() {
            let (first, second) = (out[2 * group], out[2 * group + 1]);
            let four = &mut out[4 * group..][..4];
            four.fill(0.0);
            four[usize::from(positions & 3)] = first;
            four[usize::from(positions >> 2 & 3)] = second;
        }
    }

    fn scale_after_sum(&self, row: usize) -> f32 {
        self.scales[row]
    }
}
