//! Turns rows of x into the f32 values that the dot products read.

use std::ops::Range;

use lowbit_kernels::layout::Quantizer;
use rayon::prelude::*;

use super::dot::{LANES, Lanes};
use crate::op::{Matrix, Operation, XScales};
use crate::quantize::activations::{NO_CAP, fp8_code, fp8_scale, int8_code, int8_scale, tensor_scale};
use crate::{ActivationScaling, DType, FP8_BLOCK, Int8Scaling, Result, buffer};

/// Fewer values than this are not worth waking a thread for.
pub(super) const VALUES_PER_TASK: usize = 1 << 14;

/// A block of prepared tokens, each padded with zeros to whole vectors.
pub(super) struct Tokens {
    values: Vec<Lanes>,
    width: usize,
    scales: Vec<f32>,
    scales_divide: bool,
}

impl Tokens {
    pub(super) fn count(&self) -> usize {
        self.scales.len()
    }

    #[inline(always)]
    pub(super) fn row(&self, token: usize) -> &[Lanes] {
        &self.values[token * self.width..][..self.width]
    }

    /// Applies a token's scale to one of its sums.
    #[inline]
    pub(super) fn rescale(&self, token: usize, sum: f32) -> f32 {
        if self.scales_divide { sum / self.scales[token] } else { sum * self.scales[token] }
    }
}

/// What a layer does to x.
#[derive(Clone, Copy)]
pub(super) struct Preparation<'a> {
    step: Step<'a>,
    scales_divide: bool,
}

#[derive(Clone, Copy)]
enum Step<'a> {
    Multiply(&'a [f32]),
    Ready(XScales<'a>),
    Int8,
    ScaledInt8(Int8Scaling),
    Fp8Fixed(f32),
    Fp8ByToken { cap: f32 },
    Fp8ByBlock,
}

impl<'a> Preparation<'a> {
    pub(super) fn of(operation: &Operation<'a>) -> Self {
        let description = operation.weights[0].describe();
        let quantizer = description.format.x.quantizer();
        let step = match quantizer {
            None => description.act_scale.map_or(Step::Ready(XScales::None), Step::Multiply),
            Some(Quantizer::AffineInt8) => {
                Step::ScaledInt8(description.int8_x.expect("a format says how it scales int8 x"))
            }
            Some(Quantizer::Int8) if operation.x.dtype() == DType::I8 => Step::Ready(operation.x_scales),
            Some(Quantizer::Int8) => Step::Int8,
            Some(Quantizer::E4m3) if operation.x.dtype() == DType::E4m3 => Step::Ready(operation.x_scales),
            Some(Quantizer::E4m3) => {
                match description.activations.expect("a format says how it scales e4m3 x") {
                    ActivationScaling::Static(scale) => Step::Fp8Fixed(scale),
                    ActivationScaling::Tensor => Step::Fp8Fixed(tensor_scale(operation.x)),
                    ActivationScaling::Token => Step::Fp8ByToken { cap: NO_CAP },
                    ActivationScaling::CappedToken(cap) => Step::Fp8ByToken { cap },
                    ActivationScaling::Block => Step::Fp8ByBlock,
                }
            }
        };
        Self { step, scales_divide: quantizer.is_some_and(Quantizer::scales_divide) }
    }

    pub(super) fn tokens(&self, x: Matrix, rows: Range<usize>) -> Result<Tokens> {
        let k = x.shape()[1];
        let width = k.div_ceil(LANES);
        let mut values = buffer::try_filled(Lanes::default(), rows.len() * width)?;
        let tokens = values.par_chunks_mut(width).zip(rows).with_min_len(VALUES_PER_TASK.div_ceil(k));
        let scales =
            tokens.map(|(values, row)| self.step.prepare(x, row, &mut bytemuck::cast_slice_mut(values)[..k]));
        let scales = buffer::try_collect_parallel(scales)?;
        Ok(Tokens { values, width, scales, scales_divide: self.scales_divide })
    }
}

impl Step<'_> {
    /// Fills one token's values and returns its scale. Block scales go into the values instead.
    fn prepare(&self, x: Matrix, row: usize, values: &mut [f32]) -> f32 {
        x.read_row(row, values);
        match *self {
            Self::Ready(XScales::None) => {}
            Self::Ready(XScales::Tensor(scale)) => return scale,
            Self::Ready(XScales::Token(scales)) => return scales[row],
            Self::Ready(XScales::Block(scales)) => {
                let scales = &scales[row * values.len().div_ceil(FP8_BLOCK)..];
                values.chunks_mut(FP8_BLOCK).zip(scales).for_each(|(block, &scale)| multiply(block, scale));
            }
            Self::Multiply(factors) => {
                values
                    .iter_mut()
                    .zip(factors)
                    .for_each(|(value, factor)| *value = x.dtype().round(*value * factor));
            }
            Self::Int8 => {
                let scale = int8_scale(values);
                values.iter_mut().for_each(|value| *value = int8_code(*value, scale).into());
                return scale;
            }
            Self::ScaledInt8(scaling) => return scaling.round_token(values),
            Self::Fp8Fixed(scale) => return round_to_fp8(values, scale),
            Self::Fp8ByToken { cap } => return round_to_fp8(values, fp8_scale(values, cap)),
            Self::Fp8ByBlock => {
                for block in values.chunks_mut(FP8_BLOCK) {
                    let scale = round_to_fp8(block, fp8_scale(block, NO_CAP));
                    multiply(block, scale);
                }
            }
        }
        1.0
    }
}

fn round_to_fp8(values: &mut [f32], scale: f32) -> f32 {
    values.iter_mut().for_each(|value| *value = fp8_code(*value, scale).to_f32());
    scale
}

fn multiply(values: &mut [f32], factor: f32) {
    values.iter_mut().for_each(|value| *value *= factor);
}
