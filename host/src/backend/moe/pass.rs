//! The launches of one pass over some of a call's tokens.

use lowbit_kernels::catalog::Job;
use lowbit_kernels::params::{
    COMBINE_THREADS, CombineParams, Ending, ExpertParams, MOST_SORT_THREADS, SLICE_COMBINE_SHARED_BYTES,
    SLICE_COMBINE_THREADS, SortParams, VECTOR, WholeParams, sort_shared_bytes,
};

use super::context::Context;
use super::division::{Work, no_kernel_fits};
use super::experts::Group;
use super::inputs::{self, Rows};
use super::norm::BlockNorm;
use super::queue;
use super::stack::Stack;
use super::tiled;
use crate::backend::moe_call::ExpertPath;
use crate::backend::operand::Operand;
use crate::error::Result;

/// The rows of outputs that a thread asks for at once. With more, a block's warps take turns at them.
const ROWS_OF_A_TURN: u32 = 8;

/// # Safety
/// As for `Moe::launch`. The same holds for each function below, once the ones before it have been called.
pub unsafe fn run(pass: &Context) -> Result<()> {
    let tokens = (pass.x, pass.visits.m, pass.norm.map(BlockNorm::params).unwrap_or_default());
    // SAFETY: the caller's promise.
    unsafe {
        pass.block.router.launch(pass.queue, tokens, pass.call, pass.workspace.router)?;
        sort(pass)?;
        for group in &pass.block.experts.groups {
            match pass.traffic.path {
                ExpertPath::Whole => multiply_whole(pass, group)?,
                ExpertPath::Queued => queue::multiply(pass, group)?,
                ExpertPath::Tiled => group
                    .products()
                    .try_for_each(|(stack, ending)| tiled::multiply(pass, group, stack, ending))?,
                ExpertPath::Direct | ExpertPath::Narrow | ExpertPath::Wide => {
                    group.products().try_for_each(|(stack, ending)| multiply(pass, group, stack, ending))?
                }
            }
        }
        combine(pass)
    }
}

unsafe fn sort(pass: &Context) -> Result<()> {
    if pass.visits.rows == 0 {
        return Ok(());
    }
    let (visits, slots) = (pass.visits, pass.visits.slot_count());
    let threads = visits.count().max(slots + 1).next_multiple_of(32).min(MOST_SORT_THREADS);
    let params = SortParams {
        visits,
        sorted: pass.workspace.sorted,
        threads,
        slot_run: (slots + 1).div_ceil(threads),
    };
    // SAFETY: the caller's promise.
    unsafe {
        pass.launch(Job::Sort, [visits.count().div_ceil(threads), threads, sort_shared_bytes(slots)], &params)
    }
}

/// Runs one product for a few tokens.
unsafe fn multiply(pass: &Context, group: &Group, stack: &Stack, ending: Ending) -> Result<()> {
    let is_down = ending == Ending::Plain;
    let takes_halves = pass.traffic.takes_halves(stack);
    let ready = if is_down { inputs::of_down } else { inputs::of_gate_or_up };
    // SAFETY: the caller's promise.
    let x = unsafe { ready(pass, (group, stack), takes_halves) }?;
    let plan =
        pass.block.plan((group, stack), &pass.visits, &pass.traffic, x.matrix.number, &pass.call.options)?;
    let params = product_params(pass, (group, stack, ending), x, plan.work);
    // SAFETY: the caller's promise, and the plan is this product's.
    unsafe { pass.queue.launch(plan.kernel.name, plan.grid, &params) }
}

unsafe fn multiply_whole(pass: &Context, group: &Group) -> Result<()> {
    let (first, down) = (group.first(), group.down());
    let plan = pass.block.whole_plan(pass.traffic.machine, &pass.visits, pass.x.number);
    let plan = plan.ok_or_else(|| no_kernel_fits(first.weights.shape))?;
    // SAFETY: the caller's promise.
    let x = unsafe { inputs::of_gate_or_up(pass, (group, first), pass.traffic.takes_halves(first)) }?;
    let inner = Rows::as_they_are(pass.inner(group), false);
    let params = WholeParams {
        gate_up: product_params(pass, (group, first, Ending::Gated), x, plan.gate_up),
        down: product_params(pass, (group, down, Ending::Plain), inner, plan.down),
        slices: plan.slices,
        cluster: plan.grid.cluster,
        inbox: plan.inbox,
        inner: plan.inner,
        inbox_barrier: plan.inbox_barrier,
    };
    // SAFETY: the caller's promise, and the plan is this group's.
    unsafe { pass.queue.launch(plan.kernel.name, plan.grid, &params) }
}

fn product_params(
    pass: &Context,
    (group, stack, ending): (&Group, &Stack, Ending),
    x: Rows,
    work: Work,
) -> ExpertParams {
    let is_down = ending == Ending::Plain;
    ExpertParams {
        visits: pass.visits,
        sorted: pass.workspace.sorted,
        direct_visits: group.most_rows(pass.visits.m, pass.visits.count()),
        slots: group.slots,
        packed: stack.packed(),
        // Down follows a product or `ready`, and those wait for their own turn before they let it start.
        ids_are_settled: is_down.into(),
        x: x.matrix,
        x_scales: x.scales,
        x_is_by_token: x.is_by_token.into(),
        y: if is_down { pass.outputs() } else { pass.inner(group) },
        gate: pass.workspace.gate,
        alpha: x.alpha,
        ending,
        gating: pass.block.gating,
        row_shift: work.division.row_shift,
        k_shift: work.division.k_shift,
        row_sets: work.row_sets,
        rounds: work.rounds,
        shared: work.shared,
    }
}

unsafe fn combine(pass: &Context) -> Result<()> {
    let (call, router) = (pass.call, pass.workspace.router);
    let reals = |operand: Operand| operand.reals(pass.block.hidden);
    let slices = pass.traffic.slices;
    let (job, threads, shared_bytes) = match pass.traffic.is_sliced() {
        true => (Job::CombineSlices, SLICE_COMBINE_THREADS, SLICE_COMBINE_SHARED_BYTES),
        false => (Job::Combine, COMBINE_THREADS, 0),
    };
    let turns =
        (pass.visits.per_token() * slices).div_ceil(ROWS_OF_A_TURN).next_power_of_two().min(threads / 32);
    let turns = if pass.traffic.is_sliced() { turns } else { 1 };
    let params = CombineParams {
        visits: pass.visits,
        weights: call.choices.map_or(router.weights, |given| given.weights),
        shared_weights: if pass.block.router.has_gate { router.shared_weights } else { 0 },
        status: call.status,
        outputs: pass.outputs(),
        slices,
        turn_shift: turns.ilog2(),
        y: reals(call.y)?,
        c: call.c.map(reals).transpose()?.unwrap_or_default(),
        beta: call.options.beta,
        stretches: pass.block.hidden.div_ceil(VECTOR * threads / turns),
    };
    let blocks = pass.visits.m * params.stretches;
    // Its blocks start early, on the first SMs to fall idle. Asking for shared memory holds each to twice its share of them.
    let shared_bytes = match (2 * blocks).div_ceil(pass.queue.sm_count) {
        each @ 1..=8 => pass.traffic.machine.shared_bytes_for_each_of(each).max(shared_bytes),
        _ => shared_bytes,
    };
    // SAFETY: the caller's promise.
    unsafe { pass.launch(job, [blocks, threads, shared_bytes], &params) }
}
