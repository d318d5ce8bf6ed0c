//! Launches a group's products on the tiled path, which gives the sort's tiles to the `mma` products of layers.

use lowbit_kernels::params::{
    Activation, Ending, Norm, Output, Problem, Routing, Scales, Sorted, SortedExperts,
};

use super::context::Context;
use super::experts::Group;
use super::inputs;
use super::stack::Stack;
use super::tiled_plan;
use crate::error::Result;

/// # Safety
/// As for `Moe::launch`, once the visits are sorted and any product before this one has been launched.
pub unsafe fn multiply(pass: &Context, group: &Group, stack: &Stack, ending: Ending) -> Result<()> {
    let is_down = ending == Ending::Plain;
    let ready = if is_down { inputs::of_down } else { inputs::of_gate_or_up };
    // SAFETY: the caller's promise.
    let x = unsafe { ready(pass, (group, stack), stack.takes_halves_as_they_are()) }?;
    let plan = tiled_plan::plan((group, stack), &pass.visits, &pass.traffic, &pass.call.options)?;
    let (gating, in_loop) = (pass.block.gating, tiled_plan::method(stack, pass.x.number).has_block_scales());
    let problem = Problem {
        packed: stack.weights.packed(),
        x: x.matrix,
        block_scales: x.scales,
        m: pass.visits.count(),
        output: Output {
            y: if is_down { pass.outputs() } else { pass.inner(group) },
            token_scales: if in_loop { Scales::default() } else { x.scales },
            alpha: x.alpha,
            out_scale: 1.0,
            activation: if is_down { Activation::Identity } else { gating.activation },
            gated: (!is_down).into(),
            ..Output::default()
        },
        norm: Norm::default(),
    };
    let sorted = pass.workspace.sorted;
    let sorted = Sorted { tokens: if x.is_by_token { sorted.tokens } else { 0 }, ..sorted };
    let experts = SortedExperts { sorted, slots: group.slots, gating };
    // SAFETY: the caller's promise, and the plan is this product's.
    unsafe { plan.launch(pass.queue, (problem, Routing::default()), experts, pass.workspace.handover) }
}
