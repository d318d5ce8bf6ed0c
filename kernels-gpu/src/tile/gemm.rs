//! The Hopper product: two warps fill a ring of stages, and each warpgroup multiplies one row tile of it.

use super::backlog::Backlog;
use super::fragment::Seat;
use super::inner_loop::{InnerLoop, Kind};
use super::ring::Ring;
use super::schedule::{self, Schedule, Tile};
use super::warpgroup::Warpgroup;
use super::{load, resident, store, take_turn, zeros};
use crate::arch;
use crate::params::{burst_steps, defers_stores, Budget, GemmParams, HopperParams};
use crate::target::Sm90a;

/// The stages of a wide tile that the first warpgroup multiplies before it looks ahead, which are enough to
/// store a backlog. Each other warpgroup takes a few more, so that they do not all pause together.
const LEAD_STAGES: u32 = 5;
const LEAD_STAGGER: u32 = 3;

/// A block's whole work. Each thread has `R` sums. `KEPT` and `CLAIMED` are the budget's registers.
#[cfg_attr(target_os = "cuda", inline(always))]
pub unsafe fn gemm<L: InnerLoop, const R: usize, const KEPT: u32, const CLAIMED: u32>(all: &HopperParams) {
    take_roles::<_, KEPT, CLAIMED>(
        all,
        Kind::of::<L, R>(),
        resident::is_used::<L, R>(&all.gemm),
        #[inline(always)]
        |params, index, seat| multiply::<L, R>(params, &all.y_map, index, seat),
    );
}

/// Runs the loaders, and in each multiplying thread `multiply`, with its warpgroup's number.
#[cfg_attr(target_os = "cuda", inline(always))]
pub unsafe fn take_roles<F: FnOnce(&GemmParams, u32, Seat), const KEPT: u32, const CLAIMED: u32>(
    all: &HopperParams,
    kind: Kind,
    resident: bool,
    multiply: F,
) {
    // A copy tells the compiler that no instruction changes these. Otherwise it loads them again in each arm
    // of a branch, and ptxas no longer sees that they are the same in every lane.
    let params = &{ all.gemm };
    if schedule::is_balanced(params, kind) {
        arch::rely_on_block_order();
    }
    // The shuffle tells ptxas that the roles divide by whole warps.
    let warp = arch::shuffle(arch::thread_index() / 32, 0);
    let lane = arch::thread_index() % 32;
    let budget = Budget::of(kind.method, kind.tokens);
    let multipliers = 4 * params.split.warpgroups;
    if warp >= multipliers {
        if budget.moves_registers() {
            arch::release_registers::<KEPT>();
        }
        if warp == multipliers {
            load::weights(kind, params);
        } else if warp <= multipliers + 1 + load::copying_warps(kind, params) && !resident {
            load::activations(kind, params, all, warp - multipliers - 1, lane);
        } else {
            Ring::wait_for_set_up(params, budget);
        }
    } else {
        Ring::set_up(params, warp, load::arrivals(kind, params, resident));
        Ring::wait_for_set_up(params, budget);
        if budget.moves_registers() {
            arch::claim_registers::<CLAIMED>();
        }
        multiply(params, warp / 4, Seat { warp: warp % 4, lane });
    }
    if params.split.share_shift != 0 {
        // The other blocks may still arrive on this block's barriers.
        arch::sync_warp();
        arch::sync_cluster();
    }
}

#[cfg_attr(target_os = "cuda", inline(always))]
unsafe fn multiply<L: InnerLoop, const R: usize>(
    params: &GemmParams,
    y_map: &[u64; 16],
    index: u32,
    seat: Seat,
) {
    let schedule = Schedule::new::<Sm90a>(params, Kind::of::<L, R>());
    let resident_scale = resident::quantize::<L, R>(params, 4 * index + seat.warp, seat.lane);
    let us = Warpgroup::<L, R>::new(params, y_map, index, seat);
    if Warpgroup::<L, R>::IS_NARROW {
        narrow_tiles(&us, Ring::new(params), schedule, resident_scale);
    } else if Warpgroup::<L, R>::IS_WIDE {
        wide_tiles(&us, Ring::new(params), schedule);
    } else {
        medium_tiles(&us, Ring::new(params), schedule);
    }
    // A block with no tile waits too, or the next kernel could overtake the previous one.
    take_turn();
    if !Warpgroup::<L, R>::IS_NARROW {
        arch::wait_for_tile_stores::<0>();
    }
}

/// Tiles of one chunk, whose outputs go straight to y.
#[cfg_attr(target_os = "cuda", inline(always))]
unsafe fn narrow_tiles<L: InnerLoop, const R: usize>(
    us: &Warpgroup<L, R>,
    mut ring: Ring,
    mut schedule: Schedule,
    resident_scale: f32,
) {
    while let Some(tile) = schedule.next_tile() {
        if !us.has_rows(&tile) {
            us.sit_out(&mut ring, &tile);
            continue;
        }
        let mut epilogue = us.epilogue(&tile);
        us.take_turn(&mut epilogue);
        if resident::is_used::<L, R>(us.params) {
            epilogue.set_token_scale(resident_scale);
        }
        let mut sums = zeros();
        us.multiply(&mut ring, &mut sums, 0..tile.part.steps, || {});
        let (owned, seat) = us.complete(&mut sums, &tile);
        if owned != 0 {
            store::directly(&epilogue, &epilogue.finish(&sums, seat), seat);
        }
        if us.has_one_tile() {
            return;
        }
    }
}

/// Tiles of two chunks, whose outputs go through shared memory at once.
#[cfg_attr(target_os = "cuda", inline(always))]
unsafe fn medium_tiles<L: InnerLoop, const R: usize>(
    us: &Warpgroup<L, R>,
    mut ring: Ring,
    mut schedule: Schedule,
) {
    while let Some(tile) = schedule.next_tile() {
        if !us.has_rows(&tile) {
            us.sit_out(&mut ring, &tile);
            continue;
        }
        let mut epilogue = us.epilogue(&tile);
        us.take_turn(&mut epilogue);
        let mut sums = zeros();
        us.multiply(&mut ring, &mut sums, 0..tile.part.steps, || {});
        let (owned, seat) = us.complete(&mut sums, &tile);
        if owned != 0 {
            let due = epilogue.own(owned);
            Backlog::new(&epilogue, epilogue.finish_many(&sums, seat), due).store_all_but(0, us.staging());
        }
        if us.has_one_tile() {
            return;
        }
    }
}

/// The tensor cores would idle through any work between two wide tiles. So storing the last tile, finding the
/// next, and reading the epilogue's numbers all go between steps, while another warpgroup multiplies.
///
/// ```text
/// | lead stages, each followed by a store of the last tile | look ahead | the other stages | epilogue |
/// ```
#[cfg_attr(target_os = "cuda", inline(always))]
unsafe fn wide_tiles<L: InnerLoop, const R: usize>(
    us: &Warpgroup<L, R>,
    mut ring: Ring,
    mut schedule: Schedule,
) {
    let defers_stores = defers_stores(L::FORMAT, L::METHOD, 2 * R as u32);
    let burst = burst_steps(L::FORMAT, 2 * R as u32);
    let mut ahead = schedule.next_or_none();
    let mut backlog = Backlog::<R>::empty();
    let lead = |tile: &Tile| {
        let stages = if us.has_rows(tile) { tile.part.steps / burst } else { 1 };
        (LEAD_STAGES + LEAD_STAGGER * us.index).min(stages - 1)
    };
    // A first look ahead that is quick, or that no other warpgroup would hide, goes behind the wait for the first stage.
    let mut lead_stages =
        if schedule.has_ended() || us.params.split.warpgroups == 1 { 0 } else { lead(&ahead) };
    while ahead.part.steps != 0 {
        let tile = ahead;
        if !us.has_rows(&tile) {
            us.sit_out(&mut ring, &tile);
            ahead = schedule.next_or_none();
            continue;
        }
        let mut sums = zeros();
        let lead_steps = lead_stages * burst;
        if lead_stages != 0 {
            us.multiply(
                &mut ring,
                &mut sums,
                0..lead_steps,
                #[inline(always)]
                || {
                    if defers_stores && !backlog.is_empty() {
                        backlog.store_next(us.staging());
                    }
                },
            );
        }
        let mut epilogue = us.epilogue(&tile);
        ahead = schedule.next_or_none();
        us.take_turn(&mut epilogue);
        us.multiply(&mut ring, &mut sums, lead_steps..tile.part.steps, || {});

        let (owned, seat) = us.complete(&mut sums, &tile);
        lead_stages = lead(&ahead);
        if owned == 0 {
            backlog = Backlog::empty();
            continue;
        }
        let due = epilogue.own(owned);
        backlog = Backlog::new(&epilogue, epilogue.finish_many(&sums, seat), due);
        backlog.store_all_but(if defers_stores { lead_stages } else { 0 }, us.staging());
    }
}
