//! Ranks plans, so that an untuned layer gets a good one.
//!
//! The terms are the things that can hold a product up. The constants were fitted to the times of the likeliest
//! plans, about 35 each, for 237 products on an H100: first to the times, and then to lose as little as
//! possible against each product's fastest plan. So a cost is only roughly a time, and it leaves out what all
//! plans share, such as reading the weights from memory.

use lowbit_kernels::catalog::Method;
use lowbit_kernels::layout::{Codes, STEP_X_BYTES};
use lowbit_kernels::params::MOST_TURN_TOKENS;

use super::plan::Plan;
use super::task::Task;

const CYCLES_PER_US: f64 = 1750.0;
const L2_BYTES_PER_US: f64 = 8.08e6;
/// From asking for a stage to its arrival.
const LOAD_CYCLES: f64 = 1250.0;
/// From a step's last product to the next one's first, in an FP8 tile that does not wait ahead.
const TURNAROUND_CYCLES: f64 = 233.0;
const EPILOGUE_CYCLES: f64 = 287.0;

/// About microseconds.
pub fn predict(task: &Task, plan: &Plan) -> f64 {
    if plan.choice.product().hopper { hopper(task, plan) } else { ampere(task, plan) }
}

/// A maximum that also feels the runners-up, since limits never overlap perfectly.
fn soft_max(power: f64, limits: &[f64]) -> f64 {
    limits.iter().map(|limit| limit.powf(power)).sum::<f64>().powf(power.recip())
}

fn hopper(task: &Task, plan: &Plan) -> f64 {
    let (choice, split, shape) = (plan.choice, &plan.split, &task.shape);
    let tokens = choice.product().tokens;
    let tiles = task.likely_token_tiles(tokens) * u64::from(split.row_sets);
    let room = u64::from(task.machine.clusters(split.cluster()).max(1));
    let waves = tiles.div_ceil(room);
    // Blocks that take tile after tile have an SM each. The others share one if they fit.
    let together = if split.slots() > 1 { waves.min(choice.occupancy.into()) } else { 1 };
    let rounds = waves.div_ceil(together) as f64;

    let steps = f64::from(plan.slice_steps(task).next_multiple_of(split.stage_steps));
    let ring_wraps = rounds * f64::from(plan.slice_steps(task)) > f64::from(split.stages * split.stage_steps);
    let round_cycles = |row_tiles: u32| {
        steps * step_cycles(plan, together as f64 * f64::from(row_tiles), ring_wraps) + epilogue_cycles(plan)
    };
    let last_row_tiles = if u64::from(split.whole_tiles) < tiles { 1 } else { split.row_tiles };
    let sm_cycles = (rounds - 1.0) * round_cycles(split.row_tiles) + round_cycles(last_row_tiles);
    let sm_us = sm_cycles / CYCLES_PER_US * if split.k_blocks > 2 { 1.05 } else { 1.0 };

    // x is much cheaper than its size suggests, as many blocks ask for the same lines at once.
    let x_bytes = if choice.quantizes { 0 } else { tokens.min(task.expert_tokens()) * STEP_X_BYTES };
    let cluster_step_bytes = f64::from((split.row_tiles * shape.codes.step_bytes()) << split.share_shift)
        + 0.328 * f64::from(x_bytes);
    let l2_us = tiles as f64 * f64::from(shape.steps) * cluster_step_bytes / L2_BYTES_PER_US;

    let when = |holds: bool, us: f64| if holds { us } else { 0.0 };
    let (tokens, request) = (f64::from(tokens), &task.request);
    let reduction = when(split.slots() > 1, 0.00853 * f64::from(split.slots()) + 1.85 * (rounds - 1.0))
        + when(split.k_blocks > 1, 0.00849 * tokens * f64::from(split.row_tiles))
        + when(split.k_shift > 0, 0.0126 * tokens);
    let late_start =
        when(u64::from(choice.occupancy) == together, 0.262) + when(choice.occupancy == 1, 0.376);
    // An SM with two blocks gets no more of the memory's bandwidth than an SM with one.
    let weight_bytes = f64::from(task.busy_experts())
        * f64::from(shape.row_tiles)
        * f64::from(shape.steps * shape.codes.step_bytes());
    let unevenness = (waves * room) as f64 / tiles as f64 - 1.0;
    let crowding = when(together > 1, 7.3e-8 * weight_bytes * unevenness.powi(2));
    let k = f64::from(shape.steps * shape.codes.step_k());
    let quantizing =
        when(choice.quantizes, 1.41e-4 * f64::from(request.m) * k / f64::from(split.warpgroups()))
            + when(request.may_quantize && !choice.quantizes, 3.47e-4 * k);
    let sharing = when(split.share_shift > 0, 0.856);
    let total = soft_max(1.83, &[sm_us, l2_us]) + reduction + late_start + crowding + quantizing + sharing;
    // Large inboxes leave tall blocks a short ring.
    total + when(split.row_tiles > 2 && split.k_blocks > 2, 0.1 * total)
}

/// What a tile takes after its last step. Wide tiles with registers to spare store during the next tile.
fn epilogue_cycles(plan: &Plan) -> f64 {
    let product = plan.choice.product();
    let defers = product.tokens > MOST_TURN_TOKENS
        && matches!(product.method, Method::Fast | Method::Native | Method::Wide);
    EPILOGUE_CYCLES + if defers { 0.0 } else { 8.82 * f64::from(product.tokens) }
}

/// The time that each step of K takes a block, when its SM has `row_tiles` in all.
fn step_cycles(plan: &Plan, row_tiles: f64, ring_wraps: bool) -> f64 {
    let (product, split) = (plan.choice.product(), &plan.split);
    let tokens = f64::from(product.tokens);
    let tensor = tokens * if product.codes == Codes::SparseFp8 { 0.937 } else { 2.0 };
    let fp8_turnaround = if product.tokens > MOST_TURN_TOKENS { 0.0 } else { TURNAROUND_CYCLES };
    let (arithmetic, turnaround) = match product.method {
        Method::Native if product.codes == Codes::Ternary => (81.3, 0.0),
        Method::Summed => (208.0, 0.0),
        Method::Native => (233.0, 0.0),
        Method::Wide => (292.0, 0.0),
        Method::Fast => (0.0, fp8_turnaround),
        Method::Promoted => (0.696 * tokens, fp8_turnaround),
        Method::Swapped => (0.556 * tokens, fp8_turnaround),
        Method::BlockScaled => (2.66 * tokens, fp8_turnaround),
    };
    let one_warpgroup = (turnaround + tensor + arithmetic) / f64::from(1 << split.k_shift);
    let steps_in_flight = f64::from((split.stages - 1).max(1) * split.stage_steps);
    let loading = if ring_wraps { LOAD_CYCLES / steps_in_flight } else { 0.0 };
    soft_max(2.3, &[row_tiles * tensor, row_tiles * arithmetic, one_warpgroup, loading])
}

fn ampere(task: &Task, plan: &Plan) -> f64 {
    let (tokens, turns) = (f64::from(plan.choice.product().tokens), 1 << plan.split.k_shift);
    let round_us = 0.68 + 0.01 * tokens + 0.0016 * tokens * f64::from(turns);
    let waves = f64::from(plan.blocks.div_ceil(task.machine.sm_count));
    // Two narrow blocks fit on an SM, and hide some of each other's waits.
    let overlap = if waves > 1.0 && tokens <= 16.0 { 0.8 } else { 1.0 };
    waves * (overlap * f64::from(task.shape.steps.div_ceil(turns)) * round_us + 1.0)
}
