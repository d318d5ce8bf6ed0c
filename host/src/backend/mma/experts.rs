//! Plans for a block's experts, whose tokens a sort has cut into tiles.

use std::fmt;

use lowbit_kernels::catalog::Product;

use super::choice::Choice;
use super::fitted::FITTED;
use super::plan::Plan;
use crate::backend::task::Task;

/// Real routing is uneven, which most often leaves more experts idle. A plan's cost is taken over these shares of the likely
/// tiles, or it would count on a last wave that is just full.
const TILE_SHARES: [f64; 3] = [0.7, 0.9, 1.1];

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
        let plan = |choice, share: f64| {
            let count = (tiles.likely as f64 * share).round() as u64;
            Self::with_tiles(task, choice, count.clamp(1, tiles.most), tiles.most)
        };
        let mut best: Option<(f64, Choice)> = None;
        for product in holding().filter(|product: &&Product| product.tokens == narrowest) {
            Choice::for_each_with(task, product, tiles.are_alone, |choice| {
                let costs =
                    TILE_SHARES.iter().map(|&share| Some(FITTED.predict(task, &plan(choice, share)?)));
                let costed = costs.sum::<Option<f64>>().map(|cost| (cost, choice));
                best = costed.filter(|(cost, _)| best.is_none_or(|(least, _)| *cost < least)).or(best);
            });
        }
        plan(best?.1, 1.0)
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {} blocks of {} threads", self.choice, self.grid.blocks, self.grid.threads)
    }
}

#[cfg(test)]
mod tests {
    use lowbit_kernels::catalog::{Method, Skeleton, formats};
    use lowbit_kernels::layout::Record;
    use lowbit_kernels::params::Number;

    use super::super::choice::Dealing;
    use super::*;
    use crate::backend::machine::Machine;
    use crate::backend::task::{Request, Shape};

    /// For 16 tokens and 128 experts in int4, on 132 SMs with an RTX card's shared memory.
    fn choice([row_tiles, steps]: [u32; 2], likely: u64) -> Choice {
        let record = Record { float_bytes: 2, group_shift: 7, exact_in_bf16: true, ..Record::default() };
        let task = Task {
            machine: Machine {
                skeleton: Skeleton::Mma,
                target: Skeleton::Mma.target(),
                shared_bytes_per_block: 99 << 10,
                shared_bytes_per_sm: 100 << 10,
                racecheck: false,
                clusters: [132, 0, 0, 0, 0, 0, 0, 0],
            },
            shape: Shape { format: formats::INT4, record, experts: 128, gated: false, row_tiles, steps },
            request: Request { routed: true, ..Request::plain(16, Number::Bf16, Method::Native) },
        };
        Plan::for_sorted(&task, SortedTiles { tokens: 16, likely, most: 128, are_alone: true })
            .unwrap()
            .choice
    }

    /// With 81 experts busy, whole tiles just fill the waves. Skewed routing leaves about 55.
    #[test]
    fn a_plan_does_not_count_on_full_waves() {
        assert_eq!(choice([24, 32], 81).dealing, Dealing::Balanced);
        assert_eq!(choice([32, 12], 81).occupancy, 2);
    }
}
