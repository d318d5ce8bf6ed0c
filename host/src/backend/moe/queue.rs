//! Launches a group's products on the queued path: together if down can take what gate and up write, and otherwise apart.

use lowbit_kernels::params::{Matrix, Number, Phase, QueuedParams, Scales};

use super::context::Context;
use super::experts::Group;
use super::inputs::{self, Rows};
use super::queue_plan::{Jobs, QueuePlan, lead_rounds};
use super::stack::Stack;
use super::workspace::pitch;
use crate::backend::operand::ScalesAt;
use crate::error::Result;

/// # Safety
/// As for `Moe::launch`, once the visits are sorted.
pub unsafe fn multiply(pass: &Context, group: &Group) -> Result<()> {
    let [(gate_up, first), (down, second)] = pass.block.queue_plans(group, &pass.traffic)?;
    // SAFETY: the caller's promise.
    let x = unsafe { inputs::of_gate_or_up(pass, (group, gate_up), gate_up.takes_halves_as_they_are()) }?;
    let phase = |stack: &Stack, x: Rows, y: Matrix, slices: u32| {
        let jobs = Jobs::new(stack.weights.shape, slices);
        Phase {
            packed: stack.packed(),
            x: x.matrix,
            x_scales: x.scales,
            x_is_by_token: x.is_by_token.into(),
            y,
            alpha: x.alpha,
            row_sets: jobs.row_sets,
            run: jobs.run,
            slices,
            tile_jobs: jobs.of_each_tile(),
        }
    };
    let down_phase = |x: Rows| phase(down, x, pass.outputs(), pass.traffic.slices);
    let mut inner = Rows::as_they_are(pass.inner(group), false);

    if group.shares_a_launch(first.kernel == second.kernel) {
        if down.quantizes_by_blocks() {
            let columns = inner.matrix.columns;
            inner.matrix = Matrix { pitch: pitch(columns, 1), number: Number::E4m3, ..inner.matrix };
            inner.scales = ScalesAt::Block(pass.workspace.inner_scales).scales(columns);
        }
        let phases = [phase(gate_up, x, inner.matrix, 1), down_phase(inner)];
        // SAFETY: the caller's promise.
        return unsafe { launch(pass, (group, gate_up), &first, phases, inner.scales) };
    }
    // SAFETY: the caller's promise.
    unsafe {
        let phases = [phase(gate_up, x, inner.matrix, 1), Phase::default()];
        launch(pass, (group, gate_up), &first, phases, Scales::default())?;
        let x = inputs::of_down(pass, (group, down), down.takes_halves_as_they_are())?;
        launch(pass, (group, down), &second, [Phase::default(), down_phase(x)], Scales::default())
    }
}

/// `stack` is that of the launch's first product.
unsafe fn launch(
    pass: &Context,
    (group, stack): (&Group, &Stack),
    plan: &QueuePlan,
    [gate_up, down]: [Phase; 2],
    inner_scales: Scales,
) -> Result<()> {
    let sorted = pass.workspace.sorted;
    let params = QueuedParams {
        sorted,
        slots: group.slots,
        next_job: sorted.next_job(group.slots, gate_up.tile_jobs == 0),
        gate_up,
        gating: pass.block.gating,
        halves: pass.x.number,
        inner_scales,
        down,
        slice_rows: pass.visits.count(),
        record: stack.packed().record,
        lead_rounds: lead_rounds(stack.weights.shape),
        arriving_lanes: if pass.traffic.machine.racecheck { 32 } else { 1 },
        shared: plan.shared,
    };
    // SAFETY: the caller's promise, and the plan is that of these products.
    unsafe { pass.queue.launch(plan.kernel.name, plan.grid, &params) }
}
