//! The launch API, for engines: the caller's stream, pointers, row strides and workspace.
//!
//! [`Linear::launch`](crate::Linear::launch) and [`Moe::launch`](crate::Moe::launch) never allocate, copy or wait, so a
//! CUDA graph can capture them.
//!
//! ```
//! use lowbit::launch::Launch;
//! # use lowbit::{Device, Linear, PlainWeights, Scheme, bf16};
//! # let device = Device::cpu();
//! # let weights = lowbit::quantize(&PlainWeights::new([8, 64], vec![0.5; 512])?, Scheme::Int8, None)?;
//! # let (x, y) = (device.upload(&[bf16::ONE; 128], [2, 64])?, device.zeros::<bf16>([2, 8])?);
//! let layer = Linear::new(&device, &weights)?;
//! layer.prepare(2)?;
//! let bytes = layer.workspace_bytes(2)?;
//! let workspace = device.zeros::<u8>([bytes])?;
//!
//! let launch = Launch::new(2, x.operand(), y.operand(), device.stream().raw()).workspace(workspace.address(), bytes);
//! // SAFETY: the tensors have these shapes, and outlive the work, which `to_vec` waits for.
//! unsafe { layer.launch(&launch)? };
//! assert!(y.to_vec()?.iter().all(|y| (y.to_f32() - 32.0).abs() < 0.3));
//! # Ok::<(), lowbit::Error>(())
//! ```

mod checks;
mod lookup;
mod moe;
mod operands;
mod quantizer;

pub(crate) use checks::{check_address, check_apart, check_in_place, check_outputs_apart, check_workspace};
pub use lookup::Lookup;
pub use moe::MoeLaunch;
pub use operands::{Launch, Routing};
pub(crate) use quantizer::quantize_on;
pub use quantizer::{Quantize, quantize};

pub use crate::backend::{ChoicesAt, Operand, ScalesAt, WORKSPACE_ALIGNMENT};
