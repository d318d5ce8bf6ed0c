//! The kinds of inner loop, and what each asks of the kernel around it and of the host's plan.

use crate::layout::{Format, Scaling, TILE_ROWS};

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
    /// [`Method::Swapped`] with one and a half row tiles, so that blocks come in finer sizes. The last may have fewer rows.
    ThreeHalvesSwapped = 11,
    /// The same with two and a half.
    FiveHalvesSwapped = 12,
}

impl Method {
    /// Whether the loop applies x's scales, one for each step. The epilogue then has none.
    #[inline(always)]
    pub const fn has_block_scales(self) -> bool {
        matches!(self, Method::BlockScaled) || self.swapped_rows().is_some()
    }

    /// The rows of a block whose warpgroups divide the tokens, and not the rows.
    #[inline(always)]
    pub const fn swapped_rows(self) -> Option<u32> {
        match self {
            Method::SingleSwapped => Some(64),
            Method::ThreeHalvesSwapped => Some(96),
            Method::Swapped => Some(128),
            Method::FiveHalvesSwapped => Some(160),
            Method::TripleSwapped => Some(192),
            Method::DoubleSwapped => Some(256),
            Method::Summed
            | Method::Native
            | Method::Precise
            | Method::Split
            | Method::Fast
            | Method::Promoted
            | Method::BlockScaled => None,
        }
    }

    /// The row tiles in which those lie.
    #[inline(always)]
    pub const fn swapped_row_tiles(self) -> Option<u32> {
        match self.swapped_rows() {
            Some(rows) => Some((rows + TILE_ROWS - 1) / TILE_ROWS),
            None => None,
        }
    }

    /// The halves of row tiles in a block, if they are odd. Every other block then starts in the middle of one.
    #[inline(always)]
    pub const fn odd_halves(self) -> Option<u32> {
        match self.swapped_rows() {
            Some(rows) if rows % TILE_ROWS != 0 => Some(2 * rows / TILE_ROWS),
            _ => None,
        }
    }

    /// Whether a swapped block may start within a pair of row tiles. A layer's last block may then lack rows.
    #[inline(always)]
    pub const fn straddles_pairs(self) -> bool {
        matches!(self.swapped_rows(), Some(rows) if !rows.is_power_of_two())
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
            | Method::ThreeHalvesSwapped
            | Method::Swapped
            | Method::FiveHalvesSwapped
            | Method::TripleSwapped
            | Method::DoubleSwapped => false,
        }
    }
}
