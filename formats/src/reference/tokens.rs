//! Tokens in f64, as the operations define them.

use std::ops::Range;

use super::definitions::{Product, definition};
use super::numbers::{elements_of, stored_as};
use super::scaled::{BLOCK, Scaled};
use crate::op::{Operation, Routing, XScales};
use crate::{ActivationScaling, DType};

/// One row of x.
pub(super) struct Token {
    pub row: usize,
    pub x: Scaled,
    /// The token's row of c.
    pub c: Option<Vec<f32>>,
    pub outcome: Outcome,
}

/// What a token's row of y is.
#[derive(Clone, Copy)]
pub(super) enum Outcome {
    Computed,
    AllNan,
    Undefined,
}

impl Token {
    pub fn new(operation: &Operation, row: usize, shared_scale: f32) -> Self {
        let (product, dtype) = (definition(&operation.weights[0]).product(), operation.x.dtype());
        let given = elements_of(operation.x, row);
        let as_given = || given.iter().map(|&value| f64::from(value));
        let given_scale = |block: usize| {
            f64::from(match operation.x_scales {
                XScales::None => 1.0,
                XScales::Tensor(scale) => scale,
                XScales::Token(scales) => scales[row],
                XScales::Block(scales) => scales[row * given.len().div_ceil(BLOCK) + block],
            })
        };
        let x = match product {
            Product::Unrounded | Product::WeightOnly { act_scale: None } => Scaled::new(as_given(), |_| 1.0),
            Product::WeightOnly { act_scale: Some(factors) } => {
                Scaled::new(given.iter().zip(factors).map(|(x, factor)| stored_as(dtype, x * factor)), |_| {
                    1.0
                })
            }
            Product::Int8 if dtype == DType::I8 => Scaled::new(as_given(), |block| 1.0 / given_scale(block)),
            Product::Int8 => as_int8(&given),
            Product::E4m3(_) if dtype == DType::E4m3 => Scaled::new(as_given(), given_scale),
            Product::E4m3(scaling) => as_e4m3(&given, scaling, shared_scale),
        };
        let outcome = if as_given().chain(x.scales.iter().copied()).all(f64::is_finite) {
            Outcome::Computed
        } else {
            match product {
                // The quantiser never gives an s of zero to codes that are not all zero.
                Product::Int8
                    if x.scales[0].is_infinite() && dtype == DType::I8 && magnitude(&given) > 0.0 =>
                {
                    Outcome::Undefined
                }
                Product::Int8 => Outcome::AllNan,
                Product::Unrounded | Product::WeightOnly { .. } | Product::E4m3(_) => Outcome::Undefined,
            }
        };
        let c = operation.c.filter(|_| operation.epilogue.beta != 0.0);
        Self { row, x, c: c.map(|c| elements_of(c, row)), outcome }
    }
}

/// An expert's rows of x, in an operation that is valid.
pub(super) fn rows_of_expert(operation: &Operation, expert: usize) -> Range<usize> {
    match operation.routing {
        None => 0..operation.x.shape()[0],
        Some(Routing::PrefixSums(sums)) => sums[expert] as usize..sums[expert + 1] as usize,
        Some(Routing::Counts { counts, capacity }) => {
            expert * capacity..expert * capacity + counts[expert] as usize
        }
    }
}

/// The largest, ignoring NaN.
fn magnitude(values: &[f32]) -> f32 {
    values.iter().fold(0.0, |peak, value| peak.max(value.abs()))
}

fn dynamic_scale(peak: f32) -> f32 {
    peak.max(1e-4) / 448.0
}

/// The one scale of all of x, where the layer finds one.
pub(super) fn shared_scale(operation: &Operation) -> f32 {
    let Product::E4m3(ActivationScaling::Tensor) = definition(&operation.weights[0]).product() else {
        return 1.0;
    };
    let peaks = (0..operation.x.shape()[0]).map(|row| magnitude(&elements_of(operation.x, row)));
    dynamic_scale(peaks.fold(0.0, f32::max))
}

fn as_int8(given: &[f32]) -> Scaled {
    let s = 127.0 / magnitude(given).max(1e-5);
    Scaled::new(given.iter().map(|value| stored_as(DType::I8, value * s)), |_| 1.0 / f64::from(s))
}

fn as_e4m3(given: &[f32], scaling: ActivationScaling, shared_scale: f32) -> Scaled {
    let largest = magnitude(given);
    let scale_of_block = |block: &[f32]| match scaling {
        ActivationScaling::Static(scale) => scale,
        ActivationScaling::Tensor => shared_scale,
        ActivationScaling::Token => dynamic_scale(largest),
        ActivationScaling::CappedToken(cap) => dynamic_scale(if largest > cap { cap } else { largest }),
        ActivationScaling::Block => dynamic_scale(magnitude(block)),
    };
    let scales: Vec<f32> = given.chunks(BLOCK).map(scale_of_block).collect();
    let code = |(column, value): (usize, &f32)| stored_as(DType::E4m3, value / scales[column / BLOCK]);
    Scaled::new(given.iter().enumerate().map(code), |block| scales[block].into())
}
