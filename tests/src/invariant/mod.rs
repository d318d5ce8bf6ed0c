//! In the batch-invariant mode, a token's bits depend only on that token and the weights.

mod blocks;
mod layers;

use anyhow::Result;
use lowbit_formats::cases::Tensor;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};

use crate::support::{base_seed, values_of};

/// Some of a batch's `m` tokens, in any order and perhaps repeated: often few, and sometimes more than it has.
fn picks(m: usize) -> impl Strategy<Value = Vec<usize>> {
    prop_oneof![Just(1), 2..=8usize, 9..=40usize, 1..=m + m / 4]
        .prop_flat_map(move |count| prop::collection::vec(0..m, count))
}

/// These of the `m` rows of a table. An empty one stays so.
fn rows<T: Copy>(table: &[T], m: usize, picks: &[usize]) -> Vec<T> {
    let width = table.len() / m;
    picks.iter().flat_map(|&row| &table[row * width..][..width]).copied().collect()
}

fn tensor_rows(tensor: &Tensor, picks: &[usize]) -> Result<Tensor> {
    let (matrix, [m, columns]) = (tensor.as_matrix(), tensor.as_matrix().shape());
    Ok(Tensor::new(matrix.dtype(), [picks.len(), columns], &rows(&values_of(matrix), m, picks))?)
}

fn differing_bytes(y: &[u8], expected: &[u8]) -> usize {
    assert_eq!(y.len(), expected.len());
    y.iter().zip(expected).filter(|(ours, theirs)| ours != theirs).count()
}

fn for_all<S: Strategy>(
    cases: u32,
    seed: u64,
    drawn: S,
    check: impl Fn(S::Value) -> Result<()>,
) -> Result<()> {
    let rng_seed = RngSeed::Fixed(base_seed() + seed);
    let config =
        Config { cases, rng_seed, failure_persistence: None, max_shrink_iters: 20, ..Config::default() };
    let fail = |error| TestCaseError::fail(format!("{error:#}"));
    TestRunner::new(config)
        .run(&drawn, |value| check(value).map_err(fail))
        .map_err(|error| anyhow::anyhow!("{error}"))
}
