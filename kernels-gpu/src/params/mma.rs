//! The parameters and tile constants of the products for cards without wgmma.

use super::Problem;
use crate::layout::{Format, Record, STEP_X_BYTES, TILE_ROWS};

/// The warps of a block.
pub const MMA_WARPS: u32 = 8;

/// The rows that one warp multiplies.
pub const MMA_WARP_ROWS: u32 = 32;

/// The stages of the ring. Three of whole weights would not fit the smallest cards.
#[inline(always)]
pub const fn mma_stages(format: Format) -> u32 {
    3 - format.is_as_wide_as_x() as u32
}

/// The parameters of the `mma` products. The grid has a block for each tile, with tokens varying fastest.
///
/// There is no routing table, so a layer of experts cannot be described to them.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct MmaParams {
    /// What to compute.
    pub problem: Problem,
    /// The base-2 logarithm of the warps that share rows and take turns along K. The rest differ in rows.
    pub k_shift: u32,
    /// The tiles along M.
    pub token_tiles: u32,
    /// [`mma_record_bytes`].
    pub record_bytes: u32,
}

/// The bytes of one warp's codes for one step.
#[inline(always)]
pub const fn mma_code_bytes(format: Format) -> u32 {
    format.step_bytes() * MMA_WARP_ROWS / TILE_ROWS
}

/// The bytes of the records for one step.
pub const fn mma_record_bytes(format: Format, record: &Record) -> u32 {
    record.groups(format.step_k()) * record.bytes()
}

/// A stage holds a step of x for each turn, then each warp's codes and records.
#[inline(always)]
pub const fn mma_stage_bytes(format: Format, record_bytes: u32, tokens: u32, k_shift: u32) -> u32 {
    ((tokens * STEP_X_BYTES) << k_shift) + MMA_WARPS * (mma_code_bytes(format) + record_bytes)
}

/// A block's shared memory. The ring's space is used again to add up the turns' sums.
pub const fn mma_shared_bytes(format: Format, record: &Record, tokens: u32, k_shift: u32) -> u32 {
    let ring =
        mma_stages(format) * mma_stage_bytes(format, mma_record_bytes(format, record), tokens, k_shift);
    let sums = if k_shift == 0 { 0 } else { MMA_WARPS * MMA_WARP_ROWS * tokens * 4 };
    if ring > sums {
        ring
    } else {
        sums
    }
}
