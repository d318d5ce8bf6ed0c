//! Tokens in f64, as the operations define them.

use std::ops::Range;

use super::definitions::{Product, definition};
use super::int8_grid::Int8Grid;
use super::normed::{Leeway, after_norm};
use super::numbers::{elements_of, stored_as};
use super::scaled::{BLOCK, Scaled};
use crate::op::{Operation, RmsNorm, Routing, XScales};
use crate::{ActivationScaling, DType};

/// One row of x.
pub(super) struct Token {
    pub row: usize,
    pub x: Scaled,
    /// What a norm adds to the error.
    pub leeway: Option<Leeway>,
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

type Parts = (Scaled, Option<Leeway>, Outcome);

impl Token {
    pub fn new(operation: &Operation, norm: Option<&RmsNorm>, row: usize, shared_scale: f32) -> Self {
        let (x, leeway, outcome) = match norm {
            Some(norm) => Self::normed(operation, norm, row, shared_scale),
            None => Self::as_given(operation, row, shared_scale),
        };
        let c = operation.c.filter(|_| operation.epilogue.beta != 0.0);
        Self { row, x, leeway, c: c.map(|c| elements_of(c, row)), outcome }
    }

    fn normed(operation: &Operation, norm: &RmsNorm, row: usize, shared_scale: f32) -> Parts {
        let (product, given) =
            (definition(&operation.weights[0]).product(operation.x.dtype()), elements_of(operation.x, row));
        let Some(values) = after_norm(&given, norm) else {
            let is_nan = matches!(product, Product::Int8) && given.iter().any(|value| !value.is_finite());
            let outcome = if is_nan { Outcome::AllNan } else { Outcome::Undefined };
            return (Scaled::new(given.iter().map(|_| 0.0), |_| 1.0), None, outcome);
        };
        let in_f32 = || Vec::from_iter(values.iter().map(|&value| value as f32));
        let coded = |token: Quantizing| {
            let leeway = Leeway::of_codes(token.codes, &token.values);
            (token.rounded(), leeway)
        };
        let (x, leeway) = match product {
            Product::Unrounded => {
                (Scaled::new(values.iter().copied(), |_| 1.0), Leeway::of_f32(values.len()))
            }
            Product::WeightOnly { .. } | Product::ExactWeights => {
                let act_scale =
                    if let Product::WeightOnly { act_scale } = product { act_scale } else { None };
                let factor = |column: usize| act_scale.map_or(1.0, |factors| f64::from(factors[column]));
                let factors =
                    norm.gains.iter().enumerate().map(|(column, &gain)| f64::from(gain) * factor(column));
                let values = values.iter().enumerate().map(|(column, value)| value * factor(column));
                (Scaled::new(values, |_| 1.0), Leeway::of_halves(operation.x.dtype(), factors))
            }
            Product::Int8 => coded(for_int8(&in_f32())),
            Product::ScaledInt8(scaling) => {
                let values = in_f32();
                let grid = Int8Grid::for_token(&values, scaling);
                (grid.snapped(&values), Leeway::of_grid(&grid, &values))
            }
            Product::E4m3(scaling) => coded(for_e4m3(&in_f32(), scaling, shared_scale)),
        };
        (x, Some(leeway), Outcome::Computed)
    }

    fn as_given(operation: &Operation, row: usize, shared_scale: f32) -> Parts {
        let (product, dtype) =
            (definition(&operation.weights[0]).product(operation.x.dtype()), operation.x.dtype());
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
            Product::Unrounded | Product::ExactWeights | Product::WeightOnly { act_scale: None } => {
                Scaled::new(as_given(), |_| 1.0)
            }
            Product::WeightOnly { act_scale: Some(factors) } => {
                Scaled::new(given.iter().zip(factors).map(|(x, factor)| stored_as(dtype, x * factor)), |_| {
                    1.0
                })
            }
            Product::Int8 if dtype == DType::I8 => Scaled::new(as_given(), |block| 1.0 / given_scale(block)),
            Product::Int8 => for_int8(&given).rounded(),
            Product::ScaledInt8(scaling) => Int8Grid::for_token(&given, scaling).snapped(&given),
            Product::E4m3(_) if dtype == DType::E4m3 => Scaled::new(as_given(), given_scale),
            Product::E4m3(scaling) => for_e4m3(&given, scaling, shared_scale).rounded(),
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
                Product::Unrounded
                | Product::WeightOnly { .. }
                | Product::ExactWeights
                | Product::ScaledInt8(_)
                | Product::E4m3(_) => Outcome::Undefined,
            }
        };
        (x, None, outcome)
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
pub(super) fn shared_scale(operation: &Operation, norm: Option<&RmsNorm>) -> f32 {
    let Product::E4m3(ActivationScaling::Tensor) =
        definition(&operation.weights[0]).product(operation.x.dtype())
    else {
        return 1.0;
    };
    let peak = |row: usize| {
        let given = elements_of(operation.x, row);
        let Some(norm) = norm else { return magnitude(&given) };
        after_norm(&given, norm).into_iter().flatten().fold(0.0, |peak, value| (value.abs() as f32).max(peak))
    };
    dynamic_scale((0..operation.x.shape()[0]).map(peak).fold(0.0, f32::max))
}

/// A token that a quantiser has scaled, and has yet to round.
pub(super) struct Quantizing {
    codes: DType,
    values: Vec<f32>,
    /// What multiplies each block's codes.
    pub scales: Vec<f64>,
}

impl Quantizing {
    fn rounded(self) -> Scaled {
        Scaled::new(self.values.iter().map(|&value| stored_as(self.codes, value)), |block| self.scales[block])
    }
}

fn for_int8(given: &[f32]) -> Quantizing {
    let s = 127.0 / magnitude(given).max(1e-5);
    let scales = vec![1.0 / f64::from(s); given.len().div_ceil(BLOCK)];
    Quantizing { codes: DType::I8, values: given.iter().map(|value| value * s).collect(), scales }
}

pub(super) fn for_e4m3(given: &[f32], scaling: ActivationScaling, shared_scale: f32) -> Quantizing {
    let largest = magnitude(given);
    let scale_of_block = |block: &[f32]| match scaling {
        ActivationScaling::Static(scale) => scale,
        ActivationScaling::Tensor => shared_scale,
        ActivationScaling::Token => dynamic_scale(largest),
        ActivationScaling::CappedToken(cap) => dynamic_scale(if largest > cap { cap } else { largest }),
        ActivationScaling::Block => dynamic_scale(magnitude(block)),
    };
    let scales: Vec<f32> = given.chunks(BLOCK).map(scale_of_block).collect();
    let values = given.iter().enumerate().map(|(column, value)| value / scales[column / BLOCK]).collect();
    Quantizing { codes: DType::E4m3, values, scales: scales.into_iter().map(f64::from).collect() }
}
