//! Joins and cuts logical weights without changing a value: fused layers, stacks of experts, and the slices of
//! tensor parallelism.

mod fuse;
mod slice;
mod unit;

pub use slice::Slice;
