//! The decode products as a back end.

use lowbit_kernels::catalog::{Product, Skeleton};
use lowbit_kernels::params::DecodeParams;
use lowbit_kernels::target::Target;

use super::choice::{Choice, kernel};
use super::cost::Decode;
use super::fitted::FITTED;
use super::plan::Plan;
use crate::backend::interface::{Backend, PackedOperands, Tiled};
use crate::backend::task::Task;
use crate::error::Result;
use crate::gpu::Grid;

impl Backend for Decode {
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
        let PackedOperands { queue, problem, gather, .. } = operands;
        let (columns, packed_columns) = gather.unwrap_or((0, problem.x.columns));
        let params =
            DecodeParams { split: plan.split, shared: plan.shared, columns, packed_columns, problem };
        // SAFETY: the caller's promise.
        unsafe { queue.launch(plan.choice.product.name, plan.grid, &params) }
    }
}

impl Tiled for Decode {
    /// That of the card on which the costs are fitted. A task gets the kernels of its own machine.
    const SKELETON: Skeleton = Skeleton::Decode(Target::SM_90A);
    const FITTED: Self = FITTED;

    fn can_quantize(_: &Task) -> bool {
        false
    }

    fn can_normalize(task: &Task) -> bool {
        kernel(task, true).is_some()
    }

    fn can_gather(task: &Task) -> bool {
        kernel(task, false).is_some()
    }

    fn product(choice: Choice) -> &'static Product {
        choice.product
    }

    fn readies_x(choice: Choice) -> bool {
        choice.readies_x()
    }

    fn grid(plan: &Plan) -> Grid {
        plan.grid
    }
}
