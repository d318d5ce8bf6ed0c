//! Works a choice out in full: the division of the work, and the grid.

use lowbit_kernels::catalog::Method;
use lowbit_kernels::layout::{Codes, STEP_X_BYTES, TILE_ROWS};
use lowbit_kernels::params::{
    AMPERE_WARP_ROWS, AMPERE_WARPS, Budget, CHUNK_TOKENS, MOST_BLOCKS, MOST_TURN_TOKENS, SharedLayout, Split,
    TERNARY_SLOT_K, ampere_record_bytes, ampere_shared_bytes,
};

use super::choice::Choice;
use super::shared::lay_out;
use super::task::Task;

/// What the driver keeps of each resident block's shared memory.
const RESERVED_BYTES: u32 = 1024;
/// A shorter slice of weights than this has no time to be asked for in two parts.
const LEAST_PACED_BYTES: u32 = 64 << 10;
/// A band of x takes about this much of L2.
const BAND_BYTES: u64 = 16 << 20;
/// After more waves than this, blocks that read the same weights have drifted apart.
const MOST_WAVES_IN_STEP: u64 = 8;

/// A launch, less its addresses.
#[derive(Clone, Copy, Debug)]
pub struct Plan {
    pub choice: Choice,
    pub split: Split,
    pub shared: SharedLayout,
    pub blocks: u32,
    pub threads: u32,
    pub shared_bytes: u32,
    /// How many of the ring's stages the launch uses. Plans are ranked by all of them, as the cost model was fitted.
    pub paced_stages: u32,
}

impl Plan {
    /// `None` if the choice does not fit the card or the task.
    pub fn new(task: &Task, choice: Choice) -> Option<Self> {
        let plan =
            if choice.product().hopper { Self::hopper(task, choice) } else { Self::ampere(task, choice) }?;
        // Turns can differ by a burst, which is at most two steps.
        let slot_steps = task.shape.steps.div_ceil(plan.split.slots()) + 4;
        (task.shape.codes != Codes::Ternary || slot_steps * Codes::Ternary.step_k() <= TERNARY_SLOT_K)
            .then_some(plan)
    }

    fn ampere(task: &Task, choice: Choice) -> Option<Self> {
        let (shape, tokens, k_shift) = (&task.shape, choice.product().tokens, choice.k_shift.into());
        let row_sets = (shape.row_tiles * TILE_ROWS).div_ceil((AMPERE_WARPS >> k_shift) * AMPERE_WARP_ROWS);
        let shared_bytes = ampere_shared_bytes(shape.codes, &shape.record, tokens, k_shift);
        (shared_bytes <= task.machine.shared_bytes_per_block).then_some(Self {
            choice,
            split: Split { k_shift, k_blocks: 1, row_sets, ..Split::default() },
            shared: SharedLayout {
                record_room: ampere_record_bytes(shape.codes, &shape.record),
                ..SharedLayout::default()
            },
            blocks: grid(task.most_token_tiles(tokens) * u64::from(row_sets))?,
            threads: 32 * AMPERE_WARPS,
            shared_bytes,
            paced_stages: 0,
        })
    }

    fn hopper(task: &Task, choice: Choice) -> Option<Self> {
        let (shape, machine, tokens) = (&task.shape, &task.machine, choice.product().tokens);
        let tile_x_bytes = u64::from(tokens * STEP_X_BYTES) * u64::from(shape.steps);
        let mut split = Split {
            row_tiles: choice.row_tiles.into(),
            k_shift: choice.k_shift.into(),
            k_blocks: choice.k_blocks.into(),
            share_shift: choice.share_shift.into(),
            row_sets: shape.row_tiles.div_ceil(u32::from(choice.row_tiles) << choice.share_shift),
            cluster_reciprocal: (1u32 << 31).div_ceil(u32::from(choice.k_blocks) << choice.share_shift),
            clusters: 0,
            slice_pairs: shape.steps / 2 / u32::from(choice.k_blocks),
            band: (BAND_BYTES / tile_x_bytes).clamp(8, 32) as u32,
            stages: 0,
            stage_steps: choice.stage_steps(),
            tail_rows: tail_rows(task, choice),
            arriving_lanes: arriving_lanes(task, tokens),
            whole_tiles: 0,
            streaming: 0,
        };
        // The emulator runs a cluster of any size, however few its SMs.
        if machine.clusters(split.cluster()) == 0 && !machine.emulated {
            return None;
        }
        let budget = Budget::of(tokens);
        let threads = 128 * split.warpgroups() + budget.loader_threads;
        // Each of an SM's four quarters has 512 registers for each lane.
        if (u32::from(choice.occupancy) * threads / 32).div_ceil(4) * budget.registers > 512 {
            return None;
        }

        let tiles = task.most_token_tiles(tokens) * u64::from(split.row_sets);
        let mut clusters = tiles;
        if split.slots() == 1 {
            let room = u64::from(machine.clusters(split.cluster())).max(1);
            // Where the count of tiles is certain, every block gets as many.
            clusters = if task.request.routed || tokens > MOST_TURN_TOKENS {
                tiles.min(room)
            } else {
                tiles.div_ceil(tiles.div_ceil(room))
            };
        }

        split.whole_tiles = whole_tiles(task, choice, tiles, clusters);
        split.streaming = is_streaming(task, tokens, split.band, tiles.div_ceil(clusters)).into();

        let room = (machine.shared_bytes_per_sm / u32::from(choice.occupancy) - RESERVED_BYTES)
            .min(machine.shared_bytes_per_block);
        let (slice, several_tiles) = (slice_steps(task, &split), tiles > clusters);
        let (shared, shared_bytes) = lay_out(task, choice, &mut split, slice, room, several_tiles)?;
        let paced_stages = if several_tiles { split.stages } else { paced_stages(choice, &split, slice) };
        let blocks = grid(clusters * u64::from(split.cluster()))?;
        split.clusters = blocks / split.cluster();
        Some(Self { choice, split, shared, blocks, threads, shared_bytes, paced_stages })
    }

    /// The most steps that a block multiplies for one tile.
    pub fn slice_steps(&self, task: &Task) -> u32 {
        slice_steps(task, &self.split)
    }
}

/// A block that starts beside the previous kernel slows that one if it asks for a long slice all at once, so
/// its ring then keeps to three quarters of the slice.
fn paced_stages(choice: Choice, split: &Split, slice: u32) -> u32 {
    let product = choice.product();
    let is_long = slice * split.row_tiles * product.codes.step_bytes() >= LEAST_PACED_BYTES;
    let is_paced = is_long && choice.occupancy > 1 && product.tokens <= CHUNK_TOKENS;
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
    let (product, last_wave) = (choice.product(), tiles % clusters);
    let may_cut =
        product.tokens > MOST_TURN_TOKENS && product.method != Method::Swapped && !task.request.routed;
    let cuts = may_cut && (1..=clusters).contains(&(last_wave * u64::from(choice.row_tiles)));
    u32::try_from(tiles - last_wave).ok().filter(|_| cuts).unwrap_or(u32::MAX)
}

/// One lane can arrive for a warp that has synchronised, but racecheck does not follow that. All 32 cost
/// nothing, except about 2% in the wide FP8 products.
fn arriving_lanes(task: &Task, tokens: u32) -> u32 {
    let is_wide_fp8 = matches!(task.shape.codes, Codes::Fp8 | Codes::SparseFp8) && tokens >= 128;
    if is_wide_fp8 && !task.machine.racecheck { 1 } else { 32 }
}

/// Where experts' rows end is known only on the device, and there is more of x after them anyway.
fn tail_rows(task: &Task, choice: Choice) -> u32 {
    let tokens = if task.request.routed { 0 } else { task.request.m % choice.product().tokens };
    match choice.share_shift {
        0 => tokens,
        // Each block's part starts at a multiple of the swizzle's eight rows.
        shift => tokens.div_ceil(1 << shift).next_multiple_of(8),
    }
}

fn grid(blocks: u64) -> Option<u32> {
    u32::try_from(blocks).ok().filter(|&blocks| blocks <= MOST_BLOCKS)
}

fn slice_steps(task: &Task, split: &Split) -> u32 {
    (task.shape.steps / 2).div_ceil(split.k_blocks) * 2
}
