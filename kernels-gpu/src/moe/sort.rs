//! A counting sort of the visits by slot, which also cuts each expert's rows into tiles.

use core::ops::Range;

use super::take_turn;
use crate::arch;
use crate::params::{SortParams, Sorted, Visits, NOWHERE, SORT_THREADS};
use crate::target::Card;
use crate::tile::shared::Shared;
use crate::tile::{rejoin, rolled, unroll, zeros};

const WARPS: u32 = SORT_THREADS / 32;

/// The ids that a thread asks for at once.
const DEPTH: usize = 8;

/// A slot's two words. The first counts its visits before this block's portion, and then is the block's next row for it.
/// The second counts its other visits.
#[inline(always)]
fn counters(slot: u32) -> Shared {
    Shared::at(8 * (WARPS + slot))
}

#[cfg_attr(target_os = "cuda", inline(always))]
pub unsafe fn sort<C: Card>(params: &SortParams) {
    let SortParams { visits, sorted, portion } = params;
    // One more slot, which has no visits, gives each table its last entry.
    let slots = visits.slot_count() + 1;
    let run = (slots + SORT_THREADS - 1) / SORT_THREADS;
    let own_slots = arch::thread_index() * run..slots.min((arch::thread_index() + 1) * run);
    for slot in own_slots.clone() {
        counters(slot).store_u32x2([0, 0]);
    }
    arch::sync_threads(0, SORT_THREADS);
    take_turn::<C>();

    let first = arch::block_index() * portion;
    for_each_visit(
        visits,
        0..visits.count(),
        #[inline(always)]
        |visit, slot| {
            arch::add_shared_u32((counters(slot) + 4 * (visit >= first) as u32).raw(), 1);
        },
    );
    arch::sync_threads(0, SORT_THREADS);
    lay_out(sorted, own_slots);
    arch::sync_threads(0, SORT_THREADS);
    for_each_visit(
        visits,
        first..visits.count().min(first + portion),
        #[inline(always)]
        |visit, slot| {
            let row = arch::add_shared_u32(counters(slot).raw(), 1);
            arch::store_global_u32(visits.rows + 4 * visit as u64, row);
            arch::store_global_u32(sorted.tokens + 4 * row as u64, visits.token(visit));
        },
    );
}

/// Calls `work` with each of this thread's visits that has a slot.
#[inline(always)]
unsafe fn for_each_visit(visits: &Visits, range: Range<u32>, mut work: impl FnMut(u32, u32)) {
    let mut start = range.start;
    while start < range.end {
        arch::keep_rolled();
        let visit = |i: usize| start + i as u32 * SORT_THREADS + arch::thread_index();
        let mut ids: [u32; DEPTH] = zeros();
        unroll!(for i in DEPTH => { ids[i] = visits.id(visit(i).min(range.end - 1)) });
        unroll!(for i in DEPTH => {
            if visit(i) < range.end {
                let slot = visits.slot_of(visit(i), ids[i]);
                if slot != NOWHERE {
                    work(visit(i), slot);
                }
            }
        });
        rejoin();
        start += DEPTH as u32 * SORT_THREADS;
    }
}

/// Gives each slot its rows and its tiles. Only the first block writes the tables.
#[inline(always)]
unsafe fn lay_out(sorted: &Sorted, own_slots: Range<u32>) {
    let tile_rows = 1 << sorted.tile_shift;
    let tiles_of = |rows: u32| (rows + tile_rows - 1) >> sorted.tile_shift;
    let mut own = [0, 0];
    for slot in own_slots.clone() {
        let [earlier, later] = counters(slot).load_u32x2();
        own = [own[0] + earlier + later, own[1] + tiles_of(earlier + later)];
    }
    rejoin();
    let [mut row, mut tile] = sums_before(own);
    for slot in own_slots {
        let [earlier, later] = counters(slot).load_u32x2();
        let (rows, tiles) = (earlier + later, tiles_of(earlier + later));
        counters(slot).store_u32(row + earlier);
        if arch::block_index() == 0 {
            arch::store_global_u32(sorted.starts + 4 * slot as u64, row);
            arch::store_global_u32(sorted.first_tiles + 4 * slot as u64, tile);
            rolled(
                tiles,
                #[inline(always)]
                |index| {
                    let skipped = index << sorted.tile_shift;
                    let entry = [slot, row + skipped, tile_rows.min(rows - skipped), (tiles == 1) as u32];
                    arch::store_global_u32x4(sorted.tiles + 16 * (tile + index) as u64, entry);
                },
            );
        }
        row += rows;
        tile += tiles;
    }
    rejoin();
}

/// Each word's sum over the block's earlier threads.
#[inline(always)]
unsafe fn sums_before(own: [u32; 2]) -> [u32; 2] {
    let (warp, lane) = (arch::thread_index() / 32, arch::thread_index() % 32);
    let mut sums = own;
    unroll!(for bit in 5 => {
        unroll!(for i in 2 => {
            let earlier = arch::shuffle(sums[i], lane.saturating_sub(1 << bit));
            sums[i] += if lane >= 1 << bit { earlier } else { 0 };
        });
    });
    if lane == 31 {
        Shared::at(8 * warp).store_u32x2(sums);
    }
    arch::sync_threads(0, SORT_THREADS);
    unroll!(for other in { WARPS as usize } => {
        let theirs = Shared::at(8 * other as u32).load_u32x2();
        unroll!(for i in 2 => { sums[i] += if (other as u32) < warp { theirs[i] } else { 0 } });
    });
    [sums[0] - own[0], sums[1] - own[1]]
}
