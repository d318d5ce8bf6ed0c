//! The packed weights, as both the packers and the kernels see them. One copy serves every M and every card.
//!
//! Rows go in tiles of 64, and K in steps: as much of K as 128 bytes of x hold. A layer is three arrays.
//!
//! | Array | Order | Holds |
//! |---|---|---|
//! | codes | `[expert][row tile][step][Format::step_bytes]` | The weights, in the order that the tensor cores take them. Row tiles are [`Format::tile_bytes`] apart |
//! | records | `[expert][row tile][group][Record::bytes]` | What varies along K: group scales and zeros, or block scales |
//! | channels | `[expert][packed row]` of [`Channel`] | What the epilogue applies |
//!
//! Rows pad to whole tiles and K to an even number of steps. x reads as zero past K, so padding needs only
//! be finite, with valid sparse metadata.

mod format;
mod fp4;
mod k_quant;
mod record;
mod sparse;

pub use format::{Accumulator, Coding, Format, Input, Order, Outputs, Quantizer, Scaling};
pub use fp4::{e2m1_pair, spread_e2m1, MX_TOP_EXPONENT, NV_TOP_EXPONENT};
pub use k_quant::KQuant;
pub use record::Record;
pub use sparse::{sparse_metadata_bit, SPARSE_KEPT_BYTES};

/// The rows of a tile, which is what one warpgroup multiplies.
pub const TILE_ROWS: u32 = 64;

/// The bytes of each row of x that one step covers, which is the width of TMA's widest swizzle.
pub const STEP_X_BYTES: u32 = 128;

/// Up and gate alternate in runs of this many rows, so that one thread holds both sums of a channel.
pub const GATE_RUN: u32 = 8;

/// Where TMA and wgmma keep byte `offset` of a tile whose rows are `row_bytes` wide: 32, 64 or 128.
#[inline(always)]
pub const fn swizzle(offset: u32, row_bytes: u32) -> u32 {
    offset ^ ((offset >> 3) & (row_bytes - 16))
}

/// Where a byte of a row lies in a step of [`Order::Matrices`].
#[inline(always)]
pub const fn matrix_byte(row: u32, byte: u32) -> u32 {
    let matrix = (byte / 32 * (TILE_ROWS / 8) + row / 8) * 2 + byte / 16 % 2;
    (8 * matrix + row % 8) * 16 + byte % 16
}

/// The packed row of an output channel's up or gate weights.
pub const fn gated_row(channel: u32, gate: bool) -> u32 {
    channel / GATE_RUN * 2 * GATE_RUN + gate as u32 * GATE_RUN + channel % GATE_RUN
}

/// The row tiles of a layer, or of each expert, with `n` outputs.
pub const fn row_tiles(n: u32, gated: bool) -> u32 {
    let channels = TILE_ROWS >> gated as u32;
    (n + channels - 1) / channels
}

/// What the epilogue applies to one packed row's sums.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[repr(C)]
pub struct Channel {
    /// Multiplies the sum. It is the whole scale where a row has only one.
    pub scale: f32,
    /// Added after every scale.
    pub bias: f32,
}
