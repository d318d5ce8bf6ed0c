//! The program's own kernel. `cargo xtask build-example` compiles it with `cuda_builder` into `kernel.ptx`.

#![no_std]
#![feature(register_attr)]
#![register_attr(nvvm_internal)]
#![allow(improper_ctypes_definitions)]

use cuda_std::{bf16, kernel, thread};

/// Writes `relu(x)^2` as bf16, with a thread for each element.
///
/// # Safety
/// `out` has as many elements as `x`.
#[kernel]
pub unsafe fn relu_squared(x: &[f32], out: *mut u16) {
    let at = thread::index_1d() as usize;
    if let Some(&value) = x.get(at) {
        let positive = if value < 0.0 { 0.0 } else { value };
        *out.add(at) = bf16::from_f32(positive * positive).to_bits();
    }
}
