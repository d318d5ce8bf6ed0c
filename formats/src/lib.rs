//! Number types, logical weights, quantisers, packers, checkpoint readers and references for lowbit.
//! Nothing here needs CUDA.

#[doc(hidden)]
pub mod buffer;
pub mod cases;
pub mod checkpoint;
pub mod cpu;
mod error;
pub mod limits;
mod number;
pub mod op;
#[doc(hidden)]
pub mod pack;
pub mod quantize;
pub mod reference;
mod reshape;
#[doc(hidden)]
pub mod threads;
mod weights;

pub use error::{Error, Result};
pub use half::{bf16, f16};
pub use number::{DType, E4m3, Element, Float, Half};
pub use weights::{
    ActivationScaling, Codes, Experts, FP8_BLOCK, Fp8Scales, Fp8Weights, Groups, IntWeights, PlainValues,
    PlainWeights, SparseWeights, TernaryWeights, Weights,
};
