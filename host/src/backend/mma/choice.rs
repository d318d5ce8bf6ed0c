//! The ways to run an `mma` product, among which the cost model or the tuner picks.

use std::fmt;

use lowbit_kernels::catalog::Product;
use lowbit_kernels::layout::TILE_ROWS;
use lowbit_kernels::params::{MMA_ROW_TILES, mma_burst_steps, mma_resident_blocks};

use crate::backend::task::Task;

/// A kernel and a division of the work. The rest of a plan follows from it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Choice {
    /// The kernel.
    pub product: &'static Product,
    /// 1 where two warps share rows and take turns along K, else 0.
    pub k_shift: u32,
    /// The blocks on each SM.
    pub occupancy: u32,
    /// How the last tiles are dealt out.
    pub dealing: Dealing,
}

/// What a block takes of the tiles that do not make a whole wave.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dealing {
    /// A whole one, or none.
    Whole,
    /// An equal stint of their steps, which may touch three tiles.
    Balanced,
    /// One slice of one. Some blocks stay idle, but none fills its ring twice.
    Sliced,
}

impl Choice {
    pub(super) fn for_each(task: &Task, mut visit: impl FnMut(Self)) {
        task.products()
            .for_each(|product| Self::for_each_with(task, product, !task.request.routed, &mut visit));
    }

    /// Those with one kernel.
    pub(super) fn for_each_with(
        task: &Task,
        product: &'static Product,
        may_balance: bool,
        mut visit: impl FnMut(Self),
    ) {
        // Every M has the narrowest tile among its choices, and that has room for two turns on any card.
        let (k_shifts, may_balance) = match task.fixed_parts() {
            Some(parts) => (parts.ilog2()..=parts.ilog2(), false),
            None => (0..=1, may_balance),
        };
        for k_shift in k_shifts {
            for occupancy in 1..=mma_resident_blocks(product.method, product.tokens) {
                let choice = |dealing| Self { product, k_shift, occupancy, dealing };
                visit(choice(Dealing::Whole));
                if may_balance {
                    visit(choice(Dealing::Balanced));
                }
                // Slices need the count of tiles, which for experts only the device knows.
                if may_balance && !task.request.routed {
                    visit(choice(Dealing::Sliced));
                }
            }
        }
    }

    pub(super) fn turns(self) -> u32 {
        1 << self.k_shift
    }

    /// The row tiles of a block.
    pub(super) fn row_tiles(self) -> u32 {
        MMA_ROW_TILES >> self.k_shift
    }

    pub(super) fn burst_steps(self) -> u32 {
        mma_burst_steps(self.product.format, self.product.tokens)
    }

    /// The bytes of the sums of a block's tile.
    pub(super) fn sums_bytes(self) -> u32 {
        4 * self.row_tiles() * TILE_ROWS * self.product.tokens
    }
}

impl fmt::Display for Choice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} turns={} occupancy={}", self.product.name, self.turns(), self.occupancy)?;
        f.write_str(match self.dealing {
            Dealing::Whole => "",
            Dealing::Balanced => " balanced",
            Dealing::Sliced => " sliced",
        })
    }
}
