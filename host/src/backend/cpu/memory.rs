//! Borrows the memory at a call's addresses.

use std::sync::atomic::Ordering;

use lowbit_formats::buffer::try_concat;
use lowbit_formats::op::Matrix;

use crate::backend::call::RoutingAt;
use crate::backend::operand::Operand;
use crate::buffer::{host_slice, host_word};
use crate::error::Result;

/// The bytes from a matrix's first element to the end of its last.
pub fn span(operand: Operand, shape: [usize; 2]) -> usize {
    (operand.region(shape).span().end - operand.address) as usize
}

/// # Safety
/// The matrix is readable, and nothing writes it, or between its rows, during `'a`.
pub unsafe fn borrow<'a>(operand: Operand, shape: [usize; 2]) -> Result<Matrix<'a>> {
    // SAFETY: the caller's promise.
    let bytes = unsafe { host_slice(operand.address, span(operand, shape)) };
    Ok(Matrix::from_bytes(operand.dtype, bytes, shape, operand.stride)?)
}

/// The rows, with no gaps.
///
/// # Safety
/// The matrix is readable, and nothing writes it meanwhile.
pub unsafe fn copy(operand: Operand, [rows, columns]: [usize; 2]) -> Result<Vec<u8>> {
    let size = operand.dtype.size();
    // SAFETY: the caller's promise.
    let row = |row: usize| unsafe {
        host_slice(operand.address + (row * operand.stride * size) as u64, columns * size)
    };
    Ok(try_concat((0..rows).map(row))?)
}

/// The routing table, forced within the buffers as a kernel forces it. A change sets the status word.
///
/// # Safety
/// The table is readable, and the status word is a layer's.
pub unsafe fn clamped_table(routing: RoutingAt, experts: usize, m: usize) -> Vec<i32> {
    // SAFETY: the caller's promise.
    let table: &[i32] =
        unsafe { host_slice(routing.address, experts + usize::from(routing.capacity.is_none())) };
    let mut floor = 0;
    let clamp = |&value: &i32| match routing.capacity {
        Some(capacity) => value.clamp(0, capacity as i32),
        None => {
            floor = value.clamp(floor, m as i32);
            floor
        }
    };
    let clamped: Vec<i32> = table.iter().map(clamp).collect();
    if clamped != table {
        // SAFETY: the caller's promise.
        unsafe { host_word(routing.status) }.store(1, Ordering::Relaxed);
    }
    clamped
}
