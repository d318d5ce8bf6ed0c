//! The ring of stages between the loading warp and the multiplying ones. A stage holds one round of one item.

use crate::arch;
use crate::params::ExpertParams;
use crate::target::Card;
use crate::tile::shared::{Barrier, Shared};

/// What the multiplying warps know of an item.
#[derive(Clone, Copy)]
pub struct Item {
    /// The first row of y.
    pub row: u32,
    /// How many it has. With none, the block's work is done.
    pub tokens: u32,
    /// Its first row tile among its expert's.
    pub row_tile: u32,
}

/// One role's position in the ring.
pub struct Ring<'a> {
    params: &'a ExpertParams,
    index: u32,
    parity: u32,
}

impl<'a> Ring<'a> {
    #[inline(always)]
    pub fn new(params: &'a ExpertParams) -> Self {
        Ring { params, index: 0, parity: 0 }
    }

    /// Each loading lane arrives twice: for its stores and any bulk copy, and for its other copies.
    #[inline(always)]
    pub unsafe fn set_up<C: Card>(params: &ExpertParams) {
        let ring = Ring { params, index: arch::thread_index(), parity: 0 };
        if ring.index < params.shared.stages {
            ring.full().init(2 * 32);
            ring.empty().init(32 * params.warps());
            if C::TARGET.bulk_copies {
                arch::fence_mbarrier_init();
            }
        }
    }

    #[inline(always)]
    pub fn stage(&self) -> Shared {
        Shared::at(self.index * self.params.shared.stage_bytes)
    }

    #[inline(always)]
    pub fn full(&self) -> Barrier {
        Barrier::new(Shared::at(self.params.shared.barriers + 16 * self.index))
    }

    #[inline(always)]
    fn empty(&self) -> Barrier {
        Barrier::new(Shared::at(self.params.shared.barriers + 16 * self.index + 8))
    }

    #[inline(always)]
    pub unsafe fn wait_until_full<C: Card>(&self) {
        self.full().wait_on::<C>(self.parity);
    }

    #[inline(always)]
    pub unsafe fn wait_until_empty<C: Card>(&self) {
        self.empty().wait_on::<C>(self.parity ^ 1);
    }

    /// The loading warp says which item starts in this stage, before it arrives.
    #[inline(always)]
    pub unsafe fn announce(&self, item: Item) {
        if arch::thread_index() % 32 == 0 {
            (self.stage() + self.params.shared.header).store_u32x4([item.row, item.tokens, item.row_tile, 0]);
        }
    }

    /// The item that starts in this stage.
    #[inline(always)]
    pub unsafe fn item(&self) -> Item {
        let [row, tokens, row_tile, _] = (self.stage() + self.params.shared.header).load_u32x4();
        // The shuffles tell ptxas that the whole warp takes the same branches.
        Item { row, tokens: arch::shuffle(tokens, 0), row_tile: arch::shuffle(row_tile, 0) }
    }

    /// Tells the loading warp that this thread has read the stage, and moves on.
    #[inline(always)]
    pub unsafe fn release(&mut self) {
        self.empty().arrive();
        self.advance();
    }

    #[inline(always)]
    pub fn advance(&mut self) {
        self.index += 1;
        if self.index == self.params.shared.stages {
            self.index = 0;
            self.parity ^= 1;
        }
    }
}
