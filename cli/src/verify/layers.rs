//! The cases of linear layers.

use anyhow::Result;
use lowbit::Device;
use lowbit::harness::{self, Failure, Placement};
use lowbit_formats::cases::{Case, Data, Op, Spec};
use lowbit_formats::reference::Comparison;

use super::{MISALIGNED, Recipe};
use crate::options::reference_sample;

/// `[M, N, K]`. M crosses each width of token tile, and most of N and K end inside a tile.
const SHAPES: &[[usize; 3]] = &[
    [1, 1, 1],
    [1, 128, 1024],
    [3, 192, 576],
    [16, 70, 1000],
    [17, 130, 203],
    [33, 64, 384],
    [65, 100, 264],
    [129, 72, 144],
    [260, 136, 130],
];
/// These fill a real card, and would take the others too long.
const LARGE_SHAPES: &[[usize; 3]] =
    &[[1, 4096, 4096], [16, 6144, 7392], [128, 4096, 4096], [1000, 4100, 2064]];

pub fn shapes(large: bool) -> Vec<[usize; 3]> {
    [SHAPES, if large { LARGE_SHAPES } else { &[] }].concat()
}

/// For each shape, on exact and on real data: the ordinary form, one whose options the seed picks, and another such
/// with a norm.
pub fn cases(op: Op, shapes: &[[usize; 3]], seed: u64) -> Vec<(Spec, Placement)> {
    let mut cases = Vec::new();
    for &shape in shapes {
        for (data, placement) in [(Data::Exact, MISALIGNED), (Data::Real, Placement::default())] {
            let seed = seed.wrapping_mul(1000).wrapping_add(cases.len() as u64);
            cases.push((Spec::new(op, shape, data, seed), Placement::default()));
            cases.push((Spec::varied(op, shape, data, seed), placement));
            cases.push((Spec::varied(op, shape, data, seed.wrapping_add(1)).normed(), placement));
        }
    }
    cases
}

impl Recipe for Spec {
    fn check(&self, device: &Device, placement: Placement) -> Result<Result<Comparison, Failure>> {
        let case = Case::generate(self)?;
        let [tokens, channels] = reference_sample(self.shape);
        Ok(harness::check(device, &case, placement, &case.expected_sample(tokens, channels)?))
    }
}
