//! What a back end is.

use std::fmt::Display;

use lowbit_kernels::catalog::{PRODUCTS, Product, Skeleton};
use lowbit_kernels::layout::Format;
use lowbit_kernels::params::{Problem, Routing, Scales};

use super::machine::Machine;
use super::task::{Shape, Task};
use crate::error::{Error, Result};
use crate::gpu::{Grid, Queue};

/// One way of computing products. It lists its choices for a task, works each into a plan, ranks those by cost, and
/// launches one.
pub trait Backend {
    /// All that a choice depends on. It holds no address, so equal tasks give the same bits.
    type Task;
    /// A kernel and a division of the work.
    type Choice: Copy + PartialEq;
    /// A choice worked out in full.
    type Plan;
    /// The memory and the stream of one launch.
    type Operands<'a>;

    /// Calls `visit` with each choice that gives a right result. Some may not fit, which planning finds.
    fn for_each_choice(&self, task: &Self::Task, visit: impl FnMut(Self::Choice));

    /// `None` if the choice does not fit the card or the task.
    fn plan(&self, task: &Self::Task, choice: Self::Choice) -> Option<Self::Plan>;

    /// About microseconds, less what all plans share. With only one choice that is everything.
    fn cost(&self, _task: &Self::Task, _plan: &Self::Plan) -> f64 {
        0.0
    }

    /// Queues the work. On a GPU it neither allocates nor waits.
    ///
    /// # Safety
    /// The plan was made for these operands' task, and their memory is valid and free of races until the work ends.
    unsafe fn launch(&self, plan: &Self::Plan, operands: Self::Operands<'_>) -> Result<()>;

    /// The choice that costs least, among those that `allows` lets in. The first wins a tie.
    fn cheapest(&self, task: &Self::Task, allows: impl Fn(Self::Choice) -> bool) -> Option<Self::Choice> {
        let mut best: Option<(f64, Self::Choice)> = None;
        self.for_each_choice(task, |choice| {
            let plan = allows(choice).then(|| self.plan(task, choice)).flatten();
            let cost = plan.map(|plan| self.cost(task, &plan));
            if let Some(cost) = cost.filter(|&cost| best.is_none_or(|(least, _)| cost < least)) {
                best = Some((cost, choice));
            }
        });
        best.map(|(_, choice)| choice)
    }

    /// Plans the cheapest choice and launches it, for back ends whose choices are too few to be worth remembering.
    ///
    /// # Safety
    /// As for [`Self::launch`].
    unsafe fn run(&self, task: &Self::Task, operands: Self::Operands<'_>) -> Result<()> {
        let plan = self.cheapest(task, |_| true).and_then(|choice| self.plan(task, choice));
        let plan = plan.ok_or_else(|| {
            Error::Invalid("M x N is too large for one launch; use fewer tokens a call".into())
        })?;
        // SAFETY: the caller's promise.
        unsafe { self.launch(&plan, operands) }
    }
}

/// The operands of a product of packed weights.
#[derive(Debug)]
pub struct PackedOperands<'a> {
    /// Where it runs.
    pub queue: &'a Queue<'a>,
    /// What it computes.
    pub problem: Problem,
    /// Whose rows of x are whose.
    pub routing: Routing,
    /// The address and the length of the table of columns that the product has to gather, if any.
    pub gather: Option<(u64, u32)>,
    /// The back end's own [`Tiled::workspace_bytes`], which may hold anything.
    pub workspace: u64,
    /// Where the product has to write y's block scales, if anywhere.
    pub y_scales: Scales,
    /// Whether every channel's scale is one and its bias zero.
    pub has_unit_channels: bool,
}

/// A back end that multiplies packed weights tile by tile, with one skeleton's kernels.
///
/// Such back ends share the planner, the prologue and the tuning file. A value of one is its table of costs.
pub trait Tiled:
    for<'a> Backend<Task = Task, Operands<'a> = PackedOperands<'a>, Choice: Display + Send + Sync>
    + Send
    + Sync
    + 'static
{
    /// Whose kernels it launches.
    const SKELETON: Skeleton;
    /// The committed costs.
    const FITTED: Self;

    /// Whether it has kernels for this format.
    fn takes(format: Format) -> bool {
        PRODUCTS.iter().any(|product| product.skeleton == Self::SKELETON && product.format == format)
    }

    /// Whether one of its kernels can take this task's x as 16-bit numbers, and quantise them by token.
    fn can_quantize(task: &Task) -> bool;

    /// Whether one of its kernels can apply a norm to this task's x.
    fn can_normalize(task: &Task) -> bool;

    /// Whether one of its kernels can gather the columns of this task's x.
    fn can_gather(_task: &Task) -> bool {
        false
    }

    /// The kernel of a choice.
    fn product(choice: Self::Choice) -> &'static Product;

    /// Whether that kernel applies any norm, gather and quantiser itself, so that no prologue has to.
    fn readies_x(choice: Self::Choice) -> bool;

    /// Whether that kernel finds y's block scales itself, so that no quantiser has to follow it.
    fn scales_y(_choice: Self::Choice) -> bool {
        false
    }

    /// The scratch memory that its own kernels need for up to `max_m` tokens.
    fn workspace_bytes(_machine: &Machine, _shape: &Shape, _max_m: u32) -> u64 {
        0
    }

    /// The shape of a plan's launch.
    fn grid(plan: &Self::Plan) -> Grid;
}
