//! What follows from the width of a Hopper product's token tile.

use crate::layout::{Format, Order, Quantizer};
use crate::method::Method;

/// Sums are exchanged, and outputs stored, in chunks of this many tokens.
pub const CHUNK_TOKENS: u32 = 32;

/// A swapped product's warps store their own tokens, which come in runs of this many.
pub const SWAPPED_BOX_TOKENS: u32 = 16;

/// The tokens that one TMA store takes. They divide the tile, so that none reaches into the next.
#[inline(always)]
pub const fn box_tokens(method: Method, tokens: u32) -> u32 {
    match method.swapped_row_tiles() {
        Some(_) => SWAPPED_BOX_TOKENS,
        None => 1 << (tokens | CHUNK_TOKENS).trailing_zeros(),
    }
}

/// The token tile whose kernels can quantise x themselves.
pub const RESIDENT_TOKENS: u32 = 8;

/// The shared memory in which a block finds each token's scale when it quantises x itself.
pub const RESIDENT_SCRATCH_BYTES: u32 = 128;

/// The most multiplying warps of a block, each of which has a flag for the sums that it hands over.
pub const MOST_MULTIPLYING_WARPS: u32 = 16;

/// The most clusters that hand their sums for one tile to another. Each lane waits for one.
pub const MOST_GIVERS: u32 = 32;

/// Block scales are copied for this many steps at once. Where a token's scales are neighbours in memory,
/// they then take one pass through L1 between them, or one row of TMA's box.
pub const SCALE_STEPS: u32 = 4;

/// The three ways in which a warpgroup goes from tile to tile.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TileClass {
    /// One chunk or less. Outputs go from registers straight to y.
    Narrow,
    /// Two chunks. Outputs go through shared memory.
    Medium,
    /// More. The work between two tiles goes behind the steps of one of them.
    Wide,
}

impl TileClass {
    /// The class of a tile of this many tokens.
    #[inline(always)]
    pub const fn of(tokens: u32) -> TileClass {
        match (tokens + CHUNK_TOKENS - 1) / CHUNK_TOKENS {
            0 | 1 => TileClass::Narrow,
            2 => TileClass::Medium,
            _ => TileClass::Wide,
        }
    }

    /// Whether it is [`TileClass::Narrow`].
    #[inline(always)]
    pub const fn is_narrow(self) -> bool {
        matches!(self, TileClass::Narrow)
    }

    /// Whether it is [`TileClass::Wide`]. Only the other classes' warpgroups can take turns along K.
    #[inline(always)]
    pub const fn is_wide(self) -> bool {
        matches!(self, TileClass::Wide)
    }
}

/// Whether a kernel can end a tile that another block began. The narrowest are kept short instead, and the widest have no
/// registers for it beside a second set of sums and their tokens' scales.
#[inline(always)]
pub const fn can_balance(method: Method, tokens: u32) -> bool {
    tokens > RESIDENT_TOKENS && (tokens < 256 || method.has_spare_registers() || method.has_block_scales())
}

/// Whether a cluster's blocks can each load a part of x for all of them. A part is a multiple of a swizzle's 8 rows.
#[inline(always)]
pub const fn can_share_x(tokens: u32) -> bool {
    tokens >= CHUNK_TOKENS && tokens % 16 == 0
}

/// What a kernel can quantise 16-bit x with, by token, if it can.
#[inline(always)]
pub const fn resident_quantizer(format: Format, method: Method, tokens: u32) -> Option<Quantizer> {
    if tokens == RESIDENT_TOKENS && !method.has_block_scales() {
        format.x.quantizer()
    } else {
        None
    }
}

/// The steps that a warpgroup multiplies between two waits. Codes that expand in registers take two, while the
/// sums leave room for both.
#[inline(always)]
pub const fn burst_steps(format: Format, tokens: u32) -> u32 {
    1 + (format.expands_step_pairs() && tokens <= 128) as u32
}

/// Whether a wide tile's outputs wait in registers while the next one begins. They take half as many as the sums.
#[inline(always)]
pub const fn defers_stores(format: Format, method: Method, tokens: u32) -> bool {
    let loop_registers = if matches!(format.coding.order, Order::Fragments) { 36 } else { 24 };
    TileClass::of(tokens).is_wide()
        && method.has_spare_registers()
        && 3 * tokens / 4 + loop_registers <= Budget::of(method, tokens).multiplier_registers
}

/// The warps, besides x's, that copy block scales. From 128 tokens there are too many for x's warp to keep up.
#[inline(always)]
pub const fn scale_warps(method: Method, tokens: u32) -> u32 {
    if method.has_block_scales() && tokens >= 128 {
        2
    } else {
        0
    }
}

/// The bytes from one step's token scales to the next one's. The padding spreads steps over the banks.
#[inline(always)]
pub const fn scale_pitch(tokens: u32) -> u32 {
    4 * (tokens + 32 / SCALE_STEPS)
}

/// How a block's threads and registers are shared out. The catalogue checks each kernel against its budget.
#[derive(Clone, Copy, Debug)]
pub struct Budget {
    /// The most multiplying warpgroups in a block.
    pub warpgroups: u32,
    /// The threads after them. Two warps load; a whole warpgroup is there to give up its registers.
    pub loader_threads: u32,
    /// The registers that a loading thread keeps.
    pub loader_registers: u32,
    /// The registers that a multiplying thread then has.
    pub multiplier_registers: u32,
}

/// Each of an SM's four quarters has this many registers for each lane.
const QUARTER_REGISTERS: u32 = 512;

impl Budget {
    /// The budget of a kernel.
    #[inline(always)]
    pub const fn of(method: Method, tokens: u32) -> Budget {
        let (warpgroups, loader_threads, loader_registers, multiplier_registers) = match tokens {
            0..=64 if matches!(method, Method::SingleSwapped) => (4, 64, 96, 96),
            _ if matches!(method, Method::SingleSwapped) => (4, 128, 32, 112),
            // With fewer warpgroups, the few registers at launch let two blocks share an SM.
            0..=192 if matches!(method, Method::Swapped | Method::ThreeHalvesSwapped) => (3, 128, 32, 160),
            _ if method.swapped_row_tiles().is_some() => (2, 128, 40, 232),
            0..=32 => (4, 64, 96, 96),
            33..=64 => (4, 128, 32, 112),
            65..=128 => (3, 128, 32, 160),
            129..=176 if method.has_spare_registers() => (3, 128, 32, 160),
            129..=192 => (2, 128, 40, 232),
            // A third would leave 160 registers for up to 128 sums and all else.
            _ => (2, 128, 24, 240),
        };
        Budget { warpgroups, loader_threads, loader_registers, multiplier_registers }
    }

    /// The threads of a block with this many multiplying warpgroups.
    #[inline(always)]
    pub const fn threads(self, warpgroups: u32) -> u32 {
        128 * warpgroups + self.loader_threads
    }

    /// Each thread's registers at launch: the most with which the largest block fits an SM.
    #[inline(always)]
    pub const fn launch_registers(self) -> u32 {
        QUARTER_REGISTERS / ((self.threads(self.warpgroups) + 127) / 128) / 8 * 8
    }

    /// Whether the loaders hand registers to the multipliers.
    #[inline(always)]
    pub const fn moves_registers(self) -> bool {
        self.multiplier_registers > self.launch_registers()
    }

    /// Whether the loaders give up as many registers as the multipliers claim. If not, the claim waits for ever.
    pub const fn is_balanced(self) -> bool {
        let used =
            128 * self.warpgroups * self.multiplier_registers + self.loader_threads * self.loader_registers;
        used <= self.threads(self.warpgroups) * self.launch_registers()
    }

    /// Whether an SM has the registers for this many of the kernel's threads at once.
    pub const fn fits_an_sm(self, threads: u32) -> bool {
        (threads + 127) / 128 * self.launch_registers() <= QUARTER_REGISTERS
    }
}
