//! The arithmetic of RMSNorm, which the prologue and the products that apply it themselves share.
//!
//! One pass over a row finds both its sum of squares and its largest `|x * factor|`. The norm then multiplies the whole
//! row by one number, so a quantiser's scale follows from the two.

use super::quantize::{self, Rounding};
use crate::arch;
use crate::params::{Norm, Number, VECTOR};
use crate::tile::number::{Bf16, Half, F16};
use crate::tile::{unroll, zeros};

const ELEMENTS: usize = VECTOR as usize;

/// A vector in f32.
pub type Floats = [f32; ELEMENTS];

/// The factors of the vector at `column`. They never change.
#[inline(always)]
pub unsafe fn factors(norm: &Norm, column: u32) -> Floats {
    let mut factors: Floats = zeros();
    unroll!(for half in 2 => {
        let words = arch::load_global_u32x4(norm.factors + 4 * column as u64 + 16 * half as u64);
        unroll!(for i in 4 => { factors[4 * half + i] = f32::from_bits(words[i]) });
    });
    factors
}

/// A vector's values. The type is decided once, and not for each element.
#[inline(always)]
pub fn widened(number: Number, vector: [u32; 4]) -> Floats {
    let mut values: Floats = zeros();
    if number == Number::Bf16 {
        unroll!(for i in ELEMENTS => { values[i] = Bf16::unpack(vector[i / 2])[i % 2] });
    } else {
        unroll!(for i in ELEMENTS => { values[i] = F16::unpack(vector[i / 2])[i % 2] });
    }
    values
}

/// Each value, times its own factor.
#[inline(always)]
pub fn weighted(mut values: Floats, factors: &Floats) -> Floats {
    unroll!(for i in ELEMENTS => { values[i] *= factors[i] });
    values
}

/// Each value, times one factor.
#[inline(always)]
pub fn times(mut values: Floats, factor: f32) -> Floats {
    unroll!(for i in ELEMENTS => { values[i] *= factor });
    values
}

/// The sum of a vector's squares.
#[inline(always)]
pub fn squares(values: &Floats) -> f32 {
    let mut sum = 0.0;
    unroll!(for i in ELEMENTS => { sum = arch::fma(values[i], values[i], sum) });
    sum
}

/// The bits of the largest magnitude. They order as magnitudes do, and NaN is the largest.
#[inline(always)]
pub fn largest_bits(values: &Floats) -> u32 {
    let mut largest = 0;
    unroll!(for i in ELEMENTS => { largest = largest.max(values[i].to_bits() & 0x7fff_ffff) });
    largest
}

/// What a pass has found in some part of a row.
#[derive(Clone, Copy)]
pub struct Totals {
    /// The sum of x's squares.
    pub squares: f32,
    /// [`largest_bits`] of `x * factor`.
    pub largest: u32,
}

impl Totals {
    pub const NONE: Totals = Totals { squares: 0.0, largest: 0 };

    #[inline(always)]
    pub fn from_words([squares, largest]: [u32; 2]) -> Totals {
        Totals { squares: f32::from_bits(squares), largest }
    }

    #[inline(always)]
    pub fn words(self) -> [u32; 2] {
        [self.squares.to_bits(), self.largest]
    }

    #[inline(always)]
    pub fn join(self, other: Totals) -> Totals {
        Totals { squares: self.squares + other.squares, largest: self.largest.max(other.largest) }
    }

    /// The whole warp's, with the same bits in every lane.
    #[inline(always)]
    pub unsafe fn across_warp(self, lane: u32) -> Totals {
        let largest = arch::warp_max(self.largest);
        let mut squares = self.squares;
        unroll!(for bit in 5 => { squares += f32::from_bits(arch::shuffle(squares.to_bits(), lane ^ (1 << bit))) });
        Totals { squares, largest }
    }
}

/// `rsqrt(mean + epsilon)` from a row's sum of squares, or 0 where that would divide by zero. NaN gives NaN.
#[inline(always)]
pub fn inverse_rms(norm: &Norm, squares: f32) -> f32 {
    let mean = arch::fma(squares, norm.inverse_k, norm.epsilon);
    if mean < f32::MIN_POSITIVE {
        0.0
    } else {
        arch::rsqrt_approx(mean)
    }
}

/// The codes of normalised values. These are not exact to begin with, so a reciprocal serves for the division.
#[inline(always)]
pub fn codes(rounding: Rounding, values: Floats, scale: f32) -> [u32; 2] {
    let factor = if rounding.quantizer.scales_divide() { scale } else { arch::reciprocal_approx(scale) };
    let values = times(values, factor);
    let mut pairs: [u32; 4] = zeros();
    unroll!(for i in 4 => { pairs[i] = rounding.pair(values[2 * i], values[2 * i + 1]) });
    quantize::join_pairs(pairs)
}
