//! Cuts and joins sparse weights.

use super::SparseWeights;
use crate::Result;
use crate::format::{Joining, Reshape, Window, covering, join, join_codes};

impl Reshape for SparseWeights {
    fn k_unit(&self) -> usize {
        4
    }

    fn slice(&self, window: &Window) -> Result<Self> {
        let fours = covering(&window.columns, 4);
        Ok(Self {
            shape: window.shape(),
            values: window.table(&self.values, &(2 * fours.start..2 * fours.end))?,
            positions: window.codes(&self.positions, &fours)?,
            scales: window.channels(&self.scales)?,
            activations: self.activations,
            bias: None,
        })
    }

    fn difference(&self, _: &Self, _: Joining) -> Option<String> {
        None
    }

    fn fuse(shape: [usize; 2], parts: &[&Self]) -> Result<Self> {
        Ok(Self {
            shape,
            values: join(parts, |part| &part.values)?,
            positions: join_codes(parts, |part| &part.positions)?,
            scales: join(parts, |part| &part.scales)?,
            activations: parts[0].activations,
            bias: None,
        })
    }
}
