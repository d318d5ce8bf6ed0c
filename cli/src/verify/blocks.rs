//! The cases of whole expert blocks.

use anyhow::Result;
use lowbit::Device;
use lowbit::harness::{self, Failure, Placement};
use lowbit_formats::cases::{MoeCase, MoeFamily, MoeSpec, Op, Traffic};
use lowbit_formats::reference::Comparison;

use super::{MISALIGNED, Recipe};
use crate::options::block_reference_tokens;

/// `[M, H, I]`, and `[E, top_k]`.
pub type Sizes = ([usize; 3], [usize; 2]);

/// From one token, through a few for each expert, to more than a tile of them. Three have H or I end inside a tile.
pub const SIZES: &[Sizes] = &[
    ([1, 256, 128], [8, 3]),
    ([3, 192, 72], [16, 4]),
    ([17, 130, 70], [6, 2]),
    ([50, 128, 128], [4, 2]),
    ([140, 136, 64], [3, 2]),
];
/// These fill a real card, and would take the others too long.
pub const LARGE_SIZES: &[Sizes] =
    &[([1, 2048, 768], [12, 8]), ([16, 512, 256], [128, 8]), ([1000, 1024, 512], [8, 2])];

/// An operation for each format of weights. Every expert is gated, so SwiGLU's blocks would repeat FP8's.
pub fn formats() -> Vec<Op> {
    Op::ALL.iter().copied().filter(|&op| op != Op::Swiglu).collect()
}

/// Every family under every traffic, with `sizes` in turn, so that each family and each traffic meets each size. Every
/// other case has options that the seed picks. Each of `large` has both forms.
pub fn cases(op: Op, sizes: &[Sizes], large: &[Sizes], seed: u64) -> Vec<(MoeSpec, Placement)> {
    let mut cases = Vec::new();
    let mut add = |(shape, experts): Sizes, family, traffic| {
        let number = cases.len();
        // The operations differ in their options too.
        let seed = seed.wrapping_mul(1000).wrapping_add(100 * op as u64 + number as u64);
        let mut spec = match number % 2 {
            0 => MoeSpec::new(op, shape, experts, seed),
            _ => MoeSpec::varied(op, shape, experts, seed),
        };
        spec.family = family;
        spec.traffic = traffic;
        cases.push((spec, if number % 3 == 2 { MISALIGNED } else { Placement::default() }));
    };
    for (row, &family) in MoeFamily::ALL.iter().enumerate() {
        for (column, &traffic) in Traffic::ALL.iter().enumerate() {
            add(sizes[(row + column) % sizes.len()], family, traffic);
        }
    }
    for (&sizes, &family) in large.iter().zip(MoeFamily::ALL.iter().rev().cycle()) {
        add(sizes, family, Traffic::Skewed);
        add(sizes, family, Traffic::Router);
    }
    cases
}

impl Recipe for MoeSpec {
    fn check(&self, device: &Device, placement: Placement) -> Result<Result<Comparison, Failure>> {
        let case = MoeCase::generate(self)?;
        let expected = case.expected_sample(block_reference_tokens(&case.block, self.top_k), usize::MAX)?;
        let block = harness::moe_for(device, &case).map_err(Failure::from);
        Ok(block.and_then(|block| harness::check_moe(device, &block, &case, placement, &expected)))
    }
}
