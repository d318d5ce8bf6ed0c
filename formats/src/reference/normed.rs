//! Tokens after RMSNorm, and how far from them a correct layer's own can be.

use super::estimate::{Estimate, F32_ERROR};
use super::independent::IndependentSum;
use super::int8_grid::Int8Grid;
use super::numbers::stored_as;
use super::scaled::{BLOCK, Scaled};
use crate::DType;
use crate::op::RmsNorm;

/// The most that rounding to bf16 moves a value, as a share of it.
const BF16_ERROR: f64 = 1.0 / 256.0;
/// An f16 subnormal is off by at most 2^-25, and a kernel puts the greatest value that a norm can give above 2^14.
const F16_FLOOR: f64 = 1.0 / (1u64 << 39) as f64;

/// The normalised row. `None` if the sum of squares is not finite in f32, which leaves the result undefined.
pub(super) fn after_norm(given: &[f32], norm: &RmsNorm) -> Option<Vec<f64>> {
    let squares: f64 = given.iter().map(|&value| f64::from(value).powi(2)).sum();
    let mean = squares / given.len() as f64 + f64::from(norm.epsilon);
    let root = if mean < f32::MIN_POSITIVE.into() { f64::INFINITY } else { mean.sqrt() };
    let element = |(&value, &gain): (&f32, &f32)| f64::from(value) / root * f64::from(gain);
    (squares as f32).is_finite().then(|| given.iter().zip(&norm.gains).map(element).collect())
}

/// The relative error of a normalised value in f32, or of a scale or a quotient made from such. The squares are added
/// in at least 32 runs side by side, and the root halves their error. The rest is a few products and reciprocals.
fn f32_error(k: usize) -> f64 {
    (12.0 + k as f64 / 128.0) * F32_ERROR
}

/// What a token that a device computes may differ by, beyond the errors of a token that is given.
pub(super) enum Leeway {
    /// Each value may be off by a share of itself, and by `floor`.
    Rounding { share: f64, floor: f64 },
    /// Each code may be off by its entry, which is zero unless its value is all but on a boundary between two.
    Codes(Vec<f64>),
    /// Each value, with its scale in it, has errors of its own.
    Each(Vec<Estimate>),
}

impl Leeway {
    /// For values that stay in f32.
    pub fn of_f32(k: usize) -> Self {
        Self::Rounding { share: f32_error(k), floor: 0.0 }
    }

    /// For values that are rounded once, as coarsely as bf16 does, before or after the root is applied. `factors` are
    /// all that multiplies each column.
    pub fn of_halves(x: DType, factors: impl ExactSizeIterator<Item = f64>) -> Self {
        let k = factors.len();
        let greatest = (k as f64).sqrt() * factors.fold(0.0, |greatest, factor| factor.abs().max(greatest));
        let floor = if x == DType::F16 { F16_FLOOR * greatest } else { 0.0 };
        Self::Rounding { share: BF16_ERROR + f32_error(k), floor }
    }

    /// For values that are scaled already, and are about to be stored as `codes`.
    pub fn of_codes(codes: DType, values: &[f32]) -> Self {
        // The value and its scale may err in opposite directions.
        let share = 2.0 * f32_error(values.len()) as f32;
        let span = |&value: &f32| {
            (stored_as(codes, value * (1.0 + share)) - stored_as(codes, value * (1.0 - share))).abs()
        };
        Self::Codes(values.iter().map(span).collect())
    }

    /// For values that are about to be put on this grid, where each stands with its scale in it.
    pub fn of_grid(grid: &Int8Grid, values: &[f32]) -> Self {
        let share = 2.0 * f32_error(values.len()) as f32;
        Self::Codes(values.iter().map(|&value| grid.doubt(value, share)).collect())
    }

    /// Adds its effect to the estimate of `x · w`.
    pub fn widen_sum(&self, sum: Estimate, x: &Scaled, w: &Scaled) -> Estimate {
        match self {
            Self::Rounding { share, floor } => {
                let [mut sizes, mut squares, mut weights] = [0.0; 3];
                for (x, w) in x.values.iter().zip(&w.values) {
                    sizes += (x * w).abs();
                    squares += (x * w).powi(2);
                    weights += w.abs();
                }
                // Roundings are independent, unless the values are alike and the whole sum moves by one share. The
                // same rounding cannot do both, so the second counts only by its excess.
                let deviation = share * f64::sqrt(squares);
                let together = (share * sum.value.abs() - deviation).max(0.0);
                sum.with_error(share * sizes, together, deviation).widened(floor * weights)
            }
            Self::Codes(spans) => {
                let of_scales = f32_error(spans.len());
                let blocks = x.by_block().zip(w.by_block()).zip(spans.chunks(BLOCK));
                let errors = blocks.map(|(((x, x_scale), (w, w_scale)), spans)| {
                    let part: f64 = x.iter().zip(w).map(|(x, w)| x * w).sum();
                    let flips: f64 = w.iter().zip(spans).map(|(w, span)| w.abs() * span).sum();
                    (flips + of_scales * (part.abs() + flips)) * (x_scale * w_scale).abs()
                });
                sum.widened(errors.sum())
            }
            Self::Each(values) => {
                let weights = w.by_block().flat_map(|(w, scale)| w.iter().map(move |w| w * scale));
                let mut products = IndependentSum::default();
                values.iter().zip(weights).for_each(|(value, w)| products.add(value.scaled(w)));
                sum.with_errors_of(products.estimate())
            }
        }
    }
}
