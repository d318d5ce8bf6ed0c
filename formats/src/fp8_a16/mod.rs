//! e4m3 weights whose x stays in 16 bits.

mod pack;

use lowbit_kernels::catalog::formats;

use crate::format::{ActivationScaling, Decode, Description, Joining, Pack, Reshape, WeightFormat, Window};
use crate::{E4m3, Fp8Scales, Fp8Weights, Result};

/// e4m3 weights for 16-bit activations: `W[n, k] = value * scale`.
#[derive(Debug, Clone, PartialEq)]
pub struct Fp8A16Weights {
    /// Without a bias. Its scaling of x is not used.
    pub(crate) matrix: Fp8Weights,
    pub(crate) bias: Option<Vec<f32>>,
}

impl Fp8A16Weights {
    /// Takes the values, scales and bias.
    pub fn new(mut weights: Fp8Weights) -> Self {
        let bias = weights.bias.take();
        Self { matrix: weights, bias }
    }

    /// `[N, K]`.
    pub fn shape(&self) -> [usize; 2] {
        self.matrix.shape()
    }

    /// Row-major.
    pub fn values(&self) -> &[E4m3] {
        self.matrix.values()
    }

    /// The scales.
    pub fn scales(&self) -> &Fp8Scales {
        self.matrix.scales()
    }

    /// The same weights and bias for x that is quantised to e4m3.
    pub fn into_fp8(self) -> Fp8Weights {
        Fp8Weights { bias: self.bias, ..self.matrix }
    }
}

impl WeightFormat for Fp8A16Weights {
    fn describe(&self) -> Description<'_> {
        Description {
            name: "fp8-a16",
            format: formats::FP8_A16,
            takes_f32: false,
            stacks: true,
            act_scale: None,
            activations: None,
            int8_x: None,
        }
    }

    fn activations_mut(&mut self) -> Option<&mut ActivationScaling> {
        None
    }

    fn packer(&self) -> std::result::Result<&dyn Pack, &'static str> {
        Ok(self)
    }
}

impl Decode for Fp8A16Weights {
    #[inline(always)]
    fn decode_row(&self, row: usize, scratch: &mut [u8], out: &mut [f32]) {
        self.matrix.decode_row(row, scratch, out);
    }

    fn scale_after_sum(&self, row: usize) -> f32 {
        self.matrix.scale_after_sum(row)
    }
}

impl Reshape for Fp8A16Weights {
    fn k_unit(&self) -> usize {
        self.matrix.k_unit()
    }

    fn slice(&self, window: &Window) -> Result<Self> {
        self.matrix.slice(window).map(Self::new)
    }

    fn difference(&self, other: &Self, joining: Joining) -> Option<String> {
        self.matrix.difference(&other.matrix, joining)
    }

    fn fuse(shape: [usize; 2], parts: &[&Self]) -> Result<Self> {
        Fp8Weights::fuse(shape, &Vec::from_iter(parts.iter().map(|part| &part.matrix))).map(Self::new)
    }
}
