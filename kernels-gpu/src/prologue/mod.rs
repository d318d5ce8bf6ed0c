//! Gets x ready for a product, in one pass: normalises it, gathers its columns, applies their factors, and quantises it.
//!
//! A function here is `unsafe` under one rule: the parameters and the grid are as `PrologueParams` or `NormedParams` says.

pub mod few_rows;
pub mod norm;
pub mod normed_rows;
pub mod quantize;
pub mod read;
pub mod rows;
pub mod staged_gather;

use crate::arch;
use crate::target::Card;

/// Lets the next kernel start, so that a product loads its weights meanwhile.
#[inline(always)]
pub fn allow_next_kernel<C: Card>() {
    if C::TARGET.dependent_launch {
        arch::allow_next_kernel();
    }
}

/// Until this returns, a kernel may read only what never changes. Waiting again costs nothing.
#[inline(always)]
pub fn wait_for_previous_kernel<C: Card>() {
    if C::TARGET.dependent_launch {
        arch::wait_for_previous_kernel();
    }
}
