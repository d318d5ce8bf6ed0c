//! Chooses and weighs one token's experts. The block finishes the logits, and its first warp does the rest.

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
    let table = |index: u32| Words(Shared::at(8 * (ROUTER_THREADS / 32) + 4 * index * params.experts));
    let tables = Tables { logits: table(0), keys: table(1), group_keys: table(2), chosen: table(3) };
    take_turn::<C>();
    finish_logits(params, &tables);
    arch::sync_threads(0, ROUTER_THREADS);
    if arch::shuffle(arch::thread_index() / 32, 0) != 0 || params.experts == 0 {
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
    if params.kept_groups < params.groups {
        keep_best_groups(params, &tables);
    }
    rolled(
        params.top_k,
        #[inline(always)]
        |place| {
            let best = take_best(tables.keys, params.experts);
            if place % 32 == arch::thread_index() {
                tables.chosen.at(place).store_u32(best);
            }
            rejoin();
        },
    );
    weigh(params, &tables, rank_of(arch::warp_max(largest)));
}

/// Leaves each expert's logit and key in the tables, and stores any weight of the shared expert.
#[cfg_attr(target_os = "cuda", inline(always))]
unsafe fn finish_logits(params: &ChooseParams, tables: &Tables) {
    let (logits, token) = (&params.logits, arch::block_index());
    let root = if params.norm.factors != 0 { inverse_rms(params) } else { 1.0 };
    let mut row = arch::thread_index();
    while row < logits.rows {
        let [bias, correction] = arch::load_global_u32x2(params.offsets + 8 * row as u64);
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

/// Puts out the experts of all but the groups whose two best ranks have the greatest sums.
#[cfg_attr(target_os = "cuda", inline(always))]
unsafe fn keep_best_groups(params: &ChooseParams, tables: &Tables) {
    let size = divide(params.experts, params.groups).0;
    for_each_index(
        params.groups,
        #[inline(always)]
        |group| {
            let (mut best, mut second) = (OUT, OUT);
            tables.keys.scan(
                (group * size, (group + 1) * size, 1),
                #[inline(always)]
                |_, key| {
                    second = second.max(key.min(best));
                    best = best.max(key);
                },
            );
            tables.group_keys.at(group).store_u32(key_of(rank_of(best) + rank_of(second)));
        },
    );
    rolled(
        params.kept_groups,
        #[inline(always)]
        |_| {
            take_best(tables.group_keys, params.groups);
        },
    );
    tables.group_keys.scan(
        (0, params.groups, 1),
        #[inline(always)]
        |group, key| {
            let mut expert = arch::thread_index();
            while key != OUT && expert < size {
                arch::keep_rolled();
                tables.keys.at(group * size + expert).store_u32(OUT);
                expert += 32;
            }
        },
    );
    arch::sync_warp();
}

/// The index of the greatest key, which it puts out. The lowest index wins a tie.
#[cfg_attr(target_os = "cuda", inline(always))]
unsafe fn take_best(keys: Words, count: u32) -> u32 {
    let (mut own_key, mut own_index) = (OUT, 0);
    keys.deal(
        count,
        #[inline(always)]
        |index, key| {
            if key > own_key {
                own_key = key;
                own_index = index;
            }
        },
    );
    let is_greatest = own_key == arch::warp_max(own_key);
    let best = !arch::warp_max(if is_greatest { !own_index } else { 0 });
    if best % 32 == arch::thread_index() {
        keys.at(best).store_u32(OUT);
    }
    rejoin();
    best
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
