//! What the kernels take: each row's block scales as bytes, relative to the largest that scales anything.

use lowbit_kernels::layout::{MX_TOP_EXPONENT, NV_TOP_EXPONENT, Record, TILE_ROWS};

use super::{Fp4Scales, Fp4Weights, MXFP4_BLOCK, NVFP4_BLOCK};
use crate::format::{Groups, Pack, RowCodes, RowScales};

const SIGN: u8 = 8;
const F32_BIAS: i32 = 127;
/// The top exponent of a row of zeros, and the least that leaves its channel a normal number.
const LEAST_TOP: i32 = f32::MIN_EXP;

impl Fp4Weights {
    /// The exponent of a block's scale, and the three bits that follow its leading one. `None` for a scale of zero.
    fn scale_parts(&self, at: usize) -> Option<(i32, u8)> {
        match &self.scales {
            Fp4Scales::Mx(bytes) => Some((i32::from(bytes[at]) - F32_BIAS, 0)),
            Fp4Scales::Nv { .. } => {
                let size = self.block_scale(at).abs().to_bits();
                (size != 0).then_some(((size >> 23) as i32 - F32_BIAS, (size >> 20) as u8 & 7))
            }
        }
    }

    /// The largest exponent of a row's scales. A block of zeros may have any scale, which must not push the others out of range.
    pub(super) fn top_exponent(&self, row: usize) -> Option<i32> {
        let blocks = self.codes.row(row).chunks(self.block_size() / 2).zip(row * self.blocks_in_row()..);
        let used = blocks.filter(|(codes, _)| codes.iter().any(|pair| pair & !(SIGN | SIGN << 4) != 0));
        used.filter_map(|(_, at)| self.scale_parts(at)).map(|(exponent, _)| exponent.max(LEAST_TOP)).max()
    }
}

impl Pack for Fp4Weights {
    fn record_groups(&self) -> &Groups {
        match self.scales {
            Fp4Scales::Mx(_) => &Groups::Size(2 * MXFP4_BLOCK),
            Fp4Scales::Nv { .. } => &Groups::Size(2 * NVFP4_BLOCK),
        }
    }

    fn flipped_bits(&self) -> u8 {
        0
    }

    fn row_codes(&self, row: usize) -> RowCodes<'_> {
        RowCodes::dense(self.codes.row(row))
    }

    /// A byte has neither a sign nor a zero, so the codes take those.
    fn adjust_codes(&self, row: usize, _: u32, codes: &mut [u8]) {
        for (codes, at) in codes.chunks_mut(self.block_size()).zip(row * self.blocks_in_row()..) {
            match self.block_scale(at) {
                0.0 => codes.fill(0),
                ..0.0 => codes.iter_mut().for_each(|code| *code ^= SIGN),
                _ => {}
            }
        }
    }

    /// The kernels make 2 of a code of 1 whose scale is the top power of two.
    fn row_scales(&self, row: usize) -> RowScales<'_> {
        let half_top = self.top_exponent(row).map_or(0.0, |top| 2f32.powi(top - 1));
        RowScales::channel(half_top * self.channel_scale(row))
    }

    fn write_records(&self, row: usize, place: u32, records: &mut [u8]) {
        let Some(top) = self.top_exponent(row) else { return };
        for block in 0..self.blocks_in_row() {
            let Some((exponent, fraction)) = self.scale_parts(row * self.blocks_in_row() + block) else {
                continue;
            };
            let below_top = (top - exponent).clamp(0, MX_TOP_EXPONENT.into()) as u8;
            let pair = block / 2 * TILE_ROWS as usize + Record::slot(place) as usize;
            records[2 * pair + block % 2] = match self.scales {
                Fp4Scales::Mx(_) => MX_TOP_EXPONENT - below_top,
                // e4m3's exponents span only 17.
                Fp4Scales::Nv { .. } => (NV_TOP_EXPONENT - below_top) << 3 | fraction,
            };
        }
    }
}
