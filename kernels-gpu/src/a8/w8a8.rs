//! int8 weights with int8 x, and an exact sum.

use crate::arch;
use crate::catalog::formats;
use crate::layout::Format;
use crate::method::Method;
use crate::params::{Number, RecordForm};
use crate::tile::direct::Operand;
use crate::tile::expand::{Expand, Words};
use crate::tile::fragment::Seat;
use crate::tile::shared::Shared;

/// The tensor cores take the stored bytes as they are.
pub struct W8A8;

impl Expand for W8A8 {
    type Sum = i32;
    type Group = ();
    const FORMAT: Format = formats::W8A8;
    const METHOD: Method = Method::Native;
    const X: Number = Number::Int8;

    #[inline(always)]
    unsafe fn group(_: Shared, _: &RecordForm, _: Seat) {}

    #[inline(always)]
    fn register(_: &(), words: &Words, index: usize) -> u32 {
        words[index]
    }

    #[inline(always)]
    unsafe fn wgmma<const R: usize>(sums: &mut [i32; R], a: [u32; 4], b: u64, add: bool) {
        arch::wgmma_i8(sums, a, b, add);
    }

    #[inline(always)]
    unsafe fn mma(sums: &mut [i32; 4], a: [u32; 4], b: [u32; 2]) {
        arch::mma_i8(sums, a, b);
    }
}

impl Operand for W8A8 {
    type Sum = i32;
    const FORMAT: Format = formats::W8A8;
    const METHOD: Method = Method::Native;
    const X: Number = Number::Int8;

    #[inline(always)]
    unsafe fn wgmma<const R: usize>(sums: &mut [i32; R], a: u64, b: u64, add: bool) {
        arch::wgmma_i8_shared(sums, a, b, add);
    }
}
