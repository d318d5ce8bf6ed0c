//! The ring of stages between the loading warps and the multiplying ones. A stage holds one round of one item.

use crate::arch;
use crate::params::RingLayout;
use crate::target::Card;
use crate::tile::shared::{Barrier, Shared};

/// One role's position in the ring.
pub struct Ring<'a> {
    layout: &'a RingLayout,
    index: u32,
    parity: u32,
}

impl<'a> Ring<'a> {
    #[inline(always)]
    pub fn new(layout: &'a RingLayout) -> Self {
        Ring { layout, index: 0, parity: 0 }
    }

    /// Takes the arrivals that fill a stage, and those that empty it. The block then has to synchronise.
    #[inline(always)]
    pub unsafe fn set_up<C: Card>(layout: &RingLayout, fills: u32, releases: u32) {
        let ring = Ring { layout, index: arch::thread_index(), parity: 0 };
        if ring.index < layout.stages {
            ring.full().init(fills);
            ring.empty().init(releases);
            if C::TARGET.bulk_copies {
                arch::fence_mbarrier_init();
            }
        }
    }

    #[inline(always)]
    pub fn stage(&self) -> Shared {
        Shared::at(self.index * self.layout.stage_bytes)
    }

    #[inline(always)]
    pub fn full(&self) -> Barrier {
        Barrier::new(Shared::at(self.layout.barriers + 16 * self.index))
    }

    #[inline(always)]
    pub fn empty(&self) -> Barrier {
        Barrier::new(Shared::at(self.layout.barriers + 16 * self.index + 8))
    }

    #[inline(always)]
    pub unsafe fn wait_until_full<C: Card>(&self) {
        self.full().wait_on::<C>(self.parity);
    }

    #[inline(always)]
    pub unsafe fn wait_until_empty<C: Card>(&self) {
        self.empty().wait_on::<C>(self.parity ^ 1);
    }

    /// A thread that copies by `cp.async` arrives for the stage that ends the block's work. No copy may outlive it.
    #[inline(always)]
    pub unsafe fn end_copies(&self) {
        self.full().arrive();
        arch::commit_async_copies();
        arch::wait_for_async_copies::<0>();
    }

    /// Tells the loading warps that this thread has read the stage, and moves on.
    #[inline(always)]
    pub unsafe fn release(&mut self) {
        self.empty().arrive();
        self.advance();
    }

    #[inline(always)]
    pub fn advance(&mut self) {
        self.index += 1;
        if self.index == self.layout.stages {
            self.index = 0;
            self.parity ^= 1;
        }
    }
}
