//! NaN and infinity in a ternary layer's x.

use lowbit_formats::cases::{Case, Data, Op, Spec};
use lowbit_formats::op::{Activation, Matrix, MatrixMut, Operation, XScales};
use lowbit_formats::quantize::activations::to_int8;
use lowbit_formats::{DType, Half, bf16, cpu, f16, reference};

use crate::assert_refused;

const M: usize = 5;
const N: usize = 9;
const K: usize = 200;

fn run<T: Half>(operation: &Operation) -> Vec<T> {
    let mut y = vec![T::default(); M * N];
    cpu::run(operation, MatrixMut::new(&mut y, [M, N]).unwrap()).unwrap();
    y
}

/// Spoils one value of token 1, and every value of token 3.
fn check<T: Half>(bad: f32, gated: bool, activation: Activation) {
    let mut spec = Spec::new(Op::Ternary, [M, N, K], Data::Real, 2);
    (spec.x, spec.y, spec.bias, spec.gated, spec.activation) = (T::DTYPE, T::DTYPE, true, gated, activation);
    let case = Case::generate(&spec).unwrap();
    let mut x: Vec<T> = bytemuck::cast_slice(case.x.as_bytes()).to_vec();
    x[2 * K - 1] = T::from_f32(bad);
    x[3 * K..4 * K].fill(T::from_f32(bad));
    let operation = Operation { x: Matrix::new(&x, [M, K]).unwrap(), ..case.operation() };

    let (codes, s) = to_int8(operation.x);
    assert!(codes[K..2 * K].iter().all(|&code| code == 0));
    assert!(if bad.is_nan() { s[1].is_nan() } else { s[1] == 0.0 });
    let ready =
        Operation { x: Matrix::new(&codes, [M, K]).unwrap(), x_scales: XScales::Token(&s), ..operation };

    let clean = run::<T>(&case.operation());
    for operation in [operation, ready] {
        let mut y = run::<T>(&operation);
        for (token, (row, clean)) in y.chunks(N).zip(clean.chunks(N)).enumerate() {
            if token % 2 == 1 {
                assert!(row.iter().all(|y| y.to_f32().is_nan()), "{bad} in {spec} gives {row:?}");
            } else {
                assert_eq!(row, clean, "{bad} in {spec}");
            }
        }
        let expected = reference::run(&operation, T::DTYPE).unwrap();
        assert_eq!(expected.check(&y).unwrap().elements, M * N);
        y[N + 4] = T::from_f32(0.0);
        assert_refused(expected.check(&y), "[1, 4] is 0e0, but should be NaN");
    }
}

#[test]
fn the_token_gives_a_row_of_nan_and_the_others_keep_their_bits() {
    use Activation::{Gelu, Identity, Relu, ReluSquared, Silu};
    for bad in [f32::NAN, -f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
        for activation in [Identity, Relu, Gelu, Silu, ReluSquared] {
            for gated in [false, true] {
                check::<bf16>(bad, gated, activation);
                check::<f16>(bad, gated, activation);
            }
        }
    }
}

#[test]
fn a_row_of_nan_does_not_hide_a_reference_that_is_all_zero() {
    let case = Case::generate(&Spec::new(Op::Ternary, [M, N, K], Data::Real, 2)).unwrap();
    let mut x = [bf16::ZERO; M * K];
    x[0] = bf16::NAN;
    let operation = Operation { x: Matrix::new(&x, [M, K]).unwrap(), ..case.operation() };
    assert_refused(
        reference::run(&operation, DType::Bf16).unwrap().check(&run::<bf16>(&operation)),
        "all zero",
    );
}
