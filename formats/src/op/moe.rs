//! A call of an expert block.

use super::{Accumulation, Choices, Matrix, RmsNorm, check_matrix};
use crate::limits::check_tokens;
use crate::moe::{MoeWeights, Router};
use crate::{DType, Error, Result};

/// `y = sum_i w_i E_i(x) + shared(x) + beta * c`, with everything but its output.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct MoeOperation<'a> {
    /// The block, or a part of one.
    pub block: &'a MoeWeights<'a>,
    /// `[M, H]`, in f16 or bf16.
    pub x: Matrix<'a>,
    /// The caller's own routing. Without it the block's router chooses.
    pub choices: Option<Choices<'a>>,
    /// Applies to x before the router and all the experts, but not to `c`.
    pub norm: Option<&'a RmsNorm>,
    /// `[M, H]`: a residual. Of a block's parts, give it to only one.
    pub c: Option<Matrix<'a>>,
    /// Multiplies `c`. Where it is zero, `c` is not read.
    pub beta: f32,
    /// Sets the reference's error bound for FP8.
    pub accumulation: Accumulation,
}

impl<'a> MoeOperation<'a> {
    /// The whole block, router included. Set the other fields for more.
    pub fn new(block: &'a MoeWeights<'a>, x: Matrix<'a>) -> Self {
        Self {
            block,
            x,
            choices: None,
            norm: None,
            c: None,
            beta: 0.0,
            accumulation: Accumulation::default(),
        }
    }

    /// Checks that the operands fit each other, and says who chooses the experts.
    pub(crate) fn validate(&self, output: DType) -> Result<Chooser<'a>> {
        let m = self.x.shape()[0];
        check_block_input(self.x, self.norm, self.block.hidden)?;
        if !self.beta.is_finite() {
            return Err(Error::Invalid(format!("beta is {}, but must be finite", self.beta)));
        }
        match self.c {
            Some(c) => {
                check_matrix("c", c, self.x.shape())?;
                check_real("c", c.dtype())?;
            }
            None if self.beta != 0.0 => {
                return Err(Error::Invalid("beta is not zero, so the call needs c".into()));
            }
            None => {}
        }
        check_real("y", output)?;
        match (self.choices, self.block.router()) {
            (Some(choices), _) => {
                choices.validate(m, self.block.expert_count).map(|()| Chooser::Caller(choices))
            }
            (None, Some(router)) => Ok(Chooser::Router(router)),
            (None, None) => Err(Error::Invalid(
                "this block has no router, so the call needs each token's expert ids and weights".into(),
            )),
        }
    }
}

/// Where a call's choices come from.
#[derive(Clone, Copy)]
pub(crate) enum Chooser<'a> {
    Caller(Choices<'a>),
    Router(&'a Router),
}

/// Checks the x of a block or a router.
pub(crate) fn check_block_input(x: Matrix, norm: Option<&RmsNorm>, hidden: usize) -> Result<()> {
    let m = x.shape()[0];
    check_tokens(m)?;
    check_matrix("x", x, [m, hidden])?;
    if !matches!(x.dtype(), DType::F16 | DType::Bf16) {
        return Err(Error::Invalid(format!("x is {}, but an expert block takes f16 or bf16", x.dtype())));
    }
    norm.map_or(Ok(()), |norm| norm.validate(x))
}

fn check_real(name: &str, dtype: DType) -> Result<()> {
    if matches!(dtype, DType::F16 | DType::Bf16 | DType::F32) {
        return Ok(());
    }
    Err(Error::Invalid(format!("{name} is {dtype}, but an expert block needs f16, bf16 or f32")))
}
