//! W8A8 and W4A8: integer weights whose x is quantised to a byte.

mod pack;
mod reshape;

use lowbit_kernels::catalog::formats;
use lowbit_kernels::layout::Format;

use crate::format::{ActivationScaling, Decode, Description, Int8Scaling, Pack, WeightFormat};
use crate::{Error, IntWeights, Result};

/// What an [`A8Weights`] layer makes of x.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub enum A8Input {
    /// int8. The caller gives x in 16 bits.
    Int8(Int8Scaling),
    /// e4m3, with any scaling but by block. As for FP8 weights, the caller may give x in e4m3.
    E4m3(ActivationScaling),
}

/// int8 or int4 weights for 8-bit activations. The CPU runs them all, and a GPU [the usual forms](crate::Weights::has_gpu_kernel).
///
/// ```
/// use lowbit_formats::{A8Input, A8Weights, Codes, Groups, Int8Scaling, IntWeights, Weights};
/// let integers = IntWeights::new(Codes::from_signed(8, [1, 2], &[100, -3])?, Groups::PerChannel, vec![0.5])?;
/// let weights = A8Weights::new(integers, A8Input::Int8(Int8Scaling::Token))?;
/// assert_eq!(Weights::from(weights).format_name(), "w8a8");
/// # Ok::<(), lowbit_formats::Error>(())
/// ```
#[derive(Debug, Clone, PartialEq)]
pub struct A8Weights {
    /// Without a bias or an `act_scale`.
    pub(crate) integers: IntWeights,
    pub(crate) input: A8Input,
    pub(crate) bias: Option<Vec<f32>>,
}

impl A8Weights {
    /// Takes weights with any groups, zero points and bias, but no `act_scale`.
    pub fn new(mut integers: IntWeights, input: A8Input) -> Result<Self> {
        let input = match input {
            _ if integers.act_scale.is_some() => {
                return Err(Error::Invalid("act_scale is only for weights whose x stays in 16 bits".into()));
            }
            A8Input::E4m3(ActivationScaling::Block) => {
                return Err(Error::Invalid(
                    "integer weights take no block scales for x; scale it by tensor or token".into(),
                ));
            }
            A8Input::E4m3(scaling) => A8Input::E4m3(scaling.validated()?),
            A8Input::Int8(scaling) => A8Input::Int8(scaling.validated()?),
        };
        let bias = integers.bias.take();
        Ok(Self { integers, input, bias })
    }

    /// `[N, K]`.
    pub fn shape(&self) -> [usize; 2] {
        self.integers.shape()
    }

    /// The codes and scales, without the bias.
    pub fn integers(&self) -> &IntWeights {
        &self.integers
    }

    /// What x becomes.
    pub fn input(&self) -> A8Input {
        self.input
    }

    /// The same weights and bias for x that stays in 16 bits, which every GPU runs.
    pub fn into_weight_only(self) -> IntWeights {
        IntWeights { bias: self.bias, ..self.integers }
    }
}

impl WeightFormat for A8Weights {
    fn describe(&self) -> Description<'_> {
        let (name, format) = match (self.integers.bits() == 4, self.input) {
            (false, A8Input::Int8(_)) => ("w8a8", formats::W8A8),
            (false, A8Input::E4m3(_)) => ("w8a8-fp8", Format { name: "W8A8Fp8", ..formats::W4A8 }),
            (true, A8Input::E4m3(_)) => ("w4a8", formats::W4A8),
            (true, A8Input::Int8(_)) => ("w4a8-int8", Format { name: "W4A8Int8", ..formats::W8A8 }),
        };
        let (activations, int8_x) = match self.input {
            A8Input::Int8(scaling) => (None, Some(scaling)),
            A8Input::E4m3(scaling) => (Some(scaling), None),
        };
        Description { name, format, takes_f32: false, stacks: true, act_scale: None, activations, int8_x }
    }

    fn activations_mut(&mut self) -> Option<&mut ActivationScaling> {
        match &mut self.input {
            A8Input::E4m3(scaling) => Some(scaling),
            A8Input::Int8(_) => None,
        }
    }

    fn packer(&self) -> std::result::Result<&dyn Pack, &'static str> {
        self.obstacle().map_or(Ok(self), Err)
    }
}

impl Decode for A8Weights {
    #[inline(always)]
    fn decode_row(&self, row: usize, scratch: &mut [u8], out: &mut [f32]) {
        self.integers.decode_row(row, scratch, out);
    }

    fn scale_after_sum(&self, row: usize) -> f32 {
        self.integers.scale_after_sum(row)
    }
}
