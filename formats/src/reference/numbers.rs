//! The number types, from their definitions.

use half::{bf16, f16};

use crate::DType;
use crate::op::Matrix;

/// A floating-point type.
struct Grid {
    /// The distance between neighbours from 1 to 2.
    epsilon: f64,
    /// Below this, the distance shrinks no further.
    least_normal: f64,
    greatest: f64,
    /// What a larger magnitude becomes.
    overflow: f64,
}

const F16: Grid =
    Grid { epsilon: 1.0 / 1024.0, least_normal: 1.0 / 16384.0, greatest: 65504.0, overflow: f64::INFINITY };
const F32: Grid = Grid {
    epsilon: f32::EPSILON as f64,
    least_normal: f32::MIN_POSITIVE as f64,
    greatest: f32::MAX as f64,
    overflow: f64::INFINITY,
};
const BF16: Grid = Grid { epsilon: 1.0 / 128.0, greatest: bf16::MAX.to_f64_const(), ..F32 };
const E4M3: Grid = Grid { epsilon: 1.0 / 8.0, least_normal: 1.0 / 64.0, greatest: 448.0, overflow: 448.0 };

impl Grid {
    fn spacing(&self, value: f64) -> f64 {
        let power = f64::from_bits(value.to_bits() & f64::INFINITY.to_bits());
        power.max(self.least_normal) * self.epsilon
    }

    fn snap(&self, value: f64) -> f64 {
        let spacing = self.spacing(value);
        let snapped = if value.is_finite() { (value / spacing).round_ties_even() * spacing } else { value };
        if snapped.abs() > self.greatest { self.overflow.copysign(value) } else { snapped }
    }
}

/// What an f32 becomes when it is stored as `dtype`.
pub(super) fn stored_as(dtype: DType, value: f32) -> f64 {
    let whole = || value.round_ties_even();
    match dtype {
        DType::F16 => F16.snap(value.into()),
        DType::Bf16 => BF16.snap(value.into()),
        DType::F32 => value.into(),
        DType::E4m3 => E4M3.snap(value.into()),
        DType::I8 => (whole() as i8).into(),
        DType::U8 => (whole() as u8).into(),
        DType::I32 => (whole() as i32 as f32).into(),
        DType::U32 => (whole() as u32 as f32).into(),
        DType::I64 => (whole() as i64 as f32).into(),
    }
}

/// The most that rounding a value of this size to a type can move it, short of saturating.
pub(super) fn half_step(value: f64, dtype: DType) -> f64 {
    0.5 * match dtype {
        DType::F16 => F16.spacing(value),
        DType::Bf16 => BF16.spacing(value),
        DType::F32 => F32.spacing(value),
        DType::E4m3 => E4M3.spacing(value),
        DType::I8 | DType::U8 | DType::I32 | DType::U32 | DType::I64 => 1.0,
    }
}

/// A sign, four bits of exponent with a bias of 7, and three of mantissa.
pub(super) fn e4m3_value(byte: u8) -> f32 {
    let sign = if byte < 128 { 1.0 } else { -1.0 };
    let units_of_2_to_minus_9 = match (byte / 8 % 16, u32::from(byte % 8)) {
        (15, 7) => return f32::NAN,
        (0, mantissa) => mantissa,
        (exponent, mantissa) => (8 + mantissa) << (exponent - 1),
    };
    sign * units_of_2_to_minus_9 as f32 / 512.0
}

/// A sign, two bits of exponent with a bias of 1, and one of mantissa.
pub(super) fn e2m1_value(code: u8) -> f64 {
    let sign = if code < 8 { 1.0 } else { -1.0 };
    let halves = match (code / 2 % 4, code % 2) {
        (0, mantissa) => mantissa,
        (exponent, mantissa) => (2 + mantissa) << (exponent - 1),
    };
    sign * f64::from(halves) / 2.0
}

/// One row of a matrix.
pub(super) fn elements_of(matrix: Matrix, row: usize) -> Vec<f32> {
    fn each<const SIZE: usize>(matrix: Matrix, row: usize, read: impl Fn([u8; SIZE]) -> f32) -> Vec<f32> {
        let elements = &matrix.bytes.as_chunks().0[row * matrix.layout.stride..][..matrix.layout.shape[1]];
        elements.iter().map(|&bytes| read(bytes)).collect()
    }
    match matrix.layout.dtype {
        DType::F16 => each(matrix, row, |bytes| f16::from_ne_bytes(bytes).into()),
        DType::Bf16 => each(matrix, row, |bytes| bf16::from_ne_bytes(bytes).into()),
        DType::F32 => each(matrix, row, f32::from_ne_bytes),
        DType::E4m3 => each(matrix, row, |[byte]| e4m3_value(byte)),
        DType::I8 => each(matrix, row, |bytes| i8::from_ne_bytes(bytes).into()),
        DType::U8 => each(matrix, row, |[byte]| byte.into()),
        DType::I32 => each(matrix, row, |bytes| i32::from_ne_bytes(bytes) as f32),
        DType::U32 => each(matrix, row, |bytes| u32::from_ne_bytes(bytes) as f32),
        DType::I64 => each(matrix, row, |bytes| i64::from_ne_bytes(bytes) as f32),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::E4m3;

    #[test]
    fn these_agree_with_the_conversions_that_the_back_ends_use() {
        let same = |ours: f64, theirs: f32| ours == f64::from(theirs) || (ours.is_nan() && theirs.is_nan());
        for byte in 0..=u8::MAX {
            assert!(same(e4m3_value(byte).into(), E4m3::from_bits(byte).to_f32()), "{byte:#x}");
        }
        // Every value of each type, every midpoint between two, and the f32 on each side of those.
        for bits in (0..=u32::MAX).step_by(1 << 12) {
            for value in [bits.wrapping_sub(1), bits, bits + 1].map(f32::from_bits) {
                for dtype in [DType::F16, DType::Bf16, DType::E4m3, DType::I8] {
                    assert!(same(stored_as(dtype, value), dtype.round(value)), "{value:e} as {dtype}");
                }
            }
        }
    }
}
