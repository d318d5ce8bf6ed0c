//! The back end for the CPU, where a call's addresses are pointers.

mod layer;
mod lookup;
mod memory;
mod moe;
mod product;
mod quantize;

pub use layer::CpuLayer;
pub use moe::CpuMoe;
pub use quantize::quantize;
