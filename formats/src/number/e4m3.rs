//! The 8-bit float of Hopper's tensor cores.

use std::fmt;

/// An 8-bit float with 4 exponent bits and 3 mantissa bits. It has no infinity.
///
/// ```
/// use lowbit_formats::E4m3;
/// assert_eq!(E4m3::from_f32(17.0).to_f32(), 16.0); // ties go to even
/// assert_eq!(E4m3::from_f32(f32::INFINITY).to_f32(), 448.0);
/// ```
#[derive(Clone, Copy, Default, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(transparent)]
pub struct E4m3(pub(crate) u8);

const SIGN: u8 = 0x80;
const MIN_NORMAL: f32 = 1.0 / 64.0;
/// The mantissa bits that f32 has beyond ours.
const EXTRA_BITS: u32 = 20;
/// f32's exponent bias less ours, in the place of our exponent field.
const REBIAS: u32 = (127 - 7) << 3;
/// The f32 whose last place is 2^-9, our subnormal step.
const SUBNORMAL_ROUNDER: f32 = 16384.0;

impl E4m3 {
    /// Positive zero.
    pub const ZERO: Self = Self(0);
    /// The largest value, 448.
    pub const MAX: Self = Self(0x7e);
    /// The NaN that conversion gives.
    pub const NAN: Self = Self(0x7f);

    /// From the stored byte.
    pub const fn from_bits(bits: u8) -> Self {
        Self(bits)
    }

    /// The stored byte.
    pub const fn to_bits(self) -> u8 {
        self.0
    }

    /// Whether this is one of the two NaN codes.
    pub const fn is_nan(self) -> bool {
        self.0 & !SIGN == Self::NAN.0
    }

    /// Whether this is zero, of either sign.
    pub const fn is_zero(self) -> bool {
        self.0 & !SIGN == 0
    }

    /// Converts as `cvt.rn.satfinite.e4m3x2.f32` does: to nearest even, saturating at 448. NaN stays NaN.
    #[inline]
    pub const fn from_f32(value: f32) -> Self {
        let magnitude = value.abs().min(Self::MAX.to_f32());
        let code = if magnitude < MIN_NORMAL {
            (magnitude + SUBNORMAL_ROUNDER).to_bits() - SUBNORMAL_ROUNDER.to_bits()
        } else {
            let bits = magnitude.to_bits();
            let odd = (bits >> EXTRA_BITS) & 1;
            ((bits + (1 << (EXTRA_BITS - 1)) - 1 + odd) >> EXTRA_BITS) - REBIAS
        };
        let sign = (value.to_bits() >> 24) as u8 & SIGN;
        if value.is_nan() { Self::NAN } else { Self(sign | code as u8) }
    }

    /// Exact.
    #[inline]
    pub const fn to_f32(self) -> f32 {
        if self.is_nan() { f32::NAN } else { self.finite_to_f32() }
    }

    /// For weights, which are never NaN. It has no branch, so loops over it vectorise.
    #[inline(always)]
    pub(crate) const fn finite_to_f32(self) -> f32 {
        let code = (self.0 & !SIGN) as u32;
        let as_normal = f32::from_bits(code.wrapping_add(REBIAS) << EXTRA_BITS);
        // Read as normal, a subnormal is halved and gains a leading one. Undoing that lowers only subnormals.
        let as_subnormal = 2.0 * as_normal - MIN_NORMAL;
        let magnitude = if as_subnormal < as_normal { as_subnormal } else { as_normal };
        f32::from_bits(magnitude.to_bits() | ((self.0 & SIGN) as u32) << 24)
    }
}

impl PartialEq for E4m3 {
    fn eq(&self, other: &Self) -> bool {
        self.to_f32() == other.to_f32()
    }
}

impl From<E4m3> for f32 {
    fn from(value: E4m3) -> Self {
        value.to_f32()
    }
}

impl fmt::Debug for E4m3 {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.to_f32(), f)
    }
}

impl fmt::Display for E4m3 {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.to_f32(), f)
    }
}
