//! Works a Hopper choice out in full: the division of the work, and the grid.

use lowbit_kernels::layout::{Order, STEP_X_BYTES, TILE_ROWS};
use lowbit_kernels::params::{MOST_BLOCKS, SharedLayout, Shortcuts, Split, WholeDivisor};

use super::choice::{Choice, SWIZZLE_ROWS};
use super::shared::lay_out;
use super::stints;
use crate::backend::task::{Task, checked_blocks};
use crate::gpu::Grid;

/// A shorter slice of weights than this has no time to be asked for in two parts.
const LEAST_PACED_BYTES: u32 = 64 << 10;
/// A band of x takes about this much of L2.
const BAND_BYTES: u64 = 16 << 20;
/// After more waves than this, blocks that read the same weights have drifted apart.
const MOST_WAVES_IN_STEP: u64 = 8;

/// A launch, less its addresses.
#[derive(Clone, Copy, Debug)]
pub struct Plan {
    pub(super) choice: Choice,
    pub(super) split: Split,
    pub(super) shortcuts: Shortcuts,
    pub(super) shared: SharedLayout,
    pub(super) grid: Grid,
    /// The most steps that a block multiplies for one tile.
    pub(super) slice_steps: u32,
    /// How many of the ring's stages the launch uses.
    pub(super) paced_stages: u32,
}

impl Plan {
    pub(super) fn new(task: &Task, choice: Choice) -> Option<Self> {
        let (machine, tokens) = (&task.machine, choice.product.tokens);
        let mut split = divide(task, choice);
        let room = u64::from(machine.clusters(split.cluster()));
        let threads = choice.budget().threads(split.warpgroups);
        if room == 0
            || !choice.budget().fits_an_sm(choice.occupancy * threads)
            || !task.sums_fit(choice.product, split.slots())
        {
            return None;
        }

        let tiles = task.most_token_tiles(tokens) * u64::from(split.row_sets);
        if choice.balanced {
            stints::deal(task, checked_blocks(tiles)?, &mut split);
        } else {
            let clusters = if split.slots() > 1 {
                tiles
            } else if task.request.routed || choice.class().is_wide() {
                tiles.min(room)
            } else {
                // Where the count of tiles is certain, every block gets as many.
                tiles.div_ceil(tiles.div_ceil(room))
            };
            split.clusters = checked_blocks(clusters)?;
            split.whole_tiles = whole_tiles(task, choice, tiles, clusters);
        }
        let clusters = u64::from(split.clusters);
        let blocks = checked_blocks(clusters * u64::from(split.cluster()))?;
        split.streaming = is_streaming(task, tokens, split.band, tiles.div_ceil(clusters)).into();

        let bytes = machine.shared_bytes_for_each_of(choice.occupancy);
        let slice_steps = (task.shape.steps / 2).div_ceil(split.k_blocks) * 2;
        let several_tiles = tiles > clusters || choice.balanced;
        let (shared, shared_bytes) = lay_out(task, choice, &mut split, slice_steps, bytes, several_tiles)?;
        let paced_stages =
            if several_tiles { split.stages } else { paced_stages(choice, &split, slice_steps) };
        let grid = Grid { blocks, threads, cluster: split.cluster(), shared_bytes };
        let shortcuts = shortcuts(task, choice, &split, tiles);
        Some(Self { choice, split, shortcuts, shared, grid, slice_steps, paced_stages })
    }
}

/// The part of the split that depends on neither the grid nor shared memory.
fn divide(task: &Task, choice: Choice) -> Split {
    let Choice { product, row_tiles, k_shift, k_blocks, share_shift, .. } = choice;
    let tile_x_bytes = u64::from(product.tokens * STEP_X_BYTES) * u64::from(task.shape.steps);
    Split {
        row_tiles,
        k_shift,
        warpgroups: choice.warpgroups(),
        k_blocks,
        share_shift,
        row_sets: (task.shape.row_tiles * TILE_ROWS).div_ceil(choice.rows() << share_shift),
        cluster_reciprocal: (1u32 << 31).div_ceil(k_blocks << share_shift),
        slice_pairs: task.shape.steps / 2 / k_blocks,
        band: (BAND_BYTES / tile_x_bytes).clamp(8, 32) as u32,
        stage_steps: choice.stage_steps(),
        tail_rows: tail_rows(task, choice),
        arriving_lanes: arriving_lanes(task, choice),
        ..Split::default()
    }
}

/// Only the device knows where experts' tiles lie, and a balanced schedule finds its own end.
fn shortcuts(task: &Task, choice: Choice, split: &Split, tiles: u64) -> Shortcuts {
    if task.request.routed || tiles > MOST_BLOCKS.into() {
        return Shortcuts { end: u32::MAX, ..Shortcuts::default() };
    }
    let (tiles, first_band) = (tiles as u32, split.band.min(task.request.m.div_ceil(choice.product.tokens)));
    let whole_tiles = split.whole_tiles.min(tiles);
    Shortcuts {
        end: if choice.balanced { u32::MAX } else { whole_tiles + (tiles - whole_tiles) * split.row_tiles },
        first_band_tiles: first_band * split.row_sets,
        first_band: WholeDivisor::new(first_band),
    }
}

/// A block that starts beside the previous kernel slows that one if it asks for a long slice all at once, so
/// its ring then keeps to three quarters of the slice.
fn paced_stages(choice: Choice, split: &Split, slice: u32) -> u32 {
    let is_long = slice * choice.code_bytes() >= LEAST_PACED_BYTES;
    let is_paced = is_long && choice.occupancy > 1 && choice.class().is_narrow();
    let most = (3 * slice.div_ceil(split.stage_steps)).div_ceil(4);
    if is_paced { split.stages.min(most) } else { split.stages }
}

/// Whether every block that reads a weight does so at about the same time. L2 is then better spent on x and y.
fn is_streaming(task: &Task, tokens: u32, band: u32, waves: u64) -> bool {
    let in_step = !task.request.routed && task.request.m <= band * tokens && waves <= MOST_WAVES_IN_STEP;
    task.expert_tokens() <= tokens || in_step
}

/// A last wave is cut into single row tiles if there are clusters enough for them all.
fn whole_tiles(task: &Task, choice: Choice, tiles: u64, clusters: u64) -> u32 {
    let last_wave = tiles % clusters;
    let may_cut = choice.class().is_wide() && !choice.is_swapped() && !task.request.routed;
    let cuts = may_cut && (1..=clusters).contains(&(last_wave * u64::from(choice.row_tiles)));
    u32::try_from(tiles - last_wave).ok().filter(|_| cuts).unwrap_or(u32::MAX)
}

/// One lane can arrive for a warp that has synchronised, but racecheck does not follow that. All 32 cost
/// nothing, except about 2% in wide tiles whose weights go from shared memory straight to the tensor cores.
fn arriving_lanes(task: &Task, choice: Choice) -> u32 {
    let only_waits = match task.shape.format.coding.order {
        Order::Matrices | Order::Rows | Order::SparseRows => choice.class().is_wide(),
        Order::Fragments => false,
    };
    if only_waits && !task.machine.racecheck { 1 } else { 32 }
}

/// Where experts' rows end is known only on the device, and there is more of x after them anyway.
fn tail_rows(task: &Task, choice: Choice) -> u32 {
    let tokens = if task.request.routed { 0 } else { task.request.m % choice.product.tokens };
    match choice.share_shift {
        0 => tokens,
        shift => tokens.div_ceil(1 << shift).next_multiple_of(SWIZZLE_ROWS),
    }
}

#[cfg(test)]
mod tests {
    use lowbit_kernels::catalog::{Method, Skeleton, formats};
    use lowbit_kernels::layout::Record;
    use lowbit_kernels::params::Number;

    use super::*;
    use crate::backend::machine::Machine;
    use crate::backend::task::{Request, Shape};

    /// The first plan for FP8 on a card of four SMs that `is_wanted` accepts.
    fn fp8_plan(row_tiles: u32, m: u32, is_wanted: impl Fn(Choice) -> bool) -> Plan {
        let task = Task {
            machine: Machine {
                skeleton: Skeleton::Hopper,
                target: Skeleton::Hopper.target(),
                shared_bytes_per_block: 227 << 10,
                shared_bytes_per_sm: 228 << 10,
                racecheck: false,
                clusters: [4, 2, 1, 1, 0, 0, 0, 0],
            },
            shape: Shape {
                format: formats::FP8,
                record: Record::default(),
                experts: 1,
                gated: false,
                row_tiles,
                steps: 8,
            },
            request: Request::plain(m, Number::E4m3, Method::Promoted),
        };
        let mut plans = Vec::new();
        Choice::for_each(&task, |choice| {
            plans.extend(Plan::new(&task, choice).filter(|_| is_wanted(choice)))
        });
        plans[0]
    }

    fn is_plain(choice: Choice) -> bool {
        (choice.product.tokens, choice.row_tiles, choice.k_blocks, choice.share_shift) == (256, 2, 1, 0)
    }

    #[test]
    fn a_last_wave_is_cut_only_if_its_row_tiles_fit_the_card() {
        let whole_tiles = |tiles: u32| fp8_plan(2 * tiles, 256, is_plain).split.whole_tiles;
        assert_eq!([2, 8, 9, 10, 11].map(whole_tiles), [u32::MAX, u32::MAX, 8, 8, u32::MAX]);
    }

    #[test]
    fn the_shortcuts_count_a_cut_tile_once_for_each_row_tile() {
        let Shortcuts { end, first_band_tiles, first_band } = fp8_plan(6, 700, is_plain).shortcuts;
        assert_eq!([end, first_band_tiles, first_band.value], [8 + 2, 9, 3]);
    }

    #[test]
    fn only_a_long_slice_beside_another_kernel_is_paced() {
        let stages = |k_blocks: u32, occupancy: u32| {
            let is_wanted = |choice: Choice| {
                (choice.k_shift, choice.k_blocks, choice.occupancy) == (0, k_blocks, occupancy)
            };
            fp8_plan(1, 1, is_wanted).paced_stages
        };
        assert_eq!([stages(1, 2), stages(1, 1), stages(2, 2)], [6, 8, 4]);
    }
}
