//! The `mma` products as a back end.

use lowbit_kernels::catalog::{Product, Skeleton};
use lowbit_kernels::params::SortedExperts;

use super::choice::{Choice, Dealing};
use super::cost::Mma;
use super::fitted::FITTED;
use super::plan::{Plan, workspace_bytes};
use crate::backend::interface::{Backend, PackedOperands, Tiled};
use crate::backend::machine::Machine;
use crate::backend::task::{Shape, Task};
use crate::error::Result;
use crate::gpu::Grid;

impl Backend for Mma {
    type Task = Task;
    type Choice = Choice;
    type Plan = Plan;
    type Operands<'a> = PackedOperands<'a>;

    fn for_each_choice(&self, task: &Task, mut visit: impl FnMut(Choice)) {
        // With nothing to slice, it would only repeat the choice of whole tiles.
        let slices = |choice| Plan::new(task, choice).is_some_and(|plan| plan.hands_over());
        Choice::for_each(task, |choice| {
            if choice.dealing != Dealing::Sliced || slices(choice) {
                visit(choice);
            }
        });
    }

    fn plan(&self, task: &Task, choice: Choice) -> Option<Plan> {
        Plan::new(task, choice)
    }

    fn cost(&self, task: &Task, plan: &Plan) -> f64 {
        self.predict(task, plan)
    }

    unsafe fn launch(
        &self,
        plan: &Plan,
        PackedOperands { queue, problem, routing, workspace, .. }: PackedOperands,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { plan.launch(queue, (problem, routing), SortedExperts::default(), workspace) }
    }
}

impl Tiled for Mma {
    const SKELETON: Skeleton = Skeleton::Mma;
    const FITTED: Self = FITTED;

    fn can_quantize(_: &Task) -> bool {
        false
    }

    fn can_normalize(_: &Task) -> bool {
        false
    }

    fn product(choice: Choice) -> &'static Product {
        choice.product
    }

    fn readies_x(_: Choice) -> bool {
        false
    }

    fn workspace_bytes(machine: &Machine, shape: &Shape, max_m: u32) -> u64 {
        workspace_bytes(machine, shape, max_m)
    }

    fn grid(plan: &Plan) -> Grid {
        plan.grid
    }
}
