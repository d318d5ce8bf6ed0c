//! Where the scales of quantised activations come from, in a form that can be matched in full.

use lowbit_formats::{ActivationScaling, FP8_BLOCK, Int8Scaling};

use super::operand::ScalesAt;
use crate::error::{Error, Result, ensure};

/// An [`ActivationScaling`] or an [`Int8Scaling`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum XScaling {
    Tensor,
    /// A token's largest magnitude counts as at most `cap`.
    Token {
        cap: f32,
    },
    Block,
    /// Only W8A8's has a zero point.
    Fixed {
        scale: f32,
        zero_point: i8,
    },
}

impl XScaling {
    /// Ternary's only scaling, and the only one with which a product can quantise x itself.
    pub const BY_TOKEN: Self = Self::Token { cap: f32::INFINITY };

    /// For a quantiser. `None` is ternary's.
    pub fn of(scaling: Option<ActivationScaling>) -> Result<Self> {
        let Some(scaling) = scaling else { return Ok(Self::BY_TOKEN) };
        let check = |what: &str, value: f32| {
            ensure!(
                value.is_normal() && value > 0.0,
                "{what} is {value}, but must be finite and above zero, and not subnormal"
            );
            Ok(())
        };
        if let ActivationScaling::Static(scale) = scaling {
            check("x's static scale", scale)?;
        }
        if let ActivationScaling::CappedToken(cap) = scaling {
            check("the cap on x's largest magnitude", cap)?;
        }
        Self::layout_of(scaling)
    }

    pub fn of_int8(scaling: Int8Scaling) -> Result<Self> {
        match scaling {
            Int8Scaling::Token => Ok(Self::BY_TOKEN),
            Int8Scaling::Static { scale, zero_point } => Ok(Self::Fixed { scale, zero_point }),
            other => Err(Error::Unsupported(format!("no GPU kernel scales x as {other:?}"))),
        }
    }

    /// For scales that exist already, where a static scale or a cap is not used and so is not checked.
    pub fn layout_of(scaling: ActivationScaling) -> Result<Self> {
        Ok(match scaling {
            ActivationScaling::Tensor => Self::Tensor,
            ActivationScaling::Token => Self::BY_TOKEN,
            ActivationScaling::CappedToken(cap) => Self::Token { cap },
            ActivationScaling::Block => Self::Block,
            ActivationScaling::Static(scale) => Self::Fixed { scale, zero_point: 0 },
            other => return Err(Error::Unsupported(format!("no quantiser scales x as {other:?}"))),
        })
    }

    /// Its scales, once they lie at this address.
    pub fn at(self, address: u64) -> ScalesAt {
        match self {
            Self::Tensor | Self::Fixed { .. } => ScalesAt::Tensor(address),
            Self::Token { .. } => ScalesAt::Token(address),
            Self::Block => ScalesAt::Block(address),
        }
    }

    /// The shape of the scales for x of this shape.
    pub fn shape(self, [m, k]: [usize; 2]) -> Vec<usize> {
        match self {
            Self::Tensor | Self::Fixed { .. } => vec![1],
            Self::Token { .. } => vec![m],
            Self::Block => vec![m, k.div_ceil(FP8_BLOCK)],
        }
    }
}
