//! The ways to run a product, among which the cost model or the tuner picks.

use std::fmt;

use lowbit_kernels::catalog::{Method, PRODUCTS, Product};
use lowbit_kernels::params::{
    AMPERE_WARPS, Budget, CHUNK_TOKENS, MOST_TURN_TOKENS, RESIDENT_TOKENS, burst_steps,
};

use super::task::{MOST_CLUSTER_BLOCKS, Task};

/// A kernel and a division of the work. The rest of a plan follows from it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Choice {
    /// The kernel's place in the catalogue.
    pub product: u8,
    /// The row tiles of a block.
    pub row_tiles: u8,
    /// The base-2 logarithm of the warpgroups, or warps, that share rows.
    pub k_shift: u8,
    /// The blocks that divide K.
    pub k_blocks: u8,
    /// The base-2 logarithm of the blocks that share their loads of x.
    pub share_shift: u8,
    /// How many blocks fit on an SM. With two, the next kernel can start beside this one.
    pub occupancy: u8,
    /// Whether the product quantises x itself.
    pub quantizes: bool,
}

impl Choice {
    /// The kernel.
    pub fn product(self) -> &'static Product {
        &PRODUCTS[usize::from(self.product)]
    }

    /// The choice in 22 bits.
    pub fn to_bits(self) -> u32 {
        let fields = [
            (self.product, 8),
            (self.row_tiles, 3),
            (self.k_shift, 2),
            (self.k_blocks, 4),
            (self.share_shift, 2),
            (self.occupancy, 2),
            (self.quantizes.into(), 1),
        ];
        fields.into_iter().rev().fold(0, |bits, (value, width)| bits << width | u32::from(value))
    }

    /// The inverse of [`Self::to_bits`].
    pub fn from_bits(mut bits: u32) -> Self {
        let mut take = |width: u32| {
            let value = bits & ((1 << width) - 1);
            bits >>= width;
            value as u8
        };
        Self {
            product: take(8),
            row_tiles: take(3),
            k_shift: take(2),
            k_blocks: take(4),
            share_shift: take(2),
            occupancy: take(2),
            quantizes: take(1) != 0,
        }
    }

    /// Calls `visit` with each choice worth a thought. Some do not fit the card, which planning finds.
    pub(super) fn for_each(task: &Task, mut visit: impl FnMut(Self)) {
        for (index, product) in task.products_up_to(task.expert_tokens()) {
            let base =
                Self { product: index as u8, row_tiles: 1, k_blocks: 1, occupancy: 1, ..Self::default() };
            if product.hopper {
                base.for_each_split(task, &mut visit);
            } else {
                (0..=AMPERE_WARPS.ilog2() as u8).for_each(|k_shift| visit(Self { k_shift, ..base }));
            }
        }
    }

    fn for_each_split(self, task: &Task, visit: &mut impl FnMut(Self)) {
        let product = self.product();
        let warpgroups = Budget::of(product.tokens).warpgroups as u8;
        let narrow = product.tokens <= MOST_TURN_TOKENS;
        for k_shift in 0..=if narrow { warpgroups.ilog2() as u8 } else { 0 } {
            let fewest = if product.method == Method::Swapped { 2 } else { 1 };
            for row_tiles in fewest..=(warpgroups >> k_shift).min(task.shape.row_tiles.min(4) as u8) {
                for k_blocks in 1..=(task.shape.steps / 2).min(MOST_CLUSTER_BLOCKS) as u8 {
                    let split = Self { row_tiles, k_shift, k_blocks, ..self };
                    split.for_each_ring(task, visit);
                    if k_blocks == 1 && k_shift == 0 && product.tokens >= CHUNK_TOKENS {
                        let has_rows =
                            |shift: &u8| task.shape.row_tiles > u32::from(row_tiles) << (shift - 1);
                        for share_shift in (1..=2).filter(has_rows) {
                            Self { share_shift, ..split }.for_each_ring(task, visit);
                        }
                    }
                }
            }
        }
    }

    fn for_each_ring(self, task: &Task, visit: &mut impl FnMut(Self)) {
        let quantizes = task.request.may_quantize && self.product().tokens == RESIDENT_TOKENS;
        for occupancy in 1..=2 {
            visit(Self { occupancy, ..self });
            if quantizes {
                visit(Self { occupancy, quantizes, ..self });
            }
        }
    }

    /// The steps in a stage.
    pub(super) fn stage_steps(self) -> u32 {
        burst_steps(self.product().codes, self.product().tokens) << self.k_shift
    }
}

impl fmt::Display for Choice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { row_tiles, k_blocks, occupancy, .. } = self;
        let (product, turns) = (self.product(), 1 << self.k_shift);
        if !product.hopper {
            return write!(f, "{} turns={turns}", product.name);
        }
        let (name, sharing) = (product.name, 1 << self.share_shift);
        write!(
            f,
            "{name} tiles={row_tiles} turns={turns} slices={k_blocks} sharing={sharing} occupancy={occupancy}"
        )?;
        f.write_str(if self.quantizes { " quantizes" } else { "" })
    }
}
