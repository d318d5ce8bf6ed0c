//! The number types of x and of the sums.

use crate::arch;
use crate::params::Number;

/// A 32-bit number.
pub trait Word: Copy {}

impl Word for u32 {}
impl Word for i32 {}
impl Word for f32 {}

/// The type that a product accumulates in.
pub trait Sum: Word {
    fn to_word(self) -> u32;
    fn plus_word(self, word: u32) -> Self;
    fn to_f32(self) -> f32;
    /// Only sums that are f32 are ever scaled.
    fn from_f32(value: f32) -> Self;

    /// A unit of one leaves any sum as it is.
    #[inline(always)]
    fn times(self, unit: f32) -> Self {
        if unit == 1.0 {
            self
        } else {
            Self::from_f32(self.to_f32() * unit)
        }
    }

    /// Waits for the warpgroup's committed products.
    unsafe fn wait<const R: usize>(sums: &mut [Self; R]);
}

impl Sum for f32 {
    #[inline(always)]
    fn to_word(self) -> u32 {
        self.to_bits()
    }

    #[inline(always)]
    fn plus_word(self, word: u32) -> f32 {
        self + f32::from_bits(word)
    }

    #[inline(always)]
    fn to_f32(self) -> f32 {
        self
    }

    #[inline(always)]
    fn from_f32(value: f32) -> f32 {
        value
    }

    #[inline(always)]
    unsafe fn wait<const R: usize>(sums: &mut [f32; R]) {
        arch::wgmma_wait_f32(sums);
    }
}

impl Sum for i32 {
    #[inline(always)]
    fn to_word(self) -> u32 {
        self as u32
    }

    #[inline(always)]
    fn plus_word(self, word: u32) -> i32 {
        self.wrapping_add(word as i32)
    }

    #[inline(always)]
    fn to_f32(self) -> f32 {
        self as f32
    }

    #[inline(always)]
    fn from_f32(value: f32) -> i32 {
        value as i32
    }

    #[inline(always)]
    unsafe fn wait<const R: usize>(sums: &mut [i32; R]) {
        arch::wgmma_wait_i32(sums);
    }
}

/// A 16-bit float, in pairs.
pub trait Half {
    const IS_BF16: bool;
    const NUMBER: Number = if Self::IS_BF16 { Number::Bf16 } else { Number::F16 };
    const ONES: u32 = if Self::IS_BF16 { 0x3f80_3f80 } else { 0x3c00_3c00 };

    #[inline(always)]
    fn fma(a: u32, b: u32, c: u32) -> u32 {
        if Self::IS_BF16 {
            arch::fma_bf16x2(a, b, c)
        } else {
            arch::fma_f16x2(a, b, c)
        }
    }

    #[inline(always)]
    fn pack(low: f32, high: f32) -> u32 {
        if Self::IS_BF16 {
            arch::pack_bf16x2(low, high)
        } else {
            arch::pack_f16x2(low, high)
        }
    }

    #[inline(always)]
    fn unpack(pair: u32) -> [f32; 2] {
        if Self::IS_BF16 {
            [f32::from_bits(pair << 16), f32::from_bits(pair & 0xffff_0000)]
        } else {
            [arch::low_f16(pair), arch::high_f16(pair)]
        }
    }

    #[inline(always)]
    unsafe fn wgmma<const R: usize>(sums: &mut [f32; R], a: [u32; 4], b: u64, add: bool) {
        if Self::IS_BF16 {
            arch::wgmma_bf16(sums, a, b, add)
        } else {
            arch::wgmma_f16(sums, a, b, add)
        }
    }

    #[inline(always)]
    unsafe fn mma(sums: &mut [f32; 4], a: [u32; 4], b: [u32; 2]) {
        if Self::IS_BF16 {
            arch::mma_bf16(sums, a, b)
        } else {
            arch::mma_f16(sums, a, b)
        }
    }
}

pub struct F16;
pub struct Bf16;

impl Half for F16 {
    const IS_BF16: bool = false;
}

impl Half for Bf16 {
    const IS_BF16: bool = true;
}

/// A pair of 16-bit floats whose type is known only at run time.
#[inline(always)]
pub fn unpack(number: Number, pair: u32) -> [f32; 2] {
    if number == Number::Bf16 {
        Bf16::unpack(pair)
    } else {
        F16::unpack(pair)
    }
}

/// The reverse of [`unpack`].
#[inline(always)]
pub fn pack(number: Number, low: f32, high: f32) -> u32 {
    if number == Number::Bf16 {
        Bf16::pack(low, high)
    } else {
        F16::pack(low, high)
    }
}
