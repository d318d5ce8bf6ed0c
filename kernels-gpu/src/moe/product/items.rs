//! Lists a block's items, for its loading warp.

use super::ring::Item;
use crate::arch;
use crate::params::ExpertParams;
use crate::tile::divide;

/// An item, with what only the loading warp needs of it.
#[derive(Clone, Copy)]
pub struct Work {
    pub item: Item,
    /// Its expert's place in the packed weights.
    pub member: u32,
    /// Whether no other item reads the same weights, so that L2 need not keep them.
    pub is_streaming: bool,
    /// The row of x for the token whose number is this lane's.
    pub x_row: u32,
}

/// Calls `load` with each item that has tokens. Each tile is read while the item before it is loaded.
#[inline(always)]
pub unsafe fn for_each(params: &ExpertParams, mut load: impl FnMut(Work)) {
    let ExpertParams { visits, sorted, slots, .. } = params;
    let is_sorted = visits.rows != 0;
    let first_tile = |slot: u32| arch::load_global_u32(sorted.first_tiles + 4 * slot as u64);
    let start = if is_sorted && slots.first != 0 { first_tile(slots.first) } else { 0 };
    let end = if is_sorted { first_tile(slots.first + slots.count) } else { params.direct_visits };
    let position = |index: u32| {
        let (tile, row_set) = divide(index, params.row_sets);
        (start + tile, row_set)
    };
    // A tile past the end reads as anything, and is not used. So its load need not wait for the end to be known.
    let read = |tile: u32| {
        if is_sorted {
            arch::load_global_u32x4(sorted.tiles + 16 * tile.min(sorted.tile_room - 1) as u64)
        } else {
            [visits.slot(tile.min(params.direct_visits - 1)), tile, 1, (visits.m == 1) as u32]
        }
    };

    let mut index = arch::block_index();
    let mut ahead = read(position(index).0);
    loop {
        arch::keep_rolled();
        let (tile, row_set) = position(index);
        // The shuffles tell ptxas that the whole warp takes the same branches.
        if arch::shuffle((tile >= end) as u32, 0) != 0 {
            return;
        }
        let [slot, row, tokens, is_alone] = ahead;
        index += arch::block_count();
        ahead = read(position(index).0);
        if let Some(member) = slots.member(arch::shuffle(slot, 0)) {
            let item = Item { row, tokens: arch::shuffle(tokens, 0), row_tile: row_set << params.row_shift };
            let own = row + (arch::thread_index() % 32).min(item.tokens - 1);
            let x_row = match (params.x_is_by_token != 0, is_sorted) {
                (false, _) => own,
                (true, true) => arch::load_global_u32(sorted.tokens + 4 * own as u64),
                (true, false) => visits.token(own),
            };
            load(Work { item, member, is_streaming: is_alone != 0, x_row });
        }
    }
}
