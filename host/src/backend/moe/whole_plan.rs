//! Plans the launch that takes each visit through its whole expert.

use std::fmt;

use lowbit_kernels::catalog::{ExpertProduct, WHOLE_PRODUCTS};
use lowbit_kernels::params::{
    EXPERT_LOADERS, EXPERT_STAGES, EXPERT_SUMS_BYTES, ExpertLayout, Number, RingLayout, SLICE_CHANNELS,
    SLICE_ROW_SHIFT, Visits, WARP_TOKEN_BYTES,
};
use lowbit_kernels::target::Target;

use super::division::{self, ProductTask, Work, most_stages};
use super::experts::Group;
use super::queue_plan::MOST_SLICED_ROWS;
use super::stack::Stack;
use crate::backend::machine::{MOST_CLUSTER_BLOCKS, Machine};
use crate::backend::moe_call::Division;
use crate::gpu::Grid;

/// The catalogue bounds the kernels' registers to this.
const MOST_BLOCKS_PER_SM: u32 = 2;
/// Adding more slices than this for one token takes longer than the launch that is saved.
const MOST_SLICES_OF_A_TOKEN: u32 = 128;

/// A launch, less its addresses.
#[derive(Clone, Copy, Debug)]
pub struct WholePlan {
    pub kernel: &'static ExpertProduct,
    pub gate_up: Work,
    pub down: Work,
    pub slices: u32,
    pub inbox: u32,
    pub inner: u32,
    pub inbox_barrier: u32,
    pub grid: Grid,
}

/// The kernel that takes both of a group's products, if down needs nothing done to its input that it cannot do.
pub fn kernel(target: Target, group: &Group, x: Number) -> Option<&'static ExpertProduct> {
    let of = |stack: &Stack| division::kernel_among(WHOLE_PRODUCTS, target, stack.weights.shape, x, 1);
    let is_ready = group.down().takes_halves_as_they_are() || group.down().quantizes_by_blocks();
    let is_by_token = group.first().common_scaling.is_some();
    of(group.first())
        .filter(|&first| group.is_fused() && is_ready && is_by_token && of(group.down()) == Some(first))
}

impl WholePlan {
    /// `None` unless there is a kernel, and all the visits' slices can run at once.
    pub fn new(machine: Machine, group: &Group, halves: Number, visits: &Visits) -> Option<Self> {
        let (kernel, slices) =
            (kernel(machine.skeleton.target(), group, halves)?, group.width().div_ceil(SLICE_CHANNELS));
        let clusters = (visits.count().checked_mul(slices))
            .filter(|_| visits.per_token() * slices <= MOST_SLICES_OF_A_TOKEN)
            .filter(|&clusters| clusters <= MOST_SLICED_ROWS.min(MOST_BLOCKS_PER_SM * machine.sm_count()))?;
        let blocks_per_sm = clusters.div_ceil(machine.sm_count());
        // Two stages of eight spans of e4m3 do not fit half an SM.
        let k_shift = u32::from(!kernel.is_joint() || blocks_per_sm == 1);
        let half = |stack: &Stack, division: Division| {
            let shape = stack.weights.shape;
            // Its x may come with 16 bits, which is the most room.
            let task =
                ProductTask { machine, shape, x: halves, tile_tokens: 1, most_tiles: 1, likely: (1.0, 1.0) };
            task.work(kernel, division)
        };
        let mut gate_up = half(group.first(), Division { row_shift: SLICE_ROW_SHIFT, k_shift });
        let mut down = half(group.down(), Division { row_shift: SLICE_ROW_SHIFT + k_shift, k_shift: 0 });
        let sizes = 1..=MOST_CLUSTER_BLOCKS.min(gate_up.rounds);
        let cluster = sizes.rev().find(|&size| machine.clusters(size) * blocks_per_sm >= clusters)?;

        let warps = 1 << (SLICE_ROW_SHIFT + k_shift);
        let own_x_bytes = if kernel.is_joint() { warps * EXPERT_SUMS_BYTES } else { 0 };
        let inbox_bytes = cluster * warps * WARP_TOKEN_BYTES;
        let fixed_bytes = own_x_bytes + inbox_bytes + 2 * SLICE_CHANNELS + 16 * (EXPERT_STAGES + 1);
        let stage_bytes = gate_up.shared.ring.stage_bytes.max(down.shared.ring.stage_bytes);
        let room = machine.shared_bytes_for_each_of(blocks_per_sm);
        let stages = Some(room.saturating_sub(fixed_bytes) / stage_bytes)
            .filter(|&stages| stages >= 2)?
            .min(most_stages(stage_bytes * blocks_per_sm));
        let sums = stages * stage_bytes;
        let (inbox, inner) = (sums + own_x_bytes, sums + own_x_bytes + inbox_bytes);
        let inbox_barrier = inner + 2 * SLICE_CHANNELS;
        let ring = RingLayout { stage_bytes, stages, barriers: inbox_barrier + 16 };
        for half in [&mut gate_up, &mut down] {
            half.shared = ExpertLayout { ring, sums, ..half.shared };
        }
        // Asking for more than is used keeps the card from putting more blocks on one SM while others are idle.
        let shared_bytes = (sums + fixed_bytes).max(machine.shared_bytes_per_sm / (blocks_per_sm + 1));
        let grid = Grid {
            blocks: clusters * cluster,
            threads: 32 * (warps + EXPERT_LOADERS),
            cluster,
            shared_bytes,
        };
        Some(Self { kernel, gate_up, down, slices, inbox, inner, inbox_barrier, grid })
    }
}

impl fmt::Display for WholePlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { kernel, gate_up, slices, grid, .. } = self;
        write!(
            f,
            "{} slices={slices} cluster={} stages={}: ",
            kernel.name, grid.cluster, gate_up.shared.ring.stages
        )?;
        write!(f, "{} blocks of {} threads", grid.blocks, grid.threads)
    }
}
