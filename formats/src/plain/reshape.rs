//! Cuts and joins plain weights.

use bytemuck::Pod;
use half::{bf16, f16};

use super::{PlainValues, PlainWeights};
use crate::Result;
use crate::format::{Joining, Reshape, Window, join};

impl Reshape for PlainWeights {
    fn k_unit(&self) -> usize {
        1
    }

    fn slice(&self, window: &Window) -> Result<Self> {
        match &self.values {
            PlainValues::F16(values) => Self::new(window.shape(), window.table(values, &window.columns)?),
            PlainValues::Bf16(values) => Self::new(window.shape(), window.table(values, &window.columns)?),
            PlainValues::F32(values) => Self::new(window.shape(), window.table(values, &window.columns)?),
        }
    }

    fn difference(&self, other: &Self, joining: Joining) -> Option<String> {
        let [ours, theirs] = [self, other].map(|weights| weights.values.dtype());
        match joining {
            Joining::Fused => (ours != theirs).then(|| format!("they are {ours} and {theirs}")),
            Joining::OneLaunch => None,
        }
    }

    fn fuse(shape: [usize; 2], parts: &[&Self]) -> Result<Self> {
        match parts[0].values {
            PlainValues::F16(_) => Self::new(shape, join_as::<f16>(parts)?),
            PlainValues::Bf16(_) => Self::new(shape, join_as::<bf16>(parts)?),
            PlainValues::F32(_) => Self::new(shape, join_as::<f32>(parts)?),
        }
    }
}

fn join_as<T: Pod>(parts: &[&PlainWeights]) -> Result<Vec<T>> {
    join(parts, |part| bytemuck::cast_slice(part.values.as_bytes()))
}
