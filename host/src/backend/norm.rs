//! A layer's norm on a card.

use lowbit_formats::op::RmsNorm;
use lowbit_kernels::layout::Input;
use lowbit_kernels::params::Norm;

use super::weights::DeviceWeights;
use crate::error::Result;
use crate::gpu::{Allocation, Gpu};

/// The base-2 logarithm of the most that a normalised 16-bit x may be, which leaves f16 a bit to spare.
const TOP_EXPONENT: f64 = 15.0;
/// The least and the greatest power of two that alpha gives back. With the first, its product with a channel's scale
/// stays far from underflow.
const GAIN_EXPONENTS: [f64; 2] = [-40.0, 127.0];

/// The power of two by which to divide normalised rows of `k` columns, whose largest factor is this, for a product
/// that takes such x.
pub fn gain_for(x: Input, k: f64, largest_factor: f64) -> f64 {
    match x {
        Input::Half => {
            // A token with one value that is not zero gives the most.
            let most = k.sqrt() * largest_factor;
            2f64.powi((most.log2().ceil() - TOP_EXPONENT).clamp(GAIN_EXPONENTS[0], GAIN_EXPONENTS[1]) as i32)
        }
        // A quantiser works in f32, and its caps and static scales are for the true values.
        Input::Quantized(_) => 1.0,
    }
}

pub struct DeviceNorm {
    factors: Allocation,
    epsilon: f32,
    inverse_k: f32,
    /// The power of two by which the factors are too small, and which the epilogue's alpha has to give back.
    pub gain: f32,
}

impl DeviceNorm {
    /// The norm has a gain for each of the weights' logical columns.
    pub fn new(gpu: &Gpu, weights: &DeviceWeights, norm: &RmsNorm) -> Result<Self> {
        let (format, k) = (weights.shape.format, f64::from(weights.k));
        let factors = weights.packed_factors(norm.gains());
        let gain = gain_for(format.x, k, factors.iter().fold(0.0, |most, factor| factor.abs().max(most)));
        let mut table: Vec<f32> = factors.iter().map(|factor| (factor / gain) as f32).collect();
        table.resize((weights.shape.steps * format.step_k()) as usize, 0.0);
        Ok(Self {
            factors: gpu.upload_immutable(&table)?,
            epsilon: norm.epsilon(),
            inverse_k: k.recip() as f32,
            gain: gain as f32,
        })
    }

    pub fn bytes(&self) -> usize {
        self.factors.bytes()
    }

    /// As a kernel takes it.
    pub fn params(&self) -> Norm {
        Norm { factors: self.factors.address(), epsilon: self.epsilon, inverse_k: self.inverse_k }
    }
}
