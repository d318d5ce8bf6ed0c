//! Where a layer is best cut.

use crate::{A8Weights, Groups, Weights};

impl Weights {
    /// [`slice_k`](Self::slice_k) at a multiple of this leaves every group or block of scales whole. Act-order's groups
    /// are scattered, so no cut is better than another, and it is 1.
    pub fn k_multiple(&self) -> usize {
        let integers = if let Self::Int(integers) = self {
            Some(integers)
        } else if let Self::A8(weights) = self {
            Some(A8Weights::integers(weights))
        } else {
            None
        };
        match integers.map(|integers| integers.groups()) {
            Some(Groups::Size(size)) => *size,
            Some(Groups::PerChannel | Groups::Indexed { .. }) | None => self.inner().k_unit(),
        }
    }
}
