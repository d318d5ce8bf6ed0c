//! Cuts and joins FP8 weights.

use super::{Fp8Scales, Fp8Weights};
use crate::format::{FP8_BLOCK, Joining, Reshape, Window, covering, join};
use crate::{Result, buffer};

impl Fp8Scales {
    pub(crate) fn k_unit(&self) -> usize {
        if self.are_by_block() { FP8_BLOCK } else { 1 }
    }

    pub(crate) fn slice(&self, window: &Window) -> Result<Self> {
        Ok(match self {
            Self::Tensor(scale) => Self::Tensor(*scale),
            Self::Channel(scales) => Self::Channel(window.channels(scales)?),
            Self::Block(scales) => Self::Block(window.table(scales, &covering(&window.columns, FP8_BLOCK))?),
        })
    }
}

impl Reshape for Fp8Weights {
    fn k_unit(&self) -> usize {
        self.scales.k_unit()
    }

    fn slice(&self, window: &Window) -> Result<Self> {
        let scales = self.scales.slice(window)?;
        let values = window.table(&self.values, &window.columns)?;
        Ok(Self { shape: window.shape(), values, scales, activations: self.activations, bias: None })
    }

    fn difference(&self, other: &Self, joining: Joining) -> Option<String> {
        match joining {
            Joining::Fused => None,
            Joining::OneLaunch => (self.scales.are_by_block() != other.scales.are_by_block())
                .then(|| "only one has block scales".into()),
        }
    }

    fn fuse(shape: [usize; 2], parts: &[&Self]) -> Result<Self> {
        let by_block = parts.iter().any(|part| part.scales.are_by_block());
        let blocks = if by_block { shape[1].div_ceil(FP8_BLOCK) } else { 1 };
        let mut scales = buffer::try_with_capacity(shape[0] * blocks)?;
        for part in parts {
            scales.extend((0..part.shape[0] * blocks).map(|at| part.scale(at / blocks, at % blocks)));
        }
        Ok(Self {
            shape,
            values: join(parts, |part| &part.values)?,
            scales: if by_block { Fp8Scales::Block(scales) } else { Fp8Scales::Channel(scales) },
            activations: parts[0].activations,
            bias: None,
        })
    }
}
