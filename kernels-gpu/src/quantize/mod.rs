//! The kernels that get x ready for a product: quantising it, or copying it to an aligned, reordered place.

pub mod gather;
pub mod rows;

use crate::arch;
use crate::params::Number;
use crate::tile::number::unpack;
use crate::tile::{unroll, zeros};

/// The 16-bit elements in one 16-byte load.
pub const VECTOR: u32 = 8;

/// What activations become.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Quantizer {
    /// `x * scale`, rounded.
    Int8,
    /// `x / scale`, rounded.
    E4m3,
}

impl Quantizer {
    /// The scale for a largest magnitude. NaN gives NaN.
    #[inline(always)]
    pub fn scale(self, largest: f32) -> f32 {
        let at_least = |floor: f32| if largest < floor { floor } else { largest };
        match self {
            Quantizer::Int8 => 127.0 / at_least(1e-5),
            Quantizer::E4m3 => at_least(1e-4) / 448.0,
        }
    }

    /// The eight codes of a vector.
    #[inline(always)]
    pub fn quantize(self, number: Number, vector: [u32; 4], scale: f32) -> [u32; 2] {
        let mut pairs: [u32; 4] = zeros();
        unroll!(for i in 4 => {
            let [low, high] = unpack(number, vector[i]);
            pairs[i] = match self {
                Quantizer::Int8 => {
                    arch::permute_bytes(arch::round_to_i8(low * scale) as u32, arch::round_to_i8(high * scale) as u32, 0x40)
                }
                Quantizer::E4m3 => arch::pack_e4m3x2(low / scale, high / scale),
            };
        });
        [arch::permute_bytes(pairs[0], pairs[1], 0x5410), arch::permute_bytes(pairs[2], pairs[3], 0x5410)]
    }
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

/// The value of what [`largest_magnitude`] gives.
#[inline(always)]
pub fn widen_magnitude(number: Number, largest: u32) -> f32 {
    unpack(number, largest)[1]
}

/// Lets the next kernel start, so that a product loads its weights meanwhile, and waits for the previous one.
/// Only Hopper has dependent launch.
#[inline(always)]
fn yield_then_wait<const HOPPER: bool>() {
    if HOPPER {
        arch::allow_next_kernel();
        arch::wait_for_previous_kernel();
    }
}
