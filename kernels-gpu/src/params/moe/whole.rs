//! The parameters and constants of the kernel that takes a visit through its whole expert.

use super::product::ExpertParams;
use crate::layout::TILE_ROWS;
use crate::params::SCALE_BLOCK;

/// The inner channels of a *slice*, which are one block of scales.
pub const SLICE_CHANNELS: u32 = SCALE_BLOCK;

/// The base-2 logarithm of a slice's row tiles of gate and up.
pub const SLICE_ROW_SHIFT: u32 = (2 * SLICE_CHANNELS / TILE_ROWS).trailing_zeros();

/// The bytes of one warp's sums for one token.
pub const WARP_TOKEN_BYTES: u32 = 4 * TILE_ROWS;

/// A cluster takes one slice of one visit. Its blocks divide K of gate and up, and then the rows of down.
///
/// The two products have the same ring and the same warps. Down's do not take turns.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct WholeParams {
    /// Each item is a slice. Of y, only the shape counts.
    pub gate_up: ExpertParams,
    /// Of x, only the type counts. y is f32, and each slice has a row for each visit.
    pub down: ExpertParams,
    /// The slices of an expert.
    pub slices: u32,
    /// The blocks of a cluster, of which each has at least one round of gate and up.
    pub cluster: u32,
    /// In shared memory: [`WARP_TOKEN_BYTES`] for each multiplying warp of the cluster.
    pub inbox: u32,
    /// Then the slice's 16-bit inner values.
    pub inner: u32,
    /// And the inbox's mbarrier.
    pub inbox_barrier: u32,
}
