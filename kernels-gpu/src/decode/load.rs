//! The loading warps. Weights never change, so the first stages' are asked for ahead of the previous kernel's end.

use core::ops::Range;

use super::codes::{BulkCodes, Codes, SmallCodes};
use super::records::{RecordCopies, Records, StripRecords};
use super::ring::{sync_block, sync_pair, Ring};
use super::share::Share;
use super::tokens::{has_norm, Copied, Feed, Gathered, Place, Weighed};
use crate::arch;
use crate::layout::Scaling;
use crate::params::{DecodeParams, DECODE_LOADERS};
use crate::prologue::wait_for_previous_kernel;
use crate::target::Card;
use crate::tile::expand::Expand;
use crate::tile::rolled;

/// The arrivals that fill a stage. Each lane arrives for its `cp.async` copies, for its bulk copy, and for any stores of x.
#[inline(always)]
pub fn arrivals<C: Card, E: Expand>(params: &DecodeParams) -> u32 {
    let stores = has_norm::<E>(params) || params.columns != 0;
    32 * DECODE_LOADERS * (1 + C::TARGET.bulk_copies as u32 + stores as u32)
}

#[inline(always)]
pub unsafe fn fill_ring<C: Card, E: Expand, const RUN: u32>(params: &DecodeParams, loader: u32) {
    match E::FORMAT.scaling {
        Scaling::SubBlocks(_) => fill_ring_by::<C, E, StripRecords<E, RUN>>(params, loader),
        Scaling::Channels | Scaling::Groups | Scaling::BlockPairs | Scaling::ChannelsOrBlocks => {
            fill_ring_by::<C, E, Records<E, RUN>>(params, loader)
        }
    }
}

#[inline(always)]
unsafe fn fill_ring_by<C: Card, E: Expand, S: RecordCopies>(params: &DecodeParams, loader: u32) {
    // Each half of the warp copies the records of one multiplying warp.
    let share = Share::of(&params.split, loader + arch::thread_index() % 32 / 16 * DECODE_LOADERS);
    if C::TARGET.bulk_copies {
        fill_with::<C, E, _, S>(params, loader, share, BulkCodes::new(params, share, loader));
    } else {
        fill_with::<C, E, _, S>(params, loader, share, SmallCodes::new(params, loader));
    }
    // No copy may outlive its thread.
    arch::commit_async_copies();
    arch::wait_for_async_copies::<0>();
    sync_block();
}

#[cfg_attr(target_os = "cuda", inline(always))]
unsafe fn fill_with<C: Card, E: Expand, W: Codes, S: RecordCopies>(
    params: &DecodeParams,
    loader: u32,
    share: Share,
    mut codes: W,
) {
    sync_block();
    // With no kernel to wait for, each stage is filled in turn.
    let early = if C::TARGET.dependent_launch { params.split.stages.min(share.block_rounds) } else { 0 };
    if C::TARGET.dependent_launch {
        codes.copy(params, &Ring::new(params));
    }
    let mut records = S::new(params, share);
    if C::TARGET.dependent_launch {
        ask_early::<C, W, S>(params, &mut codes, &mut records, early);
    }

    let place = Place::new::<E>(params, share, loader);
    let unasked = early..share.block_rounds;
    if params.columns != 0 {
        stream::<C, W, _, S>(params, codes, records, Gathered::<E>::new::<C>(place), unasked);
    } else if has_norm::<E>(params) {
        stream::<C, W, _, S>(params, codes, records, Weighed::new::<C>(place), unasked);
    } else {
        stream::<C, W, _, S>(params, codes, records, Copied::new(place), unasked);
    }
}

/// Asks for the weights of the first `rounds`, but for the first one's codes, which keep memory busy while all the
/// records are asked for. The wait for x includes those, so they go before the other stages.
#[cfg_attr(target_os = "cuda", inline(always))]
unsafe fn ask_early<C: Card, W: Codes, S: RecordCopies>(
    params: &DecodeParams,
    codes: &mut W,
    records: &mut S,
    rounds: u32,
) {
    let mut ring = Ring::new(params);
    let mut ahead = ring;
    rolled(
        rounds,
        #[inline(always)]
        |round| {
            records.copy(params, &ahead, round);
            ahead.advance();
        },
    );
    sync_pair::<C>(params);
    rolled(
        rounds - 1,
        #[inline(always)]
        |_| {
            ring.advance();
            codes.copy(params, &ring);
        },
    );
}

/// Gives every round its x, and those that are `unasked` their weights too.
#[cfg_attr(target_os = "cuda", inline(always))]
unsafe fn stream<C: Card, W: Codes, F: Feed, S: RecordCopies>(
    params: &DecodeParams,
    mut codes: W,
    mut records: S,
    mut x: F,
    unasked: Range<u32>,
) {
    let mut ring = Ring::new(params);
    wait_for_previous_kernel::<C>();
    x.start();
    rolled(
        unasked.end,
        #[inline(always)]
        |round| {
            let has_weights = round < unasked.start;
            if !has_weights {
                ring.wait_until_empty::<C>();
                codes.copy(params, &ring);
            }
            // Loads return in order, so those of x go before the records', which come from further away.
            x.fill(&ring);
            if !has_weights {
                records.copy(params, &ring, round);
            }
            ring.full().arrive_after_async_copies();
            ring.advance();
        },
    );
    x.end();
}
