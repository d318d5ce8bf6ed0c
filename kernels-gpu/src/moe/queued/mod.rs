//! The queued product: gate and up, and then down, for experts with any count of tokens, in one launch on wgmma.
//!
//! ```text
//!                              +-> weight warp --bulk copies--+
//! drawing warp --> mailbox ----+                              +--> ring --> 4 warpgroups: 64 rows x the tile's tokens
//!                              +-> 2 x warps --gathered rows--+
//! ```
//!
//! Blocks draw jobs from one counter, so an expert with many tokens holds nobody up, and down fills the SMs that the last
//! jobs of gate and up leave idle. A job waits only for jobs with lower numbers, which running blocks have drawn. So no
//! block waits for one that has not started.

mod draw;
mod job;
mod load;
mod multiply;
mod rounds;
mod store;

use self::job::Mailbox;
pub use self::rounds::{Promoting, RoundProduct, Scaling, Summing};
use super::ring::Ring;
use super::take_turn;
use crate::arch;
use crate::params::{QueuedParams, QUEUED_THREADS, QUEUED_WARPGROUPS};
use crate::target::Sm90a;
use crate::tile::rejoin;
use crate::tile::shared::Shared;

const MULTIPLYING_WARPS: u32 = 4 * QUEUED_WARPGROUPS;

/// A block starts with 96 registers a thread, and the loading warpgroup gives the others what it can spare.
const LOADER_REGISTERS: u32 = 32;
const MULTIPLIER_REGISTERS: u32 = 112;

/// A block's whole work, in tiles of up to `TOKENS`.
#[cfg_attr(target_os = "cuda", inline(always))]
pub unsafe fn product<P: RoundProduct, const TOKENS: u32>(all: &QueuedParams) {
    // A copy tells the compiler that no instruction changes these.
    let params = &{ *all };
    // The shuffle tells ptxas that the roles divide by whole warps.
    let warp = arch::shuffle(arch::thread_index() / 32, 0);
    set_up(params);
    arch::sync_threads(0, QUEUED_THREADS);
    take_turn::<Sm90a>();
    if warp >= MULTIPLYING_WARPS {
        arch::release_registers::<LOADER_REGISTERS>();
        match warp - MULTIPLYING_WARPS {
            0 => draw::jobs(params, P::FORMAT),
            1 => load::weights(params, P::FORMAT),
            _ => load::activations(params, P::FORMAT),
        }
    } else {
        arch::claim_registers::<MULTIPLIER_REGISTERS>();
        multiply::items::<P, TOKENS>(params, warp);
    }
}

#[inline(always)]
unsafe fn set_up(params: &QueuedParams) {
    let ring = &params.shared.ring;
    Ring::set_up::<Sm90a>(ring, load::ARRIVALS, MULTIPLYING_WARPS * params.arriving_lanes);
    if arch::thread_index() < ring.stages {
        // A tile is wider than its tokens. The others multiply whatever the stage held, and are never stored.
        arch::abandon_shared(Shared::at(arch::thread_index() * ring.stage_bytes).raw(), params.shared.header);
    }
    if arch::thread_index() == 32 {
        Mailbox::new(params).set_up();
    }
    rejoin();
}
