//! Two-bit weights with int8 x, and an exact sum.

use crate::arch;
use crate::catalog::formats::TERNARY;
use crate::layout::Format;
use crate::method::Method;
use crate::params::{Number, RecordForm};
use crate::tile::expand::{Expand, Words};
use crate::tile::fragment::Seat;
use crate::tile::shared::Shared;

/// Moves each code to the top of its byte, where it is a signed int8 with 64 times its value.
pub struct Ternary;

impl Expand for Ternary {
    type Sum = i32;
    type Group = ();
    const FORMAT: Format = TERNARY;
    const METHOD: Method = Method::Native;
    const X: Number = Number::Int8;

    #[inline(always)]
    unsafe fn group(_: Shared, _: &RecordForm, _: Seat) {}

    #[inline(always)]
    fn register(_: &(), words: &Words, index: usize) -> u32 {
        (words[index / 4] << (6 - 2 * (index % 4))) & 0xc0c0_c0c0
    }

    #[inline(always)]
    unsafe fn wgmma<const R: usize>(sums: &mut [i32; R], a: [u32; 4], b: u64, add: bool) {
        arch::wgmma_i8(sums, a, b, add);
    }

    #[inline(always)]
    unsafe fn mma(sums: &mut [i32; 4], a: [u32; 4], b: [u32; 2]) {
        arch::mma_i8(sums, a, b);
    }

    #[inline(always)]
    fn settle(sum: i32) -> i32 {
        sum >> 6
    }
}

/// The same with the sign extended, for sums over any K. It takes twice the instructions.
pub struct LongTernary;

impl Expand for LongTernary {
    type Sum = i32;
    type Group = ();
    const FORMAT: Format = TERNARY;
    const METHOD: Method = Method::Precise;
    const X: Number = Number::Int8;

    #[inline(always)]
    unsafe fn group(_: Shared, _: &RecordForm, _: Seat) {}

    #[inline(always)]
    fn register(_: &(), words: &Words, index: usize) -> u32 {
        let codes = (words[index / 4] >> (2 * (index % 4))) & 0x0303_0303;
        codes + (codes & 0x0202_0202) * 0x7e
    }

    #[inline(always)]
    unsafe fn wgmma<const R: usize>(sums: &mut [i32; R], a: [u32; 4], b: u64, add: bool) {
        Ternary::wgmma(sums, a, b, add);
    }

    #[inline(always)]
    unsafe fn mma(sums: &mut [i32; 4], a: [u32; 4], b: [u32; 2]) {
        Ternary::mma(sums, a, b);
    }
}
