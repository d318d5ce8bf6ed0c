//! The number types, weights, quantisers, packers, references and CPU back end, through their public interface.

mod capped;
mod copies;
mod cpu;
mod e4m3;
mod messages;
mod not_finite;
mod pack;
mod quantize;
mod reference;
mod symmetric;
mod weights;

use lowbit_formats::cases::{Case, Data, Op, Spec};
use lowbit_formats::op::{Matrix, MatrixMut};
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

/// Every option of every operation, on shapes with tails.
fn specs() -> impl Strategy<Value = Spec> {
    let size = |most: usize| prop_oneof![1..=4usize, 1..=most, 1..=most];
    let (op, data) = (prop::sample::select(Op::ALL), prop::sample::select(&[Data::Exact, Data::Real]));
    (op, [size(14), size(150), size(600)], data, any::<u64>())
        .prop_map(|(op, shape, data, seed)| Spec::varied(op, shape, data, seed))
}

/// NaN in every output type.
const POISON: u8 = 0xff;

fn run_on_cpu(case: &Case) -> Vec<u8> {
    let shape = case.output_shape();
    let mut y = vec![POISON; shape[0] * shape[1] * case.spec.y.size()];
    let output = MatrixMut::from_bytes(case.spec.y, &mut y, shape, shape[1]).unwrap();
    lowbit_formats::cpu::run(&case.operation(), output).unwrap();
    y
}

fn as_output<'a>(case: &Case, y: &'a [u8]) -> Matrix<'a> {
    Matrix::from_bytes(case.spec.y, y, case.output_shape(), case.output_shape()[1]).unwrap()
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug, E: ToString>(result: Result<T, E>, words: &str) {
    let message = result.map_err(|error| error.to_string()).unwrap_err();
    assert!(message.contains(words), "{message:?} lacks {words:?}");
}
