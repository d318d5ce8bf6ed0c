//! Which rows and tokens a thread's registers hold. `mma` and wgmma agree on it.
//!
//! ```text
//!             token  0 1 2 3 4 5 6 7 | 8 9 ...     each lane has two neighbouring tokens of every eight,
//! row 16 w + 0       0 0 1 1 2 2 3 3 | 0 0         in two rows that are 8 apart
//!            1       4 4 5 5 6 6 7 7 | 4 4
//!            8       0 0 1 1 2 2 3 3 | 0 0
//! ```

use crate::arch;

/// A thread's place in the A fragments and the sums of a row tile.
#[derive(Clone, Copy)]
pub struct Seat {
    /// Its warp within the tile, which holds rows `16 * warp` onwards.
    pub warp: u32,
    /// Its lane.
    pub lane: u32,
}

impl Seat {
    /// The same place, but what follows from it is worked out after this point, and so takes no registers
    /// from the inner loop.
    #[inline(always)]
    pub fn pinned(self) -> Seat {
        Seat { warp: arch::pin(self.warp), lane: arch::pin(self.lane) }
    }

    /// Its index among the tile's 128 threads.
    #[inline(always)]
    pub fn thread(self) -> u32 {
        self.warp * 32 + self.lane
    }

    /// The first of its two rows. The second is 8 further.
    #[inline(always)]
    pub fn row(self) -> u32 {
        self.warp * 16 + self.lane / 4
    }

    /// The index of its two rows among a record's 32 pairs.
    #[inline(always)]
    pub fn row_pair(self) -> u32 {
        self.thread() / 4
    }

    /// The first of its two tokens in each eight.
    #[inline(always)]
    pub fn token(self) -> u32 {
        self.lane % 4 * 2
    }
}

/// One of a thread's sums. It is always a constant on the GPU, where registers cannot be indexed.
#[derive(Clone, Copy)]
pub struct Cell {
    /// Which eight tokens of the tile.
    pub eight: usize,
    /// Which of the thread's two rows.
    pub row: usize,
    /// Which of the thread's two tokens among the eight.
    pub token: usize,
}

impl Cell {
    /// The cell of a register.
    #[inline(always)]
    pub fn of(index: usize) -> Cell {
        Cell { eight: index / 4, row: index / 2 % 2, token: index % 2 }
    }

    /// Its register.
    #[inline(always)]
    pub fn index(self) -> usize {
        4 * self.eight + 2 * self.row + self.token
    }

    /// How far its token is past [`Seat::token`].
    #[inline(always)]
    pub fn token_offset(self) -> u32 {
        (8 * self.eight + self.token) as u32
    }
}

/// An unrolled loop over the cells of `$count` sums, or over those of one of the two rows.
macro_rules! each_cell {
    (for $cell:ident in $count:tt => $body:block) => {
        $crate::tile::unroll!(for eight in $count / 4 => {
            $crate::tile::unroll!(for i in 4 => {
                let $cell = $crate::tile::fragment::Cell::of(4 * eight + i);
                $body
            })
        })
    };
    (for $cell:ident in $count:tt, row $row:expr => $body:block) => {
        $crate::tile::unroll!(for eight in $count / 4 => {
            $crate::tile::unroll!(for token in 2 => {
                let $cell = $crate::tile::fragment::Cell { eight, row: $row, token };
                $body
            })
        })
    };
}

pub(crate) use each_cell;
