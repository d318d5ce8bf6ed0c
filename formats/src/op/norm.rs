//! The norm that a layer may apply to x.

use super::Matrix;
use crate::error::{check_finite, check_length};
use crate::{DType, Error, Result, buffer};

/// RMSNorm. Before anything else touches x, `x[m, k]` becomes `x[m, k] * rsqrt(mean(x[m, :]^2) + epsilon) * w[k]`, in
/// f32. A row of zeros stays zeros, even with no epsilon.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct RmsNorm {
    /// `w`, with any 1 added already.
    pub(crate) gains: Vec<f32>,
    pub(crate) epsilon: f32,
}

const WEIGHT: &str = "the norm's weight";

impl RmsNorm {
    /// # Errors
    /// The weight and epsilon must be finite, and epsilon must not be negative.
    pub fn new(weight: &[f32], epsilon: f32) -> Result<Self> {
        check_finite(WEIGHT, weight.iter().copied())?;
        if !(epsilon.is_finite() && epsilon >= 0.0) {
            return Err(Error::Invalid(format!(
                "the norm's epsilon is {epsilon}, but must be finite and not negative"
            )));
        }
        Ok(Self { gains: buffer::try_copied(weight)?, epsilon })
    }

    /// Gemma's form, in which `w` is `1 + weight`, added in f32.
    pub fn one_plus(weight: &[f32], epsilon: f32) -> Result<Self> {
        let mut norm = Self::new(weight, epsilon)?;
        norm.gains.iter_mut().for_each(|gain| *gain += 1.0);
        Ok(norm)
    }

    /// `w`, with any 1 added already.
    pub fn gains(&self) -> &[f32] {
        &self.gains
    }

    /// What is added to the mean of the squares.
    pub fn epsilon(&self) -> f32 {
        self.epsilon
    }

    /// Refuses a layer of `k` input channels unless the weight has as many.
    #[doc(hidden)]
    pub fn check_width(&self, k: usize) -> Result<()> {
        check_length(WEIGHT, self.gains.len(), k)
    }

    /// Refuses x that is quantised already.
    #[doc(hidden)]
    pub fn check_type(x: DType) -> Result<()> {
        match x {
            DType::F16 | DType::Bf16 | DType::F32 => Ok(()),
            DType::E4m3 | DType::I8 | DType::U8 | DType::I32 | DType::U32 | DType::I64 => {
                Err(Error::Invalid(format!(
                    "x is {x}, which is quantised already, but this layer has a norm that must come first; give it \
                 f16 or bf16"
                )))
            }
        }
    }

    /// Checks that it can be applied to x.
    pub(crate) fn validate(&self, x: Matrix) -> Result<()> {
        Self::check_type(x.dtype())?;
        self.check_width(x.shape()[1])
    }
}
