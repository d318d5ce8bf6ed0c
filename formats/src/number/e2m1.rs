//! The 4-bit float, and the power of two that scales a block of them in MXFP4.

/// The value of each e2m1 code.
pub(crate) const E2M1: [f32; 16] =
    [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0];
pub(crate) const E2M1_MAX: f32 = 6.0;

/// As [`E2M1`], with no table, so that loops over it vectorise.
#[inline(always)]
pub(crate) fn e2m1_to_f32(code: u8) -> f32 {
    let (magnitude, sign) = (u32::from(code & 7), u32::from(code & 8) << 28);
    // The exponent's bias is 1. The one subnormal, a half, has the exponent that a field of zero would give.
    let bits = if magnitude < 2 { magnitude * (126 << 23) } else { (magnitude << 22) + (126 << 23) };
    f32::from_bits(bits | sign)
}

/// The nearest code, with ties to even. It saturates, and never gives minus zero.
#[inline]
pub(crate) fn nearest_e2m1(value: f32) -> u8 {
    let size = value.abs();
    let passed = [size > 0.25, size >= 0.75, size > 1.25, size >= 1.75, size > 2.5, size >= 3.5, size > 5.0];
    let magnitude: u8 = passed.into_iter().map(u8::from).sum();
    if value < 0.0 && magnitude > 0 { magnitude + 8 } else { magnitude }
}

/// `2^(byte - 127)`, but for 255, which is NaN.
#[inline(always)]
pub(crate) fn e8m0_to_f32(byte: u8) -> f32 {
    match byte {
        0 => f32::MIN_POSITIVE / 2.0,
        u8::MAX => f32::NAN,
        _ => f32::from_bits(u32::from(byte) << 23),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn codes_round_trip_and_ties_go_to_even() {
        for code in 0..16 {
            assert_eq!(e2m1_to_f32(code).to_bits(), E2M1[usize::from(code)].to_bits());
            assert_eq!(nearest_e2m1(E2M1[usize::from(code)]), if code == 8 { 0 } else { code });
        }
        assert_eq!([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0, 1e9].map(nearest_e2m1), [0, 2, 2, 4, 4, 6, 6, 7]);
    }
}
