//! Dense e4m3 weights.

mod decode;
mod pack;
pub(crate) mod quantize;
mod reshape;

use lowbit_kernels::catalog::formats;
use rayon::prelude::*;

use crate::error::{check_finite, check_length, finite_vector};
use crate::format::{ActivationScaling, Description, FP8_BLOCK, Pack, WeightFormat};
use crate::limits::check_shape;
use crate::{E4m3, Error, Result, buffer, threads};

/// The scales of e4m3 weights. They multiply.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub enum Fp8Scales {
    /// One for the matrix.
    Tensor(f32),
    /// `[N]`.
    Channel(Vec<f32>),
    /// `[N, ceil(K / 128)]`. Each row has its own, so that matrices can be cut or fused at any row.
    Block(Vec<f32>),
}

impl Fp8Scales {
    /// From a checkpoint's `[ceil(N / block[0]), ceil(K / block[1])]` grid of scales for `[N, K]` weights.
    pub fn from_blocks([n, k]: [usize; 2], block: [usize; 2], grid: &[f32]) -> Result<Self> {
        check_shape(n, k)?;
        let [height, width] = block;
        if height == 0 || width == 0 || !(width.is_multiple_of(FP8_BLOCK) || width >= k) {
            return Err(Error::Invalid(format!(
                "FP8 blocks of {height} x {width} are not supported; their width must be a multiple of {FP8_BLOCK}"
            )));
        }
        let across = k.div_ceil(width);
        check_length("the block-scale tensor", grid.len(), n.div_ceil(height) * across)?;
        check_finite("the block-scale tensor", grid.iter().copied())?;
        let row =
            |row| (0..k).step_by(FP8_BLOCK).map(move |column| grid[row / height * across + column / width]);
        buffer::try_collect(n * k.div_ceil(FP8_BLOCK), (0..n).flat_map(row)).map(Self::Block)
    }

    #[inline]
    fn are_by_block(&self) -> bool {
        match self {
            Self::Tensor(_) | Self::Channel(_) => false,
            Self::Block(_) => true,
        }
    }

    pub(crate) fn try_clone(&self) -> Result<Self> {
        match self {
            Self::Tensor(scale) => Ok(Self::Tensor(*scale)),
            Self::Channel(scales) => buffer::try_copied(scales).map(Self::Channel),
            Self::Block(scales) => buffer::try_copied(scales).map(Self::Block),
        }
    }

    pub(crate) fn validated(self, [n, k]: [usize; 2]) -> Result<Self> {
        let what = "the scale tensor";
        match self {
            Self::Tensor(scale) => check_finite(what, [scale]).map(|()| self),
            Self::Channel(scales) => finite_vector(what, scales, n).map(Self::Channel),
            Self::Block(scales) => finite_vector(what, scales, n * k.div_ceil(FP8_BLOCK)).map(Self::Block),
        }
    }
}

/// e4m3 weights for e4m3 activations: `W[n, k] = value * scale`.
#[derive(Debug, Clone, PartialEq)]
pub struct Fp8Weights {
    pub(crate) shape: [usize; 2],
    pub(crate) values: Vec<E4m3>,
    pub(crate) scales: Fp8Scales,
    pub(crate) activations: ActivationScaling,
    pub(crate) bias: Option<Vec<f32>>,
}

impl Fp8Weights {
    /// Takes row-major `[N, K]` values. x is scaled by block if the weights are, and otherwise by token.
    pub fn new([n, k]: [usize; 2], values: Vec<E4m3>, scales: Fp8Scales) -> Result<Self> {
        check_shape(n, k)?;
        check_length("the weight matrix", values.len(), n * k)?;
        check_no_nan(&values, k)?;
        let scales = scales.validated([n, k])?;
        let activations =
            if scales.are_by_block() { ActivationScaling::Block } else { ActivationScaling::Token };
        Ok(Self { shape: [n, k], values, scales, activations, bias: None })
    }

    /// Sets how 16-bit x is quantised.
    pub fn with_activations(mut self, activations: ActivationScaling) -> Result<Self> {
        self.activations = activations.validated()?;
        Ok(self)
    }

    /// `[N, K]`.
    pub fn shape(&self) -> [usize; 2] {
        self.shape
    }

    /// Row-major.
    pub fn values(&self) -> &[E4m3] {
        &self.values
    }

    /// The scales.
    pub fn scales(&self) -> &Fp8Scales {
        &self.scales
    }

    /// How 16-bit x is quantised.
    pub fn activations(&self) -> ActivationScaling {
        self.activations
    }

    /// The scale of a row's `block`th 128 columns.
    #[inline]
    pub(crate) fn scale(&self, row: usize, block: usize) -> f32 {
        match &self.scales {
            Fp8Scales::Tensor(scale) => *scale,
            Fp8Scales::Channel(scales) => scales[row],
            Fp8Scales::Block(scales) => scales[row * self.shape[1].div_ceil(FP8_BLOCK) + block],
        }
    }

    #[inline(always)]
    pub(crate) fn row(&self, row: usize) -> &[E4m3] {
        &self.values[row * self.shape[1]..][..self.shape[1]]
    }
}

impl WeightFormat for Fp8Weights {
    fn describe(&self) -> Description<'_> {
        Description {
            name: "fp8",
            format: formats::FP8,
            takes_f32: false,
            stacks: true,
            act_scale: None,
            activations: Some(self.activations),
            int8_x: None,
        }
    }

    fn activations_mut(&mut self) -> Option<&mut ActivationScaling> {
        Some(&mut self.activations)
    }

    fn packer(&self) -> std::result::Result<&dyn Pack, &'static str> {
        Ok(self)
    }
}

pub(crate) fn check_no_nan(values: &[E4m3], columns: usize) -> Result<()> {
    // A fold with no early exit vectorises, which `any` does not.
    let holds_nan = |row: &[E4m3]| row.iter().fold(false, |nan, value| nan | value.is_nan());
    match threads::run(|| values.par_chunks(columns).position_first(holds_nan)) {
        Some(row) => {
            let column = values[row * columns..].iter().take_while(|value| !value.is_nan()).count();
            Err(Error::Invalid(format!(
                "row {row} of the weights holds a NaN, at column {column}; weights must be finite"
            )))
        }
        None => Ok(()),
    }
}
