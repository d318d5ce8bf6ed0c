//! Mixtures of experts: their weights, routing, parts, reference and checkpoints, through the public interface.

mod arithmetic;
mod checkpoints;
mod faults;
#[allow(dead_code, reason = "only some of the shared helpers are used here")]
#[path = "../checkpoint/model.rs"]
mod model;
mod parts;
mod refusals;
mod routing;
#[allow(dead_code, reason = "only some of the shared samples are used here")]
#[path = "../checkpoint/samples.rs"]
mod samples;
mod transformers;

use lowbit_formats::cases::{MoeCase, MoeSpec, Op};
use lowbit_formats::moe::Expert;
use lowbit_formats::op::{MatrixMut, MoeOperation};
use lowbit_formats::reference::{Comparison, MoeReference};
use lowbit_formats::{DType, PlainWeights, cpu};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

fn seeded(cases: u32) -> ProptestConfig {
    ProptestConfig {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    }
}

/// Every format and option, on shapes with tails.
fn specs() -> impl Strategy<Value = MoeSpec> {
    let size = |most: usize| prop_oneof![1 => 1..=4usize, 4 => 1..=most];
    let experts = (1..=12usize).prop_flat_map(|experts| (Just(experts), 1..=experts.min(4)));
    (prop::sample::select(Op::ALL), [size(7), size(200), size(300)], experts, any::<u64>())
        .prop_map(|(op, shape, experts, seed)| MoeSpec::varied(op, shape, experts.into(), seed))
}

/// Five tokens, which take two of eight experts.
fn ordinary(op: Op) -> MoeSpec {
    MoeSpec::new(op, [5, 96, 64], [8, 2], 7)
}

fn generate(spec: &MoeSpec) -> MoeCase {
    MoeCase::generate(spec).unwrap_or_else(|error| panic!("{spec}: {error}"))
}

/// The CPU's y, unrounded.
fn try_run(operation: &MoeOperation) -> lowbit_formats::Result<Vec<f32>> {
    let shape = operation.x.shape();
    let mut y = vec![f32::NAN; shape[0] * shape[1]];
    cpu::run_moe(operation, MatrixMut::new(&mut y, shape)?).map(|()| y)
}

#[track_caller]
fn run(operation: &MoeOperation) -> Vec<f32> {
    try_run(operation).unwrap()
}

/// Holds the CPU against the reference.
#[track_caller]
fn verify(operation: &MoeOperation) -> Comparison {
    MoeReference::new(operation, DType::F32).run().unwrap().check(&run(operation)).unwrap()
}

fn plain(shape: [usize; 2], values: &[f32]) -> PlainWeights {
    PlainWeights::new(shape, values.to_vec()).unwrap()
}

/// With H = I = 1.
fn scalar_expert(gate: f32, up: f32, down: f32) -> Expert {
    let [gate, up, down] = [gate, up, down].map(|weight| plain([1, 1], &[weight]).into());
    Expert::new(gate, up, down).unwrap()
}

/// The Frobenius norm of the difference, over that of `expected`.
fn relative_error(actual: &[f32], expected: &[f32]) -> f32 {
    assert_eq!(actual.len(), expected.len());
    let error: f32 = actual.iter().zip(expected).map(|(a, b)| (a - b).powi(2)).sum();
    (error / expected.iter().map(|value| value * value).sum::<f32>()).sqrt()
}
