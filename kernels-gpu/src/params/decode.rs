//! The parameters and constants of the decode product, which multiplies up to 16 tokens at the speed of memory.

use super::{Problem, VECTOR};
use crate::layout::{Format, Scaling, TILE_ROWS};
use crate::method::Method;

/// The multiplying warps of a block.
pub const DECODE_WARPS: u32 = 8;

/// Its loading warps, which come after them.
pub const DECODE_LOADERS: u32 = 4;

/// The threads of a block.
pub const DECODE_THREADS: u32 = 32 * (DECODE_WARPS + DECODE_LOADERS);

/// The registers of a loading thread, where two blocks share an SM and so each thread starts with 80.
pub const DECODE_LOADER_REGISTERS: u32 = 64;

/// Those of a multiplying thread then.
pub const DECODE_MULTIPLIER_REGISTERS: u32 = 88;

/// The most stages of the ring. Each multiplying warp sets up one.
pub const DECODE_STAGES: u32 = DECODE_WARPS;

/// The most tokens.
pub const DECODE_TOKENS: u32 = 16;

/// The rows of a strip, which is one `mma`'s.
pub const STRIP_ROWS: u32 = 16;

/// The strips of a row tile.
pub const TILE_STRIPS: u32 = TILE_ROWS / STRIP_ROWS;

/// The most strips that one warp multiplies.
pub const WARP_STRIPS: u32 = 4;

/// One 16-byte load from each lane. A strip has two such pieces of codes in each span of K.
pub const PIECE_BYTES: u32 = 32 * 16;

/// A piece for each strip of a row tile.
pub const PLANE_BYTES: u32 = TILE_STRIPS * PIECE_BYTES;

/// A row tile's codes for a span.
pub const SPAN_BYTES: u32 = 2 * PLANE_BYTES;

/// The most tokens that one loading thread gathers or applies a norm to.
pub const WEIGHED_TOKENS: u32 = 4;

/// The columns of a span, which is what a warp multiplies in one round.
#[inline(always)]
pub const fn span_columns(format: Format) -> u32 {
    2 * PIECE_BYTES * 8 / format.coding.bits / STRIP_ROWS
}

/// The base-2 logarithm of the vectors that a token has in a span.
#[inline(always)]
pub const fn span_vector_shift(format: Format) -> u32 {
    (span_columns(format) / VECTOR).trailing_zeros()
}

/// Whether a kernel that reads a record every `run` columns has room for f32 scales. Short runs are left without, so
/// that their records take less of the ring.
#[inline(always)]
pub const fn takes_f32_scales(format: Format, method: Method, run: u32) -> bool {
    matches!(method, Method::Precise) || run == span_columns(format)
}

/// The room for one strip's part of a record: its scales, then any addends, then its zero points. A K-quant's is as it is packed.
#[inline(always)]
pub const fn strip_record_bytes(format: Format, method: Method, run: u32) -> u32 {
    if let Scaling::SubBlocks(kind) = format.scaling {
        return kind.strip_bytes();
    }
    let floats = STRIP_ROWS * if takes_f32_scales(format, method, run) { 4 } else { 2 };
    floats * if matches!(method, Method::Precise) { 2 } else { 1 } + STRIP_ROWS
}

/// How the work is divided.
///
/// ```text
///              K ->   rank 0                rank 1          a pair of blocks may take half of K each
/// strips 0 1 2   | w0 w1 w2 w3 w0 w1 | w0 w1 w2 w3 w0 w1 |   `2^k_shift` warps take turns, a span each
/// strips 3 4     | w4 w5 w6 w7 w4 w5 | w4 w5 w6 w7 w4 w5 |   and the others have other strips
/// ```
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct DecodeSplit {
    /// The blocks, or pairs, that have any strips. Each has at least one for each team of warps.
    pub busy: u32,
    /// The fewest strips of those.
    pub strips: u32,
    /// The first of them that have one more.
    pub fuller: u32,
    /// 1 where pairs of blocks divide K, else 0.
    pub pair_shift: u32,
    /// The base-2 logarithm of the warps that share strips.
    pub k_shift: u32,
    /// The spans of all K.
    pub spans: u32,
    /// The stages of the ring, from 2 to [`DECODE_STAGES`].
    pub stages: u32,
}

/// Where things lie in shared memory. The ring starts at 0.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct DecodeLayout {
    /// The size of a stage. It starts with the codes.
    pub stage_bytes: u32,
    /// The size of all the stages.
    pub ring_bytes: u32,
    /// Within a stage: each turn's records.
    pub records: u32,
    /// Within a stage: the round's x.
    pub x: u32,
    /// The bytes from one token to the next in it. The padding spreads tokens over the banks.
    pub token_pitch: u32,
    /// All of x, with a vector of zeros after each token, if the kernel gathers it.
    pub whole_x: u32,
    /// Each row's `Channel`.
    pub channels: u32,
    /// Each token's sum of squares, in a part for each loading warp.
    pub squares: u32,
    /// What the other block of a pair sends: 16 bytes for each token's squares, then the sums of every other strip.
    pub inbox: u32,
    /// The inbox's mbarrier, then two for each of [`DECODE_STAGES`].
    pub barriers: u32,
}

/// The parameters of the decode products. They take no experts.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct DecodeParams {
    /// Who computes what.
    pub split: DecodeSplit,
    /// Where they keep it.
    pub shared: DecodeLayout,
    /// The u32 column of x for each packed column, padded to whole vectors, or 0 if the kernel does not gather.
    pub columns: u64,
    /// The columns of x as the weights take it, which a gather can make more than K.
    pub packed_columns: u32,
    /// What to compute.
    pub problem: Problem,
}
