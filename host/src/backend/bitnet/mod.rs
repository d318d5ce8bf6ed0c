//! The ternary product on BitNet's own packed bytes, for callers that hold no layer.

use lowbit_kernels::bitnet::{BitnetParams, SHARED_BYTES, THREADS, TILE_ROWS, TOKENS};
use lowbit_kernels::catalog::Job;
use lowbit_kernels::target::Target;

use super::interface::Backend;
use crate::error::Result;
use crate::gpu::{Grid, Queue};

/// CUDA's limit on a grid's first axis.
const MOST_BLOCKS: u32 = i32::MAX as u32;

/// The back end. Each target has one kernel, so there are no costs.
#[derive(Clone, Copy, Debug)]
pub struct Bitnet;

/// One product to plan.
#[derive(Clone, Copy, Debug)]
pub struct Task {
    /// The card's instruction set.
    pub target: Target,
    /// Tokens.
    pub m: u32,
    /// Output channels, a multiple of [`TILE_ROWS`].
    pub n: u32,
}

/// A block for each strip of rows and each tile of tokens.
#[derive(Clone, Copy, Debug)]
pub struct Plan {
    kernel: &'static str,
    blocks: u32,
}

impl Backend for Bitnet {
    type Task = Task;
    type Choice = &'static str;
    type Plan = Plan;
    type Operands<'a> = (&'a Queue<'a>, &'a BitnetParams);

    fn for_each_choice(&self, task: &Task, visit: impl FnMut(&'static str)) {
        Job::Bitnet.kernel(task.target).into_iter().for_each(visit);
    }

    fn plan(&self, task: &Task, kernel: &'static str) -> Option<Plan> {
        let blocks = (task.n / TILE_ROWS).checked_mul(task.m.div_ceil(TOKENS))?;
        (blocks <= MOST_BLOCKS).then_some(Plan { kernel, blocks })
    }

    unsafe fn launch(&self, plan: &Plan, (queue, params): Self::Operands<'_>) -> Result<()> {
        let grid = Grid { blocks: plan.blocks, threads: THREADS, cluster: 1, shared_bytes: SHARED_BYTES };
        // SAFETY: the caller's promise.
        unsafe { queue.launch(plan.kernel, grid, params) }
    }
}
