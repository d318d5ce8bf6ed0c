//! What a format hands to the packer, which finds each part's place from the format's `Coding` and `Scaling`.

use super::Groups;
use crate::number::absmax;

/// A row's largest scale or addend is brought to between 2^6 and 2^7.
const TOP_POWER: f32 = 64.0;

/// Weights that a kernel takes.
pub(crate) trait Pack: Sync {
    /// The columns that share each entry of a [`RowScales`].
    fn record_groups(&self) -> &Groups;

    /// The bits in which a kernel's codes differ from the stored ones, for weights in fragment order.
    fn flipped_bits(&self) -> u8;

    fn row_codes(&self, row: usize) -> RowCodes<'_>;

    /// Changes a row's codes, which have a byte each or more, before they are packed in fragment order at this place in
    /// a row tile.
    fn adjust_codes(&self, _row: usize, _place: u32, _codes: &mut [u8]) {}

    fn row_scales(&self, row: usize) -> RowScales<'_>;

    /// For records that are not made of a [`RowScales`]: writes the part of a row, which has this place in its row tile, into
    /// all of that tile's records. They start as zeros.
    fn write_records(&self, _row: usize, _place: u32, _records: &mut [u8]) {}
}

/// The channel's scale that leaves a row's largest value from `top`, a power of two, up to twice that.
pub(crate) fn power_to_take_out(largest: f32, top: f32) -> f32 {
    let power = f32::from_bits(largest.to_bits() & f32::INFINITY.to_bits());
    if largest == 0.0 { 1.0 } else { (power / top).max(f32::MIN_POSITIVE) }
}

/// One row as it is stored. Each byte fills from its lowest bit.
#[derive(Clone, Copy)]
pub(crate) struct RowCodes<'a> {
    /// The weights, or in a sparse row the kept ones.
    pub codes: &'a [u8],
    /// In a sparse row, a nibble of kept places for every four columns.
    pub places: &'a [u8],
}

impl<'a> RowCodes<'a> {
    pub fn dense(codes: &'a [u8]) -> Self {
        Self { codes, places: &[] }
    }
}

/// One row's scales, divided between its channel and its records.
#[derive(Clone, Copy)]
pub(crate) struct RowScales<'a> {
    pub channel_scale: f32,
    /// One for each logical group. Where one of these is empty, the records need none of it.
    pub scales: &'a [f32],
    pub addends: &'a [f32],
    pub zero_points: &'a [u8],
    /// The power of two that takes `channel_scale` out of `scales` and `addends`.
    pub factor: f32,
}

impl<'a> RowScales<'a> {
    /// One scale, which applies after the sum.
    pub fn channel(channel_scale: f32) -> Self {
        Self { channel_scale, scales: &[], addends: &[], zero_points: &[], factor: 1.0 }
    }

    /// Scales that a kernel applies to sums, in f32.
    pub fn blocks(scales: &'a [f32]) -> Self {
        Self { scales, ..Self::channel(1.0) }
    }

    /// Scales and addends that a kernel applies to 16-bit weights. The channel takes a power of two out of
    /// them, so that no weight overflows f16.
    pub fn groups(scales: &'a [f32], addends: &'a [f32]) -> Self {
        let channel_scale = power_to_take_out(absmax(scales).max(absmax(addends)), TOP_POWER);
        Self { scales, addends, factor: channel_scale.recip(), ..Self::channel(channel_scale) }
    }
}
