//! Chooses and weighs one token's experts. The block finishes the logits and ranks any groups, and its first warp does the rest.

use core::f32::consts::LOG2_E;

use super::{across_block, load_f32, take_turn};
use crate::arch;
use crate::params::{ChooseParams, ROUTER_THREADS, VECTOR};
use crate::prologue::norm::{self, Totals};
use crate::prologue::read;
use crate::target::Card;
use crate::tile::shared::Shared;
use crate::tile::{divide, rejoin, rolled, unroll, zeros};

/// What DeepSeek adds to a sum of sigmoids, all of which may have underflowed.
const SIGMOID_SUM_FLOOR: f32 = 1e-20;
const SIGN: u32 = 1 << 31;
/// The key of what may no longer be chosen. That of every finite rank is greater.
const OUT: u32 = 0;
/// The slices or words that a thread asks for at once.
const DEPTH: usize = 8;
const WARPS: u32 = ROUTER_THREADS / 32;

/// An array of words in shared memory.
#[derive(Clone, Copy)]
struct Words(Shared);

impl Words {
    #[inline(always)]
    fn at(self, index: u32) -> Shared {
        self.0 + 4 * index
    }

    /// Calls `work` with every `step`-th index from `first`, and its word. A thread asks for several at once.
    #[cfg_attr(target_os = "cuda", inline(always))]
    unsafe fn scan(self, (mut first, end, step): (u32, u32, u32), mut work: impl FnMut(u32, u32)) {
        while first < end {
            arch::keep_rolled();
            let index = |i: usize| first + i as u32 * step;
            let mut words: [u32; DEPTH] = zeros();
            unroll!(for i in DEPTH => { words[i] = self.at(index(i).min(end - 1)).load_u32() });
            unroll!(for i in DEPTH => {
                if index(i) < end {
                    work(index(i), words[i]);
                }
            });
            first += DEPTH as u32 * step;
        }
    }

    /// Deals the words out to the first warp's lanes, and then orders their accesses.
    #[inline(always)]
    unsafe fn deal(self, count: u32, work: impl FnMut(u32, u32)) {
        self.scan((arch::thread_index(), count, 32), work);
        arch::sync_warp();
    }
}

struct Tables {
    logits: Words,
    keys: Words,
    group_keys: Words,
    chosen: Words,
}

#[cfg_attr(target_os = "cuda", inline(always))]
pub unsafe fn choose<C: Card>(all: &ChooseParams) {
    // A copy tells the compiler that no instruction changes these.
    let params = &{ *all };
    let table = |index: u32| Words(Shared::at(8 * WARPS + 4 * index * params.experts));
    let tables = Tables { logits: table(0), keys: table(1), group_keys: table(2), chosen: table(3) };
    let offsets = offsets_of(params, arch::thread_index());
    take_turn::<C>();
    finish_logits(params, &tables, offsets);
    arch::sync_threads(0, ROUTER_THREADS);
    let warp = arch::shuffle(arch::thread_index() / 32, 0);
    if params.kept_groups < params.groups {
        keep_best_groups(params, &tables, warp);
    }
    if warp != 0 || params.experts == 0 {
        return;
    }

    let mut magnitude = 0;
    let mut largest = OUT;
    tables.logits.deal(
        params.experts,
        #[inline(always)]
        |_, bits| {
            magnitude = magnitude.max(bits & !SIGN);
            largest = largest.max(key_of(f32::from_bits(bits)));
        },
    );
    if arch::warp_max(magnitude) >= f32::INFINITY.to_bits() {
        // The token's output has to show the fault.
        return for_each_index(
            params.top_k,
            #[inline(always)]
            |place| store_choice(params, place, place, f32::NAN),
        );
    }
    take_best(params, &tables);
    weigh(params, &tables, rank_of(arch::warp_max(largest)));
}

/// A row's bias and correction. They never change, and may have to come from memory, so a thread asks for its first early.
#[inline(always)]
unsafe fn offsets_of(params: &ChooseParams, row: u32) -> [u32; 2] {
    arch::load_global_u32x2(params.offsets + 8 * row.min(params.logits.rows - 1) as u64)
}

/// Leaves each expert's logit and key in the tables, and stores any weight of the shared expert.
#[cfg_attr(target_os = "cuda", inline(always))]
unsafe fn finish_logits(params: &ChooseParams, tables: &Tables, first_offsets: [u32; 2]) {
    let (logits, token) = (&params.logits, arch::block_index());
    let root = if params.norm.factors != 0 { inverse_rms(params) } else { 1.0 };
    let mut row = arch::thread_index();
    while row < logits.rows {
        let [bias, correction] = if row < ROUTER_THREADS { first_offsets } else { offsets_of(params, row) };
        let (mut sum, mut first) = (0.0, 0);
        while first < logits.slices {
            unroll!(for i in DEPTH => {
                let slice = first + i as u32;
                let part = load_f32(logits.at(slice.min(logits.slices - 1), token, row));
                sum += if slice < logits.slices { part } else { 0.0 };
            });
            first += DEPTH as u32;
        }
        let logit = arch::fma(sum, root, f32::from_bits(bias));
        if row < params.experts {
            let rank =
                if params.is_sigmoid != 0 { sigmoid(logit) + f32::from_bits(correction) } else { logit };
            tables.logits.at(row).store_u32(logit.to_bits());
            tables.keys.at(row).store_u32(key_of(rank));
        } else {
            arch::store_global_u32(params.shared_weights + 4 * token as u64, sigmoid(logit).to_bits());
        }
        row += ROUTER_THREADS;
    }
    rejoin();
}

#[inline(always)]
unsafe fn inverse_rms(params: &ChooseParams) -> f32 {
    let (mut squares, mut start) = (0.0, 0);
    while start < params.x.columns {
        let vector = read::load(&params.x, arch::block_index(), start + VECTOR * arch::thread_index());
        squares += norm::squares(&norm::widened(params.x.number, vector));
        start += VECTOR * ROUTER_THREADS;
    }
    rejoin();
    norm::inverse_rms(&params.norm, across_block(Totals { squares, largest: 0 }, ROUTER_THREADS).squares)
}

/// Puts out the experts of all but the groups whose two best ranks have the greatest sums. The lowest index wins a tie.
/// Each warp takes whole groups.
#[cfg_attr(target_os = "cuda", inline(always))]
unsafe fn keep_best_groups(params: &ChooseParams, tables: &Tables, warp: u32) {
    let (size, lane) = (divide(params.experts, params.groups).0, arch::thread_index() % 32);
    let members = |group: u32| (group * size + lane, (group + 1) * size, 32);
    let mut group = warp;
    while group < params.groups {
        arch::keep_rolled();
        let key = key_of_group(tables.keys, members(group));
        if lane == 0 {
            tables.group_keys.at(group).store_u32(key);
        }
        rejoin();
        group += WARPS;
    }
    arch::sync_threads(0, ROUTER_THREADS);

    group = warp;
    while group < params.groups {
        arch::keep_rolled();
        let (own, mut better, mut other) = (tables.group_keys.at(group).load_u32(), 0, lane);
        while other < params.groups {
            arch::keep_rolled();
            let key = tables.group_keys.at(other).load_u32();
            better += ((key > own) | (key == own) & (other < group)) as u32;
            other += 32;
        }
        rejoin();
        let (is_out, (mut expert, end, step)) =
            (arch::warp_sum(better) >= params.kept_groups, members(group));
        while is_out && expert < end {
            arch::keep_rolled();
            tables.keys.at(expert).store_u32(OUT);
            expert += step;
        }
        rejoin();
        group += WARPS;
    }
    arch::sync_threads(0, ROUTER_THREADS);
}

/// The key of the sum of the two best ranks among the warp's lanes' experts.
#[cfg_attr(target_os = "cuda", inline(always))]
unsafe fn key_of_group(keys: Words, (mut expert, end, step): (u32, u32, u32)) -> u32 {
    let (mut own_best, mut own_second) = (OUT, OUT);
    while expert < end {
        arch::keep_rolled();
        let key = keys.at(expert).load_u32();
        own_second = own_second.max(key.min(own_best));
        own_best = own_best.max(key);
        expert += step;
    }
    rejoin();
    let best = arch::warp_max(own_best);
    let is_tied = arch::warp_sum((own_best == best) as u32) > 1;
    let second = arch::warp_max(if own_best == best { own_second } else { own_best });
    key_of(rank_of(best) + rank_of(if is_tied { best } else { second }))
}

/// Lists the experts with the greatest keys, in that order. The lowest index wins a tie. A lane keeps its first keys in registers.
#[cfg_attr(target_os = "cuda", inline(always))]
unsafe fn take_best(params: &ChooseParams, tables: &Tables) {
    let (lane, keys) = (arch::thread_index(), tables.keys);
    let index_of = |i: usize| lane + 32 * i as u32;
    let mut held: [u32; DEPTH] = zeros();
    unroll!(for i in DEPTH => { held[i] = if index_of(i) < params.experts { keys.at(index_of(i)).load_u32() } else { OUT } });
    rolled(
        params.top_k,
        #[inline(always)]
        |place| {
            let (mut own_key, mut own_index) = (OUT, 0);
            unroll!(for i in DEPTH => { own_key = own_key.max(held[i]) });
            unroll!(for i in DEPTH => { own_index = if held[DEPTH - 1 - i] == own_key { index_of(DEPTH - 1 - i) } else { own_index } });
            keys.scan(
                (index_of(DEPTH), params.experts, 32),
                #[inline(always)]
                |index, key| {
                    if key > own_key {
                        own_key = key;
                        own_index = index;
                    }
                },
            );
            rejoin();
            let is_greatest = own_key == arch::warp_max(own_key);
            let best = !arch::warp_max(if is_greatest { !own_index } else { 0 });
            unroll!(for i in DEPTH => { held[i] = if index_of(i) == best { OUT } else { held[i] } });
            if best % 32 == lane {
                keys.at(best).store_u32(OUT);
                tables.chosen.at(place).store_u32(best);
            }
            rejoin();
        },
    );
}

#[cfg_attr(target_os = "cuda", inline(always))]
unsafe fn weigh(params: &ChooseParams, tables: &Tables, largest_logit: f32) {
    let score = |expert: u32| {
        let logit = f32::from_bits(tables.logits.at(expert).load_u32());
        if params.is_sigmoid != 0 {
            sigmoid(logit)
        } else {
            arch::exp2_approx((logit - largest_logit) * LOG2_E)
        }
    };
    let chosen = |place: u32| tables.chosen.at(place).load_u32();
    let mut sum = 0.0;
    if params.normalizes != 0 {
        for_each_index(
            params.top_k,
            #[inline(always)]
            |place| sum += score(chosen(place)),
        );
    } else if params.is_sigmoid == 0 {
        for_each_index(
            params.experts,
            #[inline(always)]
            |expert| sum += score(expert),
        );
    }
    unroll!(for bit in 5 => { sum += f32::from_bits(arch::shuffle(sum.to_bits(), arch::thread_index() ^ (1 << bit))) });
    let divisor = match (params.is_sigmoid != 0, params.normalizes != 0) {
        (false, _) => sum,
        (true, true) => sum + SIGMOID_SUM_FLOOR,
        (true, false) => 1.0,
    };
    for_each_index(
        params.top_k,
        #[inline(always)]
        |place| store_choice(params, place, chosen(place), score(chosen(place)) / divisor * params.scale),
    );
}

#[inline(always)]
unsafe fn store_choice(params: &ChooseParams, place: u32, expert: u32, weight: f32) {
    let offset = 4 * (arch::block_index() * params.top_k + place) as u64;
    arch::store_global_u32(params.ids + offset, expert);
    arch::store_global_u32(params.weights + offset, weight.to_bits());
}

/// Deals the indices out to the first warp's lanes, and then orders their accesses.
#[inline(always)]
unsafe fn for_each_index(count: u32, mut work: impl FnMut(u32)) {
    let mut index = arch::thread_index();
    while index < count {
        work(index);
        index += 32;
    }
    arch::sync_warp();
}

#[inline(always)]
fn sigmoid(value: f32) -> f32 {
    1.0 / (1.0 + arch::exp2_approx(-value * LOG2_E))
}

/// A word that orders as the rank does. Adding zero turns -0.0 into 0.0.
#[inline(always)]
fn key_of(rank: f32) -> u32 {
    let bits = (rank + 0.0).to_bits();
    if bits & SIGN != 0 {
        !bits
    } else {
        bits | SIGN
    }
}

#[inline(always)]
fn rank_of(key: u32) -> f32 {
    f32::from_bits(if key & SIGN != 0 { key & !SIGN } else { !key })
}
