//! The threaded product of `lowbit_formats`, as a back end.

use lowbit_formats::op::{Matrix, MatrixMut, Operation, RmsNorm, Routing, XScales};
use lowbit_formats::quantize::activations::to_fp8;
use lowbit_formats::{ActivationScaling, FP8_BLOCK, Weights, cpu};

use super::memory::{borrow, clamped_table, copy, span};
use crate::backend::call::Call;
use crate::backend::interface::Backend;
use crate::backend::operand::ScalesAt;
use crate::backend::scaling::XScaling;
use crate::buffer::{host_slice, host_slice_mut};
use crate::error::Result;

/// The back end. It has one way to run a call, so there are no costs.
pub struct Cpu;

/// How x reaches the arithmetic.
#[derive(Clone, Copy)]
pub struct Task {
    /// How the arithmetic would quantise it, which is as the weights say.
    pub weights_scaling: Option<ActivationScaling>,
    /// How the call wants it quantised, unless it is already.
    pub wanted_scaling: Option<ActivationScaling>,
    /// Whether its rows lie among y's, so that the two cannot be borrowed at once.
    pub lies_among_y: bool,
}

pub struct Plan {
    copies_x: bool,
    quantizes_first: Option<ActivationScaling>,
}

pub struct Operands<'a> {
    pub up: &'a [Weights],
    pub gate: Option<&'a [Weights]>,
    pub norm: Option<&'a RmsNorm>,
    pub call: &'a Call,
}

impl Backend for Cpu {
    type Task = Task;
    type Choice = ();
    type Plan = Plan;
    type Operands<'a> = Operands<'a>;

    fn for_each_choice(&self, _: &Task, mut visit: impl FnMut(())) {
        visit(());
    }

    fn plan(&self, task: &Task, (): ()) -> Option<Plan> {
        let quantizes_first = task.wanted_scaling.filter(|&wanted| Some(wanted) != task.weights_scaling);
        Some(Plan { copies_x: task.lies_among_y, quantizes_first })
    }

    unsafe fn launch(&self, plan: &Plan, Operands { up, gate, norm, call }: Operands) -> Result<()> {
        let ([n, k], m) = (up[0].shape(), call.m);
        // SAFETY: the caller vouches for each address and size. What may lie within y's span is copied before y
        // is borrowed.
        let (x_copy, c, table) = unsafe {
            (
                plan.copies_x.then(|| copy(call.x, [m, k])).transpose()?,
                call.c.map(|c| copy(c, [m, n]).map(|bytes| (c.dtype, bytes))).transpose()?,
                call.routing.map(|routing| clamped_table(routing, up.len(), m)),
            )
        };
        let x = match &x_copy {
            Some(bytes) => Matrix::from_bytes(call.x.dtype, bytes, [m, k], k)?,
            // SAFETY: as above.
            None => unsafe { borrow(call.x, [m, k]) }?,
        };
        let operation = Operation {
            weights: up,
            gate,
            x,
            // SAFETY: as above.
            x_scales: unsafe { borrow_scales(call.x_scales, [m, k]) },
            routing: call.routing.zip(table.as_deref()).map(|(routing, table)| match routing.capacity {
                Some(capacity) => Routing::Counts { counts: table, capacity },
                None => Routing::PrefixSums(table),
            }),
            c: c.as_ref().map(|(dtype, bytes)| Matrix::from_bytes(*dtype, bytes, [m, n], n)).transpose()?,
            epilogue: call.options.epilogue,
            accumulation: call.options.accumulation,
        };
        // SAFETY: as above.
        let y = unsafe { host_slice_mut(call.y.address, span(call.y, [m, n])) };
        let y = MatrixMut::from_bytes(call.y.dtype, y, [m, n], call.y.stride)?;

        let Some(scaling) = plan.quantizes_first else {
            return Ok(match norm {
                Some(norm) => cpu::run_normed(&operation, norm, y),
                None => cpu::run(&operation, y),
            }?);
        };
        let (values, scales) = match norm {
            Some(norm) => to_fp8(Matrix::new(&cpu::normalize(x, norm)?, [m, k])?, scaling)?,
            None => to_fp8(x, scaling)?,
        };
        let x_scales = match XScaling::of(Some(scaling))? {
            XScaling::Tensor | XScaling::Fixed { .. } => XScales::Tensor(scales[0]),
            XScaling::Token { .. } => XScales::Token(&scales),
            XScaling::Block => XScales::Block(&scales),
        };
        Ok(cpu::run(&Operation { x: Matrix::new(&values, [m, k])?, x_scales, ..operation }, y)?)
    }
}

/// # Safety
/// The scales of x of this shape are readable, and nothing writes them during `'a`.
unsafe fn borrow_scales<'a>(scales: ScalesAt, [m, k]: [usize; 2]) -> XScales<'a> {
    // SAFETY: the caller's promise.
    unsafe {
        match scales {
            ScalesAt::None => XScales::None,
            ScalesAt::Tensor(address) => XScales::Tensor(host_slice(address, 1)[0]),
            ScalesAt::Token(address) => XScales::Token(host_slice(address, m)),
            ScalesAt::Block(address) => XScales::Block(host_slice(address, m * k.div_ceil(FP8_BLOCK))),
        }
    }
}
