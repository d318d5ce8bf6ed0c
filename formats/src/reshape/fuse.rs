//! Joins layers that share an input.

use crate::format::{Joining, join_optional};
use crate::limits::check_shape;
use crate::{ActivationScaling, Error, Experts, Result, Weights};

impl Weights {
    /// One layer whose outputs are those of `parts`, side by side: q, k and v, or up and gate.
    ///
    /// Each part keeps its own scales, zero points and bias, and parts may differ in N. They must agree in
    /// format, K and groups. One x has one scale, so FP8 parts with static input scales take the largest, and W8A8
    /// parts a range that covers all of theirs.
    pub fn fuse(parts: &[Weights]) -> Result<Self> {
        let first = parts.first().ok_or_else(|| Error::Invalid("there are no layers to fuse".into()))?;
        for (index, part) in parts.iter().enumerate() {
            if let Some(difference) = difference(first, part) {
                return Err(Error::Invalid(format!(
                    "parts 0 and {index} cannot be fused, since {difference}; run them as separate layers"
                )));
            }
        }
        let shape = [parts.iter().map(Self::n).sum(), first.k()];
        check_shape(shape[0], shape[1])?;
        let mut fused = Self::fuse_inner(shape, parts)?;
        fused.set_static_input_scale(largest_input_scale(parts));
        match join_optional(parts.iter().map(|part| (part.bias(), part.n())), 0.0)? {
            Some(bias) => fused.with_bias(bias),
            None => Ok(fused),
        }
    }

    fn set_static_input_scale(&mut self, largest: f32) {
        if let Some(ActivationScaling::Static(scale)) = self.inner_mut().activations_mut() {
            *scale = largest;
        }
    }
}

impl Experts {
    /// As [`Experts::new`], but experts that were calibrated apart take the largest of their static input
    /// scales, since one launch quantises all of x alike.
    pub fn stack(mut experts: Vec<Weights>) -> Result<Self> {
        let largest = largest_input_scale(&experts);
        experts.iter_mut().for_each(|expert| expert.set_static_input_scale(largest));
        Self::new(experts)
    }
}

fn largest_input_scale(parts: &[Weights]) -> f32 {
    let input_scale = |part: &Weights| match part.activations()? {
        ActivationScaling::Static(scale) => Some(scale),
        ActivationScaling::Tensor
        | ActivationScaling::Token
        | ActivationScaling::CappedToken(_)
        | ActivationScaling::Block => None,
    };
    parts.iter().filter_map(input_scale).fold(0.0, f32::max)
}

fn difference(a: &Weights, b: &Weights) -> Option<String> {
    let scaling = |weights: &Weights| match weights.activations() {
        // The parts' own static scales give way to the largest.
        Some(ActivationScaling::Static(_)) => Some(ActivationScaling::Static(1.0)),
        other => other,
    };
    if a.format_name() != b.format_name() {
        Some(format!("they are {} and {}", a.format_name(), b.format_name()))
    } else if a.k() != b.k() {
        Some(format!("K is {} and {}", a.k(), b.k()))
    } else if scaling(a) != scaling(b) {
        Some("they scale x in different ways".into())
    } else {
        a.inner_difference(b, Joining::Fused)
    }
}
