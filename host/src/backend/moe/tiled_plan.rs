//! Plans the tiled path: the width of its tiles, and each product.

use lowbit_kernels::catalog::{Method, Product, Skeleton};
use lowbit_kernels::params::{Number, ScaleSource, Visits};

use super::division::no_kernel_fits;
use super::experts::{DeviceExperts, Group};
use super::path::Traffic;
use super::stack::Stack;
use crate::backend::machine::Machine;
use crate::backend::mma::{self, Plan, SortedTiles};
use crate::backend::moe_call::MoeOptions;
use crate::backend::task::{Request, Shape, Task};
use crate::error::Result;

/// A tile holds an expert's mean tokens and this many of their standard deviations, so that few need a second.
const DEVIATIONS: f64 = 1.5;
/// Tiles are balanced only with up to this many tokens, which bounds the workspace.
const MOST_BALANCED_TOKENS: u32 = 64;

pub fn method(stack: &Stack, halves: Number) -> Method {
    stack.weights.shape.method(halves, stack.scaling == ScaleSource::Block, false)
}

fn task(machine: Machine, stack: &Stack, halves: Number, m: u32, batch_invariant: bool) -> Task {
    let shape = stack.weights.shape;
    let x = shape.format.x.quantizer().map_or(halves, Number::quantized_by);
    let request = Request { routed: true, batch_invariant, ..Request::plain(m, x, method(stack, halves)) };
    Task { machine, shape, request }
}

/// Every kernel that a stack may run.
pub fn kernels(
    machine: Machine,
    stack: &Stack,
    halves: Number,
) -> impl Iterator<Item = &'static Product> + use<> {
    task(machine, stack, halves, 1, false).every_product().filter(|product| product.skeleton == Skeleton::Mma)
}

/// The tokens of a tile where an expert has `load` of `m` on average, if the path takes the block. A sort makes one list of
/// tiles, so every product needs a kernel that holds them.
pub fn tile_tokens(
    (machine, halves): (Machine, Number),
    experts: &DeviceExperts,
    (m, load): (u32, f64),
    options: &MoeOptions,
) -> Option<u32> {
    if machine.skeleton != Skeleton::Mma || !experts.groups.iter().all(Group::is_fused) {
        return None;
    }
    let widths = |stack: &Stack| {
        let task = task(machine, stack, halves, m, options.batch_invariant);
        task.every_product().filter(move |product| task.sums_fit(product, 1)).map(|product| product.tokens)
    };
    let widest = experts.stacks().map(|stack| widths(stack).max()).min()??;
    let wanted = m.min((load + DEVIATIONS * load.sqrt()).ceil() as u32);
    let wanted = wanted.div_ceil(wanted.div_ceil(widest));
    let most_used = experts.groups.last()?.first();
    Some(widths(most_used).filter(|&tokens| tokens >= wanted).min()?.min(widest))
}

pub fn code_bytes(experts: &DeviceExperts) -> f64 {
    let bytes = |Shape { format, experts, row_tiles, steps, .. }| {
        f64::from(experts) * f64::from(row_tiles) * f64::from(steps * format.step_bytes())
    };
    experts.stacks().map(|stack| bytes(stack.weights.shape)).sum()
}

pub fn plan(
    (group, stack): (&Group, &Stack),
    visits: &Visits,
    traffic: &Traffic,
    options: &MoeOptions,
) -> Result<Plan> {
    let has_shared = visits.shared != 0 && group.slots.first == 0;
    let (rows, tokens) = (group.most_rows(visits.m, visits.count()), traffic.tile_tokens);
    let likely = traffic.likely_tiles(group.slots.count - u32::from(has_shared), has_shared).0;
    let tiles = SortedTiles {
        tokens,
        likely: likely.round() as u64,
        most: rows.min(rows / tokens + group.slots.count).into(),
        are_alone: visits.m <= tokens.min(MOST_BALANCED_TOKENS),
    };
    let task = task(traffic.machine, stack, traffic.halves, visits.m, options.batch_invariant);
    Plan::for_sorted(&task, tiles).ok_or_else(|| no_kernel_fits(stack.weights.shape))
}

/// The room in which any product of up to `m` tokens hands over its sums.
pub fn workspace_bytes(machine: &Machine, experts: &DeviceExperts, m: u32) -> u64 {
    let bytes =
        |stack: &Stack| mma::workspace_bytes(machine, &stack.weights.shape, m.min(MOST_BALANCED_TOKENS));
    experts.stacks().filter(|_| machine.skeleton == Skeleton::Mma).map(bytes).max().unwrap_or(0)
}
