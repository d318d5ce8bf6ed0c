//! Ranks `mma` plans, so that an untuned layer gets a good one.

use lowbit_kernels::catalog::Product;
use lowbit_kernels::params::TileClass;

use super::plan::Plan;
use crate::backend::coefficients::{coefficients, when};
use crate::backend::task::Task;

coefficients! {
    /// The back end, as its table of costs. A round is one step for each of a block's warps.
    Mma {
        /// A round, before what depends on its tile.
        round_us,
        /// More of that where the loop scales the weights.
        scaling_us,
        /// The products of one token in a round.
        token_us,
        /// Loading one token's x for one turn.
        turn_token_us,
        /// Filling the ring at a block's start.
        block_us,
        /// Storing one token's outputs at its end.
        store_token_us,
        /// The share of a round that is left when two narrow blocks on an SM hide each other's waits.
        overlapped_share,
    }
}

impl Mma {
    pub(super) fn predict(&self, task: &Task, plan: &Plan) -> f64 {
        let Product { format, method, tokens, .. } = *plan.choice.product;
        let turns = plan.choice.turns();
        let round_us = self.round_us
            + when(method.reads_records(format), self.scaling_us)
            + f64::from(tokens) * (self.token_us + self.turn_token_us * f64::from(turns));
        let waves = plan.grid.blocks.div_ceil(task.machine.sm_count());
        let share = if waves > 1 && TileClass::of(tokens).is_narrow() { self.overlapped_share } else { 1.0 };
        let loop_us = share * f64::from(task.shape.steps.div_ceil(turns)) * round_us;
        f64::from(waves) * (self.block_us + loop_us + self.store_token_us * f64::from(tokens))
    }
}
