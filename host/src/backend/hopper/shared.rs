//! Lays out a Hopper product's shared memory.

use lowbit_kernels::catalog::Product;
use lowbit_kernels::layout::STEP_X_BYTES;
use lowbit_kernels::params::{
    CHUNK_TOKENS, RESIDENT_SCRATCH_BYTES, SCALE_STEPS, SharedLayout, Split, scale_pitch,
};

use super::choice::Choice;
use crate::backend::task::Task;

/// The period of the widest swizzle, to which tiles are aligned.
const ALIGNMENT: u32 = 1024;
/// One thread of a warp sets up each stage's barriers.
const MOST_STAGES: u32 = 32;
/// With more weights than this on their way to each SM, some SMs are served late and the launch is slower.
const MOST_BYTES_IN_FLIGHT: u32 = 96 << 10;
/// In a longer swapped tile, a stage of the ring is worth more than that room for its outputs.
const MOST_STAGED_STEPS: u32 = 64;

/// Gives the ring whatever the other parts leave of `room`, and returns the bytes in use. A block
/// multiplies at most `slice` steps of a tile.
pub fn lay_out(
    task: &Task,
    choice: Choice,
    split: &mut Split,
    slice: u32,
    room: u32,
    several_tiles: bool,
) -> Option<(SharedLayout, u32)> {
    let Product { format, method, tokens, .. } = *choice.product;
    let class = choice.class();
    let x_step_bytes = tokens * STEP_X_BYTES;
    let mut shared = SharedLayout::default();

    if method.reads_records(format) {
        let record = task.record();
        shared.record_room = record.groups(split.stage_steps * format.step_k()) * record.bytes();
    }
    shared.codes = if choice.quantizes { 0 } else { split.stage_steps * x_step_bytes };
    shared.records = shared.codes + split.stage_steps * choice.code_bytes();
    shared.stage_bytes = (shared.records + split.row_tiles * shared.record_room).next_multiple_of(ALIGNMENT);

    if slice < split.stage_steps {
        return None;
    }
    let resident = if choice.quantizes { slice * x_step_bytes } else { 0 };
    let piece_bytes = 16 * tokens.min(CHUNK_TOKENS) * 4;
    // A narrow tile is dealt out by warps, and any other by chunks of four warps' pieces.
    let (units, unit_pieces) =
        if class.is_narrow() { (4, 1) } else { (choice.warpgroup_columns().div_ceil(CHUNK_TOKENS), 4) };
    shared.portion = units.div_ceil(split.slots());
    shared.portion_reciprocal = 256u32.div_ceil(shared.portion);
    let warpgroup_inbox = shared.portion * unit_pieces * (split.slots() - 1) * piece_bytes;
    let inbox = split.warpgroups * warpgroup_inbox;
    let scratch = if choice.quantizes { RESIDENT_SCRATCH_BYTES } else { 0 };
    let is_staged = !class.is_narrow() && !choice.is_swapped();
    let buffer_bytes = if is_staged && inbox == 0 { CHUNK_TOKENS * task.output_row_bytes() } else { 0 };
    let swapped_staging =
        if stages_outputs(task, choice) && several_tiles { choice.sums_bytes() / 2 } else { 0 };
    let staging = |buffers: u32| split.warpgroups * buffers * buffer_bytes + swapped_staging;
    let scale_steps = |stages: u32| match (method.has_block_scales(), choice.is_swapped()) {
        (false, _) => 0,
        // The next steps' scales come while every stage's steps still need theirs.
        (true, false) => (stages * split.stage_steps + SCALE_STEPS).next_power_of_two(),
        // Each pair of steps may be in a run of its own.
        (true, true) => SCALE_STEPS * (stages * split.stage_steps / 2 + 1).next_power_of_two(),
    };
    let scale_step_bytes = if choice.is_swapped() { 4 * tokens } else { scale_pitch(tokens) };
    let bytes = |stages: u32, buffers: u32| {
        let ring = stages * (shared.stage_bytes + 16) + scale_steps(stages) * scale_step_bytes;
        ring + resident + staging(buffers) + inbox + scratch + 8
    };

    let useful = if several_tiles { MOST_STAGES } else { slice.div_ceil(split.stage_steps).min(MOST_STAGES) };
    let mut most = useful.min(room / shared.stage_bytes);
    if class.is_narrow() {
        most = most.min((MOST_BYTES_IN_FLIGHT / (shared.records - shared.codes)).max(3));
    }
    // A fifth stage is worth less than the buffers that let one pair of chunks be stored behind another.
    let least_buffers = |stages: u32| {
        if several_tiles && class.is_wide() && stages > 4 { 4 } else { 2 }
    };
    let stages = (useful.min(2)..=most).rfind(|&stages| bytes(stages, least_buffers(stages)) <= room)?;
    let buffers = if class.is_wide() && (inbox != 0 || bytes(stages, 4) <= room) { 4 } else { 2 };
    let used = bytes(stages, buffers);

    shared.resident = stages * shared.stage_bytes;
    let own_buffers = shared.resident + resident;
    shared.inbox = own_buffers + staging(buffers);
    shared.token_scales = shared.inbox + inbox;
    shared.scale_mask = scale_steps(stages).saturating_sub(1);
    shared.scratch = shared.token_scales + scale_steps(stages) * scale_step_bytes;
    shared.barriers = shared.scratch + scratch;
    if is_staged {
        shared.staging_buffers = buffers;
        // An inbox has been read by the time of the stores, and is at least as large as the buffers.
        (shared.staging, shared.staging_pitch) =
            if inbox == 0 { (own_buffers, buffers * buffer_bytes) } else { (shared.inbox, warpgroup_inbox) };
    }
    if swapped_staging != 0 {
        (shared.staging, shared.staging_buffers) = (own_buffers, 1);
    }
    split.stages = stages;
    // Asking for more than is used keeps the card from putting more blocks on one SM while others are idle.
    let least = task.machine.shared_bytes_per_sm / (choice.occupancy + 1);
    Some((shared, used.max(least)))
}

/// Whether a swapped product's outputs go through shared memory, where they can wait while its next tile begins.
fn stages_outputs(Task { shape, request, .. }: &Task, choice: Choice) -> bool {
    choice.is_swapped()
        && choice.product.method.odd_halves().is_none()
        && !shape.gated
        && !request.byte_output
        && shape.steps <= MOST_STAGED_STEPS
}
