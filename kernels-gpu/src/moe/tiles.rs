//! Reads what the sort has written.

use core::ops::Range;

use crate::arch;
use crate::params::{Slots, Sorted};
use crate::tile::divide;

/// An entry of the list of tiles.
#[derive(Clone, Copy)]
pub struct Tile {
    pub slot: u32,
    /// Its expert's first row, and that expert's count of rows.
    pub first_row: u32,
    pub rows: u32,
    /// Which of that expert's tiles it is.
    pub place: u32,
}

impl Sorted {
    /// The tiles of an expert with this many rows.
    #[inline(always)]
    pub(super) fn tiles_for(&self, rows: u32) -> u32 {
        divide(rows + self.tile_tokens - 1, self.tile_tokens).0
    }

    #[inline(always)]
    pub(crate) unsafe fn tiles_of(&self, slots: Slots) -> Range<u32> {
        let first_tile = |slot: u32| arch::load_global_u32(self.first_tiles + 4 * slot as u64);
        let start = if slots.first != 0 { first_tile(slots.first) } else { 0 };
        start..first_tile(slots.first + slots.count)
    }

    /// A tile past the end reads as anything. So its load need not wait for the end to be known.
    #[inline(always)]
    pub(crate) unsafe fn tile(&self, index: u32) -> Tile {
        let address = self.tiles + 16 * index.min(self.tile_room - 1) as u64;
        let [slot, first_row, rows, place] = arch::load_global_u32x4(address);
        Tile { slot, first_row, rows, place }
    }

    #[inline(always)]
    pub(crate) unsafe fn token(&self, row: u32) -> u32 {
        arch::load_global_u32(self.tokens + 4 * row as u64)
    }
}
