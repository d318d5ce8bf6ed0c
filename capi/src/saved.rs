//! Weights as bytes and back, without loss.

use lowbit::{MoeWeights, Weights};

use crate::moe_weights::LowbitMoeWeights;
use crate::pointer::{answer_sized, array, borrow, borrow_mut, create, destroy};
use crate::status::LowbitStatus;
use crate::weights::LowbitWeights;

/// Owns some bytes on the host.
pub struct LowbitBytes(Vec<u8>);

/// Where a `LowbitBytes` keeps its bytes, until it is freed.
#[repr(C)]
pub struct LowbitBytesView {
    /// `sizeof(LowbitBytesView)`, which the caller sets.
    pub size: usize,
    /// The caller may write them too.
    pub data: *mut u8,
    /// How many there are.
    pub length: usize,
}

/// Saves a layer's codes, scales, bias and settings. The same weights always give the same bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lowbit_weights_to_bytes(
    weights: *const LowbitWeights,
    out: *mut *mut LowbitBytes,
) -> LowbitStatus {
    // SAFETY: the crate's rule.
    unsafe { create(out, || Ok(LowbitBytes(borrow("weights", weights)?.0.to_bytes()?))) }
}

/// Reads what `lowbit_weights_to_bytes` gave.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lowbit_weights_from_bytes(
    data: *const u8,
    length: usize,
    out: *mut *mut LowbitWeights,
) -> LowbitStatus {
    // SAFETY: the crate's rule.
    unsafe { create(out, || Ok(LowbitWeights(Weights::from_bytes(array("data", data, length)?)?))) }
}

/// Saves a block, or a part of one, with its routing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lowbit_moe_weights_to_bytes(
    weights: *const LowbitMoeWeights,
    out: *mut *mut LowbitBytes,
) -> LowbitStatus {
    // SAFETY: the crate's rule.
    unsafe { create(out, || Ok(LowbitBytes(borrow("weights", weights)?.block().to_bytes()?))) }
}

/// Reads what `lowbit_moe_weights_to_bytes` gave.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lowbit_moe_weights_from_bytes(
    data: *const u8,
    length: usize,
    out: *mut *mut LowbitMoeWeights,
) -> LowbitStatus {
    // SAFETY: the crate's rule.
    unsafe {
        create(out, || Ok(LowbitMoeWeights::in_memory(MoeWeights::from_bytes(array("data", data, length)?)?)))
    }
}

/// Gives where the bytes are. No other call may be using the handle.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lowbit_bytes_view(
    bytes: *mut LowbitBytes,
    out: *mut LowbitBytesView,
) -> LowbitStatus {
    // SAFETY: the crate's rule.
    unsafe {
        answer_sized(out, |size| {
            let bytes = &mut borrow_mut("bytes", bytes)?.0;
            Ok(LowbitBytesView { size, data: bytes.as_mut_ptr(), length: bytes.len() })
        })
    }
}

/// Frees the bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lowbit_bytes_free(bytes: *mut LowbitBytes) {
    // SAFETY: the crate's rule.
    unsafe { destroy(bytes) }
}
