//! The kernels of an expert block.
//!
//! ```text
//! logits -> choose -> sort -> ready -> gate and up -> ready -> down -> combine
//! ```
//!
//! For a few tokens, `product` runs one product, or both if they are fewer still. `queued` runs both for more.
//! A call launches only those that it needs. A function here is `unsafe` under one rule: the host has built the
//! parameters for this launch, so that every address they lead to is valid, and whole warps call it together.

pub mod choose;
pub mod combine;
pub mod gating;
pub mod logits;
pub mod product;
pub mod queued;
pub mod ready;
mod ring;
pub mod sort;
pub mod tiles;
mod visits;

use crate::arch;
use crate::prologue::norm::Totals;
use crate::prologue::{allow_next_kernel, wait_for_previous_kernel};
use crate::target::Card;
use crate::tile::rolled;
use crate::tile::shared::Shared;

/// Waits for the previous kernel, then lets the next one start, so that no more than two are ever resident.
/// The next one may count on that, to read the ids and the tiles before its own wait.
#[inline(always)]
fn take_turn<C: Card>() {
    wait_for_previous_kernel::<C>();
    allow_next_kernel::<C>();
}

/// The totals of a block of `threads`, through two words for each warp at the start of shared memory.
#[cfg_attr(target_os = "cuda", inline(always))]
unsafe fn across_block(own: Totals, threads: u32) -> Totals {
    let thread = arch::thread_index();
    let warps = own.across_warp(thread % 32);
    // The first barrier lets the previous call's readers finish.
    arch::sync_threads(0, threads);
    if thread % 32 == 0 {
        Shared::at(thread / 32 * 8).store_u32x2(warps.words());
    }
    arch::sync_threads(0, threads);
    let mut totals = Totals::NONE;
    rolled(
        threads / 32,
        #[inline(always)]
        |warp| totals = totals.join(Totals::from_words(Shared::at(8 * warp).load_u32x2())),
    );
    totals
}

#[inline(always)]
unsafe fn load_f32(address: u64) -> f32 {
    f32::from_bits(arch::load_global_u32(address))
}
