//! Gets each product's x ready.

use lowbit_kernels::params::{
    Matrix, Norm, Number, READY_SHARED_BYTES, READY_THREADS, ReadyParams, ScaleSource, Scales, VECTOR,
};

use super::context::Context;
use super::experts::Group;
use super::norm::BlockNorm;
use super::stack::Stack;
use super::workspace::pitch;
use crate::backend::operand::{ScalesAt, is_aligned};
use crate::backend::prologue::{Prologue, Quantizing};
use crate::error::Result;

/// The threads of the kernel that readies rows that an SM holds. The catalogue bounds it to this.
const READY_THREADS_PER_SM: u32 = 4 * READY_THREADS;

/// The x of one product.
#[derive(Clone, Copy)]
pub struct Rows {
    pub matrix: Matrix,
    pub scales: Scales,
    pub is_by_token: bool,
    /// The factor that the sums need.
    pub alpha: f32,
}

impl Rows {
    pub fn as_they_are(matrix: Matrix, is_by_token: bool) -> Self {
        Self { matrix, scales: Scales::default(), is_by_token, alpha: 1.0 }
    }
}

/// The x of gate or up. `takes_halves` says whether the product can read 16-bit rows as they lie.
///
/// # Safety
/// As for `Moe::launch`, once the visits are sorted.
pub unsafe fn of_gate_or_up(
    pass: &Context,
    (group, stack): (&Group, &Stack),
    takes_halves: bool,
) -> Result<Rows> {
    if takes_halves && pass.norm.is_none() && is_aligned(&pass.x, pass.visits.m) {
        return Ok(Rows::as_they_are(pass.x, true));
    }
    let Some(scaling) = stack.common_scaling else {
        // SAFETY: the caller's promise.
        return unsafe { for_each_visit(pass, group, stack, pass.x, true) };
    };
    // Every expert makes the same row from a token, so that is done once, as for a layer.
    let (to, quantizer) = (destination(pass, stack), stack.weights.shape.format.x.quantizer());
    let scales = scaling.at(pass.workspace.scales).scales(to.columns);
    let quantizing = quantizer.map(|quantizer| Quantizing { quantizer, scaling, interleaves: false, scales });
    let norm = pass.norm.map(|norm| if quantizer.is_some() { norm.params() } else { norm.within_halves() });
    let prologue = Prologue { m: pass.visits.m, from: pass.x, to, columns: 0, factors: 0, norm, quantizing };
    // SAFETY: the caller's promise, and the workspace has room for a row for each token.
    unsafe { prologue.launch(pass.queue) }?;
    let alpha = pass.norm.map_or(1.0, |norm| norm.gain_for(stack));
    Ok(Rows {
        matrix: to,
        scales: quantizing.map_or(Scales::default(), |_| scales),
        is_by_token: true,
        alpha,
    })
}

/// The x of down.
///
/// # Safety
/// As for `Moe::launch`, once gate and up have been launched.
pub unsafe fn of_down(pass: &Context, (group, stack): (&Group, &Stack), takes_halves: bool) -> Result<Rows> {
    if takes_halves {
        return Ok(Rows::as_they_are(pass.inner(group), false));
    }
    // SAFETY: the caller's promise.
    unsafe { for_each_visit(pass, group, stack, pass.inner(group), false) }
}

fn destination(pass: &Context, stack: &Stack) -> Matrix {
    let (input, columns) = (stack.weights.shape.format.x, stack.weights.k);
    let number = input.quantizer().map_or(pass.x.number, Number::quantized_by);
    Matrix { address: pass.workspace.ready, pitch: pitch(columns, input.bytes()), columns, number }
}

/// Gives each of the group's visits a row by its own expert's tables, from a matrix that is x or else has the visits' rows.
unsafe fn for_each_visit(
    pass: &Context,
    group: &Group,
    stack: &Stack,
    from: Matrix,
    is_x: bool,
) -> Result<Rows> {
    let to = destination(pass, stack);
    let scales = match (stack.weights.shape.format.x.quantizer(), stack.scaling) {
        (None, _) => ScalesAt::None,
        (Some(_), ScaleSource::Block) => ScalesAt::Block(pass.workspace.scales),
        (Some(_), ScaleSource::Token | ScaleSource::Stored | ScaleSource::Fixed) => {
            ScalesAt::Token(pass.workspace.scales)
        }
    };
    let norm = pass.norm.filter(|_| is_x);
    let alpha = norm.map_or(1.0, |norm| norm.gain_for(stack));
    let threads = to.columns.div_ceil(VECTOR).next_multiple_of(32).min(READY_THREADS);
    let params = ReadyParams {
        visits: pass.visits,
        slots: group.slots,
        from,
        to,
        scales: scales.scales(to.columns),
        norm: norm.map_or(Norm::default(), BlockNorm::params),
        columns: stack.columns.address(),
        factors: stack.factors.address(),
        limits: stack.limits.address(),
        headroom: alpha.recip(),
        is_by_token: is_x.into(),
        scaling: stack.scaling,
        threads,
    };
    let blocks = pass.visits.count().min(READY_THREADS_PER_SM / threads * pass.queue.sm_count);
    // SAFETY: the caller's promise.
    unsafe { pass.launch(stack.ready_job(), [blocks, threads, READY_SHARED_BYTES], &params) }?;
    Ok(Rows { matrix: to, scales: params.scales, is_by_token: false, alpha })
}
