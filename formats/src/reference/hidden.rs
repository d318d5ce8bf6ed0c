//! The values between an expert's layers. Unlike x they are known only within bounds, and so are their codes.
//!
//! So the reference leaves them unrounded, and counts each rounding as an error of up to half a step.

use super::definitions::Product;
use super::estimate::{Estimate, F32_ERROR, STEEPEST};
use super::int8_grid::Int8Grid;
use super::normed::Leeway;
use super::numbers::half_step;
use super::scaled::{BLOCK, Scaled};
use super::tokens::{Outcome, Token, for_e4m3};
use crate::moe::Gating;
use crate::op::Activation;
use crate::{ActivationScaling, DType, Int8Scaling};

const GREATEST_E4M3: f64 = 448.0;
/// Half a step of e4m3 is at most this share of a normal value.
const E4M3_ERROR: f64 = 1.0 / 16.0;

pub(super) fn gated(gating: Gating, gate: Estimate, up: Estimate) -> Estimate {
    match gating {
        Gating::Activated(Activation::Silu) => up.times_independent(silu(gate)),
        Gating::Activated(
            activation @ (Activation::Identity
            | Activation::Relu
            | Activation::Gelu
            | Activation::ReluSquared),
        ) => up.times_independent(gate.activated(activation)),
        Gating::Clamped { limit, alpha } => {
            let (limit, alpha) = (f64::from(limit), f64::from(alpha));
            // `g sigmoid(alpha g)` is `silu(alpha g) / alpha`.
            let steeper = gate.limited(f64::NEG_INFINITY, limit).scaled(alpha).rounded_unless(false);
            let activated = silu(steeper).scaled(alpha.recip());
            up.limited(-limit, limit).plus([1.0, 0.0], false).times_independent(activated)
        }
    }
}

/// Carries errors by SiLU's slope near this value. Its steepest would be twice that on average, and hide faults.
fn silu(gate: Estimate) -> Estimate {
    /// The most that the slope changes over a unit.
    const CURVATURE: f64 = 0.5;
    let sigmoid = 0.5 + 0.5 * (0.5 * gate.value).tanh();
    let slope = (sigmoid * (1.0 + gate.value * (1.0 - sigmoid))).abs() + CURVATURE * gate.bound;
    // Of an exact value, there is only the error of the function itself.
    let own = Estimate::exactly(gate.value).activated(Activation::Silu);
    own.with_errors_of(gate.scaled(slope.min(STEEPEST)))
}

/// One token's gated values as the input of down, whose product this is. `x` is the block's type.
pub(super) fn token_for_down(row: usize, gated: Vec<Estimate>, product: Product, x: DType) -> Token {
    let mut values = Vec::from_iter(gated.into_iter().map(|value| value.maybe_stored_as(x)));
    let mut fits = values.iter().all(|value| value.fits(x));
    let unscaled = |values: &[Estimate]| Scaled::new(values.iter().map(|value| value.value), |_| 1.0);
    let scaled = match product {
        Product::Unrounded | Product::ExactWeights | Product::WeightOnly { act_scale: None } => {
            unscaled(&values)
        }
        Product::WeightOnly { act_scale: Some(factors) } => {
            for (value, &factor) in values.iter_mut().zip(factors) {
                *value = value.scaled(factor.into()).rounded_unless(false).maybe_stored_as(x);
                fits &= value.fits(x);
            }
            unscaled(&values)
        }
        Product::Int8 => {
            allow_for_int8(&mut values);
            unscaled(&values)
        }
        Product::ScaledInt8(scaling) => {
            allow_for_grid(&mut values, scaling);
            unscaled(&values)
        }
        Product::E4m3(scaling) => allow_for_e4m3(&mut values, scaling),
    };
    let outcome = if fits { Outcome::Computed } else { Outcome::Undefined };
    Token { row, x: scaled, leeway: Some(Leeway::Each(values)), c: None, outcome }
}

fn allow_for_int8(values: &mut [Estimate]) {
    let peak = values.iter().fold(1e-5, |peak, value| value.greatest_size().max(peak));
    let error = peak * (0.5 / 127.0 + 2.0 * F32_ERROR);
    values.iter_mut().for_each(|value| *value = value.with_rounding(error));
}

fn allow_for_grid(values: &mut [Estimate], scaling: Int8Scaling) {
    let extremes = values.iter().flat_map(|value| [value.value - value.bound, value.value + value.bound]);
    let coarsest = Int8Grid::for_token(&Vec::from_iter(extremes.map(|value| value as f32)), scaling);
    // Half a step, and f32's errors in a quotient of up to 256 steps.
    let error = f64::from(coarsest.step) * (0.5 + 512.0 * F32_ERROR);
    let [low, high] = coarsest.saturation();
    values.iter_mut().for_each(|value| *value = value.limited(low, high).with_rounding(error));
}

/// Also gives the values as the tensor core has them, but for their rounding.
fn allow_for_e4m3(values: &mut [Estimate], scaling: ActivationScaling) -> Scaled {
    let scales_for = |size: fn(&Estimate) -> f64| {
        for_e4m3(&Vec::from_iter(values.iter().map(|value| size(value) as f32)), scaling, 1.0).scales
    };
    let scales = scales_for(|value| value.value);
    let least = scales_for(|value| (value.value.abs() - value.bound).max(0.0));
    let greatest = scales_for(|value| value.greatest_size());
    for (column, value) in values.iter_mut().enumerate() {
        let (least, greatest) = (least[column / BLOCK], greatest[column / BLOCK]);
        // Only a static or capped scale saturates. Any other is large enough for every value.
        let limit = GREATEST_E4M3 * greatest;
        let kept = value.limited(-limit, limit).rounded_unless(false);
        let size = kept.greatest_size();
        let of_its_binade = half_step(size / least, DType::E4m3) * greatest;
        let of_any_binade = (E4M3_ERROR * size).max(half_step(0.0, DType::E4m3) * greatest);
        *value = kept.with_rounding(of_its_binade.min(of_any_binade));
    }
    let codes = values.iter().enumerate().map(|(column, value)| value.value / scales[column / BLOCK]);
    Scaled::new(codes, |block| scales[block])
}
