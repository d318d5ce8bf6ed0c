//! Which tiles a block computes: those of the schedule, or of a sort's list.

use crate::arch;
use crate::params::{GemmParams, MmaParams, SortedExperts, MMA_LEAST_STINT_PAIRS};
use crate::target::Card;
use crate::tile::inner_loop::Kind;
use crate::tile::schedule::{is_balanced, piece, Part, Schedule, Tile};
use crate::tile::{divide, unroll};

pub struct Tiles<'a> {
    params: &'a MmaParams,
    schedule: Schedule<'a>,
}

impl<'a> Tiles<'a> {
    #[inline(always)]
    pub fn new<C: Card>(params: &'a MmaParams, kind: Kind) -> Self {
        if is_balanced(&params.gemm, kind) {
            arch::rely_on_block_order();
        }
        Tiles { params, schedule: Schedule::new::<C>(&params.gemm, kind) }
    }

    /// The next tile, or else one with no steps.
    #[cfg_attr(target_os = "cuda", inline(always))]
    pub unsafe fn next_or_none(&mut self) -> Tile {
        if self.params.experts.sorted.tiles == 0 {
            let tile = self.schedule.next_or_none();
            return Tile { part: unpadded(&self.params.gemm, tile.part), ..tile };
        }
        // SAFETY: every field is made of `u32`.
        listed(self.params, self.schedule.take_ticket()).unwrap_or(core::mem::zeroed())
    }

    /// Runs `work` with this and the tile parked in one register, a word in each lane. The sums leave few others.
    #[inline(always)]
    pub unsafe fn parked<T>(&mut self, tile: &mut Tile, work: impl FnOnce() -> T) -> T {
        let (lane, mut parked) = (arch::pin(arch::thread_index() % 32), 0);
        self.for_each_word(
            tile,
            #[inline(always)]
            |index, word| parked = if lane == index { *word } else { parked },
        );
        parked = arch::pin(parked);
        let result = work();
        self.for_each_word(
            tile,
            #[inline(always)]
            |index, word| *word = arch::shuffle(parked, index),
        );
        result
    }

    #[inline(always)]
    fn for_each_word(&mut self, tile: &mut Tile, mut visit: impl FnMut(u32, &mut u32)) {
        let Tile { expert, row_tile, row_tiles, token, tokens, part } = tile;
        let [a, b, c, d, e] = self.schedule.words();
        let words = [expert, row_tile, row_tiles, token, tokens, &mut part.givers, a, b, c, d, e];
        unroll!(for index in 11 => { visit(index as u32, words[index]) });
    }
}

/// Where each stint is a slice of one tile, the schedule counts pairs before the tile's first, to make the slices equal.
#[inline(always)]
fn unpadded(gemm: &GemmParams, part: Part) -> Part {
    let padding =
        if part.givers == 0 { 0 } else { 2 * gemm.split.tile_pairs.value - gemm.problem.packed.steps };
    let first_step = part.first_step.saturating_sub(padding);
    Part { first_step, steps: part.end_step() - padding - first_step, ..part }
}

/// Blocks that run together take the row sets of one tile of tokens.
#[cfg_attr(target_os = "cuda", inline(always))]
unsafe fn listed(params: &MmaParams, ticket: u32) -> Option<Tile> {
    let SortedExperts { sorted, slots, .. } = &params.experts;
    let (mut split, packed) = (params.gemm.split, &params.gemm.problem.packed);
    let listed = sorted.tiles_of(*slots);
    // The shuffles tell ptxas that the whole warp takes the same branches.
    let tiles = arch::shuffle(listed.end - listed.start, 0) * split.row_sets;
    let (mut index, mut part) = (ticket, Part { first_step: 0, steps: packed.steps, givers: 0 });
    if split.stint_pairs.value != 0 {
        split.deal(tiles, MMA_LEAST_STINT_PAIRS);
        if ticket >= split.whole_tiles {
            (index, part) = piece(&split, ticket - split.whole_tiles, false)?;
            index += split.whole_tiles;
        }
    }
    if index >= tiles {
        return None;
    }
    let (token_tile, row_set) = divide(index, split.row_sets);
    let entry = sorted.tile(listed.start + token_tile);
    let (skipped, row_tile) = (entry.place * sorted.tile_tokens, row_set * split.row_tiles);
    Some(Tile {
        expert: entry.slot - slots.first,
        row_tile,
        row_tiles: split.row_tiles.min(packed.row_tiles - row_tile),
        token: entry.first_row + skipped,
        tokens: sorted.tile_tokens.min(entry.rows - skipped),
        part,
    })
}

/// The row of x for a row of y.
#[inline(always)]
pub unsafe fn x_row(params: &MmaParams, row: u32) -> u32 {
    let sorted = &params.experts.sorted;
    if sorted.tokens != 0 {
        sorted.token(row)
    } else {
        row
    }
}
