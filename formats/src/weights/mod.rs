//! Logical weights: what a layer means, apart from how any file or kernel lays it out.

pub(crate) mod codes;
mod experts;
mod fp8;
mod int;
mod plain;
mod sparse;
mod ternary;

pub use codes::Codes;
pub use experts::Experts;
pub(crate) use experts::check_layer;
pub(crate) use fp8::check_no_nan;
pub use fp8::{ActivationScaling, FP8_BLOCK, Fp8Scales, Fp8Weights};
pub use int::{Groups, IntWeights};
pub use plain::{PlainValues, PlainWeights};
pub use sparse::SparseWeights;
pub use ternary::TernaryWeights;

use crate::Result;
use crate::error::finite_vector;

/// The `[N, K]` weights of a linear layer, with its scales and optional bias.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub enum Weights {
    /// Not quantised.
    Plain(PlainWeights),
    /// Weight-only int4 or int8.
    Int(IntWeights),
    /// BitNet b1.58.
    Ternary(TernaryWeights),
    /// e4m3.
    Fp8(Fp8Weights),
    /// e4m3 with 2:4 sparsity.
    Sparse(SparseWeights),
}

macro_rules! each_format {
    ($weights:expr, $inner:ident => $body:expr) => {
        match $weights {
            Weights::Plain($inner) => $body,
            Weights::Int($inner) => $body,
            Weights::Ternary($inner) => $body,
            Weights::Fp8($inner) => $body,
            Weights::Sparse($inner) => $body,
        }
    };
}

impl Weights {
    /// `[N, K]`.
    pub fn shape(&self) -> [usize; 2] {
        each_format!(self, weights => weights.shape())
    }

    /// Output channels.
    pub fn n(&self) -> usize {
        self.shape()[0]
    }

    /// Input channels.
    pub fn k(&self) -> usize {
        self.shape()[1]
    }

    /// The bias, `[N]`.
    pub fn bias(&self) -> Option<&[f32]> {
        each_format!(self, weights => weights.bias())
    }

    /// Sets the bias, `[N]`.
    pub fn with_bias(self, bias: Vec<f32>) -> Result<Self> {
        each_format!(self, weights => weights.with_bias(bias).map(Self::from))
    }

    /// `plain`, `int4`, `int8`, `ternary`, `fp8` or `sparse-fp8`.
    pub fn format_name(&self) -> &'static str {
        match self {
            Self::Plain(_) => "plain",
            Self::Int(weights) if weights.bits() == 4 => "int4",
            Self::Int(_) => "int8",
            Self::Ternary(_) => "ternary",
            Self::Fp8(_) => "fp8",
            Self::Sparse(_) => "sparse-fp8",
        }
    }

    /// The K real values that a row stands for, without `act_scale`. Panics if there is no such row.
    pub fn dequantize_row(&self, row: usize) -> Vec<f64> {
        each_format!(self, weights => (0..self.k()).map(|column| weights.value(row, column)).collect())
    }
}

macro_rules! formats {
    ($($variant:ident($type:ty)),*) => {$(
        impl From<$type> for Weights {
            fn from(weights: $type) -> Self {
                Self::$variant(weights)
            }
        }

        impl $type {
            /// The bias, `[N]`.
            pub fn bias(&self) -> Option<&[f32]> {
                self.bias.as_deref()
            }

            /// Sets the bias, `[N]`. It is added after every scale.
            pub fn with_bias(mut self, bias: Vec<f32>) -> Result<Self> {
                self.bias = Some(finite_vector("the bias", bias, self.shape()[0])?);
                Ok(self)
            }
        }
    )*};
}
formats!(
    Plain(PlainWeights),
    Int(IntWeights),
    Ternary(TernaryWeights),
    Fp8(Fp8Weights),
    Sparse(SparseWeights)
);
