//! The room in which the blocks of a balanced schedule hand over their sums, on any back end.

use std::hash::{BuildHasher, RandomState};
use std::sync::LazyLock;

use lowbit_kernels::params::{Handover, MOST_MULTIPLYING_WARPS, Split, WholeDivisor};

use super::task::Shape;

/// A layer has a balanced block for at most each this many of its row tiles' steps, so that a small one needs little room.
const LEAST_BLOCK_STEPS: u32 = 8;
/// The sums of a token in the largest block, which has four row tiles.
const TOKEN_SUMS_BYTES: u32 = 1 << 10;
/// The most sums of an SM's blocks, which are those of three row tiles by 176 tokens.
const MOST_SUMS_BYTES: u32 = 132 << 10;
const BLOCK_FLAG_BYTES: u32 = 8 * MOST_MULTIPLYING_WARPS;

/// The most blocks that take stints of these weights, where the card holds `resident` at once.
pub fn most_blocks(resident: u32, shape: &Shape) -> u32 {
    resident
        .min(shape.experts.saturating_mul(shape.row_tiles).saturating_mul(shape.steps) / LEAST_BLOCK_STEPS)
}

/// The sums of the largest block with up to this many tokens. It is the same for M and for M rounded.
pub fn most_sums_bytes(tokens: u32) -> u32 {
    tokens.next_power_of_two().saturating_mul(TOKEN_SUMS_BYTES).min(MOST_SUMS_BYTES)
}

/// The room that this many blocks need, each with these sums.
pub fn room(blocks: u32, sums_bytes: u32) -> u64 {
    if blocks < 2 || sums_bytes == 0 {
        0
    } else {
        u64::from(blocks) * u64::from(sums_bytes + BLOCK_FLAG_BYTES)
    }
}

/// Sets the split's stints, and its clusters, of which there are at most this many.
pub fn deal(split: &mut Split, shape: &Shape, [tiles, clusters, least_pairs]: [u32; 3]) {
    (split.clusters, split.tile_pairs) = (clusters, WholeDivisor::new(shape.steps / 2));
    split.deal(tiles, least_pairs);
    if split.whole_tiles == 0 {
        split.clusters = split.balanced_pairs.div_ceil(split.stint_pairs.value);
    }
}

/// The most clusters that hand their sums to one other.
pub fn most_givers(split: &Split) -> u32 {
    let tile_pairs = split.tile_pairs.value;
    match split.stint_pairs.value {
        0 => 0,
        stint if stint.is_multiple_of(tile_pairs) => 0,
        stint if tile_pairs.is_multiple_of(stint) => tile_pairs / stint - 1,
        stint => (tile_pairs - 1).div_ceil(stint),
    }
}

/// For a grid of this many blocks, in their [`room`].
pub fn handover(workspace: u64, blocks: u32) -> Handover {
    // A flag that has been taken is zero.
    static RAISED: LazyLock<u64> = LazyLock::new(|| RandomState::new().hash_one(0) | 1);
    Handover { flags: workspace, sums: workspace + u64::from(blocks * BLOCK_FLAG_BYTES), raised: *RAISED }
}
