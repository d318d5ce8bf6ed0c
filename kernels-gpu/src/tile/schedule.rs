//! Which tiles a block computes. Each warp walks the same list by itself, with all its lanes.

use core::ops::Range;

use super::divide;
use crate::arch;
use crate::params::{GemmParams, Routing, TileClass};

/// A block's rows by one token tile.
#[derive(Clone, Copy)]
pub struct Tile {
    pub expert: u32,
    /// The block's first row tile.
    pub row_tile: u32,
    /// How many it has, which is fewer than usual at the layer's end and in a cut tile. It may be none.
    pub row_tiles: u32,
    /// The first row of x and y.
    pub token: u32,
    /// How many of the tile's tokens exist.
    pub tokens: u32,
}

pub struct Schedule<'a> {
    params: &'a GemmParams,
    tile_tokens: u32,
    /// The cluster's next tile, counting from the current expert's first.
    next: u32,
    /// The experts read so far, and the last one's rows and token tiles.
    experts: u32,
    rows: Range<u32>,
    token_tiles: u32,
}

/// This block's cluster, and its rank there.
#[inline(always)]
fn position(params: &GemmParams) -> (u32, u32) {
    let block = arch::block_index();
    let cluster = (((2 * block) as u64 * params.split.cluster_reciprocal as u64) >> 32) as u32;
    (cluster, block - cluster * params.split.cluster())
}

/// This block's rank among those that share x.
#[inline(always)]
pub fn sharing_rank(params: &GemmParams) -> u32 {
    arch::block_index() & ((1 << params.split.share_shift) - 1)
}

/// Which slice of K this block has.
#[inline(always)]
pub fn slice_index(params: &GemmParams) -> u32 {
    position(params).1 >> params.split.share_shift
}

/// The steps that this block multiplies. The first slices take the pairs that are left over.
#[inline(always)]
pub fn slice(params: &GemmParams) -> Range<u32> {
    let split = &params.split;
    let index = slice_index(params);
    let left_over = params.problem.packed.steps / 2 - split.k_blocks * split.slice_pairs;
    let start = |index: u32| 2 * (index * split.slice_pairs + index.min(left_over));
    start(index)..start(index + 1)
}

/// An expert's rows, forced after the previous expert's and inside x, whatever the table holds.
#[inline(always)]
unsafe fn expert_rows(routing: &Routing, m: u32, expert: u32, previous_end: u32) -> Range<u32> {
    let entry = routing.table + 4 * expert as u64;
    let clamped = |address: u64, low: u32, high: u32| {
        // The shuffle tells ptxas that the whole warp takes the same tiles.
        let value = arch::shuffle(arch::load_global_u32(address), 0) as i32;
        let allowed = value.max(low as i32).min(high as i32);
        if allowed != value {
            arch::store_global_u32(routing.status, 1);
        }
        allowed as u32
    };
    if routing.capacity == 0 {
        let start = clamped(entry, previous_end, m);
        start..clamped(entry + 4, start, m)
    } else {
        let start = expert * routing.capacity;
        start..start + clamped(entry, 0, routing.capacity)
    }
}

impl<'a> Schedule<'a> {
    #[inline(always)]
    pub fn new(params: &'a GemmParams, tile_tokens: u32) -> Self {
        let next = position(params).0;
        if params.routing.table != 0 {
            arch::wait_for_previous_kernel();
            return Schedule { params, tile_tokens, next, experts: 0, rows: 0..0, token_tiles: 0 };
        }
        let m = params.problem.m;
        let token_tiles = (m + tile_tokens - 1) / tile_tokens;
        Schedule { params, tile_tokens, next, experts: params.routing.experts, rows: 0..m, token_tiles }
    }

    #[inline(always)]
    pub unsafe fn next_tile(&mut self) -> Option<Tile> {
        let GemmParams { problem, routing, split, .. } = self.params;
        let cluster_rows = split.row_tiles << split.share_shift;
        let row_sets = split.row_sets;
        let mut index = self.next;
        let mut member = 0;
        let mut row_tiles = split.row_tiles;
        if TileClass::of(self.tile_tokens).is_wide() && index >= split.whole_tiles {
            (index, member) = divide(index - split.whole_tiles, split.row_tiles);
            index += split.whole_tiles;
            row_tiles = 1;
        }
        while index >= self.token_tiles * row_sets {
            if self.experts == routing.experts {
                return None;
            }
            self.next -= self.token_tiles * row_sets;
            index = self.next;
            self.rows = expert_rows(routing, problem.m, self.experts, self.rows.end);
            self.token_tiles = (self.rows.end - self.rows.start + self.tile_tokens - 1) / self.tile_tokens;
            self.experts += 1;
        }

        let token_tiles = self.token_tiles;
        let (mut row_set, mut token_tile) = (index, 0);
        if token_tiles > 1 {
            let (band, within) = divide(index, split.band * row_sets);
            (row_set, token_tile) = divide(within, split.band.min(token_tiles - band * split.band));
            token_tile += band * split.band;
        }
        self.next += split.clusters;
        let token = self.rows.start + token_tile * self.tile_tokens;
        let row_tile = row_set * cluster_rows + sharing_rank(self.params) * split.row_tiles + member;
        Some(Tile {
            expert: self.experts - 1,
            row_tile,
            row_tiles: row_tiles.min(problem.packed.row_tiles - row_tile.min(problem.packed.row_tiles)),
            token,
            tokens: self.tile_tokens.min(self.rows.end - token),
        })
    }
}
