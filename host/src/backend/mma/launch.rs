//! Fills an `mma` product's parameters and launches it.

use lowbit_kernels::params::{
    GemmParams, MmaParams, Problem, Routing, Shortcuts, SortedExperts, SwappedOutput,
};

use super::plan::Plan;
use crate::backend::balance;
use crate::backend::operand::takes_vectors;
use crate::error::Result;
use crate::gpu::Queue;

impl Plan {
    /// # Safety
    /// The plan was made for this problem, whose memory and [workspace](super::workspace_bytes) are valid until the work ends.
    pub(crate) unsafe fn launch(
        &self,
        queue: &Queue,
        (problem, routing): (Problem, Routing),
        experts: SortedExperts,
        workspace: u64,
    ) -> Result<()> {
        let Self { choice, split, shared, grid, .. } = *self;
        let y_is_aligned = takes_vectors(&problem.output.y, problem.m).into();
        let swapped = SwappedOutput { y_is_aligned, ..SwappedOutput::default() };
        let handover = balance::handover(workspace, if self.hands_over() { grid.blocks } else { 0 });
        let params = MmaParams {
            gemm: GemmParams {
                problem,
                routing,
                split,
                shortcuts: Shortcuts::default(),
                shared,
                handover,
                swapped,
            },
            experts,
        };
        // SAFETY: the caller's promise.
        unsafe { queue.launch(choice.product.name, grid, &params) }
    }
}
