//! MXFP4 weights with e4m3 x. Each weight expands to f16 with its block's scale, and then narrows to e4m3. That is exact unless
//! the scale is under 2^-14 of its row's largest. The sums stay in the tensor cores' accumulator.

use super::W4A8;
use crate::arch::{narrow_f16x2, permute_bytes};
use crate::catalog::formats::MXFP4_A8;
use crate::fp4::Fp4;
use crate::layout::Format;
use crate::method::Method;
use crate::params::{Number, RecordForm};
use crate::tile::expand::{Expand, Words};
use crate::tile::fragment::Seat;
use crate::tile::number::{Half, F16};
use crate::tile::shared::Shared;

type Halves = Fp4<F16, 32>;

/// It brings the largest weight, which expands to 12, to the top of e4m3's range.
const GAIN: f32 = 32.0;
const F16_GAINS: u32 = 0x5000_5000;
const NEGATIVE_ZEROS: u32 = 0x8000_8000;

pub struct Mxfp4A8;

impl Expand for Mxfp4A8 {
    type Sum = f32;
    type Group = u32;
    const FORMAT: Format = MXFP4_A8;
    const METHOD: Method = Method::Native;
    const X: Number = Number::E4m3;

    #[inline(always)]
    unsafe fn group(address: Shared, record: &RecordForm, seat: Seat) -> u32 {
        Halves::group(address, record, seat)
    }

    #[inline(always)]
    fn group_shift(record: &RecordForm) -> u32 {
        Halves::group_shift(record)
    }

    /// A word's four codes of one row, in the order of W4A8's.
    #[inline(always)]
    fn register(bytes: &u32, words: &Words, index: usize) -> u32 {
        let pair = |own: usize| {
            let halves = Halves::register(bytes, words, index / 2 * 4 + 2 * own + index % 2);
            narrow_f16x2(F16::fma(halves, F16_GAINS, NEGATIVE_ZEROS))
        };
        permute_bytes(pair(0), pair(1), 0x5140)
    }

    #[inline(always)]
    unsafe fn wgmma<const R: usize>(sums: &mut [f32; R], a: [u32; 4], b: u64, add: bool) {
        W4A8::wgmma(sums, a, b, add);
    }

    #[inline(always)]
    unsafe fn mma(sums: &mut [f32; 4], a: [u32; 4], b: [u32; 2]) {
        W4A8::mma(sums, a, b);
    }

    #[inline(always)]
    fn settle(sum: f32) -> f32 {
        sum * (1.0 / GAIN)
    }
}
