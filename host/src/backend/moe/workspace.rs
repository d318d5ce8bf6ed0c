//! Where a pass keeps its tables, and the matrices between its kernels.

use lowbit_kernels::layout::STEP_X_BYTES;
use lowbit_kernels::params::{
    COUNTER_BYTES, NARROW_EXPERT_TOKENS, SCALE_BLOCK, SLICE_CHANNELS, Sorted, Visits,
};

use super::experts::{DeviceExperts, Group};
use super::queue_plan::MOST_SLICED_ROWS;
use super::router::{DeviceRouter, MOST_SLICES, RouterOutputs};
use super::stack::Stack;
use super::tiled_plan;
use crate::backend::call::WORKSPACE_ALIGNMENT;
use crate::backend::machine::Machine;

/// Addresses. Each part is no smaller for more tokens.
#[derive(Clone, Copy)]
pub struct Workspace {
    pub router: RouterOutputs,
    /// Each visit's row.
    pub rows: u64,
    /// All but the size of its tiles.
    pub sorted: Sorted,
    /// A product's x, and its scales. Groups run one after another, so these and the next three serve them all.
    pub ready: u64,
    pub scales: u64,
    /// A gate that is not fused, in f32.
    pub gate: u64,
    /// The input of down, and its scales where gate and up quantise it.
    pub inner: u64,
    pub inner_scales: u64,
    /// The output of down, slice after slice.
    pub outputs: u64,
    /// Where the blocks of the tiled path hand over their sums.
    pub handover: u64,
    pub end: u64,
}

/// The bytes from one row to the next, which keep each on whole lines.
pub fn pitch(columns: u32, element_bytes: u32) -> u64 {
    (u64::from(columns) * u64::from(element_bytes)).next_multiple_of(STEP_X_BYTES.into())
}

impl Workspace {
    /// Of the visits, only their counts matter.
    pub fn at(
        start: u64,
        (machine, experts): (&Machine, &DeviceExperts),
        router: &DeviceRouter,
        hidden: u32,
        visits: &Visits,
    ) -> Self {
        let mut end = start;
        let mut take = |bytes: u64| {
            let address = end;
            end += bytes.next_multiple_of(WORKSPACE_ALIGNMENT);
            address
        };
        let rows_of = |row_bytes: &dyn Fn(&Group) -> u64| {
            let bytes =
                |group| u64::from(Group::most_rows(group, visits.m, visits.count())) * row_bytes(group);
            experts.groups.iter().map(bytes).max().unwrap_or(0)
        };
        let widest = |row_bytes: fn(&Stack) -> u64| {
            rows_of(&|group| group.products().map(|(stack, _)| row_bytes(stack)).max().unwrap_or(0))
        };
        let words = |count: u32| 4 * u64::from(count);
        // A tile is narrower than that only where there are fewer tokens.
        let tile_room = (visits.count() / NARROW_EXPERT_TOKENS).max(visits.per_token()) + visits.slot_count();
        // On either path that slices them, an output has no more slices than down has blocks of columns, padding included.
        let blocks = |group: &Group| group.down().weights.k.div_ceil(SLICE_CHANNELS);
        let most_slices = experts.groups.iter().map(blocks).max().unwrap_or(1);
        let sliced_rows = most_slices.saturating_mul(visits.count()).min(MOST_SLICED_ROWS);
        let output_bytes =
            (u64::from(visits.count()) * pitch(hidden, 2)).max(u64::from(sliced_rows) * pitch(hidden, 4));
        Self {
            router: RouterOutputs {
                logits: take(words(MOST_SLICES * visits.m) * u64::from(router.rows())),
                ids: take(words(visits.count())),
                weights: take(words(visits.count())),
                shared_weights: take(words(visits.m)),
            },
            rows: take(words(visits.count())),
            sorted: Sorted {
                counters: take(u64::from(COUNTER_BYTES * (visits.slot_count() + 1))),
                first_tiles: take(words(visits.slot_count() + 1)),
                tiles: take(4 * words(tile_room)),
                tokens: take(words(visits.count())),
                tile_room,
                tile_tokens: 0,
            },
            ready: take(widest(|stack| pitch(stack.weights.k, stack.weights.shape.format.x.bytes()))),
            scales: take(widest(|stack| 4 * u64::from(stack.weights.k.div_ceil(SCALE_BLOCK)))),
            gate: take(rows_of(&|group| if group.is_fused() { 0 } else { 2 * pitch(group.width(), 2) })),
            inner: take(rows_of(&|group| pitch(group.width(), 2))),
            inner_scales: take(rows_of(&|group| words(group.width().div_ceil(SCALE_BLOCK)))),
            outputs: take(output_bytes),
            handover: take(tiled_plan::workspace_bytes(machine, experts, visits.m)),
            end,
        }
    }
}
