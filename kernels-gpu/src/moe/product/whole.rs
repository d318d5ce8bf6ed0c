//! Takes a visit through gate, up and down in one launch, for calls so small that a launch's start and end would be most of
//! their time.
//!
//! Down's sum over a slice of the inner channels needs only that slice of gate and up. So a cluster waits for no other, and
//! its weights stream from the first byte to the last. The next kernel adds the slices.

use core::ops::Range;

use super::items::{Item, Work};
use super::load::{self, copy_x, Piece, Rows};
use super::span::{Share, SpanProduct, Sums, STRIPS};
use crate::arch;
use crate::layout::{Channel, GATE_RUN, TILE_ROWS};
use crate::moe::gating::join;
use crate::moe::ring::Ring;
use crate::moe::take_turn;
use crate::params::{
    expert_span_steps, ExpertLayout, ExpertParams, WholeParams, EXPERT_LOADERS, SLICE_CHANNELS,
    SLICE_ROW_SHIFT, STRIP_ROWS, WARP_TOKEN_BYTES,
};
use crate::target::Sm90a;
use crate::tile::number::pack;
use crate::tile::shared::{Barrier, Shared};
use crate::tile::{divide, rejoin, rolled, unroll, zeros, MULTIPLIERS_BARRIER};

/// One block's part of its cluster's slice.
struct Part {
    visit: u32,
    slice: u32,
    rank: u32,
    /// Its rounds of gate and up.
    rounds: Range<u32>,
    /// Its items of down, and the rounds of each.
    row_sets: Range<u32>,
    down_rounds: Range<u32>,
}

impl Part {
    #[inline(always)]
    fn of<P: SpanProduct>(params: &WholeParams) -> Self {
        let (cluster, rank) = divide(arch::block_index(), params.cluster);
        let (visit, slice) = divide(cluster, params.slices);
        let own =
            |count: u32| divide(rank * count, params.cluster).0..divide((rank + 1) * count, params.cluster).0;
        let spans = SLICE_CHANNELS / span_columns::<P>();
        let down_rounds = slice * spans..(slice + 1) * spans;
        Part {
            visit,
            slice,
            rank,
            rounds: own(params.gate_up.rounds),
            row_sets: own(params.down.row_sets),
            down_rounds,
        }
    }

    #[inline(always)]
    fn slice_item(&self) -> Item {
        Item { row: self.visit, tokens: 1, row_tile: self.slice << SLICE_ROW_SHIFT }
    }

    /// Calls `work` with each of its items of down.
    #[inline(always)]
    fn for_each_of_down(&self, params: &WholeParams, mut work: impl FnMut(Item)) {
        for_each(
            &self.row_sets,
            #[inline(always)]
            |row_set| work(Item { row: self.visit, tokens: 1, row_tile: row_set << params.down.row_shift }),
        );
    }
}

#[inline(always)]
fn for_each(range: &Range<u32>, mut work: impl FnMut(u32)) {
    rolled(
        range.end - range.start,
        #[inline(always)]
        |index| work(range.start + index),
    );
}

#[inline(always)]
fn span_columns<P: SpanProduct>() -> u32 {
    expert_span_steps(P::FORMAT) * P::FORMAT.step_k()
}

/// A block's whole work.
#[cfg_attr(target_os = "cuda", inline(always))]
pub unsafe fn whole<P: SpanProduct>(all: &WholeParams) {
    // A copy tells the compiler that no instruction changes these.
    let params = &{ *all };
    let (first, part) = (&params.gate_up, Part::of::<P>(params));
    // The shuffle tells ptxas that the roles divide by whole warps.
    let warp = arch::shuffle(arch::thread_index() / 32, 0);
    let threads = 32 * (first.warps() + EXPERT_LOADERS);
    if arch::thread_index() == 0 {
        inbox_barrier(params).init(1);
    }
    Ring::set_up::<Sm90a>(&first.shared.ring, load::arrivals::<Sm90a>(), 32 * first.warps());
    rejoin();
    arch::sync_threads(0, threads);
    arch::sync_cluster();
    take_turn::<Sm90a>();

    if let Some(member) = first.slots.member(arch::shuffle(first.visits.slot(part.visit), 0)) {
        if warp > first.warps() {
            load_x::<P>(params, &part);
        } else if warp == first.warps() {
            load_weights::<P>(params, &part, member);
        } else {
            multiply::<P>(params, &part, warp);
        }
    }
    // No copy may outlive the warp that asked for it.
    arch::sync_threads(0, threads);
}

#[inline(always)]
fn inbox_barrier(params: &WholeParams) -> Barrier {
    Barrier::new(Shared::at(params.inbox_barrier))
}

#[inline(always)]
unsafe fn load_weights<P: SpanProduct>(params: &WholeParams, part: &Part, member: u32) {
    let mut ring = Ring::new(&params.gate_up.shared.ring);
    // Only with several tokens can another visit want the same weights.
    let is_streaming = params.gate_up.visits.m == 1;
    let work = |item: Item| Work { item, member, is_streaming };
    load_rounds::<P>(&params.gate_up, work(part.slice_item()), &part.rounds, &mut ring);
    part.for_each_of_down(
        params,
        #[inline(always)]
        |item| load_rounds::<P>(&params.down, work(item), &part.down_rounds, &mut ring),
    );
}

#[cfg_attr(target_os = "cuda", inline(always))]
unsafe fn load_rounds<P: SpanProduct>(
    product: &ExpertParams,
    work: Work,
    rounds: &Range<u32>,
    ring: &mut Ring,
) {
    // The channels come with the last of these.
    let product = &ExpertParams { rounds: rounds.end, ..*product };
    for_each(
        rounds,
        #[inline(always)]
        |round| {
            ring.wait_until_empty::<Sm90a>();
            Piece::of(product, P::FORMAT, work, round).start::<Sm90a>(product, ring, work.is_streaming);
            ring.advance();
        },
    );
}

#[cfg_attr(target_os = "cuda", inline(always))]
unsafe fn load_x<P: SpanProduct>(params: &WholeParams, part: &Part) {
    let first = &params.gate_up;
    let mut ring = Ring::new(&first.shared.ring);
    let rows = Rows { count: 1, own: first.visits.token(part.visit) };
    for_each(
        &part.rounds,
        #[inline(always)]
        |round| {
            ring.wait_until_empty::<Sm90a>();
            copy_x(first, P::FORMAT, &ring, rows, round);
            ring.full().arrive_after_async_copies();
            ring.advance();
        },
    );
    part.for_each_of_down(
        params,
        #[inline(always)]
        |_| {
            for_each(
                &part.down_rounds,
                #[inline(always)]
                |_| {
                    ring.wait_until_empty::<Sm90a>();
                    ring.full().arrive();
                    ring.advance();
                },
            )
        },
    );
    arch::commit_async_copies();
    arch::wait_for_async_copies::<0>();
}

#[cfg_attr(target_os = "cuda", inline(always))]
unsafe fn multiply<P: SpanProduct>(params: &WholeParams, part: &Part, warp: u32) {
    let (first, mut ring) = (&params.gate_up, Ring::new(&params.gate_up.shared.ring));
    let (share, item) = (Share::of(first, warp), part.slice_item());
    let sums = add_rounds::<P>(
        first,
        (share, item),
        &part.rounds,
        &mut ring,
        #[inline(always)]
        |_, _| first.shared.x,
    );
    share_sums(params, part.rank, share, &sums);
    if arch::thread_index() < SLICE_CHANNELS {
        leave_inner::<P>(params, item, ring.stage());
    }
    ring.release();
    arch::sync_threads(MULTIPLIERS_BARRIER, 32 * first.warps());

    let share = Share::of(&params.down, warp);
    part.for_each_of_down(
        params,
        #[inline(always)]
        |item| {
            let x = |round: u32, stage: Shared| {
                Shared::at(params.inner + 2 * span_columns::<P>() * (round - part.down_rounds.start)).raw()
                    - stage.raw()
            };
            let sums = add_rounds::<P>(&params.down, (share, item), &part.down_rounds, &mut ring, x);
            store::<P>(params, part, (share, item), ring.stage(), &sums);
            ring.release();
        },
    );
}

/// Keeps the last round's stage. `x` says how far a round's x is past the start of its stage.
#[cfg_attr(target_os = "cuda", inline(always))]
unsafe fn add_rounds<P: SpanProduct>(
    product: &ExpertParams,
    work: (Share, Item),
    rounds: &Range<u32>,
    ring: &mut Ring,
    x: impl Fn(u32, Shared) -> u32,
) -> Sums {
    let mut sums: Sums = [zeros(), zeros(), zeros(), zeros()];
    for_each(
        rounds,
        #[inline(always)]
        |round| {
            if round != rounds.start {
                ring.release();
            }
            ring.wait_until_full::<Sm90a>();
            let shared = ExpertLayout { x: x(round, ring.stage()), ..product.shared };
            P::add_round::<1>(&ExpertParams { shared, ..*product }, work, round, ring.stage(), &mut sums);
        },
    );
    sums
}

/// Gives every block of the cluster this warp's sums, and waits for theirs. Of each four lanes the first has the token.
#[cfg_attr(target_os = "cuda", inline(always))]
unsafe fn share_sums(params: &WholeParams, rank: u32, share: Share, sums: &Sums) {
    let warps = params.gate_up.warps();
    if arch::thread_index() == 0 {
        inbox_barrier(params).arrive_expecting((params.cluster - 1) * warps * WARP_TOKEN_BYTES);
    }
    rejoin();
    let mut vectors: [[u32; 4]; 2] = [zeros(), zeros()];
    unroll!(for i in 8 => { vectors[i / 4][i % 4] = arch::shuffle(sums[0][2 * i].to_bits(), share.lane & !3) });
    let own = Shared::at(params.inbox + (rank * warps + share.warp) * WARP_TOKEN_BYTES + share.lane / 4 * 32);
    rolled(
        (params.cluster + 3) / 4,
        #[inline(always)]
        |turn| {
            let receiver = 4 * turn + share.lane % 4;
            unroll!(for half in 2 => {
                let to = own + 16 * half as u32;
                if receiver == rank {
                    to.store_u32x4(vectors[half]);
                } else if receiver < params.cluster {
                    arch::send_u32x4(receiver, to.raw(), vectors[half], inbox_barrier(params).raw());
                }
            });
            rejoin();
        },
    );
    arch::sync_threads(MULTIPLIERS_BARRIER, 32 * warps);
    inbox_barrier(params).wait_for_sends(0);
}

/// A thread adds the parts of one channel's up and gate in a fixed order, and joins them.
#[cfg_attr(target_os = "cuda", inline(always))]
unsafe fn leave_inner<P: SpanProduct>(params: &WholeParams, item: Item, stage: Shared) {
    let (first, channel) = (&params.gate_up, arch::thread_index());
    let (tile, strip, row) =
        (channel / (TILE_ROWS / 2), channel / GATE_RUN % STRIPS as u32, channel % GATE_RUN);
    let mut values: [f32; 4] = zeros();
    rolled(
        params.cluster << first.k_shift,
        #[inline(always)]
        |index| {
            let (rank, turn) = (index >> first.k_shift, index & ((1 << first.k_shift) - 1));
            let (warp, place) = P::exchanged((tile << first.k_shift) + turn, strip);
            let part = Shared::at(
                params.inbox + (rank * first.warps() + warp) * WARP_TOKEN_BYTES + 32 * row + 8 * place,
            );
            let [up, gate] = part.load_u32x2();
            values[0] += f32::from_bits(up);
            values[2] += f32::from_bits(gate);
        },
    );
    let mut inner = 0.0;
    if item.row_tile * TILE_ROWS / 2 + channel < first.y.columns {
        let row = tile * TILE_ROWS + strip * STRIP_ROWS + row;
        unroll!(for half in 2 => { values[2 * half] = scaled::<P>(first, stage, (row, half), values[2 * half], true) });
        join(&first.gating, &mut values);
        inner = values[0];
    }
    rejoin();
    // A thread stores its neighbour's too.
    let next = f32::from_bits(arch::shuffle(inner.to_bits(), (channel + 1) % 32));
    if channel % 2 == 0 {
        Shared::at(params.inner + 2 * channel).store_u32(pack(params.down.x.number, inner, next));
    }
    rejoin();
}

/// The value of the sum of `row + 8 * half`, among the item's rows.
#[cfg_attr(target_os = "cuda", inline(always))]
unsafe fn scaled<P: SpanProduct>(
    product: &ExpertParams,
    stage: Shared,
    (row, half): (u32, usize),
    sum: f32,
    has_bias: bool,
) -> f32 {
    let channel =
        stage + product.shared.channels + (row + 8 * half as u32) * core::mem::size_of::<Channel>() as u32;
    let [scale, bias] = channel.load_u32x2();
    arch::fma(
        sum * P::UNITS[half],
        f32::from_bits(scale) * product.alpha,
        f32::from_bits(if has_bias { bias } else { 0 }),
    )
}

#[cfg_attr(target_os = "cuda", inline(always))]
unsafe fn store<P: SpanProduct>(
    params: &WholeParams,
    part: &Part,
    (share, item): (Share, Item),
    stage: Shared,
    sums: &Sums,
) {
    let down = &params.down;
    let y = down.y.at(part.slice * down.visits.count() + part.visit, 0);
    unroll!(for place in STRIPS => {
        let (tile, strip) = P::exchanged(share.warp, place as u32);
        let row = tile * TILE_ROWS + strip * STRIP_ROWS + share.lane / 4;
        unroll!(for half in 2 => {
            let column = item.row_tile * TILE_ROWS + row + 8 * half as u32;
            if share.lane % 4 == 0 && column < down.y.columns {
                let value = scaled::<P>(down, stage, (row, half), sums[0][4 * place + 2 * half], part.slice == 0);
                arch::store_global_u32(y + 4 * column as u64, value.to_bits());
            }
        });
    });
    rejoin();
}
