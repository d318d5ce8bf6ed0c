//! Where the scales of quantised activations come from, in a form that can be matched in full.

use lowbit_formats::{ActivationScaling, FP8_BLOCK};

use super::operand::ScalesAt;
use crate::error::{Error, Result, ensure};

/// An [`ActivationScaling`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum XScaling {
    Tensor,
    /// A token's largest magnitude counts as at most `cap`.
    Token {
        cap: f32,
    },
    Block,
    Fixed(f32),
}

impl XScaling {
    /// int8's only scaling, and the only one with which a product can quantise x itself.
    pub const BY_TOKEN: Self = Self::Token { cap: f32::INFINITY };

    /// For a quantiser. `None` is int8's.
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

    /// For scales that exist already, where a static scale or a cap is not used and so is not checked.
    pub fn layout_of(scaling: ActivationScaling) -> Result<Self> {
        Ok(match scaling {
            ActivationScaling::Tensor => Self::Tensor,
            ActivationScaling::Token => Self::BY_TOKEN,
            ActivationScaling::CappedToken(cap) => Self::Token { cap },
            ActivationScaling::Block => Self::Block,
            ActivationScaling::Static(scale) => Self::Fixed(scale),
            other => return Err(Error::Unsupported(format!("no quantiser scales x as {other:?}"))),
        })
    }

    /// Its scales, once they lie at this address.
    pub fn at(self, address: u64) -> ScalesAt {
        match self {
            Self::Tensor | Self::Fixed(_) => ScalesAt::Tensor(address),
            Self::Token { .. } => ScalesAt::Token(address),
            Self::Block => ScalesAt::Block(address),
        }
    }

    /// The shape of the scales for x of this shape.
    pub fn shape(self, [m, k]: [usize; 2]) -> Vec<usize> {
        match self {
            Self::Tensor | Self::Fixed(_) => vec![1],
            Self::Token { .. } => vec![m],
            Self::Block => vec![m, k.div_ceil(FP8_BLOCK)],
        }
    }
}
