//! Ranks decode plans, so that an untuned layer gets a good one.

use lowbit_kernels::catalog::Method;
use lowbit_kernels::params::{DECODE_WARPS, TILE_STRIPS, span_columns};

use super::plan::{Plan, blocks_on_an_sm, most_strips};
use crate::backend::coefficients::{coefficients, soft_max, when};
use crate::backend::task::Task;

/// The warp schedulers of an SM.
const SCHEDULERS: u32 = 4;

coefficients! {
    /// The back end, as its table of costs. A round is one span for each of a block's warps.
    Decode {
        /// What every launch takes.
        launch_us,
        /// A round, before what depends on its strips.
        round_us,
        /// One column of a strip, for a scheduler.
        column_us,
        /// The same where each weight is scaled in f32.
        precise_column_us,
        /// One record of a strip, for a scheduler.
        record_us,
        /// One span of a strip, for the SM's share of memory.
        span_us,
        /// The same for all of memory.
        memory_span_us,
        /// From asking for a stage to its arrival.
        load_us,
        /// The small copies of a turn, where blocks cut row tiles.
        cut_us,
        /// Bringing one element of x to a block.
        element_us,
        /// More of that with a norm.
        norm_element_us,
        /// More of that with a gather.
        gather_element_us,
        /// How sharply the slowest of those sets the time.
        power,
        /// Finishing a strip for each warp.
        finish_us,
        /// Adding up one turn's sums.
        turn_us,
        /// Starting a pair, and adding up its halves.
        pair_us,
        /// Copying one element of x before a gather can start.
        whole_element_us,
        /// Launching a prologue instead.
        prologue_us,
        /// The prologue's reading of a column.
        prologue_column_us,
    }
}

impl Decode {
    pub(super) fn predict(&self, task: &Task, plan: &Plan) -> f64 {
        let split = &plan.split;
        let waves = (split.busy << split.pair_shift).div_ceil(task.machine.sm_count());
        let together = waves.min(blocks_on_an_sm(&task.machine));
        let laps = waves.div_ceil(together);
        let finishes = f64::from(most_strips(split).div_ceil(DECODE_WARPS));
        let ending_us = finishes * (self.finish_us + self.turn_us * f64::from(1 << split.k_shift));
        self.launch_us
            + f64::from(laps) * (self.stream_us(task, plan, together, laps) + ending_us)
            + when(plan.choice.paired, self.pair_us)
            + self.readying_us(task, plan)
    }

    /// The rounds of the fullest block, where an SM runs `together` blocks at once, `laps` times.
    fn stream_us(&self, task: &Task, Plan { choice, split, .. }: &Plan, together: u32, laps: u32) -> f64 {
        let (product, columns) = (choice.product, f64::from(span_columns(choice.product.format)));
        let (strips, turns) = (most_strips(split), 1 << split.k_shift);
        let spans = split.spans.div_ceil(1 << split.pair_shift);
        let rounds = f64::from(spans.div_ceil(turns));

        let column_us =
            if product.method == Method::Precise { self.precise_column_us } else { self.column_us };
        let strip_us = columns * (column_us + self.record_us / f64::from(product.run));
        let multiply_us =
            self.round_us + strip_us * f64::from(together * (strips * turns).div_ceil(SCHEDULERS));
        let element_us = self.element_us
            + when(choice.normalizes, self.norm_element_us)
            + when(choice.gathers, self.gather_element_us);
        let cuts_tiles = split.fuller != 0 || !split.strips.is_multiple_of(TILE_STRIPS);
        let fill_us = f64::from(turns)
            * (element_us * f64::from(task.request.m) * columns + when(cuts_tiles, self.cut_us));
        let all_spans =
            f64::from(task.shape.row_tiles * TILE_STRIPS) * f64::from(split.spans) / f64::from(laps);
        let limits = [
            rounds * multiply_us,
            rounds * fill_us,
            rounds * self.load_us / f64::from(split.stages - 1),
            self.span_us * f64::from(together * strips) * f64::from(spans),
            self.memory_span_us * all_spans,
        ];
        soft_max(self.power, &limits)
    }

    fn readying_us(&self, task: &Task, Plan { choice, split, .. }: &Plan) -> f64 {
        let k = f64::from(split.spans) * f64::from(span_columns(choice.product.format));
        let has_prologue = (task.request.may_normalize || task.request.may_gather) && !choice.readies_x();
        when(choice.gathers, self.whole_element_us * f64::from(task.request.m) * k)
            + when(has_prologue, self.prologue_us + self.prologue_column_us * k)
    }
}
