//! The arithmetic of quantising x, which the prologue and the products that do it themselves share.

use crate::arch;
use crate::fp8::convert;
use crate::layout::Quantizer;
use crate::params::{Number, PrologueParams};
use crate::target::Target;
use crate::tile::number::unpack;
use crate::tile::{unroll, zeros};

/// The scale for a largest magnitude. NaN gives NaN.
#[inline(always)]
pub fn scale(quantizer: Quantizer, largest: f32) -> f32 {
    let at_least = |floor: f32| if largest < floor { floor } else { largest };
    match quantizer {
        Quantizer::Int8 => 127.0 / at_least(1e-5),
        Quantizer::E4m3 => at_least(1e-4) / 448.0,
        Quantizer::AffineInt8 => at_least(127.5 * f32::MIN_POSITIVE) / 127.5,
    }
}

/// What a token's sums are multiplied by.
#[inline(always)]
pub fn sum_factor(quantizer: Quantizer, scale: f32) -> f32 {
    if quantizer.scales_divide() {
        arch::reciprocal_approx(scale)
    } else {
        scale
    }
}

/// A quantiser, and the code of zero where it has a choice of that.
#[derive(Clone, Copy)]
pub struct Rounding {
    pub quantizer: Quantizer,
    pub zero_point: f32,
    /// Whose instructions it may use.
    pub target: Target,
}

impl Rounding {
    #[inline(always)]
    pub fn symmetric(target: Target, quantizer: Quantizer) -> Self {
        Self { quantizer, zero_point: 0.0, target }
    }

    /// The codes of two values that are scaled already, in the low 16 bits.
    #[inline(always)]
    pub fn pair(self, low: f32, high: f32) -> u32 {
        let bytes = |low: f32, high: f32| {
            arch::permute_bytes(arch::round_to_i8(low) as u32, arch::round_to_i8(high) as u32, 0x40)
        };
        match self.quantizer {
            Quantizer::Int8 => bytes(low, high),
            Quantizer::AffineInt8 => bytes(low + self.zero_point, high + self.zero_point),
            Quantizer::E4m3 => convert::pack(self.target, low, high),
        }
    }
}

/// Past this, or its reciprocal, a scale's remainders may not be normal numbers.
const LARGE: f32 = (1u128 << 64) as f32;

/// Divides many values by one positive scale. Each `/` would branch, so that none could start before the last had ended.
#[derive(Clone, Copy)]
pub struct Divisor {
    /// A power of two that keeps the reciprocal and the remainders normal.
    factor: f32,
    scale: f32,
    reciprocal: f32,
}

impl Divisor {
    #[inline(always)]
    pub fn new(scale: f32) -> Self {
        let factor = if scale > LARGE { 1.0 / LARGE } else { 1.0 };
        let factor = if scale < 1.0 / LARGE { LARGE } else { factor };
        Self { factor, scale: scale * factor, reciprocal: 1.0 / (scale * factor) }
    }

    /// The bits of `value / scale`, wherever that is within e4m3's range: one correction rounds a product with the
    /// reciprocal correctly (Brisebarre, Muller and Raina, 2004).
    #[inline(always)]
    pub fn quotient(self, value: f32) -> f32 {
        let value = value * self.factor;
        let [estimate, corrected] = self.estimate_and_correction(value);
        // An infinity leaves no remainder.
        if corrected.is_nan() {
            estimate
        } else {
            corrected
        }
    }

    #[inline(always)]
    fn estimate_and_correction(self, value: f32) -> [f32; 2] {
        let estimate = value * self.reciprocal;
        [estimate, arch::fma(-arch::fma(estimate, self.scale, -value), self.reciprocal, estimate)]
    }
}

/// Whether [`bounded_codes`] serves the values whose largest magnitude gave this scale. An infinity or a NaN among them says no.
#[inline(always)]
pub fn is_ordinary(scale: f32) -> bool {
    (1.0 / LARGE..=LARGE).contains(&scale)
}

/// [`codes`] of bf16 with no zero point, in half as many instructions, where the values' own scale [`is_ordinary`].
#[inline(always)]
pub fn bounded_codes(target: Target, quantizer: Quantizer, vector: [u32; 4], scale: f32) -> [u32; 2] {
    let divisor = Divisor { factor: 1.0, scale, reciprocal: 1.0 / scale };
    let symmetric = if matches!(quantizer, Quantizer::AffineInt8) { Quantizer::Int8 } else { quantizer };
    let quotient = |value: f32| divisor.estimate_and_correction(value)[1];
    let mut pairs: [u32; 4] = zeros();
    unroll!(for i in 4 => {
        let [low, high] = unpack(Number::Bf16, vector[i]);
        pairs[i] = Rounding::symmetric(target, symmetric).pair(quotient(low), quotient(high));
    });
    join_pairs(pairs)
}

/// The eight codes of a vector.
#[inline(always)]
pub fn codes(rounding: Rounding, number: Number, vector: [u32; 4], scale: f32) -> [u32; 2] {
    let divisor = Divisor::new(scale);
    let mut pairs: [u32; 4] = zeros();
    unroll!(for i in 4 => {
        let [low, high] = unpack(number, vector[i]);
        pairs[i] = if rounding.quantizer.scales_divide() {
            rounding.pair(low * scale, high * scale)
        } else {
            rounding.pair(divisor.quotient(low), divisor.quotient(high))
        };
    });
    join_pairs(pairs)
}

/// Whether the codes need [`interleaved`].
#[inline(always)]
pub fn interleaves(params: &PrologueParams, quantizer: Quantizer) -> bool {
    matches!(quantizer, Quantizer::E4m3) && params.interleaves != 0
}

/// This lane's half of its own codes and its neighbour's, taken in turn. The whole warp calls it together.
#[inline(always)]
pub unsafe fn interleaved([first, second]: [u32; 2]) -> [u32; 2] {
    let is_odd = arch::thread_index() % 2 == 1;
    let theirs = arch::shuffle(if is_odd { first } else { second }, arch::thread_index() ^ 1);
    let (even, odd) = if is_odd { (theirs, second) } else { (first, theirs) };
    [arch::permute_bytes(even, odd, 0x5140), arch::permute_bytes(even, odd, 0x7362)]
}

/// Four pairs of codes, side by side.
#[inline(always)]
pub fn join_pairs(pairs: [u32; 4]) -> [u32; 2] {
    [arch::permute_bytes(pairs[0], pairs[1], 0x5410), arch::permute_bytes(pairs[2], pairs[3], 0x5410)]
}

/// A word whose high half is a vector's largest magnitude. Such words order as the magnitudes do, in either
/// 16-bit type, and NaN is the largest.
#[inline(always)]
pub fn largest_magnitude(vector: [u32; 4]) -> u32 {
    let mut largest = 0;
    unroll!(for i in 4 => {
        let magnitudes = vector[i] & 0x7fff_7fff;
        largest = largest.max(magnitudes).max(magnitudes << 16);
    });
    largest
}

/// The e4m3 scale of the block of which each lane of this half of the warp holds a vector.
///
/// # Safety
/// The whole warp calls it together.
#[inline(always)]
pub unsafe fn half_warps_scale(number: Number, vector: [u32; 4]) -> f32 {
    let mut largest = largest_magnitude(vector);
    unroll!(for bit in 4 => { largest = largest.max(arch::shuffle(largest, (arch::thread_index() % 32) ^ (1 << bit))) });
    scale(Quantizer::E4m3, widen_magnitude(number, largest))
}

/// The value of what [`largest_magnitude`] gives.
#[inline(always)]
pub fn widen_magnitude(number: Number, largest: u32) -> f32 {
    unpack(number, largest)[1]
}
