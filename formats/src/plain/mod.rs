//! Weights that are not quantised.

mod decode;
mod pack;
mod reshape;
mod rows;

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use lowbit_kernels::catalog::formats;

use crate::error::check_length;
use crate::format::{ActivationScaling, Description, Pack, WeightFormat};
use crate::limits::check_shape;
use crate::{DType, Result};

/// Real values in the type in which they were stored.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub enum PlainValues {
    /// Half precision.
    F16(Vec<f16>),
    /// bfloat16.
    Bf16(Vec<bf16>),
    /// Single precision.
    F32(Vec<f32>),
}

macro_rules! from_vectors {
    ($($variant:ident($type:ty)),*) => {$(
        impl From<Vec<$type>> for PlainValues {
            fn from(values: Vec<$type>) -> Self {
                Self::$variant(values)
            }
        }
    )*};
}
from_vectors!(F16(f16), Bf16(bf16), F32(f32));

impl PlainValues {
    /// The element type.
    pub fn dtype(&self) -> DType {
        match self {
            Self::F16(_) => DType::F16,
            Self::Bf16(_) => DType::Bf16,
            Self::F32(_) => DType::F32,
        }
    }

    /// The values' bytes.
    pub fn as_bytes(&self) -> &[u8] {
        match self {
            Self::F16(values) => bytemuck::cast_slice(values),
            Self::Bf16(values) => bytemuck::cast_slice(values),
            Self::F32(values) => bytemuck::cast_slice(values),
        }
    }
}

/// A matrix of real numbers: the input of the quantisers. A GPU also runs those of 16 bits as they are.
#[derive(Debug, Clone, PartialEq)]
pub struct PlainWeights {
    pub(crate) shape: [usize; 2],
    pub(crate) values: PlainValues,
    pub(crate) bias: Option<Vec<f32>>,
}

impl PlainWeights {
    /// Takes a row-major `[N, K]` vector of `f16`, `bf16` or `f32`.
    pub fn new([n, k]: [usize; 2], values: impl Into<PlainValues>) -> Result<Self> {
        check_shape(n, k)?;
        let values = values.into();
        check_length("the weight matrix", values.as_bytes().len() / values.dtype().size(), n * k)?;
        Ok(Self { shape: [n, k], values, bias: None })
    }

    /// `[N, K]`.
    pub fn shape(&self) -> [usize; 2] {
        self.shape
    }

    /// The values, row-major.
    pub fn values(&self) -> &PlainValues {
        &self.values
    }

    /// Copies a row as f32. Panics if there is no such row, or `out` is not K long.
    pub fn read_row(&self, row: usize, out: &mut [f32]) {
        let range = row * self.shape[1]..(row + 1) * self.shape[1];
        match &self.values {
            PlainValues::F16(values) => values[range].convert_to_f32_slice(out),
            PlainValues::Bf16(values) => values[range].convert_to_f32_slice(out),
            PlainValues::F32(values) => out.copy_from_slice(&values[range]),
        }
    }
}

impl WeightFormat for PlainWeights {
    fn describe(&self) -> Description<'_> {
        Description {
            name: "plain",
            format: match self.values {
                PlainValues::F16(_) => formats::PLAIN_F16,
                PlainValues::Bf16(_) => formats::PLAIN_BF16,
                PlainValues::F32(_) => formats::PLAIN,
            },
            takes_f32: true,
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
        match self.values {
            PlainValues::F16(_) | PlainValues::Bf16(_) => Ok(self),
            PlainValues::F32(_) => {
                Err("they are f32 and not quantised. Round them to f16 or bf16, or quantise them first")
            }
        }
    }
}
