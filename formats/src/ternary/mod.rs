//! BitNet b1.58 weights.

mod decode;
mod pack;
pub(crate) mod quantize;
mod reshape;

use lowbit_kernels::catalog::formats;

use crate::error::{check_finite, finite_vector};
use crate::format::{ActivationScaling, Codes, Description, Pack, WeightFormat};
use crate::{Error, Result, buffer};

/// The code of a weight of zero.
const ZERO_CODE: u8 = 2;

/// Weights from -2 to 1 at two bits each, for int8 activations: `W[n, k] = (code - 2) * scale[n]`.
#[derive(Debug, Clone, PartialEq)]
pub struct TernaryWeights {
    pub(crate) codes: Codes,
    pub(crate) scales: Vec<f32>,
    pub(crate) bias: Option<Vec<f32>>,
}

impl TernaryWeights {
    /// With one scale for the whole matrix.
    pub fn per_tensor(codes: Codes, scale: f32) -> Result<Self> {
        let n = codes.shape()[0];
        Self::per_part(codes, &[(n, scale)])
    }

    /// With `[N]` scales.
    pub fn per_channel(codes: Codes, scales: Vec<f32>) -> Result<Self> {
        if codes.bits() != 2 {
            return Err(Error::Invalid(format!(
                "ternary codes have 2 bits, but these have {}",
                codes.bits()
            )));
        }
        let scales = finite_vector("the scale tensor", scales, codes.shape()[0])?;
        Ok(Self { codes, scales, bias: None })
    }

    /// A fused matrix, with the rows and the scale of each part. Parts may differ in size.
    pub fn per_part(codes: Codes, parts: &[(usize, f32)]) -> Result<Self> {
        let (n, total) = (codes.shape()[0], parts.iter().map(|part| part.0 as u128).sum::<u128>());
        if total != n as u128 {
            return Err(Error::Invalid(format!(
                "the parts add up to {total} rows, but N is {n}; give each part's number of rows"
            )));
        }
        check_finite("the parts' scales", parts.iter().map(|part| part.1))?;
        let scales = parts.iter().flat_map(|&(rows, scale)| std::iter::repeat_n(scale, rows));
        Self::per_channel(codes, buffer::try_collect(n, scales)?)
    }

    /// `[N, K]`.
    pub fn shape(&self) -> [usize; 2] {
        self.codes.shape()
    }

    /// Each weight plus 2.
    pub fn codes(&self) -> &Codes {
        &self.codes
    }

    /// `[N]`, however they were given.
    pub fn scales(&self) -> &[f32] {
        &self.scales
    }
}

impl WeightFormat for TernaryWeights {
    fn describe(&self) -> Description<'_> {
        Description {
            name: "ternary",
            format: formats::TERNARY,
            takes_f32: false,
            stacks: false,
            act_scale: None,
            activations: None,
            int8_x: None,
        }
    }

    fn activations_mut(&mut self) -> Option<&mut ActivationScaling> {
        None
    }

    fn packer(&self) -> std::result::Result<&dyn Pack, &'static str> {
        Ok(self)
    }
}
