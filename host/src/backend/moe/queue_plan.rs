//! Plans the queued product: its kernel, its jobs and its shared memory.

use std::fmt;

use lowbit_kernels::catalog::{ExpertProduct, Method, QUEUED_PRODUCTS};
use lowbit_kernels::layout::{Accumulator, Order, STEP_X_BYTES, Scaling};
use lowbit_kernels::params::{
    EXPERT_STAGES, HEADER_BYTES, MAILBOX_BYTES, MOST_FEW_TOKENS, Number, OUTPUT_STAGING_BYTES,
    QUEUED_THREADS, QUEUED_WARPGROUPS, QueuedLayout, RingLayout, TILE_CHANNEL_BYTES, queued_round_steps,
};
use lowbit_kernels::target::Target;

use crate::backend::machine::Machine;
use crate::backend::task::Shape;
use crate::gpu::Grid;

/// The most slices of down's K, and the most rows that their outputs may take between them.
pub const MOST_DOWN_SLICES: u32 = 8;
pub const MOST_SLICED_ROWS: u32 = 4096;

/// The period of x's swizzle.
const STAGE_ALIGNMENT: u32 = 1024;
/// Drawing a job takes three loads, one after another, which this many bytes of weights hide.
const DRAWING_BYTES: u32 = 64 << 10;
/// A block draws one job at a time, so with fewer bytes to a job it would wait for the next.
const LEAST_JOB_BYTES: u32 = 96 << 10;
/// Down is sliced until each SM is likely to have this many jobs, so that the last ones end at about the same time.
const JOBS_PER_SM: f64 = 3.0;
/// With fewer rounds than this, a slice would spend too much on its outputs.
const LEAST_SLICE_ROUNDS: u32 = 8;

/// The cheapest kernel that gives a right result for these weights and this x, if there is any.
pub fn kernel(target: Target, shape: Shape, x: Number) -> Option<&'static ExpertProduct> {
    let Shape { format, record, steps, .. } = shape;
    let x = format.x.quantizer().map_or(x, Number::quantized_by);
    let is_exact = record.float_bytes != 4 && (x != Number::Bf16 || record.exact_in_bf16);
    let sums_fit = match format.accumulator {
        Accumulator::I32 { most_k } => steps * format.step_k() <= most_k,
        Accumulator::F32 | Accumulator::Short => true,
    };
    QUEUED_PRODUCTS.iter().find(|kernel| {
        let takes_scales = kernel.method != Method::Native || is_exact || record.float_bytes == 0;
        kernel.target == target && (kernel.format, kernel.x) == (format, x) && takes_scales && sums_fit
    })
}

/// The tokens up to which every tile has the same arithmetic. Where one scale serves a whole round, narrow tiles scale
/// their sums, and wider ones their weights.
pub fn most_tokens_alike(Shape { format, record, .. }: Shape) -> u32 {
    let round_columns = queued_round_steps(format) * format.step_k();
    let has_one_scale = record.group_shift >= round_columns.ilog2() && !record.has_addends;
    if format.scaling == Scaling::Groups && has_one_scale { MOST_FEW_TOKENS } else { u32::MAX }
}

fn rounds(shape: Shape) -> u32 {
    shape.steps / queued_round_steps(shape.format)
}

pub fn row_sets(shape: Shape) -> u32 {
    shape.row_tiles.div_ceil(QUEUED_WARPGROUPS)
}

fn rounds_holding(shape: Shape, bytes: u32) -> u32 {
    bytes.div_ceil(QUEUED_WARPGROUPS * queued_round_steps(shape.format) * shape.format.step_bytes())
}

/// The rounds that hide the drawing of a job.
pub fn lead_rounds(shape: Shape) -> u32 {
    rounds_holding(shape, DRAWING_BYTES)
}

/// The slices that would suit one group's down.
pub fn wanted_slices(down: Shape, likely_tiles: f64, sm_count: u32) -> u32 {
    let jobs = likely_tiles.max(1.0) * f64::from(row_sets(down));
    let wanted = (JOBS_PER_SM * f64::from(sm_count) / jobs).ceil() as u32;
    wanted.min(rounds(down) / LEAST_SLICE_ROUNDS).max(1)
}

/// How one product is cut into jobs.
#[derive(Clone, Copy, Debug)]
pub struct Jobs {
    pub row_sets: u32,
    pub run: u32,
    pub slices: u32,
}

impl Jobs {
    pub fn new(shape: Shape, slices: u32) -> Self {
        let run = (rounds_holding(shape, LEAST_JOB_BYTES) * slices).div_ceil(rounds(shape));
        Self { row_sets: row_sets(shape), run: run.min(row_sets(shape)), slices }
    }

    pub fn of_each_tile(self) -> u32 {
        self.row_sets.div_ceil(self.run) * self.slices
    }
}

/// A launch, less its addresses and its jobs.
#[derive(Clone, Copy, Debug)]
pub struct QueuePlan {
    pub kernel: &'static ExpertProduct,
    pub tile_tokens: u32,
    pub shared: QueuedLayout,
    pub grid: Grid,
}

impl QueuePlan {
    /// The most tokens of a tile, if there is a kernel and it fits.
    pub fn widest(machine: Machine, shape: Shape, x: Number) -> Option<u32> {
        Some(Self::new(machine, shape, x, kernel(machine.skeleton.target(), shape, x)?.tokens)?.tile_tokens)
    }

    /// `None` unless there is a kernel, and two stages fit.
    pub fn new(machine: Machine, shape: Shape, x: Number, tile_tokens: u32) -> Option<Self> {
        let kernel =
            kernel(machine.skeleton.target(), shape, x).filter(|kernel| kernel.tokens >= tile_tokens)?;
        let Shape { format, record, .. } = shape;
        let steps = queued_round_steps(format);
        let record_room = record.groups(steps * format.step_k()) * record.bytes();
        let x_scales = steps * tile_tokens * STEP_X_BYTES;
        let header = x_scales + format.x.quantizer().map_or(0, |_| 4 * tile_tokens);
        // Weights that the tensor cores read from shared memory are swizzled too.
        let alignment = if matches!(format.coding.order, Order::Fragments | Order::Matrices) {
            STEP_X_BYTES
        } else {
            STAGE_ALIGNMENT
        };
        let codes = (header + HEADER_BYTES).next_multiple_of(alignment);
        let records = codes + QUEUED_WARPGROUPS * steps * format.step_bytes();
        let channels = records + QUEUED_WARPGROUPS * record_room;
        let stage_bytes =
            (channels + QUEUED_WARPGROUPS * TILE_CHANNEL_BYTES).next_multiple_of(STAGE_ALIGNMENT);

        let fixed_bytes = OUTPUT_STAGING_BYTES + MAILBOX_BYTES + 16 * EXPERT_STAGES;
        let stages =
            (machine.shared_bytes_per_block.saturating_sub(fixed_bytes) / stage_bytes).min(EXPERT_STAGES);
        let staging = stages * stage_bytes;
        let mailbox = staging + OUTPUT_STAGING_BYTES;
        let ring = RingLayout { stage_bytes, stages, barriers: mailbox + MAILBOX_BYTES };
        (stages >= 2).then_some(Self {
            kernel,
            tile_tokens,
            shared: QueuedLayout {
                ring,
                x_scales,
                codes,
                records,
                record_room,
                channels,
                header,
                staging,
                mailbox,
            },
            grid: Grid {
                blocks: machine.sm_count(),
                threads: QUEUED_THREADS,
                cluster: 1,
                shared_bytes: staging + fixed_bytes,
            },
        })
    }
}

impl fmt::Display for QueuePlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { kernel, tile_tokens, shared, grid } = self;
        write!(f, "{} tokens={tile_tokens} stages={}: ", kernel.name, shared.ring.stages)?;
        write!(f, "{} blocks of {} threads", grid.blocks, grid.threads)
    }
}
