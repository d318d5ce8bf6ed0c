//! A stack of experts for the grouped GEMM.

use super::Weights;
use crate::format::Joining;
use crate::limits::{MAX_EXPERTS, check_range};
use crate::{Error, Result};

/// Experts of one shape that run in one launch: all dense FP8, all 2:4 sparse, or all of one kind of 4-bit floats,
/// W8A8, W4A8 or FP8 with 16-bit x.
#[derive(Debug, Clone, PartialEq)]
pub struct Experts {
    experts: Vec<Weights>,
}

impl Experts {
    /// Each expert keeps its own scales and bias. All must quantise x in the same way.
    pub fn new(experts: Vec<Weights>) -> Result<Self> {
        Self::check(&experts)?;
        Ok(Self { experts })
    }

    fn check(experts: &[Weights]) -> Result<()> {
        check_range("the number of experts", experts.len() as u64, 1, MAX_EXPERTS as u64)?;
        let first = &experts[0];
        if !first.describe().stacks {
            return Err(Error::Invalid(format!(
                "{} experts cannot be grouped; use fp8 or sparse-fp8, or run each expert as a layer",
                first.format_name()
            )));
        }
        for (index, expert) in experts.iter().enumerate() {
            if let Some(difference) = expert.difference_from(first) {
                return Err(Error::Invalid(format!(
                    "expert {index} and expert 0 must match, but {difference}"
                )));
            }
        }
        Ok(())
    }

    /// The experts, in order. There is at least one.
    pub fn as_slice(&self) -> &[Weights] {
        &self.experts
    }

    /// `[E, N, K]`.
    pub fn shape(&self) -> [usize; 3] {
        [self.experts.len(), self.experts[0].n(), self.experts[0].k()]
    }
}

/// Checks the matrices of a layer: one or a stack, with or without gates.
pub(crate) fn check_layer(up: &[Weights], gate: Option<&[Weights]>) -> Result<()> {
    if up.len() != 1 {
        Experts::check(up)?;
    }
    let Some(gate) = gate else { return Ok(()) };
    crate::error::check_length("the list of gates", gate.len(), up.len())?;
    up.iter().zip(gate).try_for_each(|(up, gate)| up.check_gate(gate))
}

impl Weights {
    /// Checks that `self` as up, and `gate`, can run as one gated layer.
    pub fn check_gate(&self, gate: &Self) -> Result<()> {
        match self.difference_from(gate) {
            Some(difference) => Err(Error::Invalid(format!(
                "up and gate must match to be fused, but {difference}; run them as two layers"
            ))),
            None => Ok(()),
        }
    }

    /// What keeps two matrices from sharing one prepared x and one kernel.
    fn difference_from(&self, other: &Self) -> Option<String> {
        if self.format_name() != other.format_name() {
            return Some(format!("they are {} and {}", self.format_name(), other.format_name()));
        }
        if self.shape() != other.shape() {
            return Some(format!("their shapes are {:?} and {:?}", self.shape(), other.shape()));
        }
        if let (Some(ours), Some(theirs)) = (self.activations(), other.activations())
            && ours != theirs
        {
            return Some(format!("they scale x as {ours:?} and {theirs:?}"));
        }
        self.inner_difference(other, Joining::OneLaunch)
    }
}
