//! Works an `mma` choice out in full: the division of the work, shared memory and the grid.

use lowbit_kernels::catalog::{Method, Product};
use lowbit_kernels::layout::STEP_X_BYTES;
use lowbit_kernels::params::{
    MMA_LEAST_STINT_PAIRS, MMA_ROW_TILES, MMA_THREADS, MOST_GIVERS, SharedLayout, Split, WholeDivisor,
    mma_most_stages, mma_resident_blocks, mma_x_bytes,
};

use super::choice::{Choice, Dealing};
use crate::backend::balance;
use crate::backend::machine::Machine;
use crate::backend::task::{Shape, Task, checked_blocks};
use crate::gpu::Grid;

/// The narrowest tile.
const LEAST_TOKENS: u32 = 16;
/// A band of x takes about this much of L2. The smallest cards have little more.
const BAND_BYTES: u64 = 4 << 20;

/// A launch, less its addresses.
#[derive(Clone, Copy, Debug)]
pub struct Plan {
    pub(super) choice: Choice,
    pub(super) split: Split,
    pub(super) shared: SharedLayout,
    pub(super) grid: Grid,
    /// The tiles of tokens that there are likely to be.
    pub(super) token_tiles: u64,
}

/// The workspace that is enough for any balanced launch of up to `max_m` tokens.
pub fn workspace_bytes(machine: &Machine, shape: &Shape, max_m: u32) -> u64 {
    let room = |tokens: u32| {
        // No method's kernels leave room for more blocks.
        let resident = mma_resident_blocks(Method::Native, tokens) * machine.sm_count();
        let blocks = balance::most_blocks(resident, shape);
        balance::room(blocks, balance::most_sums_bytes(tokens))
    };
    let widest = max_m.max(LEAST_TOKENS).next_power_of_two();
    // More blocks have more flags, so the widest tile may not need the most.
    room(widest).max(room(widest.min(2 * LEAST_TOKENS)))
}

impl Plan {
    pub(super) fn new(task: &Task, choice: Choice) -> Option<Self> {
        let tokens = choice.product.tokens;
        Self::with_tiles(task, choice, task.likely_token_tiles(tokens), task.most_token_tiles(tokens))
    }

    /// For this many likely tiles of tokens, and at most that many.
    pub(super) fn with_tiles(task: &Task, choice: Choice, likely: u64, most: u64) -> Option<Self> {
        let (Task { machine, shape, request }, tokens) = (task, choice.product.tokens);
        let (mut split, shared) = (divide(task, choice), stage(task, choice));
        split.stages = (machine.shared_bytes_for_each_of(choice.occupancy) / shared.stage_bytes)
            .min(mma_most_stages(shape.format, tokens));
        if split.stages < 2 || !task.sums_fit(choice.product, choice.turns()) {
            return None;
        }
        let tiles = checked_blocks(most * u64::from(split.row_sets))?;
        let resident = choice.occupancy * machine.sm_count();
        split.clusters = tiles.min(resident);
        if choice.dealing != Dealing::Whole {
            let blocks = balance::most_blocks(resident, shape);
            let room = balance::room(blocks, choice.sums_bytes());
            if room == 0 || room > workspace_bytes(machine, shape, request.m) {
                return None;
            }
            let likely = checked_blocks(likely * u64::from(split.row_sets))?;
            if choice.dealing == Dealing::Sliced {
                // The choice may be that of a larger M, with another count of tiles.
                split = sliced(split, shape, likely, blocks).unwrap_or(split);
            } else {
                balance::deal(&mut split, shape, [likely, blocks, MMA_LEAST_STINT_PAIRS]);
            }
            // Experts' tiles are dealt again on the device, once their count is known.
            if request.routed {
                split.clusters = blocks;
            }
        }
        // Turns add up their sums in the ring's room.
        let ring_bytes = (split.stages * shared.stage_bytes).max(choice.k_shift * 2 * MMA_THREADS * tokens);
        // Asking for more keeps a second block off the SM, while others are idle.
        let least_bytes = machine.shared_bytes_for_each_of(choice.occupancy + 1) + 1;
        let grid = Grid {
            blocks: split.clusters,
            threads: MMA_THREADS,
            cluster: 1,
            shared_bytes: ring_bytes.max(least_bytes),
        };
        Some(Self { choice, split, shared, grid, token_tiles: likely })
    }

    /// Whether blocks may hand sums to others.
    pub(super) fn hands_over(&self) -> bool {
        self.split.stint_pairs.value != 0
    }
}

/// The part of the split that depends on neither the grid nor shared memory.
fn divide(Task { shape, .. }: &Task, choice: Choice) -> Split {
    let row_tiles = choice.row_tiles();
    let tile_x_bytes = u64::from(choice.product.tokens * STEP_X_BYTES) * u64::from(shape.steps);
    Split {
        row_tiles,
        k_shift: choice.k_shift,
        warpgroups: row_tiles,
        k_blocks: 1,
        row_sets: shape.row_tiles.div_ceil(row_tiles),
        cluster_reciprocal: 1 << 31,
        whole_tiles: u32::MAX,
        slice_pairs: shape.steps / 2,
        band: (BAND_BYTES / tile_x_bytes).clamp(4, 16) as u32,
        ..Split::default()
    }
}

/// Cuts each tile that is left after the whole waves into as many slices as there are blocks for, if that is several.
/// Slices are whole rounds, and the first, which has its sums to hand over, is the short one.
fn sliced(split: Split, shape: &Shape, tiles: u32, blocks: u32) -> Option<Split> {
    let (pairs, left) = (shape.steps / 2, tiles % blocks);
    let most_slices = blocks.checked_div(left)?.min(MOST_GIVERS);
    let stint = pairs.div_ceil(most_slices).max(MMA_LEAST_STINT_PAIRS).next_multiple_of(1 << split.k_shift);
    let slices = pairs.div_ceil(stint);
    (slices > 1).then(|| Split {
        clusters: if left < tiles { blocks } else { left * slices },
        whole_tiles: tiles - left,
        tile_pairs: WholeDivisor::new(slices * stint),
        stint_pairs: WholeDivisor::new(stint),
        balanced_pairs: left * slices * stint,
        ..split
    })
}

fn stage(task: &Task, choice: Choice) -> SharedLayout {
    let Product { format, method, tokens, target, .. } = *choice.product;
    let (record, columns) = (task.record(), choice.burst_steps() * format.step_k());
    let record_room = if method.reads_records(format) { record.groups(columns) * record.bytes() } else { 0 };
    let codes = mma_x_bytes(target, format, tokens) << choice.k_shift;
    let records = codes + MMA_ROW_TILES * choice.burst_steps() * format.step_bytes();
    let token_scales = records + MMA_ROW_TILES * record_room;
    let end = token_scales + if method.has_block_scales() { (4 * tokens) << choice.k_shift } else { 0 };
    // Swizzled rows then fall on the banks as they should.
    let stage_bytes = end.next_multiple_of(STEP_X_BYTES);
    SharedLayout { stage_bytes, codes, records, record_room, token_scales, ..SharedLayout::default() }
}
