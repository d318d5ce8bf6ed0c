//! Quantisers, from plain weights to each format. They use no calibration data, and keep the bias.
//!
//! Scales of int and FP8 weights are rounded to 8 significant bits before the codes are chosen. So they are
//! exact in bf16, and in f16 unless tiny, which the GPU's fastest path and 16-bit checkpoints both need.

pub mod activations;
mod slice;

use std::fmt;
use std::str::FromStr;

use rayon::prelude::*;

pub(crate) use self::slice::{quantize_if_plain, quantize_slice};
pub use crate::fp4::quantize::{mxfp4, nvfp4};
pub use crate::fp8::quantize::{Granularity, fp8};
pub use crate::int::quantize::{int4, int4_symmetric, int8};
pub use crate::sparse::quantize::sparse_fp8;
pub use crate::ternary::quantize::ternary;
use crate::{
    A8Input, A8Weights, Error, FP8_BLOCK, Groups, Int8Scaling, MXFP4_BLOCK, NVFP4_BLOCK, PlainWeights,
    Result, Weights, threads,
};

/// The rows whose errors are held at once, so that measuring needs no buffer of a layer's size.
const ROWS_AT_ONCE: usize = 512;

/// The columns that share an int4 scale, unless the caller says.
const INT4_GROUP: usize = 128;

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
    /// e2m1, with a power of two for each 32 weights.
    Mxfp4,
    /// e2m1, with an e4m3 scale for each 16 weights and one more for the tensor.
    Nvfp4,
    /// As `Int8`, and x becomes int8 with a scale for each token.
    W8a8,
}

impl Scheme {
    /// Every scheme. Programs try each of them on their device, so each has a GPU kernel.
    pub const ALL: &[Self] = &[
        Self::Int4,
        Self::Int8,
        Self::Ternary,
        Self::Fp8,
        Self::SparseFp8,
        Self::Mxfp4,
        Self::Nvfp4,
        Self::W8a8,
    ];

    /// The name on the command line.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Int4 => "int4",
            Self::Int8 => "int8",
            Self::Ternary => "ternary",
            Self::Fp8 => "fp8",
            Self::SparseFp8 => "sparse-fp8",
            Self::Mxfp4 => "mxfp4",
            Self::Nvfp4 => "nvfp4",
            Self::W8a8 => "w8a8",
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
        (Scheme::Int4, _) => int4(weights, Groups::Size(group_size.unwrap_or(INT4_GROUP)))?.into(),
        (Scheme::Int8, _) => int8(weights, group_size.map_or(Groups::PerChannel, Groups::Size))?.into(),
        (Scheme::Ternary, None) => ternary(weights)?.into(),
        (Scheme::Fp8, None) => fp8(weights, Granularity::Channel)?.into(),
        (Scheme::Fp8, Some(FP8_BLOCK)) => fp8(weights, Granularity::Block)?.into(),
        (Scheme::SparseFp8, None) => sparse_fp8(weights)?.into(),
        (Scheme::Mxfp4, None | Some(MXFP4_BLOCK)) => mxfp4(weights)?.into(),
        (Scheme::Nvfp4, None | Some(NVFP4_BLOCK)) => nvfp4(weights)?.into(),
        (Scheme::W8a8, None) => {
            A8Weights::new(int8(weights, Groups::PerChannel)?, A8Input::Int8(Int8Scaling::Token))?.into()
        }
        (Scheme::Mxfp4 | Scheme::Nvfp4, Some(size)) => {
            return Err(Error::Invalid(format!(
                "{scheme} has no group size of {size}, since the format fixes its blocks; leave it out"
            )));
        }
        (Scheme::Fp8, Some(size)) => {
            return Err(Error::Invalid(format!(
                "fp8 has no group size of {size}; give {FP8_BLOCK} for block scales, or leave it out"
            )));
        }
        (Scheme::Ternary | Scheme::SparseFp8 | Scheme::W8a8, Some(_)) => {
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
        let exact = original.row_values(row).into_iter().map(f64::from);
        quantized
            .dequantize_row(row)
            .into_iter()
            .zip(exact)
            .fold([0.0; 2], |[error, norm], (value, exact)| {
                [error + (value - exact).powi(2), norm + exact * exact]
            })
    };
    let [mut error, mut norm] = [0.0; 2];
    for start in (0..quantized.n()).step_by(ROWS_AT_ONCE) {
        let rows = start..quantized.n().min(start + ROWS_AT_ONCE);
        for [row_error, row_norm] in threads::run(|| rows.into_par_iter().map(row).collect::<Vec<_>>()) {
            error += row_error;
            norm += row_norm;
        }
    }
    if error == 0.0 { 0.0 } else { (error / norm).sqrt() }
}
