//! Number types, logical weights, quantisers, packers, checkpoint readers and references for lowbit.
//! Nothing here needs CUDA.

// A new format must stop the build wherever it has to be handled.
#![warn(clippy::wildcard_enum_match_arm, clippy::match_wildcard_for_single_variants)]

mod a8;
#[doc(hidden)]
pub mod buffer;
pub mod cases;
// It matches on other crates' open-ended lists of types and errors.
#[allow(clippy::wildcard_enum_match_arm, clippy::match_wildcard_for_single_variants)]
pub mod checkpoint;
pub mod cpu;
mod error;
mod format;
mod fp4;
mod fp8;
mod fp8_a16;
mod int;
mod k_quant;
pub mod limits;
pub mod moe;
mod number;
pub mod op;
#[doc(hidden)]
pub mod pack;
mod plain;
pub mod quantize;
pub mod reference;
mod reshape;
mod saved;
mod sparse;
mod ternary;
#[doc(hidden)]
pub mod threads;
mod weights;

pub use a8::{A8Input, A8Weights};
pub use error::{Error, Result};
pub use format::{ActivationScaling, Codes, FP8_BLOCK, Groups, Int8Scaling};
pub use fp4::{Fp4Scales, Fp4Weights, MXFP4_BLOCK, NVFP4_BLOCK};
pub use fp8::{Fp8Scales, Fp8Weights};
pub use fp8_a16::Fp8A16Weights;
pub use half::{bf16, f16};
pub use int::IntWeights;
pub use k_quant::{K_SPAN, KQuantWeights, KScales};
pub use number::{DType, E4m3, Element, ExpertId, Float, Half};
pub use plain::{PlainValues, PlainWeights};
pub use reshape::Slice;
pub use sparse::SparseWeights;
pub use ternary::TernaryWeights;
pub use weights::{Experts, Weights};
