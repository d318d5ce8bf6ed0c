//! One expert: a gated MLP.

use super::router::finite_matrix;
use crate::op::Activation;
use crate::{ActivationScaling, Error, PlainWeights, Result, Weights};

/// How an expert joins gate and up, after their biases, into the input of down.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub enum Gating {
    /// `up * activation(gate)`, as in a gated layer.
    Activated(Activation),
    /// gpt-oss's `(u + 1) g sigmoid(alpha g)`, with `g = min(gate, limit)` and `u = clamp(up, -limit, limit)`.
    Clamped {
        /// The most that gate can be, and the size of up.
        limit: f32,
        /// The sigmoid's steepness.
        alpha: f32,
    },
}

impl Gating {
    /// `up * silu(gate)`.
    pub const SWIGLU: Self = Self::Activated(Activation::Silu);

    pub(super) fn validated(self) -> Result<Self> {
        let is_positive = |value: f32| value.is_normal() && value > 0.0;
        match self {
            Self::Clamped { limit, alpha } if !(is_positive(limit) && is_positive(alpha)) => {
                Err(Error::Invalid(format!(
                    "the clamped activation has a limit of {limit} and an alpha of {alpha}, but both must be \
                     finite and above zero"
                )))
            }
            Self::Activated(_) | Self::Clamped { .. } => Ok(self),
        }
    }
}

/// Three layers, each in any format and with its own bias.
#[derive(Debug, Clone, PartialEq)]
pub struct Expert {
    pub(crate) gate: Weights,
    pub(crate) up: Weights,
    pub(crate) down: Weights,
}

impl Expert {
    /// Gate and up are `[I, H]`, and down is `[H, I]`.
    ///
    /// [`ActivationScaling::Tensor`] becomes [`ActivationScaling::Token`], which is never coarser. Otherwise a token's
    /// result would depend on which other tokens chose its experts.
    pub fn new(mut gate: Weights, mut up: Weights, mut down: Weights) -> Result<Self> {
        Self::sizes([&gate, &up, &down].map(Weights::shape))?;
        for weights in [&mut gate, &mut up, &mut down] {
            if let Some(scaling @ ActivationScaling::Tensor) = weights.inner_mut().activations_mut() {
                *scaling = ActivationScaling::Token;
            }
        }
        Ok(Self { gate, up, down })
    }

    /// `[I, H]`.
    pub fn gate(&self) -> &Weights {
        &self.gate
    }

    /// `[I, H]`.
    pub fn up(&self) -> &Weights {
        &self.up
    }

    /// `[H, I]`. Its bias is added before the expert's weight multiplies.
    pub fn down(&self) -> &Weights {
        &self.down
    }

    /// H.
    pub fn hidden_size(&self) -> usize {
        self.gate.k()
    }

    /// I, the inner width.
    pub fn width(&self) -> usize {
        self.gate.n()
    }

    /// The shapes of gate, up and down, for this H and I.
    pub(crate) fn shapes([hidden, width]: [usize; 2]) -> [[usize; 2]; 3] {
        [[width, hidden], [width, hidden], [hidden, width]]
    }

    /// The H and I that these shapes of gate, up and down agree on.
    pub(crate) fn sizes([gate, up, down]: [[usize; 2]; 3]) -> Result<[usize; 2]> {
        let [width, hidden] = gate;
        for (name, shape, needed) in [("up", up, gate), ("down", down, [hidden, width])] {
            if shape != needed {
                return Err(Error::Invalid(format!(
                    "an expert's gate is {gate:?}, so its {name} must be {needed:?}, but is {shape:?}"
                )));
            }
        }
        Ok([hidden, width])
    }

    /// Checks it against its block's H and I.
    pub(crate) fn check_sizes(&self, id: usize, block: [usize; 2]) -> Result<()> {
        Self::check_in_block(id, [self.hidden_size(), self.width()], block)
    }

    pub(crate) fn check_in_block(id: usize, own: [usize; 2], [hidden, width]: [usize; 2]) -> Result<()> {
        if own == [hidden, width] {
            return Ok(());
        }
        Err(Error::Invalid(format!(
            "expert {id} has a hidden size of {} and an inner width of {}, but its block has {hidden} and {width}",
            own[0], own[1]
        )))
    }
}

/// The expert that every token takes, with a weight of 1 or of `sigmoid(gate x)`.
#[derive(Debug, Clone, PartialEq)]
pub struct SharedExpert {
    pub(crate) expert: Expert,
    pub(crate) gate: Option<Weights>,
}

impl SharedExpert {
    /// With a weight of 1, as in DeepSeek-V3.
    pub fn new(expert: Expert) -> Self {
        Self { expert, gate: None }
    }

    /// With a weight of `sigmoid(gate x)`, as in Qwen2-MoE and Qwen3-Next. `gate` is `[1, H]`.
    pub fn gated(expert: Expert, gate: PlainWeights) -> Result<Self> {
        let needed = [1, expert.hidden_size()];
        if gate.shape() != needed {
            return Err(Error::Invalid(format!(
                "the shared expert's gate has the shape {:?}, but must be {needed:?}",
                gate.shape()
            )));
        }
        Ok(Self { expert, gate: Some(finite_matrix("the shared expert's gate", gate)?) })
    }

    /// Its three layers.
    pub fn expert(&self) -> &Expert {
        &self.expert
    }

    /// The `[1, H]` matrix under the sigmoid, which is always [`Weights::Plain`].
    pub fn gate(&self) -> Option<&Weights> {
        self.gate.as_ref()
    }
}
