//! Ranks `mma` plans, so that an untuned layer gets a good one.

use lowbit_kernels::catalog::{Method, Product, formats};
use lowbit_kernels::layout::{Order, STEP_X_BYTES, Scaling};
use lowbit_kernels::params::{Number, mma_widens};

use super::plan::Plan;
use crate::backend::balance;
use crate::backend::coefficients::{coefficients, soft_max, when};
use crate::backend::task::Task;

coefficients! {
    /// The back end, as its table of costs. A step's costs are those of a block whose warps each take one.
    Mma {
        /// The products of one token in a step.
        token_us,
        /// Fetching a step's codes and x from shared memory, and all that is the same for every method.
        step_us,
        /// Each operation on its fragments' registers.
        operation_us,
        /// Scaling one token's sums.
        scaling_us,
        /// Copying one token's x for one turn, and any widening of it.
        copy_token_us,
        /// A round's barrier and its copies of weights.
        round_us,
        /// What a block loses in each round with no other block to fill its waits.
        lone_round_us,
        /// A round's wait for memory, where it has only the one before it to arrive in.
        load_us,
        /// How sharply the slowest of those sets a round's time.
        round_power,
        /// Finding a tile, filling the ring and the epilogue's start.
        tile_us,
        /// Storing one token's outputs of one row tile.
        store_token_us,
        /// Adding up two turns.
        turn_us,
        /// Memory's bandwidth.
        memory_bytes_per_us,
        /// L2's.
        l2_bytes_per_us,
        /// How sharply the slowest of the SMs and those two sets the time.
        power,
        /// Handing sums over at all.
        handover_us,
        /// Waiting for one other block's.
        giver_us,
        /// Leaving a byte of them in L2, or fetching one.
        handover_byte_us,
    }
}

impl Mma {
    pub(super) fn predict(&self, task: &Task, plan: &Plan) -> f64 {
        let (choice, split, shape) = (plan.choice, &plan.split, &task.shape);
        let tiles = plan.token_tiles * u64::from(split.row_sets);
        let blocks = if plan.hands_over() { split.clusters.into() } else { tiles.min(split.clusters.into()) };
        let together = blocks.div_ceil(task.machine.sm_count().into()) as f64;
        let rounds_of = |pairs: u32| f64::from(2 * pairs.div_ceil(choice.turns()) / choice.burst_steps());
        let tile_rounds = rounds_of(shape.steps / 2);
        let (pieces, rounds) = if plan.hands_over() {
            let (whole, stint) = (f64::from(split.whole_tiles / split.clusters), split.stint_pairs.value);
            let is_aligned = split.tile_pairs.value.is_multiple_of(stint);
            let pieces = f64::from(stint.div_ceil(split.tile_pairs.value) + u32::from(!is_aligned));
            (whole + pieces, whole * tile_rounds + rounds_of(stint))
        } else {
            let waves = tiles.div_ceil(blocks) as f64;
            (waves, waves * tile_rounds)
        };

        let tokens = f64::from(choice.product.tokens);
        let step_bytes =
            choice.row_tiles() * shape.format.step_bytes() + choice.product.tokens * STEP_X_BYTES;
        let l2_us = tiles as f64 * f64::from(shape.steps) * f64::from(step_bytes) / self.l2_bytes_per_us;
        let round_us = self.round_us(plan, together);
        let limits = [rounds * round_us, task.weight_bytes() / self.memory_bytes_per_us, l2_us];
        let tile_us = self.tile_us
            + self.store_token_us * tokens * f64::from(choice.row_tiles()) * together
            + when(choice.k_shift != 0, self.turn_us);
        let givers = f64::from(balance::most_givers(split));
        // The first of two slices may be the shorter, and its sums are then on their way while the other goes on.
        let padding =
            split.tile_pairs.value.saturating_sub(shape.steps / 2) / choice.turns() * choice.turns();
        let head_start_us = when(givers == 1.0, rounds_of(padding) * round_us);
        let handover_us = (self.handover_us - head_start_us).max(0.0)
            + givers * self.giver_us
            + (givers + together) * self.handover_byte_us * f64::from(choice.sums_bytes());
        soft_max(self.power, &limits) + pieces * tile_us + when(givers > 0.0, handover_us)
    }

    /// A round of each of the blocks that share an SM.
    fn round_us(&self, plan: &Plan, together: f64) -> f64 {
        let (choice, product) = (plan.choice, plan.choice.product);
        let (steps, tokens) = (f64::from(choice.burst_steps()), f64::from(product.tokens));
        let widths = 1.0 + when(mma_widens(product.target, product.format), 1.0);
        let tensor_us = steps * tokens * widths * self.token_us;
        let scales_sums = matches!(product.method, Method::Summed | Method::BlockScaled);
        let step_us = self.step_us
            + operations(product) * self.operation_us
            + tokens * widths * f64::from(choice.turns()) * self.copy_token_us;
        let other_us = self.round_us + steps * step_us + when(scales_sums, tokens * self.scaling_us);
        let load_us = self.load_us / f64::from(plan.split.stages - 1);
        soft_max(self.round_power, &[together * tensor_us, together * other_us, load_us])
            + when(together == 1.0, self.lone_round_us)
    }
}

/// About how many instructions make one register of a fragment.
fn operations(&Product { format, x, method, target, .. }: &Product) -> f64 {
    let expanding = match (format.coding.order, format.scaling, method) {
        (Order::SparseRows, ..) => 7.0,
        _ if format.is_as_wide_as_x() => 0.0,
        // In bf16 its unscaled codes are multiplied too.
        (_, _, Method::Summed) if (format, x) == (formats::FP8_A16, Number::Bf16) => 3.0,
        (_, Scaling::Channels, Method::Native) | (_, _, Method::Summed) => 2.0,
        (_, _, Method::Split) | (_, Scaling::Channels, _) => 4.0,
        (_, _, Method::Precise) => 7.0,
        _ => 3.0,
    };
    expanding + when(mma_widens(target, format), 7.0)
}
