//! A card's own back end, joined with the decode products.

use std::fmt;

use lowbit_kernels::catalog::{Method, Product, Skeleton};

use super::choice::Choice;
use super::coefficients::when;
use super::decode::Decode;
use super::interface::{Backend, PackedOperands, Tiled};
use super::machine::Machine;
use super::task::{Shape, Task};
use crate::error::Result;
use crate::gpu::Grid;

/// Two back ends' costs leave out different things, so they are never compared. This puts one's after the other's.
const RANK_US: f64 = 1e6;

/// With a byte for each code, a card's own loop that scales sums is bound by memory too, and x takes less of its ring.
const MOST_TOKENS_FOR_BYTES: u32 = 4;

/// Every block of a decode product reads all of x. Past this many elements, for one `mma`'s tokens, that takes longer than a
/// balanced `mma` product's handover.
const MOST_DECODE_ELEMENTS: u32 = 108 << 10;

/// Offers the choices of both. The decode products come first wherever they lead.
#[derive(Clone, Copy, Debug)]
pub struct WithDecode<B>(Decode, B);

/// A choice or a plan of one of the two.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Either<D, M> {
    Decode(D),
    Main(M),
}

/// On Hopper it depends only on the weights' form and M, so that a model's layers all run on one side. A decode product that
/// starts beside one of the other side's finds some SMs full, and puts two blocks on others.
fn leads(task: &Task) -> bool {
    let Task { machine, shape, request } = task;
    if machine.skeleton == Skeleton::Hopper {
        let keeps_up =
            shape.format.coding.bits >= 8 && task.products().any(|product| product.method == Method::Summed);
        return !keeps_up || request.m <= MOST_TOKENS_FOR_BYTES;
    }
    let elements = u64::from(request.m) * u64::from(shape.steps * shape.format.step_k());
    // The launch that it saves is worth as much again.
    let saves_a_prologue = request.may_normalize || request.may_gather;
    let most = (MOST_DECODE_ELEMENTS << u32::from(saves_a_prologue)) / request.m.div_ceil(8).max(1);
    elements <= most.into() || task.products().all(|product| product.tokens > 16)
}

impl<B: Tiled> Backend for WithDecode<B> {
    type Task = Task;
    type Choice = Either<<Decode as Backend>::Choice, B::Choice>;
    type Plan = Either<<Decode as Backend>::Plan, B::Plan>;
    type Operands<'a> = PackedOperands<'a>;

    fn for_each_choice(&self, task: &Task, mut visit: impl FnMut(Self::Choice)) {
        self.0.for_each_choice(task, |choice| visit(Either::Decode(choice)));
        self.1.for_each_choice(task, |choice| visit(Either::Main(choice)));
    }

    fn plan(&self, task: &Task, choice: Self::Choice) -> Option<Self::Plan> {
        match choice {
            Either::Decode(choice) => self.0.plan(task, choice).map(Either::Decode),
            Either::Main(choice) => self.1.plan(task, choice).map(Either::Main),
        }
    }

    fn cost(&self, task: &Task, plan: &Self::Plan) -> f64 {
        match plan {
            Either::Decode(plan) => when(!leads(task), 2.0 * RANK_US) + self.0.cost(task, plan),
            Either::Main(plan) => RANK_US + self.1.cost(task, plan),
        }
    }

    unsafe fn launch(&self, plan: &Self::Plan, operands: PackedOperands) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            match plan {
                Either::Decode(plan) => self.0.launch(plan, operands),
                Either::Main(plan) => self.1.launch(plan, operands),
            }
        }
    }
}

impl<B: Tiled> Tiled for WithDecode<B> {
    const SKELETON: Skeleton = B::SKELETON;
    const FITTED: Self = Self(Decode::FITTED, B::FITTED);

    fn can_quantize(task: &Task) -> bool {
        B::can_quantize(task)
    }

    fn can_normalize(task: &Task) -> bool {
        Decode::can_normalize(task) || B::can_normalize(task)
    }

    fn can_gather(task: &Task) -> bool {
        Decode::can_gather(task)
    }

    fn product(choice: Self::Choice) -> &'static Product {
        match choice {
            Either::Decode(choice) => Decode::product(choice),
            Either::Main(choice) => B::product(choice),
        }
    }

    fn readies_x(choice: Self::Choice) -> bool {
        match choice {
            Either::Decode(choice) => Decode::readies_x(choice),
            Either::Main(choice) => B::readies_x(choice),
        }
    }

    fn scales_y(choice: Self::Choice) -> bool {
        matches!(choice, Either::Main(choice) if B::scales_y(choice))
    }

    fn workspace_bytes(machine: &Machine, shape: &Shape, max_m: u32) -> u64 {
        B::workspace_bytes(machine, shape, max_m)
    }

    fn grid(plan: &Self::Plan) -> Grid {
        match plan {
            Either::Decode(plan) => Decode::grid(plan),
            Either::Main(plan) => B::grid(plan),
        }
    }
}

impl<D: fmt::Display, M: fmt::Display> fmt::Display for Either<D, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Decode(choice) => choice.fmt(f),
            Self::Main(choice) => choice.fmt(f),
        }
    }
}

impl<D: Into<Choice>, M: Into<Choice>> From<Either<D, M>> for Choice {
    fn from(choice: Either<D, M>) -> Self {
        match choice {
            Either::Decode(choice) => choice.into(),
            Either::Main(choice) => choice.into(),
        }
    }
}
