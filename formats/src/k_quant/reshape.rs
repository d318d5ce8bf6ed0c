//! Cuts and joins K-quants.

use super::{K_SPAN, KQuantWeights};
use crate::Result;
use crate::format::{Joining, Reshape, Window, covering, join, join_codes};

impl Reshape for KQuantWeights {
    fn k_unit(&self) -> usize {
        K_SPAN
    }

    fn slice(&self, window: &Window) -> Result<Self> {
        Ok(Self {
            bits: self.bits,
            low: window.codes(&self.low, &window.columns)?,
            high: self.high.as_ref().map(|high| window.codes(high, &window.columns)).transpose()?,
            scales: window.table(&self.scales, &covering(&window.columns, K_SPAN))?,
            bias: None,
        })
    }

    fn difference(&self, _: &Self, _: Joining) -> Option<String> {
        None
    }

    fn fuse(_: [usize; 2], parts: &[&Self]) -> Result<Self> {
        let high = Vec::from_iter(parts.iter().filter_map(|part| part.high.as_ref()));
        Ok(Self {
            bits: parts[0].bits,
            low: join_codes(parts, |part| &part.low)?,
            high: (!high.is_empty()).then(|| join_codes(&high, |codes| codes)).transpose()?,
            scales: join(parts, |part| &part.scales)?,
            bias: None,
        })
    }
}
