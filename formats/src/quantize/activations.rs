//! Activation quantisers, which give the GPU's scales and codes.
//!
//! A token's or a block's scale is NaN if it holds a NaN. A scale for all of x ignores NaN.

use crate::number::{absmax, nearest};
use crate::op::Matrix;
use crate::{ActivationScaling, E4m3, FP8_BLOCK, Result, buffer};

/// The NaN that a GPU's arithmetic gives.
const NAN: f32 = f32::from_bits(0x7fff_ffff);
pub(crate) const NO_CAP: f32 = f32::INFINITY;

/// Quantises x for a ternary layer. Returns `[M, K]` values and each token's `s`, which divides.
/// Panics if there is no memory for them.
pub fn to_int8(x: Matrix) -> (Vec<i8>, Vec<f32>) {
    try_to_int8(x).unwrap_or_else(|error| panic!("{error}"))
}

/// As [`to_int8`], but a lack of memory is an error.
pub fn try_to_int8(x: Matrix) -> Result<(Vec<i8>, Vec<f32>)> {
    let [m, k] = x.shape();
    let mut values = buffer::try_with_capacity(m * k)?;
    let mut scales = buffer::try_with_capacity(m)?;
    for row in rows(x) {
        let scale = int8_scale(&row);
        values.extend(row.iter().map(|&value| int8_code(value, scale)));
        scales.push(scale);
    }
    Ok((values, scales))
}

/// Quantises x for an FP8 layer. Returns `[M, K]` values, and scales that multiply: `[1]`, `[M]` or
/// `[M, ceil(K / 128)]`.
pub fn to_fp8(x: Matrix, scaling: ActivationScaling) -> Result<(Vec<E4m3>, Vec<f32>)> {
    let [m, k] = x.shape();
    let (fixed, width, cap) = match scaling.validated()? {
        ActivationScaling::Static(scale) => (Some(scale), k, NO_CAP),
        ActivationScaling::Tensor => (Some(tensor_scale(x)), k, NO_CAP),
        ActivationScaling::Token => (None, k, NO_CAP),
        ActivationScaling::CappedToken(cap) => (None, k, cap),
        ActivationScaling::Block => (None, FP8_BLOCK, NO_CAP),
    };
    let mut values = buffer::try_with_capacity(m * k)?;
    let mut scales = match fixed {
        Some(scale) => vec![scale],
        None => buffer::try_with_capacity(m * k.div_ceil(width))?,
    };
    for row in rows(x) {
        for part in row.chunks(width) {
            let scale = fixed.unwrap_or_else(|| fp8_scale(part, cap));
            values.extend(part.iter().map(|&value| fp8_code(value, scale)));
            scales.extend(fixed.is_none().then_some(scale));
        }
    }
    Ok((values, scales))
}

fn rows(x: Matrix<'_>) -> impl Iterator<Item = Vec<f32>> {
    (0..x.shape()[0]).map(move |row| x.row(row))
}

/// The largest magnitude, or `None` if there is a NaN.
fn peak(values: &[f32]) -> Option<f32> {
    // Magnitudes order as their bits do, with NaN above them all, and an integer maximum vectorises.
    let bits = values.iter().map(|value| value.abs().to_bits() as i32).fold(0, i32::max);
    Some(f32::from_bits(bits as u32)).filter(|peak| !peak.is_nan())
}

pub(crate) fn tensor_scale(x: Matrix) -> f32 {
    fp8_scale(&[rows(x).map(|row| absmax(&row)).fold(0.0, f32::max)], NO_CAP)
}

pub(crate) fn fp8_scale(values: &[f32], cap: f32) -> f32 {
    peak(values).map_or(NAN, |peak| peak.min(cap).max(1e-4) / E4m3::MAX.to_f32())
}

#[inline]
pub(crate) fn fp8_code(value: f32, scale: f32) -> E4m3 {
    E4m3::from_f32(value / scale)
}

pub(crate) fn int8_scale(values: &[f32]) -> f32 {
    peak(values).map_or(NAN, |peak| 127.0 / peak.max(1e-5))
}

/// NaN becomes zero, as in `cvt.rni.sat.s8.f32`.
#[inline]
pub(crate) fn int8_code(value: f32, scale: f32) -> i8 {
    nearest(value * scale) as i8
}
