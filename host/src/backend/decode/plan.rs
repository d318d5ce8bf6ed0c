//! Works a decode choice out in full: the division of the work, shared memory and the grid.

use lowbit_kernels::catalog::Product;
use lowbit_kernels::layout::Channel;
use lowbit_kernels::params::{
    DECODE_LOADERS, DECODE_STAGES, DECODE_THREADS, DECODE_TOKENS, DECODE_WARPS, DecodeLayout, DecodeSplit,
    PIECE_BYTES, SPAN_BYTES, STRIP_ROWS, TILE_STRIPS, VECTOR, WARP_STRIPS, WEIGHED_TOKENS, span_columns,
    span_vector_shift, strip_record_bytes,
};

use super::choice::Choice;
use crate::backend::machine::Machine;
use crate::backend::task::{Task, checked_blocks};
use crate::gpu::Grid;

/// With more than half of Hopper's shared memory on its way to each SM, a launch is no faster.
const MOST_SHARED_BYTES: u32 = 113 << 10;

/// A launch, less its addresses.
#[derive(Clone, Copy, Debug)]
pub struct Plan {
    pub(super) choice: Choice,
    pub(super) split: DecodeSplit,
    pub(super) shared: DecodeLayout,
    pub(super) grid: Grid,
}

impl Plan {
    pub(super) fn new(task: &Task, choice: Choice) -> Option<Self> {
        let fullest = DECODE_WARPS * WARP_STRIPS;
        // Where no smaller ring is to be had, half as many strips a block take more waves.
        let in_more_waves = || Self::with_strips(task, choice, fullest / 2).filter(|_| choice.k_shift == 0);
        Self::with_strips(task, choice, fullest).or_else(in_more_waves)
    }

    /// The plan in which no block has more strips than this.
    fn with_strips(task: &Task, choice: Choice, most: u32) -> Option<Self> {
        let (mut split, sets) = divide(task, choice, most)?;
        let room = shared_room(&task.machine);
        let shared = lay_out(task, choice, &mut split, room)?;
        let cluster = 1 << split.pair_shift;
        let blocks = checked_blocks(u64::from(sets) * u64::from(cluster))?;
        Some(Self {
            choice,
            split,
            shared,
            grid: Grid { blocks, threads: DECODE_THREADS, cluster, shared_bytes: room },
        })
    }
}

/// The strips of the fullest block.
pub(super) fn most_strips(split: &DecodeSplit) -> u32 {
    split.strips + u32::from(split.fuller != 0)
}

/// A second block is there for the next kernel, where that can start early.
pub(super) fn blocks_on_an_sm(machine: &Machine) -> u32 {
    if machine.skeleton.target().dependent_launch { 2 } else { 1 }
}

/// Every launch asks for all of it. A block's shared memory is one piece, so one of another size may not fit the gap
/// that the last has left.
fn shared_room(machine: &Machine) -> u32 {
    machine.shared_bytes_for_each_of(blocks_on_an_sm(machine)).min(MOST_SHARED_BYTES)
}

/// All of the split but its stages, and the blocks or pairs. They fill every SM, or the next kernel would put two
/// blocks on each idle one.
fn divide(task: &Task, choice: Choice, most: u32) -> Option<(DecodeSplit, u32)> {
    let Choice { product, k_shift, paired, .. } = choice;
    let (pair_shift, teams) = (u32::from(paired), DECODE_WARPS >> k_shift);
    let strips = task.shape.row_tiles * TILE_STRIPS;
    let spans = task.shape.steps * product.format.step_k() / span_columns(product.format);
    let room = task.machine.clusters(1 << pair_shift);
    if room == 0 || spans >> pair_shift == 0 {
        return None;
    }
    let sets = strips.div_ceil(most).next_multiple_of(room);
    let busy = sets.min(strips / teams);
    // A second wave of pairs would take the next kernel's place, which costs a model more than it gains the layer.
    if busy == 0 || paired && sets > room {
        return None;
    }

    let thread_tokens =
        (task.request.m << span_vector_shift(product.format) << k_shift).div_ceil(32 * DECODE_LOADERS);
    let most_thread_tokens = if choice.gathers || choice.normalizes { WEIGHED_TOKENS } else { DECODE_TOKENS };
    let split = DecodeSplit {
        busy,
        strips: strips / busy,
        fuller: strips % busy,
        pair_shift,
        k_shift,
        spans,
        ..DecodeSplit::default()
    };
    let fits = most_strips(&split) <= teams * WARP_STRIPS && thread_tokens <= most_thread_tokens;
    fits.then_some((split, sets))
}

/// Gives the ring whatever the other parts leave of `room`.
fn lay_out(task: &Task, choice: Choice, split: &mut DecodeSplit, room: u32) -> Option<DecodeLayout> {
    let product = choice.product;
    let strips = most_strips(split);
    let records = (strips.div_ceil(TILE_STRIPS) * SPAN_BYTES) << split.k_shift;
    let Product { format, method, run, .. } = *product;
    let x = records
        + (strips << split.k_shift) * span_columns(format) / run * strip_record_bytes(format, method, run);
    let token_pitch = (16 << span_vector_shift(product.format) << split.k_shift) + 16;
    let stage_bytes = (x + task.request.m * token_pitch).next_multiple_of(128);

    let mut end = room;
    let mut take = |bytes: u32| {
        end -= bytes;
        end
    };
    let barriers = take(16 + 16 * DECODE_STAGES);
    let inbox =
        take(split.pair_shift * (16 * DECODE_TOKENS + strips.div_ceil(2) * product.tokens / 8 * PIECE_BYTES));
    let squares = take(4 * DECODE_LOADERS * DECODE_TOKENS);
    let channels = take(strips * STRIP_ROWS * size_of::<Channel>() as u32);
    // The packed columns are at least K.
    let row_bytes = 2 * (split.spans * span_columns(product.format) + VECTOR);
    let whole_x = channels.checked_sub(if choice.gathers { task.request.m * row_bytes } else { 0 })?;
    split.stages = (whole_x / stage_bytes).min(DECODE_STAGES);
    let ring_bytes = split.stages * stage_bytes;
    let shared = DecodeLayout {
        stage_bytes,
        ring_bytes,
        records,
        x,
        token_pitch,
        whole_x,
        channels,
        squares,
        inbox,
        barriers,
    };
    (split.stages >= 2).then_some(shared)
}
