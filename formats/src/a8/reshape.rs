//! Cuts and joins W8A8 and W4A8 weights.

use super::{A8Input, A8Weights};
use crate::format::{Joining, Reshape, Window};
use crate::{IntWeights, Result};

impl Reshape for A8Weights {
    fn k_unit(&self) -> usize {
        self.integers.k_unit()
    }

    fn slice(&self, window: &Window) -> Result<Self> {
        Ok(Self { integers: self.integers.slice(window)?, input: self.input, bias: None })
    }

    fn difference(&self, other: &Self, joining: Joining) -> Option<String> {
        if let (A8Input::Int8(ours), A8Input::Int8(theirs)) = (self.input, other.input) {
            let agree = match joining {
                Joining::Fused => ours.shared_with(theirs).is_some(),
                Joining::OneLaunch => ours == theirs,
            };
            if !agree {
                return Some(format!("they scale x as {ours:?} and {theirs:?}"));
            }
        }
        self.integers.difference(&other.integers, joining)
    }

    fn fuse(shape: [usize; 2], parts: &[&Self]) -> Result<Self> {
        let input = parts.iter().fold(parts[0].input, |shared, part| match (shared, part.input) {
            (A8Input::Int8(ours), A8Input::Int8(theirs)) => {
                A8Input::Int8(ours.shared_with(theirs).expect("the parts have no difference"))
            }
            (A8Input::Int8(_) | A8Input::E4m3(_), _) => shared,
        });
        let integers: Vec<_> = parts.iter().map(|part| &part.integers).collect();
        Ok(Self { integers: IntWeights::fuse(shape, &integers)?, input, bias: None })
    }
}
