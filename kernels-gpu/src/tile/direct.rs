//! Weights that the tensor cores read straight from shared memory, and add up over all of K.

use core::marker::PhantomData;

use super::expand::FRAGMENTS;
use super::fragment::Seat;
use super::inner_loop::{Burst, InnerLoop};
use super::number::Sum;
use super::shared::{Matrices, Swizzled};
use super::unroll;
use crate::arch;
use crate::layout::{Format, Order, STEP_X_BYTES};
use crate::method::Method;
use crate::params::{Number, RecordForm};

/// Weights that are stored as the tensor cores take them.
pub trait Operand {
    type Sum: Sum;
    const FORMAT: Format;
    const METHOD: Method;
    /// The type of x.
    const X: Number;

    /// The product of 32 bytes of each row, which is added to the sums or replaces them.
    unsafe fn wgmma<const R: usize>(sums: &mut [Self::Sum; R], a: u64, b: u64, add: bool);
}

/// Starts to multiply a step by `2 R` tokens from `first_token`. The caller waits for the result.
#[inline(always)]
pub unsafe fn start<W: Operand, const R: usize>(
    sums: &mut [W::Sum; R],
    burst: Burst,
    first_token: u32,
    add: bool,
) {
    arch::wgmma_fence();
    unroll!(for index in FRAGMENTS => {
        let byte = 32 * index as u32;
        let weights = match W::FORMAT.coding.order {
            Order::Matrices => Matrices::new(burst.codes).operand(byte),
            Order::Rows => Swizzled::<STEP_X_BYTES>::new(burst.codes).operand(0, byte),
            Order::Fragments | Order::SparseRows => return arch::trap(),
        };
        W::wgmma(sums, weights, burst.x.operand(first_token, byte), add || index != 0);
    });
    arch::wgmma_commit();
}

/// It has nothing to do between two steps, so it starts one before the last has ended.
pub struct Direct<W>(PhantomData<W>);

impl<W: Operand> InnerLoop for Direct<W> {
    type Sum = W::Sum;
    const FORMAT: Format = W::FORMAT;
    const METHOD: Method = W::METHOD;
    const X: Number = W::X;
    const ONLY_STARTS: bool = true;

    #[inline(always)]
    fn new(_: Seat) -> Self {
        Direct(PhantomData)
    }

    #[inline(always)]
    unsafe fn multiply<const R: usize>(&mut self, sums: &mut [W::Sum; R], burst: Burst, _: &RecordForm) {
        start::<W, R>(sums, burst, 0, true);
    }
}
