//! 4-bit floats, decoded for the CPU back end.

use super::Fp4Weights;
use crate::format::Decode;
use crate::number::e2m1_to_f32;

impl Decode for Fp4Weights {
    #[inline(always)]
    fn decode_row(&self, row: usize, scratch: &mut [u8], out: &mut [f32]) {
        self.codes.unpack_row(row, scratch);
        let (size, first) = (self.block_size(), row * self.blocks_in_row());
        for (block, (out, codes)) in out.chunks_mut(size).zip(scratch.chunks(size)).enumerate() {
            let scale = self.block_scale(first + block);
            out.iter_mut().zip(codes).for_each(|(out, &code)| *out = e2m1_to_f32(code) * scale);
        }
    }

    fn scale_after_sum(&self, row: usize) -> f32 {
        self.channel_scale(row)
    }
}
