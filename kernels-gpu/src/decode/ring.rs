//! The ring of stages between the loading warps and the multiplying ones. A stage holds one round.

use crate::arch;
use crate::params::{DecodeParams, DECODE_THREADS, DECODE_WARPS};
use crate::target::Card;
use crate::tile::rejoin;
use crate::tile::shared::{Barrier, Shared};

/// One role's position in the ring.
#[derive(Clone, Copy)]
pub struct Ring<'a> {
    params: &'a DecodeParams,
    /// How far the current stage lies past the first.
    offset: u32,
    barriers: Shared,
    parity: u32,
}

/// Every warp calls it twice: once the ring is set up, and once its work on the ring is done.
#[inline(always)]
pub unsafe fn sync_block() {
    arch::sync_threads(0, DECODE_THREADS);
}

/// Whether two blocks divide K.
#[inline(always)]
pub fn is_paired<C: Card>(params: &DecodeParams) -> bool {
    C::TARGET.clusters && params.split.pair_shift != 0
}

/// Waits until a pair's inboxes are set up. Every warp calls it once.
#[inline(always)]
pub unsafe fn sync_pair<C: Card>(params: &DecodeParams) {
    if is_paired::<C>(params) {
        arch::sync_cluster();
    }
}

impl<'a> Ring<'a> {
    #[inline(always)]
    pub fn new(params: &'a DecodeParams) -> Self {
        Ring { params, offset: 0, barriers: Self::first_barriers(params), parity: 0 }
    }

    /// Each multiplying warp sets up one stage's barriers, of which `fills` arrivals fill it.
    #[inline(always)]
    pub unsafe fn set_up<C: Card>(params: &DecodeParams, warp: u32, fills: u32) {
        let stage = Ring { barriers: Self::first_barriers(params) + 16 * warp, ..Ring::new(params) };
        let is_chosen =
            if C::TARGET.bulk_copies { arch::elect_one() } else { arch::thread_index() % 32 == 0 };
        if is_chosen {
            stage.full().init(fills);
            stage.empty().init(32 * DECODE_WARPS);
            if C::TARGET.bulk_copies {
                arch::fence_mbarrier_init();
            }
        }
        rejoin();
    }

    /// Each stage's pair comes after the inbox's.
    #[inline(always)]
    fn first_barriers(params: &DecodeParams) -> Shared {
        Shared::at(params.shared.barriers) + 8
    }

    /// Where something lies in the current stage, from where it lies in the first.
    #[inline(always)]
    pub fn at(&self, first: Shared) -> Shared {
        first + self.offset
    }

    /// The barrier that the current stage's copies count on.
    #[inline(always)]
    pub fn full(&self) -> Barrier {
        Barrier::new(self.barriers)
    }

    #[inline(always)]
    fn empty(&self) -> Barrier {
        Barrier::new(self.barriers + 8)
    }

    #[inline(always)]
    pub unsafe fn wait_until_full<C: Card>(&self) {
        self.full().wait_on::<C>(self.parity);
    }

    #[inline(always)]
    pub unsafe fn wait_until_empty<C: Card>(&self) {
        self.empty().wait_on::<C>(self.parity ^ 1);
    }

    /// Tells the loaders that this thread has read the stage.
    #[inline(always)]
    pub unsafe fn release(&self) {
        self.empty().arrive();
    }

    #[inline(always)]
    pub fn advance(&mut self) {
        self.offset += self.params.shared.stage_bytes;
        self.barriers = self.barriers + 16;
        if self.offset == self.params.shared.ring_bytes {
            *self = Ring { parity: self.parity ^ 1, ..Ring::new(self.params) };
        }
    }
}
