//! Which tiles a block computes. Each warp walks the same list by itself, with all its lanes.

use core::ops::Range;

use super::inner_loop::Kind;
use super::{divide, rejoin, rolled};
use crate::arch;
use crate::method::Method;
use crate::params::{can_balance, GemmParams, Routing, Split, TileClass};
use crate::prologue::wait_for_previous_kernel;
use crate::target::Card;

/// A block's rows by one token tile.
#[derive(Clone, Copy)]
pub struct Tile {
    pub expert: u32,
    /// The block's first row tile.
    pub row_tile: u32,
    /// How many it has, which is fewer than usual at the layer's end and in a cut tile. It may be none. One may be a half.
    pub row_tiles: u32,
    /// The first row of x and y.
    pub token: u32,
    /// How many of the tile's tokens exist.
    pub tokens: u32,
    /// The block's part of K.
    pub part: Part,
}

impl Tile {
    /// Whether the block has only the second half of its first row tile. Two blocks together have as many row tiles as one has halves.
    #[inline(always)]
    pub fn starts_midway(&self, method: Method) -> bool {
        matches!(method.odd_halves(), Some(halves) if self.row_tile % halves != 0)
    }

    /// Which of its row tiles it has only half of. That may be none of them.
    #[inline(always)]
    pub fn halved_member(&self, method: Method) -> u32 {
        match method.odd_halves() {
            Some(halves) if !self.starts_midway(method) => halves / 2,
            Some(_) => 0,
            None => u32::MAX,
        }
    }

    /// The halves of row tiles that it has.
    #[inline(always)]
    pub fn halves(&self, method: Method) -> u32 {
        2 * self.row_tiles - (self.halved_member(method) < self.row_tiles) as u32
    }
}

/// The steps of a tile that one block multiplies.
#[derive(Clone, Copy)]
pub struct Part {
    pub first_step: u32,
    pub steps: u32,
    /// In a balanced schedule, how many clusters hand their sums to this one, or else [`Self::GIVES`].
    pub givers: u32,
}

impl Part {
    /// Another cluster ends the tile.
    pub const GIVES: u32 = u32::MAX;

    #[inline(always)]
    pub fn end_step(&self) -> u32 {
        self.first_step + self.steps
    }
}

pub struct Schedule<'a> {
    params: &'a GemmParams,
    kind: Kind,
    /// The cluster's next tile, counting from the current expert's first.
    next: u32,
    /// The experts read so far, and the last one's rows and token tiles.
    experts: u32,
    rows: Range<u32>,
    token_tiles: u32,
}

/// This block's cluster, and its rank there. The pin keeps each call from leaving them in a register for the next.
#[inline(always)]
fn position(params: &GemmParams) -> (u32, u32) {
    let block = arch::pin(arch::block_index());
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

/// Whether the clusters take stints.
#[inline(always)]
pub fn is_balanced(params: &GemmParams, kind: Kind) -> bool {
    can_balance(kind.method, kind.tokens) && params.split.stint_pairs.value != 0
}

/// A piece of a cluster's stint: a tile, counting from the first that is not taken whole, and some of its steps.
///
/// `ticket` is the cluster's number, plus the count of clusters for each piece that it has taken. Pieces that start a tile
/// come first, so nobody waits long for their sums, and all the clusters go through K together and share x in L2.
#[inline(always)]
pub fn piece(split: &Split, ticket: u32, has_gangs: bool) -> Option<(u32, Part)> {
    let (tile_pairs, stint_pairs) = (split.tile_pairs.value, split.stint_pairs.value);
    let has_taken = |count: u32| (ticket >= count * split.clusters) as u32;
    let taken = has_taken(1) + has_taken(2) + has_taken(3);
    let cluster = ticket - taken * split.clusters;
    let stint = if has_gangs { split.gang.quotient(cluster) } else { cluster };
    let start = stint * stint_pairs;
    let end = (start + stint_pairs).min(split.balanced_pairs);
    let last = split.tile_pairs.quotient(end - 1);
    // A stint is shorter than two tiles. If it touches three, it has all of the middle one.
    let has_middle = start + tile_pairs < last * tile_pairs;
    let back = if has_middle && taken < 2 { taken ^ 1 } else { taken };
    let tile = last.wrapping_sub(back);
    let corner = tile.wrapping_mul(tile_pairs);
    if start >= end || back > last || corner + tile_pairs <= start {
        return None;
    }
    let (first, after) = (start.saturating_sub(corner), (end - corner).min(tile_pairs));
    let givers =
        if after < tile_pairs { Part::GIVES } else { split.stint_pairs.quotient(first + stint_pairs - 1) };
    let tile = if has_gangs {
        cluster.wrapping_add(tile.wrapping_sub(stint).wrapping_mul(split.gang.value))
    } else {
        tile
    };
    Some((tile, Part { first_step: 2 * first, steps: 2 * (after - first), givers }))
}

/// Joins each lane's value with those of all the lanes before it.
#[inline(always)]
unsafe fn scan(mut value: u32, join: impl Fn(u32, u32) -> u32) -> u32 {
    let lane = arch::pin(arch::thread_index() % 32);
    rolled(
        5,
        #[inline(always)]
        |bit| {
            let earlier = arch::shuffle(value, lane.wrapping_sub(1 << bit) % 32);
            value = join(value, if lane >> bit != 0 { earlier } else { 0 });
        },
    );
    value
}

/// The rows of each lane's expert, forced after the previous expert's and inside x, whatever the table holds.
#[cfg_attr(target_os = "cuda", inline(always))]
unsafe fn expert_rows(routing: &Routing, m: u32, expert: u32, previous_end: u32) -> Range<u32> {
    let entry = routing.table + 4 * expert as u64;
    let clamped = |value: u32, low: u32, high: u32| (value as i32).max(low as i32).min(high as i32) as u32;
    let first = arch::load_global_u32(entry);
    let (rows, is_sound) = if routing.capacity == 0 {
        let second = arch::load_global_u32(entry + 4);
        let start = scan(clamped(first, previous_end, m), u32::max);
        let end = clamped(second, start, m);
        (start..end, start == first && end == second)
    } else {
        let (start, count) = (expert * routing.capacity, clamped(first, 0, routing.capacity));
        (start..start + count, count == first)
    };
    if !is_sound {
        arch::store_global_u32(routing.status, 1);
    }
    rejoin();
    rows
}

impl<'a> Schedule<'a> {
    #[inline(always)]
    pub fn new<C: Card>(params: &'a GemmParams, kind: Kind) -> Self {
        let next = position(params).0;
        if params.routing.table != 0 {
            wait_for_previous_kernel::<C>();
            return Schedule { params, kind, next, experts: 0, rows: 0..0, token_tiles: 0 };
        }
        let m = params.problem.m;
        let token_tiles = (m + kind.tokens - 1) / kind.tokens;
        Schedule { params, kind, next, experts: params.routing.experts, rows: 0..m, token_tiles }
    }

    /// Each lane reads one more expert. Moves to the one that has the next tile, or else to the last of them.
    #[cfg_attr(target_os = "cuda", inline(always))]
    unsafe fn skip_experts(&mut self) {
        let GemmParams { problem, routing, split, .. } = self.params;
        let (lane, last_lane) =
            (arch::pin(arch::thread_index() % 32), (routing.experts - 1 - self.experts).min(31));
        let rows = expert_rows(routing, problem.m, self.experts + lane.min(last_lane), self.rows.end);
        let token_tiles =
            |rows: &Range<u32>| (rows.end - rows.start + self.kind.tokens - 1) / self.kind.tokens;
        let tiles = if lane <= last_lane { token_tiles(&rows) * split.row_sets } else { 0 };
        let before = scan(tiles, u32::wrapping_add) - tiles;
        // All of these rise from lane to lane. The reductions also tell ptxas that the whole warp takes the same tiles.
        let is_reached = (lane <= last_lane) & (before <= self.next);
        let last_reached = |value: u32| arch::warp_max(if is_reached { value } else { 0 });
        self.rows = last_reached(rows.start)..last_reached(rows.end);
        self.token_tiles = token_tiles(&self.rows);
        self.next -= last_reached(before);
        self.experts += last_reached(lane) + 1;
    }

    /// All that changes in it.
    #[inline(always)]
    pub fn words(&mut self) -> [&mut u32; 5] {
        [&mut self.next, &mut self.experts, &mut self.rows.start, &mut self.rows.end, &mut self.token_tiles]
    }

    /// The number of the cluster's next tile, for a caller that has a list of its own.
    #[inline(always)]
    pub fn take_ticket(&mut self) -> u32 {
        self.next += self.params.split.clusters;
        self.next - self.params.split.clusters
    }

    /// The next tile, or else one with no rows and no steps, which takes a register less than an `Option`.
    #[inline(always)]
    pub unsafe fn next_or_none(&mut self) -> Tile {
        // SAFETY: every field is made of `u32`.
        self.next_tile().unwrap_or(core::mem::zeroed())
    }

    /// Whether it is already certain that there is no next tile.
    #[inline(always)]
    pub fn has_ended(&self) -> bool {
        self.kind.is_hopper && self.next >= self.params.shortcuts.end
    }

    #[cfg_attr(target_os = "cuda", inline(always))]
    pub unsafe fn next_tile(&mut self) -> Option<Tile> {
        let GemmParams { problem, split, shortcuts, .. } = self.params;
        if self.has_ended() {
            return None;
        }
        let mut index = self.next;
        let mut member = 0;
        let mut row_tiles = split.row_tiles;
        let is_whole = self.kind.is_hopper && split.k_blocks == 1;
        let steps = if is_whole { 0..problem.packed.steps } else { slice(self.params) };
        let mut part = Part { first_step: steps.start, steps: steps.end - steps.start, givers: 0 };
        if index >= split.whole_tiles {
            if is_balanced(self.params, self.kind) {
                (index, part) = piece(split, index - split.whole_tiles, self.kind.is_hopper)?;
                index += split.whole_tiles;
            } else if TileClass::of(self.kind.tokens).is_wide() {
                (index, member) = divide(index - split.whole_tiles, split.row_tiles);
                index += split.whole_tiles;
                row_tiles = 1;
            }
        }
        let (row_set, token_tile) = if self.kind.is_hopper && index < shortcuts.first_band_tiles {
            let row_set = shortcuts.first_band.quotient(index);
            (row_set, index - row_set * shortcuts.first_band.value)
        } else {
            self.locate(index)?
        };

        self.next += split.clusters;
        let token = self.rows.start + token_tile * self.kind.tokens;
        let block = (row_set << split.share_shift) + sharing_rank(self.params);
        let row_tile = match self.kind.method.odd_halves() {
            Some(halves) => block * halves / 2,
            None => block * split.row_tiles + member,
        };
        Some(Tile {
            expert: self.experts - 1,
            row_tile,
            row_tiles: row_tiles.min(problem.packed.row_tiles - row_tile.min(problem.packed.row_tiles)),
            token,
            tokens: self.kind.tokens.min(self.rows.end - token),
            part,
        })
    }

    /// Moves to the expert that has this tile, and gives the tile's row set and token tile there.
    #[cfg_attr(target_os = "cuda", inline(always))]
    unsafe fn locate(&mut self, mut index: u32) -> Option<(u32, u32)> {
        let GemmParams { routing, split, .. } = self.params;
        while index >= self.token_tiles * split.row_sets {
            if self.experts == routing.experts {
                return None;
            }
            self.next -= self.token_tiles * split.row_sets;
            self.skip_experts();
            index = self.next;
        }
        if self.token_tiles <= 1 {
            return Some((index, 0));
        }
        let (band, within) = divide(index, split.band * split.row_sets);
        let (row_set, token_tile) = divide(within, split.band.min(self.token_tiles - band * split.band));
        Some((row_set, token_tile + band * split.band))
    }
}
