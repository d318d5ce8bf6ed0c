//! lowbit's GPU kernels, and the layouts and parameters that they share with the host.
//!
//! The same source builds for the GPU, with Rust 1.63, and for the emulator. It is an internal part of
//! `lowbit`, with no stable interface of its own.

#![no_std]
#![cfg_attr(target_os = "cuda", feature(asm_experimental_arch))]
#![cfg_attr(all(target_os = "cuda", feature = "nvptx"), feature(abi_ptx, stdarch_nvptx))]
#![cfg_attr(
    all(target_os = "cuda", not(feature = "nvptx")),
    feature(register_attr, asm_const),
    register_attr(nvvm_internal)
)]
#![cfg_attr(target_os = "cuda", allow(improper_ctypes_definitions, named_asm_labels))]
// Each GPU build selects one family of kernels, and leaves the others unused.
#![cfg_attr(target_os = "cuda", allow(dead_code))]

pub mod bitnet;
pub mod catalog;
pub mod conformance;
pub mod layout;
mod method;
pub mod params;
pub mod read_limit;
pub mod target;

#[cfg(any(target_os = "cuda", feature = "emulator"))]
mod a8;
#[cfg(any(target_os = "cuda", feature = "emulator"))]
mod arch;
#[cfg(any(target_os = "cuda", feature = "emulator"))]
mod decode;
#[cfg(any(target_os = "cuda", feature = "emulator"))]
mod fp4;
#[cfg(any(target_os = "cuda", feature = "emulator"))]
mod fp8;
#[cfg(any(target_os = "cuda", feature = "emulator"))]
mod fp8_a16;
#[cfg(any(target_os = "cuda", feature = "emulator"))]
mod k_quant;
#[cfg(any(target_os = "cuda", feature = "emulator"))]
mod lookup;
#[cfg(any(target_os = "cuda", feature = "emulator"))]
mod mma;
#[cfg(any(target_os = "cuda", feature = "emulator"))]
mod moe;
#[cfg(any(target_os = "cuda", feature = "emulator"))]
mod plain;
#[cfg(any(target_os = "cuda", feature = "emulator"))]
mod prologue;
#[cfg(any(target_os = "cuda", feature = "emulator"))]
mod sparse;
#[cfg(any(target_os = "cuda", feature = "emulator"))]
mod swapped;
#[cfg(any(target_os = "cuda", feature = "emulator"))]
mod ternary;
#[cfg(any(target_os = "cuda", feature = "emulator"))]
mod tile;
#[cfg(any(target_os = "cuda", feature = "emulator"))]
mod weight_only;

#[cfg(all(not(target_os = "cuda"), feature = "emulator"))]
pub use catalog::entry;
