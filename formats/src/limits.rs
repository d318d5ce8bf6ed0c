//! Upper limits. Whatever passes one is refused before anything is allocated.

use crate::{Error, Result};

/// The most tokens in one call.
pub const MAX_M: usize = 1 << 24;
/// The most output channels.
pub const MAX_N: usize = 1 << 24;
/// The most input channels. A ternary layer's i32 sum cannot overflow within it.
pub const MAX_K: usize = 1 << 19;
/// The most weights in one matrix.
pub const MAX_WEIGHTS: u64 = 1 << 36;
/// The most experts in one stack.
pub const MAX_EXPERTS: usize = 1024;

/// Checks the shape `[n, k]` of a weight matrix.
pub fn check_shape(n: usize, k: usize) -> Result<()> {
    check_range("N (output channels)", n as u64, 1, MAX_N as u64)?;
    check_range("K (input channels)", k as u64, 1, MAX_K as u64)?;
    check_range("N x K", n as u64 * k as u64, 1, MAX_WEIGHTS)
}

/// Checks the number of tokens in a call.
pub fn check_tokens(m: usize) -> Result<()> {
    check_range("M (tokens)", m as u64, 0, MAX_M as u64)
}

/// Checks the number of experts that a caller chooses for each token.
pub fn check_top_k(top_k: usize) -> Result<()> {
    check_range("top_k (the experts of each token)", top_k as u64, 1, MAX_EXPERTS as u64)
}

pub(crate) fn check_range(what: &'static str, actual: u64, min: u64, max: u64) -> Result<()> {
    if (min..=max).contains(&actual) { Ok(()) } else { Err(Error::Limit { what, actual, min, max }) }
}
