//! Where a sparse step keeps the places of its values.

use super::{STEP_X_BYTES, TILE_ROWS};

/// A sparse step starts with this many bytes of kept values. Its metadata follows.
pub const SPARSE_KEPT_BYTES: u32 = TILE_ROWS * STEP_X_BYTES / 2;

/// The lowest bit, within a sparse step, of the nibble for the four columns from `column`. The nibble's low
/// two bits are the first kept place and its high two the second; padding is 4.
///
/// Each thread has one word for each of the step's two instructions.
#[inline(always)]
pub const fn sparse_metadata_bit(row: u32, column: u32) -> u32 {
    let thread = row / 16 * 32 + row % 8 * 4 + column % 64 / 32 * 2 + row % 16 / 8;
    8 * SPARSE_KEPT_BYTES + thread * 64 + column / 64 * 32 + column % 32 / 4 * 4
}
