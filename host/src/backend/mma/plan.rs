//! The ways to run an `mma` product. Each block takes one tile.

use std::fmt;

use lowbit_kernels::catalog::Product;
use lowbit_kernels::layout::TILE_ROWS;
use lowbit_kernels::params::{MMA_WARP_ROWS, MMA_WARPS, mma_record_bytes, mma_shared_bytes};

use crate::backend::task::{Task, checked_blocks};
use crate::gpu::Grid;

/// A kernel, and how a block's warps divide its tile.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Choice {
    /// The kernel.
    pub product: &'static Product,
    /// The base-2 logarithm of the warps that share rows and take turns along K.
    pub k_shift: u32,
}

/// A launch, less its addresses.
#[derive(Clone, Copy, Debug)]
pub struct Plan {
    pub(super) choice: Choice,
    pub(super) grid: Grid,
    pub(super) token_tiles: u32,
    pub(super) record_bytes: u32,
}

impl Choice {
    pub(super) fn for_each(task: &Task, mut visit: impl FnMut(Self)) {
        // Every M has the narrowest tile among its choices, so whether that has room for two turns does not depend on M.
        let has_room =
            |parts: &u32| task.products().any(|product| Self { product, k_shift: parts.ilog2() }.fits(task));
        let turns = task.fixed_parts().map(|parts| Some(parts).filter(has_room).unwrap_or(1));
        for product in task.products() {
            let choices = (0..=MMA_WARPS.ilog2()).map(|k_shift| Self { product, k_shift });
            choices.filter(|choice| turns.is_none_or(|turns| choice.turns() == turns)).for_each(&mut visit);
        }
    }

    fn shared_bytes(self, Task { shape, .. }: &Task) -> u32 {
        mma_shared_bytes(shape.format, &shape.record, self.product.tokens, self.k_shift)
    }

    fn fits(self, task: &Task) -> bool {
        self.shared_bytes(task) <= task.machine.shared_bytes_per_block
    }

    pub(super) fn turns(self) -> u32 {
        1 << self.k_shift
    }
}

impl fmt::Display for Choice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} turns={}", self.product.name, self.turns())
    }
}

impl Plan {
    pub(super) fn new(task: &Task, choice: Choice) -> Option<Self> {
        let (shape, tokens) = (&task.shape, choice.product.tokens);
        if !choice.fits(task) || !task.sums_fit(choice.turns()) {
            return None;
        }
        let row_sets = (shape.row_tiles * TILE_ROWS).div_ceil(MMA_WARPS / choice.turns() * MMA_WARP_ROWS);
        let token_tiles = task.request.m.div_ceil(tokens);
        let blocks = checked_blocks(u64::from(token_tiles) * u64::from(row_sets))?;
        Some(Self {
            choice,
            grid: Grid {
                blocks,
                threads: 32 * MMA_WARPS,
                cluster: 1,
                shared_bytes: choice.shared_bytes(task),
            },
            token_tiles,
            record_bytes: mma_record_bytes(shape.format, &shape.record),
        })
    }
}
