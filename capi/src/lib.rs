//! lowbit as a C library. `include/lowbit.h` is generated from this crate, and has the rules that every call shares.
//!
//! The crate's one safety rule is the header's: each pointer is null, or is valid for what its description says.

#![allow(clippy::missing_safety_doc)]

mod bitnet;
mod block_output;
mod checkpoint;
mod device;
#[cfg(test)]
mod fp4_tests;
#[cfg(target_pointer_width = "64")]
mod frozen;
mod invariant;
mod layer;
mod lookup;
mod moe;
#[cfg(test)]
mod moe_tests;
mod moe_weights;
mod operand;
mod pointer;
mod read_limit;
mod reshape;
mod saved;
mod slices;
mod status;
#[cfg(test)]
mod tests;
mod weights;
mod x_type;
