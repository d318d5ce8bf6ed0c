//! What the packer takes from 16-bit weights.

use half::bf16;

use super::{PlainValues, PlainWeights};
use crate::format::{Groups, Pack, RowCodes, RowScales, power_to_take_out};

/// A bf16 row's largest weight is brought to between this and twice this, so that f16 x can have the row in its own type.
const TOP_POWER: f32 = 16384.0;

impl PlainWeights {
    fn channel_scale(&self, row: usize) -> f32 {
        let PlainValues::Bf16(values) = &self.values else { return 1.0 };
        // Magnitudes order as their bits do.
        let magnitudes =
            values[row * self.shape[1]..][..self.shape[1]].iter().map(|value| value.to_bits() & 0x7fff);
        let finite = magnitudes.map(|bits| if bits < bf16::INFINITY.to_bits() { bits } else { 0 });
        power_to_take_out(bf16::from_bits(finite.max().unwrap_or(0)).to_f32(), TOP_POWER)
    }
}

impl Pack for PlainWeights {
    fn record_groups(&self) -> &Groups {
        &Groups::PerChannel
    }

    fn flipped_bits(&self) -> u8 {
        0
    }

    fn row_codes(&self, row: usize) -> RowCodes<'_> {
        let bytes = self.shape[1] * self.values.dtype().size();
        RowCodes::dense(&self.values.as_bytes()[row * bytes..][..bytes])
    }

    /// A power of two changes only the exponent, so the product's upper half is all of it.
    fn adjust_codes(&self, row: usize, _: u32, codes: &mut [u8]) {
        let factor = self.channel_scale(row).recip();
        for weight in codes.as_chunks_mut().0.iter_mut().filter(|_| factor != 1.0) {
            let scaled = f32::from_bits(u32::from(u16::from_le_bytes(*weight)) << 16) * factor;
            *weight = ((scaled.to_bits() >> 16) as u16).to_le_bytes();
        }
    }

    fn row_scales(&self, row: usize) -> RowScales<'_> {
        RowScales::channel(self.channel_scale(row))
    }
}
