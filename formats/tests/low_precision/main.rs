//! MXFP4, NVFP4, W8A8, W4A8 and FP8 with 16-bit x: their arithmetic, quantisers and checkpoints; and embeddings.

mod arithmetic;
mod checkpoints;
mod embeddings;
#[allow(dead_code, reason = "only some of the shared helpers are used here")]
#[path = "../checkpoint/model.rs"]
mod model;
mod quantize;
mod random;

use lowbit_formats::op::{Matrix, MatrixMut, Operation};
use lowbit_formats::{Weights, bf16, cpu};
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

/// The CPU's y, unrounded.
fn run(operation: &Operation) -> Vec<f32> {
    let shape = [operation.x.shape()[0], operation.weights[0].n()];
    let mut y = vec![f32::NAN; shape[0] * shape[1]];
    cpu::run(operation, MatrixMut::new(&mut y, shape).unwrap()).unwrap();
    y
}

/// For values of x that bf16 holds.
fn product(weights: &Weights, x: &[f32]) -> Vec<f32> {
    let x = Vec::from_iter(x.iter().copied().map(bf16::from_f32));
    run(&Operation::new(weights, Matrix::new(&x, [x.len() / weights.k(), weights.k()]).unwrap()))
}

/// The Frobenius norm of the difference, over that of `expected`.
fn relative_error(actual: &[f32], expected: &[f32]) -> f32 {
    assert_eq!(actual.len(), expected.len());
    let error: f32 = actual.iter().zip(expected).map(|(a, b)| (a - b).powi(2)).sum();
    (error / expected.iter().map(|value| value * value).sum::<f32>()).sqrt()
}
