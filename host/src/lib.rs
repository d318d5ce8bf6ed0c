//! Low-precision linear layers for LLM inference, with GPU kernels written in Rust.
//!
//! ```
//! use lowbit::{Activation, Device, Linear, PlainWeights, Scheme, bf16};
//!
//! let (m, n, k) = (2, 64, 256);
//! let plain = PlainWeights::new([n, k], vec![0.25; n * k])?;
//! let weights = lowbit::quantize(&plain, Scheme::Int4, None)?;
//!
//! let device = Device::best()?;
//! let layer = Linear::new(&device, &weights)?.activation(Activation::Relu);
//! let x = device.upload(&vec![bf16::ONE; m * k], [m, k])?;
//! let y: Vec<bf16> = layer.forward(&x)?.to_vec()?;
//! assert!(y.iter().all(|y| (y.to_f32() - 64.0).abs() <= 0.5));
//! # Ok::<(), lowbit::Error>(())
//! ```
//!
//! Start from [`Device`], and [`Linear`] or [`Moe`]. Engines that own their streams and memory use [`launch`].
//!
//! | Feature | Gives |
//! |---|---|
//! | `cuda` (default) | NVIDIA GPUs from Ampere on. The driver is opened at run time |
//! | `emulator` | A device for tests, which runs the kernels' own source on the CPU |

#[doc(hidden)]
pub mod backend;
mod buffer;
mod device;
mod error;
#[doc(hidden)]
pub mod gpu;
#[doc(hidden)]
pub mod harness;
pub mod launch;
mod linear;
mod moe;
mod quantized;
mod stream;
mod tensor;
#[doc(hidden)]
pub mod tune;

/// The path by which released programs name a choice.
#[doc(hidden)]
pub mod gemm {
    pub use crate::backend::Choice;
}

pub use device::{Device, DeviceKind};
pub use error::{Error, Result};
pub use gpu::RawStream;
pub use linear::{Gated, Input, Linear, StackOrder};
/// Everything that needs no device: each format's weights, the quantisers, and the reference.
pub use lowbit_formats as formats;
pub use lowbit_formats::checkpoint::{Checkpoint, CheckpointError, CheckpointErrorKind, StoredTensor};
pub use lowbit_formats::moe::MoeWeights;
pub use lowbit_formats::op::{Accumulation, Activation};
pub use lowbit_formats::quantize::{Scheme, quantize};
pub use lowbit_formats::{
    ActivationScaling, DType, E4m3, Element, ExpertId, Experts, Float, Half, PlainWeights, Slice, Weights,
    bf16, f16,
};
pub use moe::{Moe, MoeInput};
pub use quantized::Quantized;
pub use stream::{Graph, Stream};
pub use tensor::Tensor;
pub use tune::{TuneError, Tuned, Tuner};
