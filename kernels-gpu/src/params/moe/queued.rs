//! The parameters and constants of the queued product, which takes experts with any count of tokens on wgmma.

use super::product::{Gating, RingLayout};
use super::visits::{Slots, Sorted};
use crate::layout::Format;
use crate::params::{Matrix, Number, Packed, RecordForm, Scales};

/// The multiplying warpgroups of a block. Each has one row tile of a *row set*.
pub const QUEUED_WARPGROUPS: u32 = 4;

/// The threads of a block: those, and one more warpgroup, which takes jobs and loads them.
pub const QUEUED_THREADS: u32 = 128 * (QUEUED_WARPGROUPS + 1);

/// An expert's tokens are dealt to its tiles in units of this many.
pub const TOKEN_UNIT: u32 = 16;

/// The widest tile whose sums the registers can hold twice, and so the widest that may scale sums and not weights.
pub const MOST_FEW_TOKENS: u32 = 64;

/// The most tokens of any kernel's tile.
pub const MOST_QUEUED_TOKENS: u32 = 128;

/// The bytes of a job's description, and of an item's.
pub const HEADER_BYTES: u32 = 32;

/// The shared memory in which a job waits for the loading warps: two mbarriers, the job, and each token's row of x.
pub const MAILBOX_BYTES: u32 = 16 + HEADER_BYTES + 4 * MOST_QUEUED_TOKENS;

/// The shared memory through which outputs leave.
pub const OUTPUT_STAGING_BYTES: u32 = 16 << 10;

/// The steps of one stage.
#[inline(always)]
pub const fn queued_round_steps(format: Format) -> u32 {
    1 + format.expands_step_pairs() as u32
}

/// Where things lie in shared memory. Each stage starts with x, step after step, at the width of its own tile.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct QueuedLayout {
    /// The ring, whose stages are multiples of 1024 bytes.
    pub ring: RingLayout,
    /// Within a stage: for quantised x, each token's f32 scale.
    pub x_scales: u32,
    /// Within a stage: each row tile's codes.
    pub codes: u32,
    /// Within a stage: each row tile's records.
    pub records: u32,
    /// The bytes of one row tile's.
    pub record_room: u32,
    /// Within a stage: each row tile's channels, in an item's last round.
    pub channels: u32,
    /// Within a stage: its item.
    pub header: u32,
    /// [`OUTPUT_STAGING_BYTES`], at a multiple of 1024.
    pub staging: u32,
    /// [`MAILBOX_BYTES`].
    pub mailbox: u32,
}

/// One of a launch's two products.
///
/// An *item* is a tile of one expert's tokens, by one row set, by one slice of K. A *job* is a run of items that differ
/// only in their row sets.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Phase {
    /// The experts' weights, one after another.
    pub packed: Packed,
    /// x as the format takes it, aligned to 16 bytes.
    pub x: Matrix,
    /// Its scales, if it is quantised.
    pub x_scales: Scales,
    /// 1 where x has a row for each token, and 0 where it has one for each visit.
    pub x_is_by_token: u32,
    /// The output, whose rows have room for whole vectors. It has 16 bits, unless gate and up quantise it, or down has
    /// several slices. Those are f32.
    pub y: Matrix,
    /// The factor of the sums.
    pub alpha: f32,
    /// The row sets of an expert.
    pub row_sets: u32,
    /// The most of a job.
    pub run: u32,
    /// The slices of K, each of at least one round. Only down has several.
    pub slices: u32,
    /// The jobs of one tile of tokens, or 0 where the launch leaves this product out.
    pub tile_jobs: u32,
}

/// The parameters of the queued product. Blocks draw jobs by number, first all those of gate and up and then those of down.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct QueuedParams {
    /// The tiles.
    pub sorted: Sorted,
    /// The experts.
    pub slots: Slots,
    /// The u32 number of the next job, which starts at 0.
    pub next_job: u64,
    /// The product whose rows alternate between up and gate.
    pub gate_up: Phase,
    /// How those are joined.
    pub gating: Gating,
    /// The 16-bit type that the result is rounded to, even where it is then quantised.
    pub halves: Number,
    /// Where the scales go if it is quantised to e4m3, by blocks.
    pub inner_scales: Scales,
    /// The product of that result.
    pub down: Phase,
    /// The rows from one slice's outputs to the next one's.
    pub slice_rows: u32,
    /// The form of both products' records. One of no bytes means that there are none.
    pub record: RecordForm,
    /// The rounds before the end of a job's loads at which the next job is drawn.
    pub lead_rounds: u32,
    /// The lanes that arrive for a multiplying warp: 1, after the warp has synchronised, or all 32.
    pub arriving_lanes: u32,
    /// Where things lie.
    pub shared: QueuedLayout,
}
