//! The parameters of the prologue, which gets x ready for a product.

use super::{Matrix, Norm, Scales};

/// The elements that a thread takes at a time, which are one 16-byte load of 16-bit x.
pub const VECTOR: u32 = 8;

/// The threads of a block that quantises.
pub const QUANTIZE_THREADS: u32 = 256;

/// The columns that such a block takes at a time: two vectors for each thread.
pub const QUANTIZE_COLUMNS: u32 = 2 * VECTOR * QUANTIZE_THREADS;

/// The longest row that the kernel for a few rows holds in its registers.
pub const FEW_ROWS_COLUMNS: u32 = 8 * QUANTIZE_COLUMNS;

/// The threads of a block that only copies. Gathering is bound by each SM's L1, so it is spread over more SMs.
pub const COPY_THREADS: u32 = 128;

/// The threads of a block that gathers through shared memory.
pub const STAGED_THREADS: u32 = 256;

/// The dynamic shared memory of a block.
pub const PROLOGUE_SHARED_BYTES: u32 = QUANTIZE_THREADS / 32 * 4;

/// That of a block that normalises: two words for each warp, for each of two rows.
pub const NORMED_SHARED_BYTES: u32 = 2 * QUANTIZE_THREADS / 32 * 8;

/// The columns that share a scale in block quantisation.
pub const SCALE_BLOCK: u32 = 128;

/// Weights that are packed for 16-bit x meet 8-bit x in another order, within runs of this many columns.
pub const INTERLEAVED_COLUMNS: u32 = 2 * VECTOR;

/// In a gather table, a column that is zero.
pub const ZERO_COLUMN: u32 = u32::MAX;

/// Where the scale of quantised activations comes from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(u32)]
pub enum ScaleSource {
    /// Each token's largest magnitude, or [`PrologueParams::cap`] if that is smaller.
    #[default]
    Token,
    /// The largest magnitude in each [`SCALE_BLOCK`] columns of each token.
    Block,
    /// The one scale in memory, which the `tensor_scale` kernel has found.
    Stored,
    /// [`PrologueParams::fixed_scale`].
    Fixed,
}

/// `to[m, j] = quantize(from[m, columns[j]] * factors[j])`, where each of the three parts may be left out.
///
/// A row is cut into stretches, and the blocks of one stretch take its rows in turn. Every block must have a row.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct PrologueParams {
    /// x, at any alignment that its type allows. Bytes can only be copied or gathered.
    pub from: Matrix,
    /// The result, at any alignment that its type allows.
    pub to: Matrix,
    /// The u32 column of x for each column of the result, padded to whole vectors, or 0 for the same column.
    pub columns: u64,
    /// The f32 factor for each column of the result, padded likewise, or 0 for none. Products round to x's type.
    pub factors: u64,
    /// Where a quantiser's scales go.
    pub scales: Scales,
    /// The rows. With none, `tensor_scale` resets the scale for a second launch to raise.
    pub m: u32,
    /// The stretches of a row. There is one where a token's scale needs the whole row.
    pub stretches: u32,
    /// The columns of a stretch: a vector for each thread in a copy, and a multiple of [`QUANTIZE_COLUMNS`] if not.
    pub stretch_columns: u32,
    /// Where the scale comes from.
    pub source: ScaleSource,
    /// The scale, if it is fixed.
    pub fixed_scale: f32,
    /// The most that a token's largest magnitude counts as.
    pub cap: f32,
    /// The code of zero, for the quantiser that has one.
    pub zero_point: f32,
    /// 1 where the two halves of each [`INTERLEAVED_COLUMNS`] e4m3 codes alternate in the result, which then has whole such runs.
    pub interleaves: u32,
}

/// The prologue of a layer with a norm. Blocks of [`QUANTIZE_THREADS`] take whole rows in turn, and each must have one.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct NormedParams {
    /// Its factors and stretches are not used. x has 16 bits, and a gather takes each of its columns once. The rows of
    /// the result are aligned to 16 bytes, and have room for whole vectors.
    pub rows: PrologueParams,
    /// The norm.
    pub norm: Norm,
}
