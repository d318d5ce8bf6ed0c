//! Deals out the steps of a product's last tiles in equal stints, and finds the room in which blocks hand over their sums.

use std::hash::{BuildHasher, RandomState};
use std::sync::LazyLock;

use lowbit_kernels::params::{
    Handover, MOST_GIVERS, MOST_MULTIPLYING_WARPS, RESIDENT_TOKENS, Split, WholeDivisor,
};

use crate::backend::machine::Machine;
use crate::backend::task::{Shape, Task};

/// A layer has a balanced block for at most each this many of its row tiles' steps, so that a small one needs little room.
const LEAST_BLOCK_STEPS: u32 = 8;
/// The sums of a token in the largest block, which has four row tiles.
const TOKEN_SUMS_BYTES: u32 = 1 << 10;
/// No block has more sums than half of an SM's registers.
const MOST_SUMS_BYTES: u32 = 128 << 10;
const BLOCK_FLAG_BYTES: u32 = 8 * MOST_MULTIPLYING_WARPS;

fn most_blocks(machine: &Machine, shape: &Shape) -> u32 {
    machine.sm_count().min(shape.row_tiles.saturating_mul(shape.steps) / LEAST_BLOCK_STEPS)
}

/// It is the same for M and for M rounded.
fn most_sums_bytes(m: u32) -> u32 {
    if m > RESIDENT_TOKENS {
        m.next_power_of_two().saturating_mul(TOKEN_SUMS_BYTES).min(MOST_SUMS_BYTES)
    } else {
        0
    }
}

/// The workspace that is enough for any balanced launch of up to `max_m` tokens.
pub fn workspace_bytes(machine: &Machine, shape: &Shape, max_m: u32) -> u64 {
    match (most_blocks(machine, shape), most_sums_bytes(max_m)) {
        (0 | 1, _) | (_, 0) => 0,
        (blocks, sums_bytes) => u64::from(blocks) * u64::from(sums_bytes + BLOCK_FLAG_BYTES),
    }
}

/// Whether clusters of this many blocks, each with this many bytes of sums, can take stints.
pub fn is_possible(task: &Task, sums_bytes: u32, cluster: u32) -> bool {
    !task.request.routed
        && sums_bytes <= most_sums_bytes(task.request.m)
        && most_blocks(&task.machine, &task.shape) >= 2 * cluster
}

/// Sets the split's clusters and stints. All but the last whole wave is taken whole, so where there is one, no tile has more
/// than two pieces, and the first is done long before the second.
pub fn deal(task: &Task, tiles: u32, split: &mut Split) {
    let room = task.machine.clusters(split.cluster());
    let clusters = room.min(most_blocks(&task.machine, &task.shape) / split.cluster());
    let tile_pairs = task.shape.steps / 2;
    split.whole_tiles = (tiles / clusters).saturating_sub(1) * clusters;
    split.balanced_pairs = (tiles - split.whole_tiles) * tile_pairs;
    let stint_pairs = split.balanced_pairs.div_ceil(clusters).max(tile_pairs.div_ceil(MOST_GIVERS));
    (split.stint_pairs, split.tile_pairs) = (WholeDivisor::new(stint_pairs), WholeDivisor::new(tile_pairs));
    split.clusters =
        if split.whole_tiles == 0 { split.balanced_pairs.div_ceil(stint_pairs) } else { clusters };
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

/// For a grid of this many blocks, in the room that [`workspace_bytes`] gives.
pub fn handover(workspace: u64, blocks: u32) -> Handover {
    // A flag that has been taken is zero.
    static RAISED: LazyLock<u64> = LazyLock::new(|| RandomState::new().hash_one(0) | 1);
    Handover { flags: workspace, sums: workspace + u64::from(blocks * BLOCK_FLAG_BYTES), raised: *RAISED }
}
