//! How x is scaled on its way to e4m3.

use crate::{Error, Result};

/// The columns that share a block scale, in both x and the weights.
pub const FP8_BLOCK: usize = 128;

/// How an FP8 layer quantises f16 or bf16 activations. A dynamic scale is `max(absmax, 1e-4) / 448`.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub enum ActivationScaling {
    /// One dynamic scale for all of x.
    Tensor,
    /// A dynamic scale for each token.
    Token,
    /// A dynamic scale for each 128 columns of each token.
    Block,
    /// A scale that was calibrated beforehand: a checkpoint's `input_scale`.
    Static(f32),
    /// As [`Token`](Self::Token), but `absmax` is at most this cap: fbgemm's `activation_scale_ub`. Larger values
    /// of x saturate, so that one outlier cannot round the rest of its token to zero.
    CappedToken(f32),
}

impl ActivationScaling {
    pub(crate) fn validated(self) -> Result<Self> {
        match self {
            Self::Static(scale) if !(scale.is_normal() && scale > 0.0) => Err(Error::Invalid(format!(
                "the input scale is {scale}, but must be finite and above zero, and not subnormal"
            ))),
            Self::CappedToken(cap) if !(cap.is_normal() && cap > 0.0) => Err(Error::Invalid(format!(
                "the cap on x is {cap}, but must be finite and above zero, and not subnormal"
            ))),
            Self::Tensor | Self::Token | Self::Block | Self::Static(_) | Self::CappedToken(_) => Ok(self),
        }
    }
}
