//! One interface to a real card and an emulated one, so that the same planning and launch code drives both.

mod card;
#[cfg(cuda)]
mod cuda;
#[cfg(feature = "emulator")]
mod emulated;
mod handle;
mod memory;
mod queue;
mod stream;
mod timing;

pub use card::{CardFacts, Kernel, L2Promotion, LaunchConfig, RawStream, Swizzle, TensorMapSpec};
pub use handle::Gpu;
pub use memory::Allocation;
pub use queue::{Grid, Queue};
pub use stream::{Event, GpuGraph, GpuStream};
pub use timing::{Timer, Timing};
