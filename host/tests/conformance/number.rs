//! Narrow floating-point formats from their definitions. Rounding is a search, so it shares nothing with the emulator's.

use std::cmp::Ordering;

#[derive(Clone, Copy)]
pub struct Format {
    pub bits: u32,
    fraction_bits: u32,
    /// The code of the largest finite value.
    pub largest: u32,
    has_infinity: bool,
}

pub const F16: Format = Format { bits: 16, fraction_bits: 10, largest: 0x7bff, has_infinity: true };
pub const BF16: Format = Format { bits: 16, fraction_bits: 7, largest: 0x7f7f, has_infinity: true };
pub const TF32: Format = Format { bits: 19, fraction_bits: 10, largest: 0x3_fbff, has_infinity: true };
pub const E4M3: Format = Format { bits: 8, fraction_bits: 3, largest: 0x7e, has_infinity: false };

impl Format {
    fn sign(self) -> u32 {
        1 << (self.bits - 1)
    }

    /// A positive code's value, as if every exponent were finite.
    fn magnitude(self, code: u32) -> f64 {
        let (one, exponent) = (1 << self.fraction_bits, code >> self.fraction_bits);
        let bias = (1 << (self.bits - self.fraction_bits - 2)) - 1;
        let significand = code % one + if exponent > 0 { one } else { 0 };
        let power = exponent.max(1) + 1023 - bias - self.fraction_bits;
        f64::from(significand) * f64::from_bits(u64::from(power) << 52)
    }

    pub fn value(self, code: u32) -> f64 {
        let positive = code % self.sign();
        let magnitude = match positive.checked_sub(self.largest + 1) {
            None => self.magnitude(positive),
            Some(0) if self.has_infinity => f64::INFINITY,
            Some(_) => f64::NAN,
        };
        if code & self.sign() == 0 { magnitude } else { -magnitude }
    }

    /// Halfway from a positive code to the next.
    pub fn midpoint(self, code: u32) -> f64 {
        (self.magnitude(code) + self.magnitude(code + 1)) / 2.0
    }

    pub fn round(self, value: f64) -> u32 {
        self.round_sum(value, -0.0)
    }

    /// The code nearest to the exact sum, with ties to even. Without an infinity, it saturates.
    pub fn round_sum(self, a: f64, b: f64) -> u32 {
        let sum = a + b;
        if sum.is_nan() {
            return self.sign() - 1;
        }
        let (large, small) = if a.abs() > b.abs() { (a, b) } else { (b, a) };
        let lost = ((large - sum) + small) * sum.signum();
        let (mut low, mut high) = (0, self.largest + u32::from(self.has_infinity));
        while low < high {
            let code = (low + high) / 2;
            let up = match sum.abs().total_cmp(&self.midpoint(code)) {
                Ordering::Equal if lost == 0.0 => code % 2 == 1,
                Ordering::Equal => lost > 0.0,
                order => order.is_gt(),
            };
            (low, high) = if up { (code + 1, high) } else { (low, code) };
        }
        low + if sum.is_sign_negative() { self.sign() } else { 0 }
    }
}

#[test]
fn the_formats_have_their_published_limits() {
    assert_eq!([E4M3.value(0x7e), E4M3.value(1), E4M3.value(0xb8)], [448.0, 1.0 / 512.0, -1.0]);
    assert_eq!([F16.value(0x7bff), F16.value(0x3c00), BF16.value(0x3f80)], [65504.0, 1.0, 1.0]);
    assert_eq!([F16.round(65519.0), F16.round(65520.0), E4M3.round(1e9)], [0x7bff, 0x7c00, 0x7e]);
}
