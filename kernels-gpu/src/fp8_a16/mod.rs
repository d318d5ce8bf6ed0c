//! e4m3 weights with 16-bit x. No card needs an FP8 instruction for them.
//!
//! With its exponent and mantissa at the low end of a wider type's, a code reads as its value times a power of two, even
//! if it is subnormal. The three ways to apply a scale are those of [`crate::weight_only`].

use core::marker::PhantomData;

use crate::arch::{and_or, high_twice, low_twice};
use crate::catalog::formats::FP8_A16;
use crate::layout::Format;
use crate::method::Method;
use crate::params::{Number, RecordForm};
use crate::tile::expand::{half_products, Expand, Words};
use crate::tile::fragment::Seat;
use crate::tile::number::{Half, F16};
use crate::tile::shared::Shared;
use crate::weight_only::load_floats;

/// Added to a product, they are negative zeros, which keep it as it is.
const SIGNS: u32 = 0x8000_8000;
const BF16_TWO_TO_120: u32 = 0x7b80_7b80;

/// How many times too small [`unscaled`] is.
#[inline(always)]
const fn unit<T: Half>() -> f32 {
    (1u128 << if T::IS_BF16 { 120 } else { 8 }) as f32
}

/// Register `index` of a step. A word has the low bytes of its halves for one register, and the high ones for the next.
#[inline(always)]
fn unscaled<T: Half>(words: &Words, index: usize) -> u32 {
    let word = words[index / 2];
    let lowest_bit = if T::IS_BF16 { 4 } else { 7 };
    let (magnitudes, signs) =
        if index % 2 == 0 { (word << lowest_bit, word << 8) } else { (word >> (8 - lowest_bit), word) };
    and_or(magnitudes, 0x007f_007f << lowest_bit, signs & SIGNS)
}

/// The codes' values, with no scale.
pub struct Widened<T>(PhantomData<T>);

impl<T: Half> Expand for Widened<T> {
    half_products!(FP8_A16, Summed);
    type Group = ();
    const SHORT_GROUPS: bool = false;
    const UNITS: [f32; 2] = [if T::IS_BF16 { 1.0 } else { unit::<T>() }; 2];

    #[inline(always)]
    unsafe fn group(_: Shared, _: &RecordForm, _: Seat) {}

    #[inline(always)]
    fn register(_: &(), words: &Words, index: usize) -> u32 {
        let pair = unscaled::<T>(words, index);
        // In bf16 they are so small that their products with x would underflow.
        if T::IS_BF16 {
            T::fma(pair, BF16_TWO_TO_120, SIGNS)
        } else {
            pair
        }
    }
}

/// Scales pairs of weights in x's type. A scale is under 128, so it stays finite in units.
pub struct Scaled<T>(PhantomData<T>);

impl<T: Half> Expand for Scaled<T> {
    half_products!(FP8_A16, Native);
    /// The scales of the thread's two rows.
    type Group = u32;
    const SHORT_GROUPS: bool = false;

    #[inline(always)]
    unsafe fn group(address: Shared, _: &RecordForm, seat: Seat) -> u32 {
        let [first, second] = load_floats(address, 2, seat);
        T::pack(first * unit::<T>(), second * unit::<T>())
    }

    #[inline(always)]
    fn register(scales: &u32, words: &Words, index: usize) -> u32 {
        let scale = if index % 2 == 0 { low_twice(*scales) } else { high_twice(*scales) };
        T::fma(unscaled::<T>(words, index), scale, SIGNS)
    }
}

/// Scales each weight in f32, so that it is rounded to x's type only once.
pub struct Rounded<T>(PhantomData<T>);

impl<T: Half> Expand for Rounded<T> {
    half_products!(FP8_A16, Precise);
    type Group = [f32; 2];
    const SHORT_GROUPS: bool = false;

    #[inline(always)]
    unsafe fn group(address: Shared, record: &RecordForm, seat: Seat) -> [f32; 2] {
        let [first, second] = load_floats(address, record.float_bytes, seat);
        [first * unit::<F16>(), second * unit::<F16>()]
    }

    #[inline(always)]
    fn register(scales: &[f32; 2], words: &Words, index: usize) -> u32 {
        let [low, high] = F16::unpack(unscaled::<F16>(words, index));
        T::pack(low * scales[index % 2], high * scales[index % 2])
    }
}
