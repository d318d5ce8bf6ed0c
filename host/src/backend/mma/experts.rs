//! Plans for a block's experts, whose tokens a sort has cut into tiles.

use std::fmt;

use lowbit_kernels::catalog::Product;

use super::choice::Choice;
use super::fitted::FITTED;
use super::plan::Plan;
use crate::backend::task::Task;

/// What is known of the tiles before the sort.
#[derive(Clone, Copy, Debug)]
pub struct SortedTiles {
    /// The most tokens of one.
    pub tokens: u32,
    /// How many there are likely to be, and at most.
    pub likely: u64,
    pub most: u64,
    /// Whether no expert can have two. Only then may they be balanced, or a token's bits would depend on its place in the sort.
    pub are_alone: bool,
}

impl Plan {
    /// The cheapest with a narrowest kernel that holds a tile.
    pub(crate) fn for_sorted(task: &Task, tiles: SortedTiles) -> Option<Self> {
        let holding = || task.every_product().filter(|product| product.tokens >= tiles.tokens);
        let narrowest = holding().map(|product| product.tokens).min()?;
        let mut best: Option<(f64, Self)> = None;
        for product in holding().filter(|product: &&Product| product.tokens == narrowest) {
            Choice::for_each_with(task, product, tiles.are_alone, |choice| {
                let plan = Self::with_tiles(task, choice, tiles.likely.clamp(1, tiles.most), tiles.most);
                let costed = plan.map(|plan| (FITTED.predict(task, &plan), plan));
                best = costed.filter(|(cost, _)| best.is_none_or(|(least, _)| *cost < least)).or(best);
            });
        }
        best.map(|(_, plan)| plan)
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {} blocks of {} threads", self.choice, self.grid.blocks, self.grid.threads)
    }
}
