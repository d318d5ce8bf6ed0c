//! Quantisers, from plain weights to each format. They use no calibration data, and keep the bias.
//!
//! Scales of int and FP8 weights are rounded to 8 significant bits before the codes are chosen. So they are
//! exact in bf16, and in f16 unless tiny, which the GPU's fastest path and 16-bit checkpoints both need.

pub mod activations;
mod fp8;
mod int;

use std::fmt;
use std::str::FromStr;

pub use fp8::{Granularity, fp8, sparse_fp8};
pub use int::{int4, int4_symmetric, int8, ternary};
use rayon::prelude::*;

use crate::{DType, Error, FP8_BLOCK, Groups, PlainWeights, Result, Weights};

/// A way to quantise weights.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Scheme {
    /// Groups of 128, with zero points.
    Int4,
    /// Symmetric, per channel.
    Int8,
    /// BitNet b1.58, with one scale.
    Ternary,
    /// e4m3, with channel and token scales.
    Fp8,
    /// As `Fp8`, after magnitude pruning to 2:4. Without retraining, this harms a model.
    SparseFp8,
}

impl Scheme {
    /// Every scheme.
    pub const ALL: &[Self] = &[Self::Int4, Self::Int8, Self::Ternary, Self::Fp8, Self::SparseFp8];

    /// The name on the command line.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Int4 => "int4",
            Self::Int8 => "int8",
            Self::Ternary => "ternary",
            Self::Fp8 => "fp8",
            Self::SparseFp8 => "sparse-fp8",
        }
    }
}

impl fmt::Display for Scheme {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Scheme {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        crate::error::find_named("scheme", name, Self::ALL)
    }
}

/// Quantises by a scheme. `group_size` overrides the groups of int4 and int8, and 128 gives FP8 block scales.
///
/// ```
/// use lowbit_formats::PlainWeights;
/// use lowbit_formats::quantize::{Scheme, quantize, relative_error};
/// let plain = PlainWeights::new([4, 64], (0..256).map(|i| (i as f32).sin()).collect::<Vec<_>>())?;
/// let weights = quantize(&plain, Scheme::Int8, None)?;
/// assert!(relative_error(&plain, &weights) < 0.005);
/// # Ok::<(), lowbit_formats::Error>(())
/// ```
pub fn quantize(weights: &PlainWeights, scheme: Scheme, group_size: Option<usize>) -> Result<Weights> {
    Ok(match (scheme, group_size) {
        (Scheme::Int4, _) => int4(weights, Groups::Size(group_size.unwrap_or(128)))?.into(),
        (Scheme::Int8, _) => int8(weights, group_size.map_or(Groups::PerChannel, Groups::Size))?.into(),
        (Scheme::Ternary, None) => ternary(weights)?.into(),
        (Scheme::Fp8, None) => fp8(weights, Granularity::Channel)?.into(),
        (Scheme::Fp8, Some(FP8_BLOCK)) => fp8(weights, Granularity::Block)?.into(),
        (Scheme::SparseFp8, None) => sparse_fp8(weights)?.into(),
        (Scheme::Fp8, Some(size)) => {
            return Err(Error::Invalid(format!(
                "fp8 has no group size of {size}; give {FP8_BLOCK} for block scales, or leave it out"
            )));
        }
        (_, Some(_)) => {
            return Err(Error::Invalid(format!("{scheme} has no groups; leave the group size out")));
        }
    })
}

/// The Frobenius norm of the quantisation error over that of the original. NaN if the shapes differ.
pub fn relative_error(original: &PlainWeights, quantized: &Weights) -> f64 {
    if original.shape() != quantized.shape() {
        return f64::NAN;
    }
    let row = |row| {
        quantized.dequantize_row(row).iter().enumerate().fold([0.0; 2], |[error, norm], (column, value)| {
            let exact = original.value(row, column);
            [error + (value - exact).powi(2), norm + exact * exact]
        })
    };
    let rows: Vec<[f64; 2]> = (0..quantized.n()).into_par_iter().map(row).collect();
    let [error, norm] = [0, 1].map(|part| rows.iter().map(|row| row[part]).sum::<f64>());
    if error == 0.0 { 0.0 } else { (error / norm).sqrt() }
}

/// The largest magnitude, ignoring NaN.
pub(crate) fn absmax(values: &[f32]) -> f32 {
    // Non-negative floats order as their bits do, and an integer maximum vectorises.
    let bits = values.iter().map(|value| if value.is_nan() { 0 } else { value.abs().to_bits() as i32 });
    f32::from_bits(bits.fold(0, i32::max) as u32)
}

/// Rounds to an integer, ties to even, below 2^22. Unlike `round_ties_even` it vectorises on any CPU.
#[inline]
fn nearest(value: f32) -> f32 {
    const ROUNDER: f32 = (3 << 22) as f32;
    value + ROUNDER - ROUNDER
}

/// Rounds a scale up, so that nothing more is clipped, to a value that both 16-bit types hold.
fn storable_scale(scale: f32, source: DType) -> f32 {
    const F16_STEP: f32 = 1.0 / (1 << 24) as f32;
    if scale == 0.0 {
        return 1.0;
    }
    // Coarsening a still smaller scale to f16's step would cost accuracy, so only an f16 source pays it.
    let fits_f16 = scale < 1.0 && (scale >= 16.0 * F16_STEP || source == DType::F16);
    let scale = if fits_f16 { (scale / F16_STEP).ceil() * F16_STEP } else { scale.max(f32::MIN_POSITIVE) };
    f32::from_bits(scale.to_bits().next_multiple_of(1 << 16))
}

/// Maps each row in parallel, and refuses weights that are not finite.
fn map_rows<T: Send>(weights: &PlainWeights, map: impl Fn(&[f32]) -> T + Sync) -> Result<Vec<T>> {
    let [n, k] = weights.shape();
    let rows = (0..n).into_par_iter().map_init(
        || vec![0.0; k],
        |values, row| {
            weights.read_row(row, values);
            match values.iter().position(|value| !value.is_finite()) {
                Some(column) => Err(Error::Invalid(format!(
                    "the weight at row {row}, column {column} is {}; only finite weights can be quantised",
                    values[column]
                ))),
                None => Ok(map(values)),
            }
        },
    );
    rows.collect::<Vec<_>>().into_iter().collect()
}

fn read_row(weights: &PlainWeights, row: usize) -> Vec<f32> {
    let mut values = vec![0.0; weights.shape()[1]];
    weights.read_row(row, &mut values);
    values
}
