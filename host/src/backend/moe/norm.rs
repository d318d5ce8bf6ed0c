//! A block's norm on a card. Experts differ in their columns and factors, so its table has only the gains.

use lowbit_formats::op::RmsNorm;
use lowbit_kernels::layout::Input;
use lowbit_kernels::params::{Norm, ROUTER_CHUNK};

use super::stack::Stack;
use crate::backend::norm::gain_for;
use crate::error::Result;
use crate::gpu::{Allocation, Gpu};

pub struct BlockNorm {
    /// The gains, and then the same divided by the power of two that 16-bit rows need where experts have no factors.
    gains: Allocation,
    largest_gain: f32,
    epsilon: f32,
    hidden: f64,
}

impl BlockNorm {
    pub fn new(gpu: &Gpu, norm: &RmsNorm) -> Result<Self> {
        let mut gains = norm.gains().to_vec();
        gains.resize(gains.len().next_multiple_of(ROUTER_CHUNK as usize), 0.0);
        let hidden = norm.gains().len() as f64;
        let largest_gain = gains.iter().fold(0.0, |most, gain| gain.abs().max(most));
        let power = gain_for(Input::Half, hidden, largest_gain.into()) as f32;
        gains.extend_from_within(..);
        let half = gains.len() / 2;
        gains[half..].iter_mut().for_each(|gain| *gain /= power);
        Ok(Self { gains: gpu.upload_immutable(&gains)?, largest_gain, epsilon: norm.epsilon(), hidden })
    }

    pub fn bytes(&self) -> usize {
        self.gains.bytes()
    }

    /// As a kernel takes it.
    pub fn params(&self) -> Norm {
        Norm { factors: self.gains.address(), epsilon: self.epsilon, inverse_k: self.hidden.recip() as f32 }
    }

    /// As a layer's prologue takes it for 16-bit rows, which come out too small by [`Self::gain_for`].
    pub fn within_halves(&self) -> Norm {
        Norm { factors: self.gains.address() + self.gains.bytes() as u64 / 2, ..self.params() }
    }

    /// The power of two by which a stack's rows are made too small, and which its product has to give back.
    pub fn gain_for(&self, stack: &Stack) -> f32 {
        let largest = f64::from(self.largest_gain) * f64::from(stack.largest_factor);
        gain_for(stack.weights.shape.format.x, self.hidden, largest) as f32
    }
}
