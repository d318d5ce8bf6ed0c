//! The parameters of the row kernels that come before and after the experts' products.

use super::visits::{Slots, Visits};
use crate::params::{Matrix, Norm, ScaleSource, Scales, VECTOR};

/// The most threads of a block that readies rows.
pub const READY_THREADS: u32 = 256;

/// The dynamic shared memory of that block: two words for each warp.
pub const READY_SHARED_BYTES: u32 = 8 * READY_THREADS / 32;

/// The threads of a block that adds up outputs. Each takes one vector.
pub const COMBINE_THREADS: u32 = 128;

/// Those of a block that adds up slices.
pub const SLICE_COMBINE_THREADS: u32 = 256;

/// The dynamic shared memory of that block: a vector of f32 for each thread.
pub const SLICE_COMBINE_SHARED_BYTES: u32 = 4 * VECTOR * SLICE_COMBINE_THREADS;

/// Gives each visit its row as its expert's product takes it: normalised, gathered, scaled and quantised, where any of
/// those may be left out. Blocks take visits in turn.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct ReadyParams {
    /// The visits.
    pub visits: Visits,
    /// The experts whose visits it serves. The three tables below have an entry for each, and never change.
    pub slots: Slots,
    /// 16-bit numbers, at any alignment that their type allows.
    pub from: Matrix,
    /// The result. Its rows are aligned to 16 bytes, and have room for whole vectors.
    pub to: Matrix,
    /// Where a quantiser's scales go, by row.
    pub scales: Scales,
    /// The norm, if any. Its factors are its gains alone, by x's own columns.
    pub norm: Norm,
    /// The u32 column of `from` for each column of the result, padded to whole vectors, or 0 for the same column.
    pub columns: u64,
    /// The f32 factor for each column of the result, padded likewise, or 0 for none.
    pub factors: u64,
    /// A quantiser's f32 scale if that is fixed, and otherwise the most that a row's largest magnitude counts as.
    pub limits: u64,
    /// Multiplies a norm's root: a power of two that keeps every value within f16.
    pub headroom: f32,
    /// 1 where `from` has a row for each token, and 0 where it has one for each visit.
    pub is_by_token: u32,
    /// Where the scale comes from. It is never [`ScaleSource::Stored`].
    pub scaling: ScaleSource,
    /// The threads of a block, which are whole warps.
    pub threads: u32,
}

/// A matrix of f16, bf16 or f32, at any alignment that its type allows.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Reals {
    /// The matrix. Its type counts only if it has 16 bits.
    pub matrix: Matrix,
    /// 1 for f32.
    pub is_f32: u32,
}

/// `y[m] = sum_i weight_i * outputs[row_i] + beta * c[m]`, in the order of the token's ids, then the shared expert.
/// The grid has a block for each stretch of each token.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct CombineParams {
    /// The visits.
    pub visits: Visits,
    /// The f32 `[M, top_k]` weights.
    pub weights: u64,
    /// Each token's f32 weight of the shared expert, or 0 where that is 1.
    pub shared_weights: u64,
    /// A u32 that is set to 1 if an id is out of range.
    pub status: u64,
    /// The experts' outputs, with rows that are aligned to 16 bytes and have room for whole vectors. They have 16 bits,
    /// or else are slices of f32, each with a row for each visit.
    pub outputs: Matrix,
    /// The slices of each output.
    pub slices: u32,
    /// The base-2 logarithm of the sets of a block's warps, which take turns at a token's slices.
    pub turn_shift: u32,
    /// The result.
    pub y: Reals,
    /// The addend, if any. It may be y itself.
    pub c: Reals,
    /// Its factor.
    pub beta: f32,
    /// The stretches of a row, each a vector for every thread of a turn.
    pub stretches: u32,
}
