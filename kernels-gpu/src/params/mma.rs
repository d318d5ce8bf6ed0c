//! The parameters and tile constants of the products for cards without wgmma.

use super::{Gating, GemmParams, Slots, Sorted, STRIP_ROWS};
use crate::layout::{Format, Input, Quantizer, Scaling, STEP_X_BYTES, TILE_ROWS};
use crate::method::Method;
use crate::target::Target;

/// The warps of a block.
pub const MMA_WARPS: u32 = 8;

/// Its threads.
pub const MMA_THREADS: u32 = 32 * MMA_WARPS;

/// The strips that one warp multiplies.
pub const MMA_WARP_STRIPS: u32 = 2;

/// The row tiles of a block whose warps take no turns.
pub const MMA_ROW_TILES: u32 = MMA_WARPS * MMA_WARP_STRIPS * STRIP_ROWS / TILE_ROWS;

/// The most stages of the ring, which has two at least. Two rounds on their way keep memory busy, unless they are so short as
/// one step of the narrowest tile. Each further count takes the inner loop a branch.
#[inline(always)]
pub const fn mma_most_stages(format: Format, tokens: u32) -> u32 {
    3 + (tokens <= 16 && mma_burst_steps(format, tokens) == 1) as u32
}

/// The fewest pairs of steps in a stint. With fewer, handing sums over takes longer than making them.
pub const MMA_LEAST_STINT_PAIRS: u32 = 2;

/// The blocks for which an SM has the registers. The catalogue bounds each kernel to that.
pub const fn mma_resident_blocks(method: Method, tokens: u32) -> u32 {
    let most_tokens = if matches!(method, Method::Native | Method::Split) { 32 } else { 16 };
    1 + (tokens <= most_tokens) as u32
}

/// The steps that a warp multiplies between two barriers. Small codes take two, unless x's would leave too short a ring.
#[inline(always)]
pub const fn mma_burst_steps(format: Format, tokens: u32) -> u32 {
    1 + (format.step_bytes() <= 2048 && tokens <= 64) as u32
}

/// Whether x and the weights are e4m3, which the target cannot multiply. Both then widen to f16.
#[inline(always)]
pub const fn mma_widens(target: Target, format: Format) -> bool {
    matches!(format.x, Input::Quantized(Quantizer::E4m3)) && !target.e4m3
}

/// The bytes that a step of x takes in a stage. Every thread makes as many copies, so there may be rows to spare.
#[inline(always)]
pub const fn mma_step_x_bytes(format: Format, tokens: u32) -> u32 {
    let pass_bytes = 16 * MMA_THREADS / mma_burst_steps(format, tokens);
    (tokens * STEP_X_BYTES + pass_bytes - 1) / pass_bytes * pass_bytes
}

/// The bytes that a burst's x takes in a stage.
#[inline(always)]
pub const fn mma_x_bytes(target: Target, format: Format, tokens: u32) -> u32 {
    (mma_burst_steps(format, tokens) * mma_step_x_bytes(format, tokens)) << mma_widens(target, format) as u32
}

/// The most bytes of records that a row tile has in one step, of the forms that a method takes.
#[inline(always)]
pub const fn mma_most_record_bytes(format: Format, method: Method) -> u32 {
    TILE_ROWS
        * match (format.scaling, method) {
            _ if !method.reads_records(format) => 0,
            (Scaling::SubBlocks(kind), _) => kind.row_bytes(),
            (_, Method::Summed | Method::BlockScaled) => 4 + 1,
            (_, Method::Precise) => 2 * (4 + 4 + 1),
            _ => 2 * (2 + 2 + 1),
        }
}

/// The experts of a block, whose tiles a sort has listed. A balanced schedule deals them out again once their count is known.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct SortedExperts {
    /// The list, whose `tiles` is 0 in any other product. Its `tokens` is 0 where x has a row for each row of y.
    pub sorted: Sorted,
    /// Those that the launch serves.
    pub slots: Slots,
    /// How up and gate are joined, if it has a limit.
    pub gating: Gating,
}

/// The parameters of the `mma` products. Each block is a cluster, and takes tile after tile.
///
/// ```text
///             K ->                        K ->
/// row tile 0   | w0 w1 |      row tile 0   | w0 w1 | w4 w5 | w0 w1 |   two warps have a row tile, 32 rows each, and
/// row tile 1   | w2 w3 |  or  row tile 1   | w2 w3 | w6 w7 | w2 w3 |   with a `k_shift` of 1 two more take turns with them
/// row tile 2   | w4 w5 |
/// row tile 3   | w6 w7 |
/// ```
///
/// A stage has a burst of x for each turn, and then each pair of warps' codes, their records, and any scales of x.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct MmaParams {
    /// Its `warpgroups` are its row tiles. x's pitch fits 32 bits.
    pub gemm: GemmParams,
    /// The tiles, in place of the schedule's.
    pub experts: SortedExperts,
}
