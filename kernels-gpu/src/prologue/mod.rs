//! Gets x ready for a product, in one pass: gathers its columns, applies their factors, and quantises it.
//!
//! A function here is `unsafe` under one rule: the parameters and the grid are as `PrologueParams` says.

pub mod quantize;
mod read;
pub mod rows;

use crate::arch;
use crate::target::Card;

/// Lets the next kernel start, so that a product loads its weights meanwhile, and waits for the previous one.
/// `meanwhile` runs between the two, where it delays neither, so it may read only what never changes.
#[inline(always)]
pub fn yield_then_wait<C: Card, T>(meanwhile: impl FnOnce() -> T) -> T {
    if C::TARGET.dependent_launch {
        arch::allow_next_kernel();
    }
    let result = meanwhile();
    if C::TARGET.dependent_launch {
        arch::wait_for_previous_kernel();
    }
    result
}
