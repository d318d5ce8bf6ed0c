//! The parameters and constants of the experts' own product, which is for experts that have few tokens each.

use super::visits::{Slots, Sorted, Visits};
use crate::layout::{Channel, Format, TILE_ROWS};
use crate::params::{Activation, Matrix, Packed, Scales, PIECE_BYTES, SPAN_BYTES, TILE_STRIPS};

/// The most multiplying warps of a block.
pub const EXPERT_WARPS: u32 = 8;

/// The loading warps, which come after them.
pub const EXPERT_LOADERS: u32 = 2;

/// The most stages of the ring.
pub const EXPERT_STAGES: u32 = 8;

/// The tokens of a narrow tile.
pub const NARROW_EXPERT_TOKENS: u32 = 8;

/// The tokens of a wide one, which multiplies only the eights that it has. The warp that loads x has a lane for each.
pub const WIDE_EXPERT_TOKENS: u32 = 32;

/// The bytes in which a multiplying warp leaves its sums for eight tokens.
pub const EXPERT_SUMS_BYTES: u32 = TILE_STRIPS * PIECE_BYTES;

/// A row tile's channels.
pub const TILE_CHANNEL_BYTES: u32 = TILE_ROWS * core::mem::size_of::<Channel>() as u32;

/// The steps of a span, which is what a warp multiplies in one round.
#[inline(always)]
pub const fn expert_span_steps(format: Format) -> u32 {
    if 2 * format.step_bytes() <= SPAN_BYTES {
        2
    } else {
        1
    }
}

/// The warps that an SM has registers for, in a kernel with tiles of this many tokens. The catalogue bounds it to that.
pub const fn resident_expert_warps(tokens: u32) -> u32 {
    if tokens == NARROW_EXPERT_TOKENS {
        20
    } else {
        12
    }
}

/// What becomes of a product's values, after their scales and biases.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(u32)]
pub enum Ending {
    /// They are the output.
    #[default]
    Plain,
    /// Rows alternate between up and gate, which are joined.
    Gated,
    /// They are a gate, and are kept in f32 for the next launch.
    Gate,
    /// They are an up, and are joined with that gate.
    Up,
}

/// How up and gate are joined.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Gating {
    /// The function of the gate, unless there is a limit.
    pub activation: Activation,
    /// 0, or L in `(clamp(up, -L, L) + 1) g sigmoid(alpha g)`, where `g = min(gate, L)`.
    pub limit: f32,
    /// That alpha.
    pub alpha: f32,
}

/// A ring, which starts at the start of shared memory.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct RingLayout {
    /// The size of a stage.
    pub stage_bytes: u32,
    /// The stages, from 2 to [`EXPERT_STAGES`].
    pub stages: u32,
    /// Where each stage's two mbarriers lie.
    pub barriers: u32,
}

/// Where things lie in shared memory. Each stage starts with every row tile's codes.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct ExpertLayout {
    /// The ring.
    pub ring: RingLayout,
    /// Within a stage: each row tile's records.
    pub records: u32,
    /// The bytes of one row tile's.
    pub record_room: u32,
    /// Within a stage: each row tile's channels, in an item's last round.
    pub channels: u32,
    /// Within a stage: the round's x.
    pub x: u32,
    /// The bytes from one token to the next in it. The padding spreads tokens over the banks.
    pub token_pitch: u32,
    /// Within a stage: for quantised x, each token's f32 scale for each turn.
    pub x_scales: u32,
    /// Within a stage: the item's first row, its count of tokens and its first row tile. No tokens ends the block.
    pub header: u32,
    /// Each multiplying warp's [`EXPERT_SUMS_BYTES`]. For a joint product, they and the stages start at multiples of 1024.
    pub sums: u32,
}

/// The parameters of the experts' product. An *item* is a tile of one expert's tokens by some of its row tiles, and blocks
/// take items in turn.
///
/// ```text
///             K ->
/// row tile 0   | w0 w1 w2 w3 w0 w1 w2 w3 |   `2^k_shift` warps take turns, a span each
/// row tile 1   | w4 w5 w6 w7 w4 w5 w6 w7 |   and an item has `2^row_shift` row tiles
/// ```
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct ExpertParams {
    /// The visits.
    pub visits: Visits,
    /// Their tiles, unless each visit is one.
    pub sorted: Sorted,
    /// Where each is one, the visits past which none is of these experts.
    pub direct_visits: u32,
    /// The experts.
    pub slots: Slots,
    /// Their weights, one after another. A record of no bytes means that there are none.
    pub packed: Packed,
    /// 1 where the ids and the tiles were written before the previous kernel let this one start.
    pub ids_are_settled: u32,
    /// x as the format takes it, aligned to 16 bytes. A narrow e4m3 product also takes 16 bits, and quantises them by blocks.
    pub x: Matrix,
    /// Its scales, if it is quantised.
    pub x_scales: Scales,
    /// 1 where x has a row for each token, and 0 where it has one for each visit.
    pub x_is_by_token: u32,
    /// The 16-bit output, with a row for each visit. A gate gives only its shape.
    pub y: Matrix,
    /// The f32 gate, whose rows have twice y's pitch.
    pub gate: u64,
    /// The factor of the sums.
    pub alpha: f32,
    /// What becomes of the values.
    pub ending: Ending,
    /// How up and gate are joined.
    pub gating: Gating,
    /// The base-2 logarithm of an item's row tiles.
    pub row_shift: u32,
    /// The base-2 logarithm of the warps on each of them.
    pub k_shift: u32,
    /// The items of one tile of tokens.
    pub row_sets: u32,
    /// The rounds of an item.
    pub rounds: u32,
    /// Where things lie.
    pub shared: ExpertLayout,
}

impl ExpertParams {
    /// The multiplying warps of a block.
    #[inline(always)]
    pub const fn warps(&self) -> u32 {
        1 << (self.row_shift + self.k_shift)
    }
}
