//! A block's norm on a card. Experts differ in their columns and factors, so its table has only the gains.

use lowbit_formats::op::RmsNorm;
use lowbit_kernels::params::{Norm, ROUTER_CHUNK};

use super::stack::Stack;
use crate::backend::norm::gain_for;
use crate::error::Result;
use crate::gpu::{Allocation, Gpu};

pub struct BlockNorm {
    gains: Allocation,
    largest_gain: f32,
    epsilon: f32,
    hidden: f64,
}

impl BlockNorm {
    pub fn new(gpu: &Gpu, norm: &RmsNorm) -> Result<Self> {
        let mut gains = norm.gains().to_vec();
        gains.resize(gains.len().next_multiple_of(ROUTER_CHUNK as usize), 0.0);
        Ok(Self {
            largest_gain: gains.iter().fold(0.0, |most, gain| gain.abs().max(most)),
            gains: gpu.upload_immutable(&gains)?,
            epsilon: norm.epsilon(),
            hidden: norm.gains().len() as f64,
        })
    }

    pub fn bytes(&self) -> usize {
        self.gains.bytes()
    }

    /// As a kernel takes it.
    pub fn params(&self) -> Norm {
        Norm { factors: self.gains.address(), epsilon: self.epsilon, inverse_k: self.hidden.recip() as f32 }
    }

    /// The power of two by which a stack's rows are made too small, and which its product has to give back.
    pub fn gain_for(&self, stack: &Stack) -> f32 {
        let largest = f64::from(self.largest_gain) * f64::from(stack.largest_factor);
        gain_for(stack.weights.shape.format.x, self.hidden, largest) as f32
    }
}
