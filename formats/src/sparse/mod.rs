//! e4m3 weights with 2:4 sparsity.

mod compress;
mod decode;
mod pack;
pub(crate) mod quantize;
mod reshape;

use lowbit_kernels::catalog::formats;
use rayon::prelude::*;

use crate::format::{ActivationScaling, Codes, Description, Pack, WeightFormat};
use crate::fp8::{Fp8Scales, Fp8Weights};
use crate::{E4m3, Error, Result, buffer, threads};

/// e4m3 weights of which at most two in each four columns are not zero. Scales are per channel.
#[derive(Debug, Clone, PartialEq)]
pub struct SparseWeights {
    pub(crate) shape: [usize; 2],
    /// `[N, ceil(K / 4), 2]`. A value whose position is past K is zero.
    pub(crate) values: Vec<E4m3>,
    /// A nibble for each four columns: the first kept position, and above it the second, which is greater.
    pub(crate) positions: Codes,
    pub(crate) scales: Vec<f32>,
    pub(crate) activations: ActivationScaling,
    pub(crate) bias: Option<Vec<f32>>,
}

impl SparseWeights {
    /// Sets how 16-bit x is quantised; by token unless set. Block scaling is refused.
    pub fn with_activations(mut self, activations: ActivationScaling) -> Result<Self> {
        if activations == ActivationScaling::Block {
            return Err(no_blocks());
        }
        self.activations = activations.validated()?;
        Ok(self)
    }

    /// The same layer with its zeros written out. Panics if there is no memory for it.
    pub fn to_dense(&self) -> Fp8Weights {
        self.try_to_dense().unwrap_or_else(|error| panic!("{error}"))
    }

    /// As [`SparseWeights::to_dense`], but a lack of memory is an error.
    pub fn try_to_dense(&self) -> Result<Fp8Weights> {
        let [n, k] = self.shape;
        let mut values = buffer::try_zeroed(n * k)?;
        let expand_row = |(row, out): (usize, &mut [E4m3])| {
            out.iter_mut().enumerate().for_each(|(column, out)| *out = self.get(row, column));
        };
        threads::run(|| values.par_chunks_mut(k).enumerate().for_each(expand_row));
        Ok(Fp8Weights {
            shape: self.shape,
            values,
            scales: Fp8Scales::Channel(buffer::try_copied(&self.scales)?),
            activations: self.activations,
            bias: self.bias.as_deref().map(buffer::try_copied).transpose()?,
        })
    }

    /// `[N, K]`.
    pub fn shape(&self) -> [usize; 2] {
        self.shape
    }

    /// `[N]`, however they were given.
    pub fn scales(&self) -> &[f32] {
        &self.scales
    }

    /// How 16-bit x is quantised.
    pub fn activations(&self) -> ActivationScaling {
        self.activations
    }

    /// A row's two kept values for each four columns.
    #[inline]
    pub(crate) fn kept_row(&self, row: usize) -> &[E4m3] {
        let width = 2 * self.shape[1].div_ceil(4);
        &self.values[row * width..][..width]
    }

    pub(crate) fn get(&self, row: usize, column: usize) -> E4m3 {
        let positions = usize::from(self.positions.get(row, column / 4));
        let slot = [positions & 3, positions >> 2].iter().position(|&kept| kept == column % 4);
        slot.map_or(E4m3::ZERO, |slot| self.kept_row(row)[column / 4 * 2 + slot])
    }
}

impl WeightFormat for SparseWeights {
    fn describe(&self) -> Description<'_> {
        Description {
            name: "sparse-fp8",
            format: formats::SPARSE_FP8,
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

fn no_blocks() -> Error {
    Error::Invalid("2:4 sparse layers have no block scales; scale by tensor, channel or token".into())
}
