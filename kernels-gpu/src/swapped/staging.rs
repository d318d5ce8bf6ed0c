//! Stores a swapped product's outputs through shared memory, so that they leave for y behind the next tile's steps. Spreading
//! them over those steps is no faster.

use super::epilogue::Groups;
use super::PART_TOKENS;
use crate::arch;
use crate::layout::TILE_ROWS;
use crate::params::{GemmParams, SWAPPED_BOX_TOKENS};
use crate::tile::shared::{Shared, Swizzled};
use crate::tile::{rejoin, unroll};

const ROW_BYTES: u32 = 2 * TILE_ROWS;
/// A box is a warp's tokens of one part, by one row tile. It takes 32 of each thread's sums.
const BOX_BYTES: u32 = SWAPPED_BOX_TOKENS * ROW_BYTES;

/// One warp's buffer, which holds all of its outputs of a tile. A thread has `R` of them.
pub struct Staging<'a, const R: usize> {
    map: &'a [u64; 16],
    buffer: Shared,
}

impl<'a, const R: usize> Staging<'a, R> {
    /// That of one of the block's multiplying warps, if the launch has any and its outputs are whole boxes.
    #[inline(always)]
    pub fn of(params: &GemmParams, map: &'a [u64; 16], warp: u32, has_whole_boxes: bool) -> Option<Self> {
        let buffer = Shared::at(params.shared.staging) + warp * (R as u32 / 32 * BOX_BYTES);
        (params.shared.has_y_map != 0 && has_whole_boxes).then_some(Staging { map, buffer })
    }

    /// Stores 16-bit outputs that are `row_tiles` wide, from the warp's first channel and token on.
    #[cfg_attr(target_os = "cuda", inline(always))]
    pub unsafe fn store(&self, groups: &Groups, row_tiles: usize, [channel, token]: [u32; 2], lane: u32) {
        arch::wait_for_tile_stores::<0>();
        arch::sync_warp();
        unroll!(for two in R / 8 => {
            let (group, first) = (groups[two / 2], two % 2 * 2);
            let rows = Swizzled::<ROW_BYTES>::new(self.buffer);
            let to = rows.byte(lane % 16, (two as u32 % 4 * 2 + lane / 16) * 16) + two as u32 / 4 * BOX_BYTES;
            to.store_matrices([group[0][first], group[1][first], group[0][first + 1], group[1][first + 1]]);
        });
        arch::fence_async_proxy();
        arch::sync_warp();
        if arch::elect_one() {
            unroll!(for index in R / 32 => {
                let (part, row_tile) = ((index / row_tiles) as u32, (index % row_tiles) as u32);
                let from = self.buffer + index as u32 * BOX_BYTES;
                arch::tile_store(self.map, channel + row_tile * TILE_ROWS, token + part * PART_TOKENS, from.raw());
            });
        }
        rejoin();
    }
}
