//! Cuts and joins ternary weights.

use super::TernaryWeights;
use crate::Result;
use crate::format::{Joining, Reshape, Window, join, join_codes};

impl Reshape for TernaryWeights {
    fn k_unit(&self) -> usize {
        1
    }

    fn slice(&self, window: &Window) -> Result<Self> {
        Self::per_channel(window.codes(&self.codes, &window.columns)?, window.channels(&self.scales)?)
    }

    fn difference(&self, _: &Self, _: Joining) -> Option<String> {
        None
    }

    fn fuse(_: [usize; 2], parts: &[&Self]) -> Result<Self> {
        Self::per_channel(join_codes(parts, |part| &part.codes)?, join(parts, |part| &part.scales)?)
    }
}
