//! The operations that there are cases of.

use std::fmt;
use std::str::FromStr;

use lowbit_kernels::layout::{Format, Input, Quantizer};

use crate::{Error, Result};

/// An operation, as the command line names it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Op {
    /// Weight-only int4.
    Int4,
    /// Weight-only int8.
    Int8,
    /// BitNet b1.58.
    Ternary,
    /// The FP8 GEMM.
    Fp8,
    /// The FP8 GEMM with SwiGLU.
    Swiglu,
    /// The 2:4 sparse FP8 GEMM.
    Sparse,
    /// Weight-only MXFP4.
    Mxfp4,
    /// Weight-only NVFP4.
    Nvfp4,
    /// GGUF's Q4_K.
    Q4K,
    /// GGUF's Q5_K.
    Q5K,
    /// GGUF's Q6_K.
    Q6K,
    /// e4m3 weights with 16-bit x.
    Fp8A16,
    /// int8 weights with int8 x.
    W8a8,
    /// int4 weights with e4m3 x.
    W4a8,
    /// f16 or bf16 weights.
    Plain,
}

impl Op {
    /// Every operation.
    pub const ALL: &[Self] = &[
        Self::Int4,
        Self::Int8,
        Self::Ternary,
        Self::Fp8,
        Self::Swiglu,
        Self::Sparse,
        Self::Mxfp4,
        Self::Nvfp4,
        Self::Q4K,
        Self::Q5K,
        Self::Q6K,
        Self::Fp8A16,
        Self::W8a8,
        Self::W4a8,
        Self::Plain,
    ];

    /// The name on the command line.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Int4 => "int4",
            Self::Int8 => "int8",
            Self::Ternary => "ternary",
            Self::Fp8 => "fp8",
            Self::Swiglu => "swiglu",
            Self::Sparse => "sparse",
            Self::Mxfp4 => "mxfp4",
            Self::Nvfp4 => "nvfp4",
            Self::Q4K => "q4_k",
            Self::Q5K => "q5_k",
            Self::Q6K => "q6_k",
            Self::Fp8A16 => "fp8-a16",
            Self::W8a8 => "w8a8",
            Self::W4a8 => "w4a8",
            Self::Plain => "plain",
        }
    }

    /// An operation whose cases have tokens that suit a format.
    #[doc(hidden)]
    pub const fn taking(format: Format) -> Self {
        match format.x {
            Input::Half => Self::Int8,
            Input::Quantized(Quantizer::Int8) => Self::Ternary,
            Input::Quantized(Quantizer::E4m3) => Self::Fp8,
            Input::Quantized(Quantizer::AffineInt8) => Self::W8a8,
        }
    }

    /// Whether x becomes e4m3.
    #[doc(hidden)]
    pub const fn needs_fp8(self) -> bool {
        matches!(self.recipe().family, Family::Fp8 { .. } | Family::W4a8)
    }

    /// All that the making of a case asks of its operation, besides the weights.
    pub(super) const fn recipe(self) -> Recipe {
        let (family, gates) = match self {
            Self::Int4 => (Family::WeightOnly { group_size: Some(128), zero_points: true }, Gates::Sometimes),
            Self::Int8 => (Family::WeightOnly { group_size: None, zero_points: false }, Gates::Sometimes),
            Self::Ternary => (Family::Ternary, Gates::Sometimes),
            Self::Fp8 => (Family::Fp8 { dense: true, gemm: true }, Gates::Never),
            Self::Swiglu => (Family::Fp8 { dense: true, gemm: false }, Gates::Always),
            Self::Sparse => (Family::Fp8 { dense: false, gemm: false }, Gates::Sometimes),
            Self::Mxfp4 | Self::Nvfp4 | Self::Q4K | Self::Q5K | Self::Q6K => {
                (Family::OwnBlocks, Gates::Sometimes)
            }
            Self::Fp8A16 => (Family::Fp8A16, Gates::Sometimes),
            Self::W8a8 => (Family::W8a8, Gates::Sometimes),
            Self::W4a8 => (Family::W4a8, Gates::Sometimes),
            Self::Plain => (Family::Plain, Gates::Sometimes),
        };
        Recipe { family, gates }
    }
}

pub(super) struct Recipe {
    pub family: Family,
    pub gates: Gates,
}

/// Which of a [`Spec`]'s fields concern an operation.
#[derive(Clone, Copy)]
pub(super) enum Family {
    /// With the groups of its ordinary form.
    WeightOnly {
        group_size: Option<usize>,
        zero_points: bool,
    },
    /// 16-bit x, and no choice of groups or scales.
    OwnBlocks,
    Fp8A16,
    W8a8,
    W4a8,
    Plain,
    Ternary,
    /// Dense weights vary over block scales and an e4m3 y, and the GEMM over alpha and c.
    Fp8 {
        dense: bool,
        gemm: bool,
    },
}

/// Which of an operation's cases are gated.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Gates {
    Never,
    Sometimes,
    Always,
}

impl fmt::Display for Op {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Op {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        crate::error::find_named("operation", name, Self::ALL)
    }
}
