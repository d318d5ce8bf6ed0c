//! The scales and zeros of one group of one row tile.

use super::TILE_ROWS;

/// The form of a layer's records. A weight is `((code - zero point) * scale + addend) * Channel::scale`.
///
/// A record is 64 scales, then 64 addends if there are any, then 64 one-byte zero points if there are any.
/// Within each, rows r and r + 8 are neighbours, because one thread uses both.
///
/// - Weight-only layers always have records, one for each group and enough of them to cover the padded K.
///   Per-channel layers have one, with a scale of 1 unless there are addends.
/// - Scales and addends are f16 when that loses nothing, once each row is divided by a power of two that
///   `Channel::scale` gives back. That power brings the row's largest scale or addend between 64 and 128, so no
///   weight overflows f16. Otherwise they are f32, divided likewise.
/// - In an FP4 layer, a scale's two bytes are those of two blocks, relative to the row's largest.
/// - In a K-quant layer, a scale stands for [all that a row has](super::KQuant).
/// - FP8 layers with block scales have a record of f32 scales for each step.
/// - A W8A8 layer whose x has a zero point has one record of i32: each row's sum, times minus that. Other layers have none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[repr(C)]
pub struct Record {
    /// The bytes of a scale or an addend: 2 for f16, 4 for f32, more in a K-quant, or 0 where the layer has no records.
    pub float_bytes: u32,
    /// The base-2 logarithm of the group size, or [`Record::PER_CHANNEL`].
    pub group_shift: u32,
    /// Whether there are addends.
    pub has_addends: bool,
    /// Whether there are zero points. Without them, every zero point is half the codes' range.
    pub has_zero_points: bool,
    /// Whether every scale and addend is exact in bf16 too.
    pub exact_in_bf16: bool,
    /// Whether, in every pair of row tiles, each row has the scales of row 0 or row 8, in alternate runs of eight.
    pub uniform_scales: bool,
}

impl Record {
    /// A group shift that puts all of K in group 0.
    pub const PER_CHANNEL: u32 = 31;

    /// A row's place among the 64 scales, addends or zero points.
    #[inline(always)]
    pub const fn slot(row: u32) -> u32 {
        row / 16 * 16 + row % 8 * 2 + row % 16 / 8
    }

    /// The records of one row tile, whose K is padded to `padded_k`.
    #[inline(always)]
    pub const fn groups(&self, padded_k: u32) -> u32 {
        ((padded_k - 1) >> self.group_shift) + 1
    }

    /// Where the addends start.
    #[inline(always)]
    pub const fn addends_offset(&self) -> u32 {
        TILE_ROWS * self.float_bytes
    }

    /// Where the zero points start.
    #[inline(always)]
    pub const fn zero_points_offset(&self) -> u32 {
        self.addends_offset() << self.has_addends as u32
    }

    /// The size of a record.
    #[inline(always)]
    pub const fn bytes(&self) -> u32 {
        self.zero_points_offset() + TILE_ROWS * self.has_zero_points as u32
    }
}
