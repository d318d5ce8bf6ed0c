//! The arithmetic that the quantisers have in common.

use super::DType;

/// The largest magnitude, ignoring NaN.
pub(crate) fn absmax(values: &[f32]) -> f32 {
    // Non-negative floats order as their bits do, and an integer maximum vectorises.
    let bits = values.iter().map(|value| if value.is_nan() { 0 } else { value.abs().to_bits() as i32 });
    f32::from_bits(bits.fold(0, i32::max) as u32)
}

/// Rounds to an integer, ties to even, below 2^22. Unlike `round_ties_even` it vectorises on any CPU.
#[inline]
pub(crate) fn nearest(value: f32) -> f32 {
    const ROUNDER: f32 = (3 << 22) as f32;
    value + ROUNDER - ROUNDER
}

/// Rounds a scale up, so that nothing more is clipped, to a value that both 16-bit types hold.
pub(crate) fn storable_scale(scale: f32, source: DType) -> f32 {
    const F16_STEP: f32 = 1.0 / (1 << 24) as f32;
    if scale == 0.0 {
        return 1.0;
    }
    // Coarsening a still smaller scale to f16's step would cost accuracy, so only an f16 source pays it.
    let fits_f16 = scale < 1.0 && (scale >= 16.0 * F16_STEP || source == DType::F16);
    let scale = if fits_f16 { (scale / F16_STEP).ceil() * F16_STEP } else { scale.max(f32::MIN_POSITIVE) };
    f32::from_bits(scale.to_bits().next_multiple_of(1 << 16))
}
