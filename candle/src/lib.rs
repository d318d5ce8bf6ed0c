//! lowbit's low-precision layers as [candle](candle_core) modules: GPTQ, AWQ, FP8, FP4, BitNet and GGUF weights, on
//! candle's own tensors and stream.
//!
//! ```
//! use candle_core::quantized::{GgmlDType, QTensor};
//! use candle_core::{Device, Module, Tensor};
//!
//! let device = Device::cuda_if_available(0)?;
//! let weights = QTensor::quantize(&Tensor::randn(0f32, 0.02, (64, 256), &device)?, GgmlDType::Q4K)?;
//!
//! let layer = lowbit_candle::Linear::from_qtensor(&weights)?; // in place of QMatMul::from_qtensor
//! let y = layer.forward(&Tensor::randn(0f32, 1.0, (2, 5, 256), &device)?)?;
//! assert_eq!(y.dims(), [2, 5, 64]);
//! # Ok::<(), candle_core::Error>(())
//! ```
//!
//! Start from [`Linear`] or [`Moe`]. They are for inference, and pass on no gradient.
//!
//! The feature `cuda` adds candle's CUDA tensors.

mod call;
mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
mod device;
mod ids;
mod linear;
mod moe;
mod rows;
#[cfg(test)]
mod tests;
pub mod weights;

pub use linear::Linear;
pub use lowbit::{self, Activation, Checkpoint, Gated, Scheme};
pub use moe::Moe;

#[cfg(doctest)]
#[doc = include_str!("../../docs/candle.md")]
struct Manual;
