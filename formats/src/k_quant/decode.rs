//! K-quants, decoded for the CPU back end.

use super::{K_SPAN, KQuantWeights};
use crate::format::{Decode, unpack};

impl KQuantWeights {
    /// The bits of one span's codes above their lowest four, a code to a byte.
    #[inline(always)]
    pub(super) fn high_bits(&self, row: usize, span: usize) -> [u8; K_SPAN] {
        let mut bits = [0; K_SPAN];
        if let Some(high) = &self.high {
            let columns = K_SPAN.min(self.shape()[1] - span * K_SPAN);
            unpack(2, &high.row(row)[span * K_SPAN / 4..], &mut bits[..columns]);
        }
        bits
    }
}

impl Decode for KQuantWeights {
    #[inline(always)]
    fn decode_row(&self, row: usize, scratch: &mut [u8], out: &mut [f32]) {
        self.low.unpack_row(row, scratch);
        let (k, size, zero_point) =
            (self.shape()[1], self.kind().sub_block() as usize, f32::from(self.zero_point()));
        for (span, (codes, out)) in scratch[..k].chunks_mut(K_SPAN).zip(out.chunks_mut(K_SPAN)).enumerate() {
            codes.iter_mut().zip(self.high_bits(row, span)).for_each(|(code, high)| *code |= high << 4);
            for (at, (codes, out)) in codes.chunks(size).zip(out.chunks_mut(size)).enumerate() {
                let [scale, addend] = self.scale_and_addend(row, span * K_SPAN + at * size);
                let weight = |code: u8| (f32::from(code) - zero_point) * scale + addend;
                out.iter_mut().zip(codes).for_each(|(out, &code)| *out = weight(code));
            }
        }
    }

    fn scale_after_sum(&self, _: usize) -> f32 {
        1.0
    }
}
