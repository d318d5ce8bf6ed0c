//! A value with its error bounds, and how the epilogue's steps change them.

use super::numbers::{half_step, stored_as};
use crate::DType;
use crate::op::Activation;

/// The relative error of one f32 operation that truncates, as a tensor core's additions do.
pub(super) const F32_ERROR: f64 = f32::EPSILON as f64;
/// A generous count of the f32 roundings in one step of an epilogue: scales, reciprocals and sums.
const EPILOGUE_ERROR: f64 = 4.0 * F32_ERROR;
/// The PTX manual's bound on the relative error of `tanh.approx.f32`.
const TANH_ERROR: f64 = 1.0 / 2048.0;
/// Neither GELU nor SiLU is steeper than this.
pub(super) const STEEPEST: f64 = 1.13;
/// By Hoeffding's inequality, independent errors pass this many deviations with a chance under 5e-11.
pub(super) const DEVIATIONS: f64 = 7.0;

/// An output before it is rounded to its type.
#[derive(Debug, Clone, Copy)]
pub(super) struct Estimate {
    pub value: f64,
    /// No element of a correct result is further off.
    pub bound: f64,
    /// Over many elements, the root-mean-square error is less than this.
    pub typical: f64,
}

impl Estimate {
    pub fn exactly(value: f64) -> Self {
        Self { value, bound: 0.0, typical: 0.0 }
    }

    /// Adds a source of error that is never above `worst`, and is the sum of a part no greater than
    /// `systematic` and independent parts whose deviation is at most `deviation`.
    pub fn with_error(self, worst: f64, systematic: f64, deviation: f64) -> Self {
        Self {
            value: self.value,
            bound: self.bound + worst.min(systematic + DEVIATIONS * deviation),
            typical: self.typical + worst.min(systematic + deviation),
        }
    }

    pub fn widened(self, error: f64) -> Self {
        self.with_error(error, error, 0.0)
    }

    /// Adds the errors, but not the value, of one whose errors have other causes. Their squares add, on average.
    pub fn with_errors_of(self, other: Self) -> Self {
        Self {
            value: self.value,
            bound: self.bound + other.bound,
            typical: self.typical.hypot(other.typical),
        }
    }

    /// Adds a rounding of at most `error`, which has nothing to do with the errors so far.
    pub fn with_rounding(self, error: f64) -> Self {
        self.with_errors_of(Self::exactly(0.0).widened(error))
    }

    /// As one of this many elements. The fewer they are, the less their errors average out.
    pub fn one_of(self, elements: usize) -> Self {
        Self { typical: self.bound.min(self.typical * (1.0 + 6.0 / (elements as f64).sqrt())), ..self }
    }

    pub fn greatest_size(self) -> f64 {
        self.value.abs() + self.bound
    }

    /// Whether it is surely finite in this type.
    pub fn fits(self, dtype: DType) -> bool {
        stored_as(dtype, self.greatest_size() as f32).is_finite()
    }

    /// Allows for a rounding to this type, which a device may make or not.
    pub fn maybe_stored_as(self, dtype: DType) -> Self {
        self.with_rounding(half_step(self.greatest_size(), dtype))
    }

    /// Clamps it, which takes up as much of an error as the value lies outside.
    pub fn limited(self, low: f64, high: f64) -> Self {
        let value = self.value.clamp(low, high);
        let bound = (self.bound - (self.value - value).abs()).max(0.0);
        Self { value, bound, typical: self.typical.min(bound) }
    }

    /// Allows for adding `k` terms in f32, in any order, given the sum of their sizes and of their squares.
    /// Each addition loses at most a last place of a partial sum.
    pub fn summed_in_f32(self, k: usize, sizes: f64, squares: f64) -> Self {
        let loss = (k + 1) as f64 * F32_ERROR;
        self.with_error(loss * sizes, loss * self.value.abs(), loss * squares.sqrt())
    }

    fn map(self, value: f64, error: impl Fn(f64) -> f64) -> Self {
        Self { value, bound: error(self.bound), typical: error(self.typical) }
    }

    pub fn scaled(self, factor: f64) -> Self {
        self.map(self.value * factor, |error| error * factor.abs())
    }

    /// Allows for f32 arithmetic, which may also flush a tiny result to zero.
    pub fn rounded_unless(self, exact: bool) -> Self {
        if exact {
            self
        } else {
            self.widened(EPILOGUE_ERROR * self.value.abs() + f64::from(f32::MIN_POSITIVE))
        }
    }

    pub fn plus(self, addends: [f64; 2], exact: bool) -> Self {
        let sizes = self.value.abs() + addends[0].abs() + addends[1].abs();
        let rounding = if exact { 0.0 } else { EPILOGUE_ERROR * sizes };
        Self { value: self.value + addends[0] + addends[1], ..self }.widened(rounding)
    }

    pub fn times(self, other: Self) -> Self {
        let error =
            |ours: f64, theirs: f64| self.value.abs() * theirs + other.value.abs() * ours + ours * theirs;
        let (bound, typical) = (error(self.bound, other.bound), error(self.typical, other.typical));
        Self { value: self.value * other.value, bound, typical }.rounded_unless(false)
    }

    /// As [`times`](Self::times), for factors whose errors have different causes.
    pub fn times_independent(self, other: Self) -> Self {
        let typical =
            (self.value * other.typical).hypot(other.value * self.typical) + self.typical * other.typical;
        let product = self.times(other);
        Self { typical: typical + Self::exactly(product.value).rounded_unless(false).typical, ..product }
    }

    pub fn activated(self, activation: Activation) -> Self {
        let v = self.value;
        // Both smooth functions are `v / 2 * (1 + tanh(..))`.
        let smooth = |argument: f64| {
            let own = 0.5 * (TANH_ERROR + EPILOGUE_ERROR);
            self.map(0.5 * v * (1.0 + argument.tanh()), |error| STEEPEST * error + own * (v.abs() + error))
        };
        let positive = if v < 0.0 { self.map(0.0, |error| (v + error).max(0.0)) } else { self };
        match activation {
            Activation::Identity => self,
            Activation::Relu => positive,
            Activation::ReluSquared => positive.times(positive),
            Activation::Gelu => smooth(0.797_884_560_8 * (v + 0.044_715 * v.powi(3))),
            Activation::Silu => smooth(0.5 * v),
        }
    }
}
