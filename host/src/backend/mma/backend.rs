//! The `mma` products as a back end.

use lowbit_kernels::catalog::{Product, Skeleton};
use lowbit_kernels::params::MmaParams;

use super::cost::Mma;
use super::fitted::FITTED;
use super::plan::{Choice, Plan};
use crate::backend::interface::{Backend, PackedOperands, Tiled};
use crate::backend::task::Task;
use crate::error::Result;
use crate::gpu::Grid;

impl Backend for Mma {
    type Task = Task;
    type Choice = Choice;
    type Plan = Plan;
    type Operands<'a> = PackedOperands<'a>;

    fn for_each_choice(&self, task: &Task, visit: impl FnMut(Choice)) {
        Choice::for_each(task, visit);
    }

    fn plan(&self, task: &Task, choice: Choice) -> Option<Plan> {
        Plan::new(task, choice).filter(|_| !task.request.routed)
    }

    fn cost(&self, task: &Task, plan: &Plan) -> f64 {
        self.predict(task, plan)
    }

    unsafe fn launch(
        &self,
        plan: &Plan,
        PackedOperands { queue, problem, .. }: PackedOperands,
    ) -> Result<()> {
        let Plan { choice, grid, token_tiles, record_bytes } = *plan;
        let params = MmaParams { problem, k_shift: choice.k_shift, token_tiles, record_bytes };
        // SAFETY: the caller's promise.
        unsafe { queue.launch(choice.product.name, grid, &params) }
    }
}

impl Tiled for Mma {
    const SKELETON: Skeleton = Skeleton::Mma;
    const FITTED: Self = FITTED;
    const ROUTES: bool = false;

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

    fn grid(plan: &Plan) -> Grid {
        plan.grid
    }
}
