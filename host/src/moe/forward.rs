//! The safe API of an expert block.

use lowbit_formats::op::Ids;
use lowbit_formats::{DType, ExpertId, Float, Half};

use super::block::Moe;
use crate::error::Result;
use crate::launch::{ChoicesAt, MoeLaunch};
use crate::stream::Stream;
use crate::tensor::{Tensor, Untyped};

/// x, with whatever else a call of a [`Moe`] needs. A plain `&Tensor` converts to one.
#[derive(Clone, Copy, Debug)]
pub struct MoeInput<'a> {
    x: &'a Untyped,
    c: Option<&'a Untyped>,
    choices: Option<(&'a Untyped, &'a Tensor<f32>)>,
}

impl<'a> MoeInput<'a> {
    /// From an f16 or bf16 `[..., H]`.
    pub fn new<T: Half>(x: &'a Tensor<T>) -> Self {
        Self { x: &x.untyped, c: None, choices: None }
    }

    /// Adds c, `[..., H]`, which the block's beta multiplies.
    #[must_use]
    pub fn c<T: Float>(self, c: &'a Tensor<T>) -> Self {
        Self { c: Some(&c.untyped), ..self }
    }

    /// Takes these `[..., top_k]` experts and weights in place of the router's, as [`Moe::forward_routed`] does.
    #[must_use]
    pub fn choices<I: ExpertId>(self, ids: &'a Tensor<I>, weights: &'a Tensor<f32>) -> Self {
        Self { choices: Some((&ids.untyped, weights)), ..self }
    }
}

impl<'a, T: Half> From<&'a Tensor<T>> for MoeInput<'a> {
    fn from(x: &'a Tensor<T>) -> Self {
        Self::new(x)
    }
}

impl Moe {
    /// Queues the whole block on x's stream, router included. x is `[..., H]`, and so is the new y.
    pub fn forward<T: Half>(&self, x: &Tensor<T>) -> Result<Tensor<T>> {
        self.forward_as(x)
    }

    /// As [`Self::forward`], with the caller's own unsorted `[..., top_k]` ids and weights. An id of -1 means no expert.
    ///
    /// # Errors
    /// Any other id outside the block's experts is refused, with its place. To find that, this waits for x's stream and
    /// reads the ids. [`Self::launch`] does neither.
    pub fn forward_routed<T: Half, I: ExpertId>(
        &self,
        x: &Tensor<T>,
        ids: &Tensor<I>,
        weights: &Tensor<f32>,
    ) -> Result<Tensor<T>> {
        self.forward_as(MoeInput::new(x).choices(ids, weights))
    }

    /// As [`Self::forward`], for any [`MoeInput`], and a y of f16, bf16 or f32.
    pub fn forward_as<'a, Y: Float>(&self, input: impl Into<MoeInput<'a>>) -> Result<Tensor<Y>> {
        let input = input.into();
        self.check_x(input.x)?;
        let mut y = Tensor::allocate(&input.x.stream, &input.x.shape, Stream::result)?;
        self.forward_into(input, &mut y)?;
        Ok(y)
    }

    /// As [`Self::forward_as`], into a tensor that exists.
    pub fn forward_into<'a, Y: Float>(
        &self,
        input: impl Into<MoeInput<'a>>,
        y: &mut Tensor<Y>,
    ) -> Result<()> {
        let MoeInput { x, c, choices } = input.into();
        let m = self.check_x(x)?;
        y.untyped.check_beside("y", x, self.hidden_size())?;
        c.map_or(Ok(()), |c| c.check_beside("c", x, self.hidden_size()))?;
        let launch = MoeLaunch {
            c: c.map(Untyped::operand),
            choices: choices.map(|(ids, weights)| self.check_choices(ids, weights, x)).transpose()?,
            ..MoeLaunch::new(m, x.operand(), y.untyped.operand(), x.stream.raw())
        };
        let bytes = self.workspace_bytes(m, self.contract.top_k_of(&launch)?)?;
        // SAFETY: every tensor has its shape and belongs to x's stream, as does the workspace, and y is borrowed
        // mutably. None of them, nor the weights, is freed or used again before the work ends.
        x.stream.run(bytes, |workspace| unsafe { self.launch(&launch.workspace(workspace, bytes)) })
    }

    /// Gives M.
    fn check_x(&self, x: &Untyped) -> Result<usize> {
        x.check_as_x(self.gpu.as_ref(), "this block's hidden size", self.hidden_size())
    }

    fn check_choices(&self, ids: &Untyped, weights: &Tensor<f32>, x: &Untyped) -> Result<ChoicesAt> {
        let [m, top_k] = ids.matrix_shape();
        ids.check_beside("the tensor of expert ids", x, top_k)?;
        weights.untyped.check_beside("the tensor of expert weights", x, top_k)?;
        let check = |ids: Ids| Ok(ids.validate(m, top_k, self.expert_count())?);
        let checked: Result<()> = match ids.dtype {
            DType::I64 => check(Ids::I64(&ids.download()?)),
            DType::U32 => check(Ids::U32(&ids.download()?)),
            _ => check(Ids::I32(&ids.download()?)),
        };
        checked.map(|()| ChoicesAt::new(ids.address(), ids.dtype, weights.untyped.address(), top_k))
    }
}
