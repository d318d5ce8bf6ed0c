//! A counting sort of the visits by slot, which also cuts each expert's rows into tiles.

use core::ops::Range;

use super::take_turn;
use crate::arch;
use crate::params::{SortParams, Sorted, Visits, MOST_SORT_THREADS, NOWHERE};
use crate::target::Card;
use crate::tile::shared::Shared;
use crate::tile::{rejoin, rolled, unroll, zeros};

/// The ids that a thread asks for at once, while it counts.
const DEPTH: usize = 4;

/// A slot's two words. The first counts its visits before this block's portion, and then is the block's next row for it.
/// The second counts its other visits.
#[inline(always)]
fn counters(slot: u32) -> Shared {
    Shared::at(8 * (MOST_SORT_THREADS / 32 + slot))
}

#[cfg_attr(target_os = "cuda", inline(always))]
pub unsafe fn sort<C: Card>(all: &SortParams) {
    // A copy tells the compiler that no instruction changes these.
    let SortParams { visits, sorted, threads, slot_run } = &{ *all };
    // One more slot, which has no visits, gives the table of first tiles its last entry.
    let slots = visits.slot_count() + 1;
    let own_slots =
        slots.min(arch::thread_index() * slot_run)..slots.min((arch::thread_index() + 1) * slot_run);
    for_each_slot(
        &own_slots,
        #[inline(always)]
        |slot| counters(slot).store_u32x2([0, 0]),
    );
    arch::sync_threads(0, *threads);
    take_turn::<C>();

    let first = arch::block_index() * threads;
    let own_visit = first + arch::thread_index();
    let own_id = visits.id(own_visit.min(visits.count() - 1));
    count(visits, first, *threads);
    let own_slot = if own_visit < visits.count() { visits.slot_of(own_visit, own_id) } else { NOWHERE };
    if own_slot != NOWHERE {
        arch::add_shared_u32((counters(own_slot) + 4).raw(), 1);
    }
    rejoin();
    arch::sync_threads(0, *threads);
    lay_out(sorted, &own_slots, *threads);
    arch::sync_threads(0, *threads);
    if own_slot != NOWHERE {
        let row = arch::add_shared_u32(counters(own_slot).raw(), 1);
        arch::store_global_u32(visits.rows + 4 * own_visit as u64, row);
        arch::store_global_u32(sorted.tokens + 4 * row as u64, visits.token(own_visit));
    }
}

#[inline(always)]
unsafe fn for_each_slot(slots: &Range<u32>, mut work: impl FnMut(u32)) {
    rolled(
        slots.end - slots.start,
        #[inline(always)]
        |index| work(slots.start + index),
    );
    rejoin();
}

/// Counts the visits of all the other blocks. This one's portion starts at `first`.
#[cfg_attr(target_os = "cuda", inline(always))]
unsafe fn count(visits: &Visits, first: u32, threads: u32) {
    let others = visits.count() - threads.min(visits.count() - first);
    let mut start = arch::shuffle(arch::thread_index() / 32, 0) * 32 * DEPTH as u32;
    while start < others {
        arch::keep_rolled();
        let other = |i: usize| start + 32 * i as u32 + arch::thread_index() % 32;
        let visit = |other: u32| if other < first { other } else { other + threads };
        let mut ids: [u32; DEPTH] = zeros();
        unroll!(for i in DEPTH => { ids[i] = visits.id(visit(other(i).min(others - 1))) });
        unroll!(for i in DEPTH => {
            let slot = visits.slot_of(visit(other(i)), ids[i]);
            if other(i) < others && slot != NOWHERE {
                arch::add_shared_u32((counters(slot) + 4 * (other(i) >= first) as u32).raw(), 1);
            }
        });
        rejoin();
        start += DEPTH as u32 * threads;
    }
}

/// Gives each slot its rows and its tiles. Only the first block writes the tables.
#[cfg_attr(target_os = "cuda", inline(always))]
unsafe fn lay_out(sorted: &Sorted, own_slots: &Range<u32>, threads: u32) {
    let mut own = [0, 0];
    for_each_slot(
        own_slots,
        #[inline(always)]
        |slot| {
            let [earlier, later] = counters(slot).load_u32x2();
            own = [own[0] + earlier + later, own[1] + sorted.tiles_for(earlier + later)];
        },
    );
    let [mut row, mut tile] = sums_before(own, threads);
    for_each_slot(
        own_slots,
        #[inline(always)]
        |slot| {
            let [earlier, later] = counters(slot).load_u32x2();
            let (rows, tiles) = (earlier + later, sorted.tiles_for(earlier + later));
            counters(slot).store_u32(row + earlier);
            if arch::block_index() == 0 {
                arch::store_global_u32(sorted.first_tiles + 4 * slot as u64, tile);
                arch::store_global_u32x4(sorted.finished_items(slot), zeros());
                rolled(
                    tiles,
                    #[inline(always)]
                    |place| {
                        arch::store_global_u32x4(
                            sorted.tiles + 16 * (tile + place) as u64,
                            [slot, row, rows, place],
                        )
                    },
                );
            }
            row += rows;
            tile += tiles;
        },
    );
}

/// Each word's sum over the block's earlier threads.
#[cfg_attr(target_os = "cuda", inline(always))]
unsafe fn sums_before(own: [u32; 2], threads: u32) -> [u32; 2] {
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
    arch::sync_threads(0, threads);
    let theirs = Shared::at(8 * lane.min(warp)).load_u32x2();
    unroll!(for i in 2 => { sums[i] += arch::warp_sum(if lane < warp { theirs[i] } else { 0 }) });
    [sums[0] - own[0], sums[1] - own[1]]
}
