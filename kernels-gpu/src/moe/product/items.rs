//! Lists a block's items, for its loading warps, and passes them on to the others.

use crate::arch;
use crate::moe::tiles::Tile;
use crate::params::ExpertParams;
use crate::tile::divide;
use crate::tile::shared::Shared;

/// What the multiplying warps know of an item.
#[derive(Clone, Copy)]
pub struct Item {
    /// The first row of y.
    pub row: u32,
    /// How many it has. With none, the block's work is done.
    pub tokens: u32,
    /// Its first row tile among its expert's.
    pub row_tile: u32,
}

impl Item {
    /// The weight warp says that it starts in this stage, before it arrives.
    #[inline(always)]
    pub unsafe fn announce(self, params: &ExpertParams, stage: Shared) {
        if arch::thread_index() % 32 == 0 {
            (stage + params.shared.header).store_u32x4([self.row, self.tokens, self.row_tile, 0]);
        }
    }

    /// The item that starts in this stage.
    #[inline(always)]
    pub unsafe fn in_stage(params: &ExpertParams, stage: Shared) -> Item {
        let [row, tokens, row_tile, _] = (stage + params.shared.header).load_u32x4();
        // The shuffles tell ptxas that the whole warp takes the same branches.
        Item { row, tokens: arch::shuffle(tokens, 0), row_tile: arch::shuffle(row_tile, 0) }
    }

    /// The row of x for the token whose number is this lane's.
    #[inline(always)]
    pub unsafe fn x_row(self, params: &ExpertParams) -> u32 {
        let own = self.row + (arch::thread_index() % 32).min(self.tokens - 1);
        match (params.x_is_by_token != 0, params.visits.rows != 0) {
            (false, _) => own,
            (true, true) => params.sorted.token(own),
            (true, false) => params.visits.token(own),
        }
    }
}

/// An item, with what only the weight warp needs of it.
#[derive(Clone, Copy)]
pub struct Work {
    pub item: Item,
    /// Its expert's place in the packed weights.
    pub member: u32,
    /// Whether no other item reads the same weights, so that L2 need not keep them.
    pub is_streaming: bool,
}

/// Calls `load` with each item that has tokens. Each tile is read while the item before it is loaded.
#[cfg_attr(target_os = "cuda", inline(always))]
pub unsafe fn for_each(params: &ExpertParams, mut load: impl FnMut(Work)) {
    let ExpertParams { visits, sorted, slots, .. } = params;
    let is_sorted = visits.rows != 0;
    let tiles = if is_sorted { sorted.tiles_of(*slots) } else { 0..params.direct_visits };
    let position = |index: u32| {
        let (tile, row_set) = divide(index, params.row_sets);
        (tiles.start + tile, row_set)
    };
    let read = |tile: u32| {
        if is_sorted {
            sorted.tile(tile)
        } else {
            Tile { slot: visits.slot(tile.min(params.direct_visits - 1)), first_row: tile, rows: 1, place: 0 }
        }
    };

    let mut index = arch::block_index();
    let mut ahead = read(position(index).0);
    loop {
        arch::keep_rolled();
        let (tile, row_set) = position(index);
        // The shuffles tell ptxas that the whole warp takes the same branches.
        if arch::shuffle((tile >= tiles.end) as u32, 0) != 0 {
            return;
        }
        let Tile { slot, first_row, rows, place } = ahead;
        index += arch::block_count();
        ahead = read(position(index).0);
        if let Some(member) = slots.member(arch::shuffle(slot, 0)) {
            let skipped = place * sorted.tile_tokens;
            let tokens = arch::shuffle(sorted.tile_tokens.min(rows - skipped), 0);
            let item = Item { row: first_row + skipped, tokens, row_tile: row_set << params.row_shift };
            load(Work { item, member, is_streaming: tokens == rows && (is_sorted || visits.m == 1) });
        }
    }
}
