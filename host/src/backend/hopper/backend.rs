//! The Hopper products as a back end.

use lowbit_kernels::catalog::{Product, Skeleton};
use lowbit_kernels::params::{RESIDENT_TOKENS, resident_quantizer};

use super::choice::Choice;
use super::cost::Hopper;
use super::fitted::FITTED;
use super::launch::launch;
use super::plan::Plan;
use super::stints;
use crate::backend::interface::{Backend, PackedOperands, Tiled};
use crate::backend::machine::Machine;
use crate::backend::task::{Shape, Task};
use crate::error::Result;
use crate::gpu::Grid;

/// The most elements of x that every block of a product quantises for itself. Past it, a launch is cheaper.
const MOST_RESIDENT_ELEMENTS: u32 = 1 << 16;

impl Backend for Hopper {
    type Task = Task;
    type Choice = Choice;
    type Plan = Plan;
    type Operands<'a> = PackedOperands<'a>;

    fn for_each_choice(&self, task: &Task, visit: impl FnMut(Choice)) {
        Choice::for_each(task, visit);
    }

    fn plan(&self, task: &Task, choice: Choice) -> Option<Plan> {
        Plan::new(task, choice)
    }

    fn cost(&self, task: &Task, plan: &Plan) -> f64 {
        self.predict(task, plan)
    }

    unsafe fn launch(&self, plan: &Plan, operands: PackedOperands) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { launch(plan, operands) }
    }
}

impl Tiled for Hopper {
    const SKELETON: Skeleton = Skeleton::Hopper;
    const FITTED: Self = FITTED;

    fn can_quantize(Task { shape, request, .. }: &Task) -> bool {
        request.m <= RESIDENT_TOKENS
            && request.m * shape.steps * shape.format.step_k() <= MOST_RESIDENT_ELEMENTS
            && !request.routed
            && resident_quantizer(shape.format, request.method, RESIDENT_TOKENS).is_some()
    }

    fn can_normalize(task: &Task) -> bool {
        task.request.may_quantize
    }

    fn product(choice: Choice) -> &'static Product {
        choice.product
    }

    fn readies_x(choice: Choice) -> bool {
        choice.quantizes
    }

    fn scales_y(choice: Choice) -> bool {
        choice.scales_y
    }

    fn workspace_bytes(machine: &Machine, shape: &Shape, max_m: u32) -> u64 {
        stints::workspace_bytes(machine, shape, max_m)
    }

    fn grid(plan: &Plan) -> Grid {
        plan.grid
    }
}
