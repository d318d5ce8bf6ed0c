//! The kinds of inner loop, and what each asks of the kernel around it and of the host's plan.

use crate::layout::{Format, Scaling};

/// What a product's inner loop does about scales and rounding.
///
/// Tuning files hold these numbers, so a new method takes a new one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Method {
    /// Weight-only: scales each group of 128's sum. It takes no addends.
    Summed = 0,
    /// Codes that expand in registers, whose scales, if any, are exact in x's type.
    Native = 1,
    /// Weight-only with any scales, applied in f32. Or integers whose sums fit at any K.
    Precise = 2,
    /// FP8 that sums in the tensor cores' accumulator.
    Fast = 3,
    /// FP8 that moves its sums to f32 every 128 of K.
    Promoted = 4,
    /// Promoted FP8 with a scale for each row and token every 128 of K.
    BlockScaled = 5,
    /// The same with x as the A operand. It takes whole pairs of row tiles whose scales are uniform.
    Swapped = 6,
    /// Weight-only with bf16 x and f16 scales, each of which it applies as two bf16. It takes no addends.
    Split = 7,
    /// [`Method::Swapped`] with two pairs of row tiles, which in a gated layer are one block of y's scales.
    DoubleSwapped = 8,
    /// [`Method::Swapped`] with one row tile, for layers that would leave SMs idle.
    SingleSwapped = 9,
    /// [`Method::Swapped`] with three row tiles. A layer's last block may have fewer.
    TripleSwapped = 10,
}

impl Method {
    /// Whether the loop applies x's scales, one for each step. The epilogue then has none.
    #[inline(always)]
    pub const fn has_block_scales(self) -> bool {
        match self {
            Method::BlockScaled
            | Method::SingleSwapped
            | Method::Swapped
            | Method::TripleSwapped
            | Method::DoubleSwapped => true,
            Method::Summed
            | Method::Native
            | Method::Precise
            | Method::Split
            | Method::Fast
            | Method::Promoted => false,
        }
    }

    /// The row tiles of a block whose warpgroups divide the tokens, and not the rows.
    #[inline(always)]
    pub const fn swapped_row_tiles(self) -> Option<u32> {
        match self {
            Method::SingleSwapped => Some(1),
            Method::Swapped => Some(2),
            Method::TripleSwapped => Some(3),
            Method::DoubleSwapped => Some(4),
            Method::Summed
            | Method::Native
            | Method::Precise
            | Method::Split
            | Method::Fast
            | Method::Promoted
            | Method::BlockScaled => None,
        }
    }

    /// The warpgroups that divide a swapped tile of this many tokens. Each takes 64, or in the widest 128.
    #[inline(always)]
    pub const fn swapped_warpgroups(tokens: u32) -> u32 {
        if tokens == 256 {
            2
        } else {
            tokens / 64
        }
    }

    /// Whether the loop reads records.
    #[inline(always)]
    pub const fn reads_records(self, format: Format) -> bool {
        match format.scaling {
            Scaling::Channels => false,
            Scaling::Groups | Scaling::BlockPairs | Scaling::SubBlocks(_) => true,
            Scaling::ChannelsOrBlocks => self.has_block_scales(),
        }
    }

    /// Whether it keeps no second set of sums, so that a wide tile's outputs can wait in registers.
    #[inline(always)]
    pub const fn has_spare_registers(self) -> bool {
        match self {
            Method::Native | Method::Precise | Method::Split | Method::Fast => true,
            Method::Summed
            | Method::Promoted
            | Method::BlockScaled
            | Method::SingleSwapped
            | Method::Swapped
            | Method::TripleSwapped
            | Method::DoubleSwapped => false,
        }
    }
}
