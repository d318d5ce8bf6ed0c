//! One description of every operation, over host memory. The CPU back end and the reference both take it.
//!
//! With `v = alpha * sum_k x[m, k] * W[n, k] + beta * c[m, n] + bias[n]`:
//!
//! - a plain layer gives `y = out_scale * activation(v)`;
//! - a gated layer gives `y = out_scale * v_up * activation(v_gate)`.
//!
//! An [`RmsNorm`] of x goes beside an [`Operation`], to `cpu::run_normed` and `Reference::rms_norm`. A call of a
//! mixture of experts is a [`MoeOperation`].

mod choices;
mod matrix;
mod moe;
mod norm;
mod routing;

use std::ops::Range;

pub use choices::{Choices, Ids};
use lowbit_kernels::layout::{Input, Quantizer, Scaling};
pub use matrix::{Matrix, MatrixMut};
pub use moe::MoeOperation;
pub(crate) use moe::{Chooser, check_block_input};
pub use norm::RmsNorm;
pub use routing::Routing;

use crate::error::check_length;
use crate::limits::check_tokens;
use crate::{DType, Error, FP8_BLOCK, Result, Weights};

/// The function applied to a layer's output, or to the gate of a gated layer.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Activation {
    /// `v`
    #[default]
    Identity,
    /// `max(v, 0)`
    Relu,
    /// `0.5 v (1 + tanh(0.7978845608 (v + 0.044715 v^3)))`
    Gelu,
    /// `v / (1 + exp(-v))`: SwiGLU's gate.
    Silu,
    /// `max(v, 0)^2`: BitNet's gate.
    ReluSquared,
}

/// How a GPU adds FP8 products. Other formats, and the CPU, always use f32 or i32.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Accumulation {
    /// The tensor core's short sum moves into f32 every 128 of K.
    #[default]
    Promoted,
    /// The whole sum stays in the tensor core's accumulator, which keeps about 14 bits.
    Fast,
}

/// What happens to a sum before it is stored.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Epilogue {
    /// Multiplies the sum; both sums of a gated layer.
    pub alpha: f32,
    /// Multiplies `c`. Where it is zero, `c` is not read.
    pub beta: f32,
    /// Multiplies the result, just before it is rounded.
    pub out_scale: f32,
    /// Applies to the output, or to the gate.
    pub activation: Activation,
}

impl Default for Epilogue {
    fn default() -> Self {
        Self { alpha: 1.0, beta: 0.0, out_scale: 1.0, activation: Activation::Identity }
    }
}

/// The scales of an x that is quantised already. For e4m3 they multiply; for int8 they are BitNet's `s`,
/// which divides.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub enum XScales<'a> {
    /// x is 16-bit, or its scale is 1.
    #[default]
    None,
    /// One for all of x.
    Tensor(f32),
    /// `[M]`.
    Token(&'a [f32]),
    /// `[M, ceil(K / 128)]`, for dense FP8 weights.
    Block(&'a [f32]),
}

/// A call of a layer, with everything but its output.
#[derive(Debug, Clone, Copy)]
pub struct Operation<'a> {
    /// One matrix, or one for each expert. These are `up` in a gated layer.
    pub weights: &'a [Weights],
    /// The gate of each of `weights`.
    pub gate: Option<&'a [Weights]>,
    /// `[M, K]`.
    pub x: Matrix<'a>,
    /// Only for an e4m3 or int8 x.
    pub x_scales: XScales<'a>,
    /// Needed for more than one expert.
    pub routing: Option<Routing<'a>>,
    /// `[M, N]`; not for gated layers.
    pub c: Option<Matrix<'a>>,
    /// Alpha, beta and the activation.
    pub epilogue: Epilogue,
    /// Sets the reference's error bound for FP8.
    pub accumulation: Accumulation,
}

impl<'a> Operation<'a> {
    /// `y = x · WT + bias`. Set the other fields for more.
    pub fn new(weights: &'a Weights, x: Matrix<'a>) -> Self {
        Self {
            weights: std::slice::from_ref(weights),
            gate: None,
            x,
            x_scales: XScales::None,
            routing: None,
            c: None,
            epilogue: Epilogue::default(),
            accumulation: Accumulation::default(),
        }
    }

    /// Checks that the operands fit each other, and gives each expert's rows.
    pub(crate) fn validate(&self, output: DType) -> Result<Vec<Range<usize>>> {
        crate::weights::check_layer(self.weights, self.gate)?;
        let (first, m) = (&self.weights[0], self.x.shape()[0]);
        check_tokens(m)?;
        self.validate_x(first)?;
        match self.c {
            Some(_) if self.gate.is_some() => return Err(Error::Invalid("a gated layer takes no c".into())),
            Some(c) => check_matrix("c", c, [m, first.n()])?,
            None if self.epilogue.beta != 0.0 => {
                return Err(Error::Invalid("beta is not zero, so the call needs c".into()));
            }
            None => {}
        }
        if !matches!(output, DType::F16 | DType::Bf16 | DType::F32 | DType::E4m3) {
            return Err(Error::Invalid(format!("y is {output}, but must be a floating-point type")));
        }
        match self.routing {
            Some(routing) => routing.rows(self.weights.len(), m),
            None if self.weights.len() == 1 => Ok(std::iter::once(0..m).collect()),
            None => Err(Error::Invalid(
                "experts need prefix sums or counts that say where their tokens are".into(),
            )),
        }
    }

    fn validate_x(&self, weights: &Weights) -> Result<()> {
        let ([m, k], dtype) = (self.x.shape(), self.x.dtype());
        check_matrix("x", self.x, [m, weights.k()])?;
        let description = weights.describe();
        let ready = match description.format.x {
            Input::Half | Input::Quantized(Quantizer::AffineInt8) => None,
            Input::Quantized(Quantizer::Int8) => Some(DType::I8),
            Input::Quantized(Quantizer::E4m3) => Some(DType::E4m3),
        };
        let accepted =
            [Some(DType::F16), Some(DType::Bf16), description.takes_f32.then_some(DType::F32), ready];
        if !accepted.contains(&Some(dtype)) {
            let accepted = accepted.iter().flatten().map(DType::to_string).collect::<Vec<_>>().join(" or ");
            return Err(Error::Invalid(format!(
                "x is {dtype}, but {} weights take {accepted}",
                weights.format_name()
            )));
        }
        match self.x_scales {
            XScales::None => Ok(()),
            XScales::Tensor(_) | XScales::Token(_) | XScales::Block(_) if Some(dtype) != ready => {
                Err(Error::Invalid(format!("x is {dtype}, which takes no scales; leave them out")))
            }
            XScales::Tensor(_) => Ok(()),
            XScales::Token(scales) => check_length("the tensor of x's scales", scales.len(), m),
            XScales::Block(scales) => match description.format.scaling {
                Scaling::ChannelsOrBlocks => {
                    check_length("the tensor of x's scales", scales.len(), m * k.div_ceil(FP8_BLOCK))
                }
                Scaling::Channels | Scaling::Groups | Scaling::BlockPairs | Scaling::SubBlocks(_) => {
                    Err(Error::Invalid(format!(
                        "{} weights take no block scales for x; scale it by tensor or token",
                        weights.format_name()
                    )))
                }
            },
        }
    }
}

pub(crate) fn check_matrix(name: &str, matrix: Matrix, shape: [usize; 2]) -> Result<()> {
    if matrix.shape() == shape {
        return Ok(());
    }
    Err(Error::Invalid(format!("{name} has the shape {:?}, but this layer needs {shape:?}", matrix.shape())))
}
