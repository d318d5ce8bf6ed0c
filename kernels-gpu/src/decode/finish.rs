//! Adds up the warps' sums in a fixed order, and writes y.
//!
//! Each warp finishes every eighth strip. In a pair, the blocks own alternate strips, and push the others' sums into
//! the owner's inbox. The next layer waits for all of this, so whatever can be fetched earlier is.

use super::ring::is_paired;
use super::share::Share;
use super::tokens::has_norm;
use crate::arch;
use crate::layout::{Channel, Scaling};
use crate::params::{
    DecodeParams, DECODE_LOADERS, DECODE_TOKENS, DECODE_WARPS, PIECE_BYTES, STRIP_ROWS, TILE_STRIPS,
};
use crate::prologue::norm::inverse_rms;
use crate::target::Card;
use crate::tile::epilogue::{Epilogue, Place};
use crate::tile::expand::Expand;
use crate::tile::fragment::{each_cell, Seat};
use crate::tile::shared::{Barrier, Shared};
use crate::tile::{rejoin, rolled, store, unroll, zeros, MULTIPLIERS_BARRIER};

const CHANNEL_BYTES: u32 = core::mem::size_of::<Channel>() as u32;

#[inline(always)]
fn inbox_barrier(params: &DecodeParams) -> Barrier {
    Barrier::new(Shared::at(params.shared.barriers))
}

/// Starts to copy the block's channels, which never change, and readies the inbox.
#[cfg_attr(target_os = "cuda", inline(always))]
pub unsafe fn prepare<C: Card, const R: usize>(params: &DecodeParams, share: Share) {
    let DecodeParams { problem, shared, .. } = params;
    let offset = 16 * arch::thread_index();
    if offset < share.block_strips * STRIP_ROWS * CHANNEL_BYTES {
        let from = problem.packed.channels + share.block_strip as u64 * (STRIP_ROWS * CHANNEL_BYTES) as u64;
        arch::async_copy_16((Shared::at(shared.channels) + offset).raw(), from + offset as u64, 16);
    }
    arch::commit_async_copies();
    if is_paired::<C>(params) && arch::thread_index() == 32 * DECODE_WARPS - 1 {
        let owned = (share.block_strips + 1 - share.rank) / 2;
        let squares = if problem.norm.factors != 0 { 16 * problem.m } else { 0 };
        inbox_barrier(params).init(1);
        inbox_barrier(params).arrive_expecting(owned * R as u32 / 4 * PIECE_BYTES + squares);
        arch::fence_mbarrier_init();
    }
    rejoin();
}

/// Stores a thread's sums of one of its warp's strips.
#[inline(always)]
pub unsafe fn leave_sums<const R: usize>(params: &DecodeParams, share: Share, own: u32, sums: &[f32; R]) {
    unroll!(for eight in R / 4 => {
        piece::<R>(params, share.turn, share.strip + own, eight, share.lane).store_u32x4(words(sums, eight));
    });
}

/// Every multiplying warp calls it, once it has left its sums.
#[cfg_attr(target_os = "cuda", inline(always))]
pub unsafe fn finish<C: Card, E: Expand<Sum = f32>, const R: usize>(params: &DecodeParams, share: Share) {
    let DecodeParams { problem, shared, .. } = params;
    let lane = arch::pin(share.lane);
    // Left free, it is kept from the kernel's start, for which a K-quant's loop has no register.
    let is_paired = match E::FORMAT.scaling {
        Scaling::SubBlocks(_) => C::TARGET.clusters && arch::pin(params.split.pair_shift) != 0,
        _ => is_paired::<C>(params),
    };
    let is_owner = !is_paired || share.warp % 2 == share.rank;
    let mut strip = share.warp;
    let mut next = epilogue::<E, R>(
        params,
        share,
        strip.min(share.block_strips - 1),
        lane,
        is_owner && strip < share.block_strips,
    );

    arch::sync_threads(MULTIPLIERS_BARRIER, 32 * DECODE_WARPS);

    let token = lane.min(problem.m - 1);
    let mut squares = if has_norm::<E>(params) { block_squares(params, token) } else { 0.0 };
    let inbox = |strip: u32, eight: usize| {
        Shared::at(shared.inbox)
            + 16 * DECODE_TOKENS
            + (strip / 2 * R as u32 / 4 + eight as u32) * PIECE_BYTES
            + 16 * lane
    };
    let squares_inbox = Shared::at(shared.inbox) + 16 * token;
    if !is_owner {
        let send = |to: Shared, words| {
            arch::send_u32x4(1 - share.rank, to.raw(), words, inbox_barrier(params).raw())
        };
        while strip < share.block_strips {
            arch::keep_rolled();
            let total = add_turns::<R>(params, strip, lane);
            unroll!(for eight in R / 4 => { send(inbox(strip, eight), words(&total, eight)) });
            strip += DECODE_WARPS;
        }
        // The last warps are the likeliest to have had no strip.
        if has_norm::<E>(params) && share.warp >= DECODE_WARPS - 2 && lane < problem.m {
            send(squares_inbox, [squares.to_bits(), 0, 0, 0]);
        }
        return;
    }

    let mut total = add_turns::<R>(params, strip.min(share.block_strips - 1), lane);
    if is_paired {
        inbox_barrier(params).wait_for_sends(0);
        if has_norm::<E>(params) {
            squares += f32::from_bits(squares_inbox.load_u32());
        }
    }
    while strip < share.block_strips {
        arch::keep_rolled();
        let (mut epilogue, seat) = next;
        if is_paired {
            unroll!(for eight in R / 4 => { add(&mut total, eight, inbox(strip, eight).load_u32x4()) });
        }
        each_cell!(for cell in R => { total[cell.index()] *= E::UNITS[cell.row] });
        if has_norm::<E>(params) {
            epilogue.set_token_scale(inverse_rms(&problem.norm, squares));
        }
        store::directly(&epilogue, &epilogue.finish(&total, seat), seat);
        strip += DECODE_WARPS;
        if strip >= share.block_strips {
            return;
        }
        next = self::epilogue::<E, R>(params, share, strip, lane, true);
        total = add_turns::<R>(params, strip, lane);
    }
}

/// The epilogue of one of the block's strips, and this thread's seat in it. If it `is_wanted`, its c is on the way.
#[cfg_attr(target_os = "cuda", inline(always))]
unsafe fn epilogue<'a, E: Expand, const R: usize>(
    params: &'a DecodeParams,
    share: Share,
    strip: u32,
    lane: u32,
    is_wanted: bool,
) -> (Epilogue<'a, R>, Seat) {
    let first = Shared::at(params.shared.channels) + (strip * STRIP_ROWS + lane / 4) * CHANNEL_BYTES;
    let rows = [first.load_u32x2(), (first + 8 * CHANNEL_BYTES).load_u32x2()];
    let strip = share.block_strip + strip;
    let seat = Seat { warp: strip % TILE_STRIPS, lane };
    let place = Place { token: 0, tokens: params.problem.m };
    let mut epilogue = Epilogue::of_rows(&params.problem, E::FORMAT, strip / TILE_STRIPS, place, rows);
    epilogue.load_c(is_wanted, seat);
    (epilogue, seat)
}

/// Where a turn leaves a thread's sums of eight tokens.
#[inline(always)]
fn piece<const R: usize>(params: &DecodeParams, turn: u32, strip: u32, eight: usize, lane: u32) -> Shared {
    Shared::at(
        (((strip << params.split.k_shift) + turn) * R as u32 / 4 + eight as u32) * PIECE_BYTES + 16 * lane,
    )
}

#[inline(always)]
fn words<const R: usize>(sums: &[f32; R], eight: usize) -> [u32; 4] {
    let mut words = zeros();
    unroll!(for i in 4 => { words[i] = sums[4 * eight + i].to_bits() });
    words
}

#[inline(always)]
fn add<const R: usize>(sums: &mut [f32; R], eight: usize, words: [u32; 4]) {
    unroll!(for i in 4 => { sums[4 * eight + i] += f32::from_bits(words[i]) });
}

/// The block's sums of a strip.
#[cfg_attr(target_os = "cuda", inline(always))]
unsafe fn add_turns<const R: usize>(params: &DecodeParams, strip: u32, lane: u32) -> [f32; R] {
    let turns = 1 << params.split.k_shift;
    let mut total: [f32; R] = zeros();
    // Four loads at a time, so that their latencies overlap.
    rolled(
        (turns + 3) / 4,
        #[inline(always)]
        |four| {
            unroll!(for eight in R / 4 => {
                let mut pieces: [[u32; 4]; 4] = [zeros(), zeros(), zeros(), zeros()];
                unroll!(for i in 4 => {
                    if (i as u32) < turns {
                        pieces[i] = piece::<R>(params, 4 * four + i as u32, strip, eight, lane).load_u32x4();
                    }
                });
                unroll!(for i in 4 => { add(&mut total, eight, pieces[i]) });
            });
        },
    );
    total
}

/// The sum of a token's squares over the block's columns.
#[inline(always)]
unsafe fn block_squares(params: &DecodeParams, token: u32) -> f32 {
    let [a, b, c, d] = Shared::at(params.shared.squares + 4 * DECODE_LOADERS * token).load_u32x4();
    (f32::from_bits(a) + f32::from_bits(b)) + (f32::from_bits(c) + f32::from_bits(d))
}
