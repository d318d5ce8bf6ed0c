//! Adds up the sums of a tile that a balanced schedule has divided, in a fixed order.
//!
//! Each warp leaves its sums in the workspace for its namesake in the block that ends the tile. That block has a higher
//! number, and a block hands over before it waits for anything, so the wait ends however few SMs the launch gets.

use core::ops::Range;

use super::inner_loop::Kind;
use super::number::Sum;
use super::schedule::{Part, Tile};
use super::{rejoin, rolled, unroll, zeros};
use crate::arch;
use crate::params::{can_balance, GemmParams, MOST_MULTIPLYING_WARPS};

/// The bytes of four sums from each lane.
const QUAD_BYTES: u32 = 32 * 16;
const FLAG_BYTES: u32 = 8;
/// The sums that one loop of a Hopper product takes. ptxas starts all of its loads at once, and would spill for more.
pub const TAKEN_AT_ONCE: usize = 64;
/// A narrow tile asks for this many from several givers together, so that it waits for L2 only once.
const NARROW_AT_ONCE: usize = 32;

/// Hands over the sums of a tile that another block ends, and gives false; or else adds any that were handed over.
/// `warp` counts the block's multiplying warps.
#[cfg_attr(target_os = "cuda", inline(always))]
pub unsafe fn settle<S: Sum, const R: usize, const AT_ONCE: usize>(
    params: &GemmParams,
    kind: Kind,
    tile: &Tile,
    sums: &mut [S; R],
    warp: u32,
    lane: u32,
) -> bool {
    let GemmParams { split, handover, .. } = params;
    let givers = tile.part.givers;
    if !can_balance(kind.method, kind.tokens) || givers == 0 {
        return true;
    }
    let block = arch::pin(arch::block_index());
    let warp_bytes = R as u32 / 4 * QUAD_BYTES;
    let block_bytes = 4 * split.warpgroups * warp_bytes;
    let sums_of = |block: u32| handover.sums + (block * block_bytes + warp * warp_bytes + 16 * lane) as u64;
    let flag_of = |block: u32| handover.flags + (FLAG_BYTES * (block * MOST_MULTIPLYING_WARPS + warp)) as u64;
    let gives = givers == Part::GIVES;
    // After a plain branch, ptxas copies all the sums for it, and spills.
    rolled(
        gives as u32,
        #[inline(always)]
        |_| {
            give(sums, sums_of(block));
            arch::sync_warp();
            if lane == 0 {
                arch::raise_flag(flag_of(block), handover.raised);
            }
            rejoin();
        },
    );
    if gives {
        return false;
    }

    let gang = if kind.is_hopper { split.gang.value } else { 1 };
    let giver = |index: u32| block - (((index + 1) * gang) << split.share_shift);
    let flag = flag_of(giver(lane.min(givers - 1)));
    arch::wait_for_flag(flag, handover.raised);
    arch::sync_warp();
    // Or the next launch would take these sums for its own.
    arch::store_global_u32x2(flag, zeros());
    if 2 * R <= NARROW_AT_ONCE {
        let together = (NARROW_AT_ONCE / R) as u32;
        rolled(
            (givers + together - 1) / together,
            #[inline(always)]
            |set| take_several(sums, set * together..givers, |index| sums_of(giver(index))),
        );
        return true;
    }
    unroll!(for batch in R / AT_ONCE => {
        rolled(givers, #[inline(always)] |index| take::<S, R, AT_ONCE>(sums, batch, sums_of(giver(index))));
    });
    true
}

#[inline(always)]
unsafe fn give<S: Sum, const R: usize>(sums: &[S; R], to: u64) {
    unroll!(for quad in R / 4 => {
        let mut words = zeros();
        unroll!(for i in 4 => { words[i] = sums[4 * quad + i].to_word() });
        arch::store_global_u32x4(to + (quad as u32 * QUAD_BYTES) as u64, words);
    });
}

#[inline(always)]
unsafe fn take<S: Sum, const R: usize, const AT_ONCE: usize>(sums: &mut [S; R], batch: usize, from: u64) {
    unroll!(for quad in R / 4 => {
        if 4 * quad / AT_ONCE != batch {
            return;
        }
        let words = arch::load_global_u32x4(from + (quad as u32 * QUAD_BYTES) as u64);
        unroll!(for i in 4 => { sums[4 * quad + i] = sums[4 * quad + i].plus_word(words[i]) });
    });
}

/// Takes the sums of the first few of these givers. Past the last, that one's are read again and left out.
#[inline(always)]
unsafe fn take_several<S: Sum, const R: usize>(
    sums: &mut [S; R],
    givers: Range<u32>,
    from: impl Fn(u32) -> u64,
) {
    let giver_of = |quad: usize| givers.start + (4 * quad / R) as u32;
    // SAFETY: zero bits are a value of an array of `u32`.
    let mut words: [[u32; 4]; NARROW_AT_ONCE / 4] = core::mem::zeroed();
    unroll!(for quad in NARROW_AT_ONCE / 4 => {
        let offset = (quad % (R / 4)) as u32 * QUAD_BYTES;
        words[quad] = arch::load_global_u32x4(from(giver_of(quad).min(givers.end - 1)) + offset as u64);
    });
    unroll!(for index in NARROW_AT_ONCE => {
        let sum = &mut sums[index % R];
        *sum = if giver_of(index / 4) < givers.end { sum.plus_word(words[index / 4][index % 4]) } else { *sum };
    });
}
