//! Finds a visit's token, expert and row. Ids may be anything, so this is the one place that reads them.

use crate::arch;
use crate::params::{Slots, Visits, NOWHERE};
use crate::tile::divide;

/// What stands for an id that is neither -1 nor an expert's. It is past every expert, as -1 is.
pub const BAD_ID: u32 = NOWHERE - 1;

impl Visits {
    /// A token's visit. The place after its ids is the shared expert's.
    #[inline(always)]
    pub(super) fn of(&self, token: u32, place: u32) -> u32 {
        if place < self.top_k {
            self.shared + token * self.top_k + place
        } else {
            token
        }
    }

    #[inline(always)]
    pub(super) fn token(&self, visit: u32) -> u32 {
        if visit < self.shared {
            visit
        } else {
            divide(visit - self.shared, self.top_k).0
        }
    }

    /// An expert's id, [`NOWHERE`] for -1 and for the shared expert, or [`BAD_ID`].
    #[cfg_attr(target_os = "cuda", inline(always))]
    pub(super) unsafe fn id(&self, visit: u32) -> u32 {
        // Neither load waits behind a branch. An id of four bytes is its own upper word.
        let address = self.ids + ((visit.saturating_sub(self.shared) as u64) << self.id_shift);
        let is_long = self.id_shift == 3;
        let low = arch::load_global_u32(address);
        let high = arch::load_global_u32(address + 4 * is_long as u64);
        if visit < self.shared || low & high == NOWHERE {
            NOWHERE
        } else if low < self.experts && (high == 0 || !is_long) {
            low
        } else {
            BAD_ID
        }
    }

    /// The slot of a visit with this [`Self::id`], or [`NOWHERE`].
    #[inline(always)]
    pub(super) unsafe fn slot_of(&self, visit: u32, id: u32) -> u32 {
        let held = id.wrapping_sub(self.first_held);
        if visit < self.shared {
            0
        } else if held >= self.held {
            NOWHERE
        } else if self.slots != 0 {
            arch::load_global_u32(self.slots + 4 * held as u64)
        } else {
            held + (self.shared != 0) as u32
        }
    }

    #[inline(always)]
    pub(super) unsafe fn slot(&self, visit: u32) -> u32 {
        self.slot_of(visit, self.id(visit))
    }

    /// It means something only if the visit has a slot.
    #[inline(always)]
    pub(super) unsafe fn row(&self, visit: u32) -> u32 {
        if self.rows != 0 {
            arch::load_global_u32(self.rows + 4 * visit as u64)
        } else {
            visit
        }
    }
}

impl Slots {
    /// A slot's place among them, if it is one.
    #[inline(always)]
    pub(super) fn member(&self, slot: u32) -> Option<u32> {
        Some(slot.wrapping_sub(self.first)).filter(|&member| member < self.count)
    }
}
