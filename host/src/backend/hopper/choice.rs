//! The ways to run a Hopper product, among which the cost model or the tuner picks.

use std::fmt;

use lowbit_kernels::catalog::{Method, Product};
use lowbit_kernels::layout::TILE_ROWS;
use lowbit_kernels::params::{Budget, TileClass, burst_steps, can_balance, can_share_x, resident_quantizer};

use super::stints;
use crate::backend::machine::MOST_CLUSTER_BLOCKS;
use crate::backend::task::Task;

/// The base-2 logarithm of the most blocks that share their loads of x.
const MOST_SHARE_SHIFT: u32 = 2;
/// Each block's part of x starts at a multiple of these.
pub(super) const SWIZZLE_ROWS: u32 = 8;

/// A kernel and a division of the work. The rest of a plan follows from it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Choice {
    /// The kernel.
    pub product: &'static Product,
    /// The row tiles of a block.
    pub row_tiles: u32,
    /// The base-2 logarithm of the warpgroups that share rows.
    pub k_shift: u32,
    /// The blocks that divide K.
    pub k_blocks: u32,
    /// The base-2 logarithm of the blocks that share their loads of x.
    pub share_shift: u32,
    /// How many blocks fit on an SM. With two, the next kernel can start beside this one.
    pub occupancy: u32,
    /// Whether the product quantises x itself.
    pub quantizes: bool,
    /// Whether the last tiles are dealt out in equal stints of steps.
    pub balanced: bool,
    /// Whether the product finds y's block scales itself.
    pub scales_y: bool,
}

impl Choice {
    pub(super) fn for_each(task: &Task, mut visit: impl FnMut(Self)) {
        // Turns interleave their steps, which wide tiles cannot do, so only slices make fixed parts.
        let mut visit = |choice: Self| {
            let is_fixed = |parts| (choice.k_shift, choice.k_blocks, choice.balanced) == (0, parts, false);
            if task.fixed_parts().is_none_or(is_fixed) {
                visit(choice);
            }
        };
        for product in task.products() {
            let whole = Self {
                product,
                row_tiles: 1,
                k_shift: 0,
                k_blocks: 1,
                share_shift: 0,
                occupancy: 1,
                quantizes: false,
                balanced: false,
                scales_y: false,
            };
            whole.for_each_block(task, &mut |block| {
                block.for_each_cluster(task, &mut |cluster| cluster.for_each_ring(task, &mut visit));
            });
        }
    }

    /// The ways to arrange a block's warpgroups.
    fn for_each_block(self, task: &Task, visit: &mut impl FnMut(Self)) {
        if let Some(row_tiles) = self.product.method.swapped_row_tiles() {
            // Two turns always find their steps, which come in pairs.
            let most_k_shift = u32::from(self.product.method == Method::SingleSwapped);
            return (0..=most_k_shift).for_each(|k_shift| visit(Self { row_tiles, k_shift, ..self }));
        }
        let warpgroups = self.budget().warpgroups;
        let most_k_shift = if self.class().is_wide() { 0 } else { warpgroups.ilog2() };
        for k_shift in 0..=most_k_shift {
            for row_tiles in 1..=(warpgroups >> k_shift).min(task.shape.row_tiles) {
                visit(Self { row_tiles, k_shift, ..self });
            }
        }
    }

    /// A cluster's blocks either share x or divide K. Only the former can be balanced.
    fn for_each_cluster(self, task: &Task, visit: &mut impl FnMut(Self)) {
        let tokens = self.product.tokens;
        let can_share = |&shift: &u32| {
            self.k_shift == 0
                && can_share_x(tokens)
                && tokens.is_multiple_of(SWIZZLE_ROWS << shift)
                && task.shape.row_tiles * TILE_ROWS > self.rows() << (shift - 1)
        };
        let scales_y = task.request.may_scale_y && self.product.method == Method::DoubleSwapped;
        for share_shift in [0].into_iter().chain((1..=MOST_SHARE_SHIFT).filter(can_share)) {
            let choice = Self { share_shift, scales_y, ..self };
            visit(choice);
            if self.k_shift == 0
                && can_balance(self.product.method, tokens)
                && stints::are_possible(task, choice.sums_bytes(), 1 << share_shift)
            {
                visit(Self { balanced: true, ..choice });
            }
        }
        for k_blocks in 2..=(task.shape.steps / 2).min(MOST_CLUSTER_BLOCKS) {
            visit(Self { k_blocks, ..self });
        }
    }

    fn for_each_ring(self, task: &Task, visit: &mut impl FnMut(Self)) {
        let Product { format, method, tokens, .. } = *self.product;
        let quantizes = task.request.may_quantize && resident_quantizer(format, method, tokens).is_some();
        for occupancy in 1..=2 {
            visit(Self { occupancy, ..self });
            if quantizes {
                visit(Self { occupancy, quantizes, ..self });
            }
        }
    }

    pub(super) fn class(self) -> TileClass {
        TileClass::of(self.product.tokens)
    }

    pub(super) fn budget(self) -> Budget {
        Budget::of(self.product.method, self.product.tokens)
    }

    pub(super) fn is_swapped(self) -> bool {
        self.product.method.swapped_row_tiles().is_some()
    }

    /// The rows of a block, which may have only half of one row tile.
    pub(super) fn rows(self) -> u32 {
        self.product.method.swapped_rows().unwrap_or(self.row_tiles * TILE_ROWS)
    }

    /// The bytes of their codes in a step.
    pub(super) fn code_bytes(self) -> u32 {
        self.rows() * self.product.format.step_bytes() / TILE_ROWS
    }

    /// The multiplying warpgroups of a block.
    pub(super) fn warpgroups(self) -> u32 {
        let shares =
            if self.is_swapped() { Method::swapped_warpgroups(self.product.tokens) } else { self.row_tiles };
        shares << self.k_shift
    }

    /// The columns of a warpgroup's sums, each of which has 64. They are the tile's tokens, unless it is swapped.
    pub(super) fn warpgroup_columns(self) -> u32 {
        self.rows() * self.product.tokens / TILE_ROWS / (self.warpgroups() >> self.k_shift)
    }

    /// The bytes of the sums of a block's tile.
    pub(super) fn sums_bytes(self) -> u32 {
        4 * self.rows() * self.product.tokens
    }

    /// The steps in a stage.
    pub(super) fn stage_steps(self) -> u32 {
        burst_steps(self.product.format, self.product.tokens) << self.k_shift
    }
}

impl fmt::Display for Choice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { product: Product { name, .. }, row_tiles, k_blocks, occupancy, .. } = self;
        let turns = 1 << self.k_shift;
        let sharing = 1 << self.share_shift;
        write!(
            f,
            "{name} tiles={row_tiles} turns={turns} slices={k_blocks} sharing={sharing} occupancy={occupancy}"
        )?;
        let words =
            [(self.quantizes, " quantizes"), (self.balanced, " balanced"), (self.scales_y, " scales-y")];
        words.into_iter().filter(|&(is_set, _)| is_set).try_for_each(|(_, word)| f.write_str(word))
    }
}
