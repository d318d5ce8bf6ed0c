//! Ranks `mma` plans, so that an untuned layer gets a good one.

use lowbit_kernels::params::TileClass;

use super::plan::Plan;
use crate::backend::coefficients::coefficients;
use crate::backend::task::Task;

coefficients! {
    /// The back end, as its table of costs. A round is one step for each of a block's warps.
    Mma {
        /// A round, before what depends on its tile.
        round_us,
        /// The products of one token in a round.
        token_us,
        /// Loading one token's x for one turn.
        turn_token_us,
        /// Filling the ring at a block's start, and storing at its end.
        block_us,
        /// The share of a round that is left when two narrow blocks on an SM hide each other's waits.
        overlapped_share,
    }
}

impl Mma {
    pub(super) fn predict(&self, task: &Task, plan: &Plan) -> f64 {
        let (tokens, turns) = (plan.choice.product.tokens, plan.choice.turns());
        let round_us =
            self.round_us + f64::from(tokens) * (self.token_us + self.turn_token_us * f64::from(turns));
        let waves = plan.grid.blocks.div_ceil(task.machine.sm_count());
        let share = if waves > 1 && TileClass::of(tokens).is_narrow() { self.overlapped_share } else { 1.0 };
        f64::from(waves) * (share * f64::from(task.shape.steps.div_ceil(turns)) * round_us + self.block_us)
    }
}
