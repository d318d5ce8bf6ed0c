//! What every product is told, whichever way it divides the work.

use super::{Matrix, Output, Scales};
use crate::layout::Record;

/// The most blocks in a product's grid.
pub const MOST_BLOCKS: u32 = 1 << 28;

/// A [`Record`] worked out for the inner loops, which then read each number straight from the parameters.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct RecordForm {
    /// The size of a record.
    pub bytes: u32,
    /// Where the addends start, or 0 for none.
    pub addends: u32,
    /// Where the zero points start, or 0 for none.
    pub zero_points: u32,
    /// The bytes of a scale or an addend.
    pub float_bytes: u32,
    /// The base-2 logarithm of the group size.
    pub group_shift: u32,
}

impl From<Record> for RecordForm {
    fn from(record: Record) -> Self {
        RecordForm {
            bytes: record.bytes(),
            addends: if record.has_addends { record.addends_offset() } else { 0 },
            zero_points: if record.has_zero_points { record.zero_points_offset() } else { 0 },
            float_bytes: record.float_bytes,
            group_shift: record.group_shift,
        }
    }
}

/// A layer's packed arrays, as `layout` describes them.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Packed {
    /// The codes.
    pub codes: u64,
    /// The records.
    pub records: u64,
    /// The channels.
    pub channels: u64,
    /// The row tiles of one expert.
    pub row_tiles: u32,
    /// The steps of one row tile.
    pub steps: u32,
    /// The bytes from one row tile's codes to the next one's.
    pub tile_bytes: u32,
    /// The records of one row tile.
    pub groups: u32,
    /// Their form.
    pub record: RecordForm,
}

/// RMSNorm: `x[m, j]` counts as `x[m, j] * factors[j] * rsqrt(inverse_k * sum(x[m, :]^2) + epsilon)`, or as zero where
/// the root's argument is under f32's least normal number.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Norm {
    /// An f32 for each packed column, padded with zeros to whole steps, or 0 for no norm. It never changes.
    ///
    /// Where the product takes 16-bit x, the factors include any `act_scale`, and a power of two that keeps every
    /// normalised value within f16. The epilogue's alpha undoes that.
    pub factors: u64,
    /// What is added to the mean of the squares.
    pub epsilon: f32,
    /// One over the layer's logical K.
    pub inverse_k: f32,
}

/// Everything about a product but its division into blocks.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Problem {
    /// The weights.
    pub packed: Packed,
    /// x, aligned to 16 bytes. If it has 16 bits and the format takes bytes, the kernel quantises it.
    pub x: Matrix,
    /// x's scales, of whatever kind, if the kernel is block-scaled. The epilogue then has none.
    pub block_scales: Scales,
    /// The rows of x.
    pub m: u32,
    /// The epilogue.
    pub output: Output,
    /// The norm that the kernel has to apply to x. There is none after a prologue.
    pub norm: Norm,
}
