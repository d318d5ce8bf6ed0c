//! The back end for the CPU, where a call's addresses are pointers.

mod layer;
mod memory;
mod product;
mod quantize;

pub use layer::CpuLayer;
pub use quantize::quantize;
