//! What the packer takes from K-quants.

use half::f16;
use lowbit_kernels::layout::TILE_ROWS;

use super::{K_SPAN, KQuantWeights, KScales};
use crate::format::{Groups, Pack, RowCodes, RowScales, WeightFormat, power_to_take_out};

/// A row's largest d or m is brought to between this and twice this. Then no weight passes 2^15.
const TOP_POWER: f32 = 4.0;

impl KQuantWeights {
    fn channel_scale(&self, row: usize) -> f32 {
        let units = self.spans(row).iter().flat_map(|span| [span.d, span.m]);
        power_to_take_out(units.fold(0.0, |largest, unit| unit.to_f32().abs().max(largest)), TOP_POWER)
    }
}

impl Pack for KQuantWeights {
    fn record_groups(&self) -> &Groups {
        &Groups::Size(K_SPAN)
    }

    fn flipped_bits(&self) -> u8 {
        0
    }

    fn row_codes(&self, row: usize) -> RowCodes<'_> {
        RowCodes::dense(self.low.row(row))
    }

    fn adjust_codes(&self, row: usize, place: u32, codes: &mut [u8]) {
        let kind = self.kind();
        for (span, codes) in codes.chunks_mut(K_SPAN).enumerate().filter(|_| self.high.is_some()) {
            for (code, high) in codes.iter_mut().zip(self.high_bits(row, span)) {
                *code = kind.cut(place, (*code | high << 4).into())[0] as u8;
            }
        }
    }

    fn row_scales(&self, row: usize) -> RowScales<'_> {
        RowScales::channel(self.channel_scale(row))
    }

    fn write_records(&self, row: usize, place: u32, records: &mut [u8]) {
        let (kind, format, factor) = (self.kind(), self.describe().format, self.channel_scale(row).recip());
        let places: [u32; K_SPAN] =
            std::array::from_fn(|column| kind.extra_bit(format, place, column as u32));
        let mut low = vec![0; self.shape()[1]];
        self.low.unpack_row(row, &mut low);
        let records = records.chunks_exact_mut((TILE_ROWS * kind.row_bytes()) as usize);
        for (span, (record, &KScales { d, m, multiples })) in records.zip(self.spans(row)).enumerate() {
            let units = [d, m].map(|unit| f16::from_f32(unit.to_f32() * factor).to_bits());
            kind.write_scales(record, place, units, multiples);
            if self.high.is_some() {
                for ((bit, high), low) in
                    places.iter().zip(self.high_bits(row, span)).zip(&low[span * K_SPAN..])
                {
                    record[*bit as usize / 8] |=
                        (kind.cut(place, (low | high << 4).into())[1] << (bit % 8)) as u8;
                }
            }
        }
    }
}
