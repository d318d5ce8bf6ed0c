//! What a block's warps tell each other: jobs, through the mailbox, and items, through the ring.

use core::ops::Range;

use crate::arch;
use crate::layout::Format;
use crate::params::{queued_round_steps, Phase, QueuedParams, HEADER_BYTES};
use crate::tile::shared::{Barrier, Shared};

/// The threads that take each job: the weight warp and both of x's.
const TAKERS: u32 = 3 * 32;

/// A run of items, as the loading warps know it.
#[derive(Clone, Copy)]
pub struct Job {
    /// The first. With no tokens, the block's work is done.
    pub item: Item,
    pub items: u32,
    pub first_round: u32,
    /// Whether no other job reads the same weights, so that L2 need not keep them.
    pub is_streaming: bool,
}

/// What the multiplying warps know of an item.
#[derive(Clone, Copy)]
pub struct Item {
    pub tokens: u32,
    /// The tokens that are multiplied: 8, or whole units.
    pub width: u32,
    pub rounds: u32,
    /// How many of the block's warpgroups have rows.
    pub row_tiles: u32,
    pub is_down: bool,
    /// The first row of y.
    pub row: u32,
    pub row_set: u32,
    pub slot: u32,
    pub slice: u32,
}

impl Job {
    #[inline(always)]
    pub fn rounds(&self) -> Range<u32> {
        self.first_round..self.first_round + self.item.rounds
    }
}

impl Phase {
    #[inline(always)]
    pub(super) fn rounds(&self, format: Format) -> u32 {
        self.packed.steps / queued_round_steps(format)
    }
}

impl Item {
    pub const END: Item = Item {
        tokens: 0,
        width: 0,
        rounds: 0,
        row_tiles: 0,
        is_down: false,
        row: 0,
        row_set: 0,
        slot: 0,
        slice: 0,
    };

    /// One thread writes it into each of its stages, before it arrives.
    #[inline(always)]
    pub unsafe fn write(&self, params: &QueuedParams, stage: Shared) {
        self.store(stage + params.shared.header, 0, 0);
    }

    #[inline(always)]
    pub unsafe fn read(params: &QueuedParams, stage: Shared) -> Self {
        Self::load(stage + params.shared.header).0
    }

    /// The first word holds all that steers a warp but the rounds. A job keeps one more word, and one more bit.
    #[inline(always)]
    unsafe fn store(&self, to: Shared, word: u32, bit: u32) {
        let small =
            self.tokens | self.width << 8 | self.row_tiles << 16 | (self.is_down as u32) << 24 | bit << 25;
        to.store_u32x4([small, self.rounds, self.slice, word]);
        (to + 16).store_u32x4([self.row, self.row_set, self.slot, 0]);
    }

    #[inline(always)]
    unsafe fn load(from: Shared) -> (Self, u32, u32) {
        let [small, rounds, slice, word] = from.load_u32x4();
        let [row, row_set, slot, _] = (from + 16).load_u32x4();
        // The shuffles tell ptxas that the whole warp takes the same branches.
        let (small, rounds) = (arch::shuffle(small, 0), arch::shuffle(rounds, 0));
        let (tokens, width, row_tiles) = (small & 0xff, small >> 8 & 0xff, small >> 16 & 0xff);
        let is_down = small >> 24 & 1 != 0;
        (Item { tokens, width, rounds, row_tiles, is_down, row, row_set, slot, slice }, word, small >> 25)
    }
}

/// One role's view of the place where the next job waits.
pub struct Mailbox {
    start: Shared,
    parity: u32,
}

impl Mailbox {
    #[inline(always)]
    pub fn new(params: &QueuedParams) -> Self {
        Mailbox { start: Shared::at(params.shared.mailbox), parity: 0 }
    }

    #[inline(always)]
    pub unsafe fn set_up(&self) {
        self.full().init(32);
        self.empty().init(TAKERS);
    }

    #[inline(always)]
    fn full(&self) -> Barrier {
        Barrier::new(self.start)
    }

    #[inline(always)]
    fn empty(&self) -> Barrier {
        Barrier::new(self.start + 8)
    }

    /// Where a token's row of x is kept.
    #[inline(always)]
    pub fn x_row(&self, token: u32) -> Shared {
        self.start + 16 + HEADER_BYTES + 4 * token
    }

    #[inline(always)]
    pub unsafe fn wait_until_wanted(&self) {
        self.empty().wait(self.parity ^ 1);
    }

    /// The drawing warp calls it, after it has written the rows.
    #[inline(always)]
    pub unsafe fn post(&mut self, job: Job) {
        if arch::thread_index() % 32 == 0 {
            job.item.store(self.start + 16, job.first_round << 8 | job.items, job.is_streaming as u32);
        }
        self.full().arrive();
        self.parity ^= 1;
    }

    #[inline(always)]
    pub unsafe fn take(&mut self) -> Job {
        self.full().wait(self.parity);
        self.parity ^= 1;
        let (item, word, bit) = Item::load(self.start + 16);
        // What the copies' addresses come from can then stay in uniform registers.
        let (word, row_set, slot) =
            (arch::shuffle(word, 0), arch::shuffle(item.row_set, 0), arch::shuffle(item.slot, 0));
        let item = Item { row_set, slot, ..item };
        Job { item, items: word & 0xff, first_round: word >> 8, is_streaming: bit != 0 }
    }

    /// Says that this thread has read the job, and wants another.
    #[inline(always)]
    pub unsafe fn ask_for_next(&self) {
        self.empty().arrive();
    }
}
