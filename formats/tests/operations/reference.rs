//! The references must accept what correct hardware gives, and nothing that is plainly wrong.

use std::num::Wrapping;

use lowbit_formats::cases::{Case, Data, Op, Spec};
use lowbit_formats::op::{Accumulation, Activation, Epilogue, Matrix, Operation};
use lowbit_formats::reference::{self, Gemm, Reference};
use lowbit_formats::{DType, E4m3, PlainWeights, Weights, bf16};

use crate::{as_output, assert_refused, run_on_cpu};

fn matrix(values: &[f32], rows: usize) -> Matrix<'_> {
    Matrix::new(values, [rows, values.len() / rows]).unwrap()
}

#[test]
fn the_gemm_computes_alpha_a_bt_plus_beta_c() {
    let (a, b, c) = ([1.0, 2.0, -1.0, 0.0], [3.0, 4.0, 5.0, -6.0], [1.0, 2.0, 3.0, 4.0]);
    let gemm = Gemm::new(matrix(&a, 2), matrix(&b, 2)).alpha(2.0).plus(-1.0, matrix(&c, 2)).exact(true);
    let d = [21f32, -16.0, -9.0, -14.0];
    gemm.accumulator::<f32>().run(DType::F32).unwrap().check(&d).unwrap();
    gemm.accumulator::<Wrapping<i32>>().run(DType::F32).unwrap().check(&d).unwrap();

    let expected = gemm.run(DType::F32).unwrap();
    let figures = expected.check(&[21f32, -16.0, -9.5, -14.0]).unwrap_err().comparison;
    assert_eq!(
        (figures.x_norm, figures.weight_norm, figures.expected_norm, figures.actual_norm),
        (2.0, 6.0, 21.0, 21.0)
    );
    assert_eq!((figures.difference_norm, figures.worst), (0.5, [1, 0]));
    assert_refused(expected.check(&[21f32.next_up(), -16.0, -9.0, -14.0]), "1 of 4 elements are wrong");
    assert_refused(expected.check(&[21f32, f32::NAN, -9.0, -14.0]), "[0, 1] is NaN");
    assert_refused(expected.check(&d[..3]), "needs 4");
    assert_refused(expected.check(&[bf16::ONE; 4]), "the output is bf16");
}

#[test]
fn an_all_zero_reference_proves_nothing() {
    let expected = Gemm::new(matrix(&[0.0], 1), matrix(&[1.0], 1)).run(DType::F32).unwrap();
    assert_refused(expected.check(&[0f32]), "all zero");
    expected.allow_all_zero().check(&[0f32]).unwrap();
}

#[test]
fn activations_and_gates_have_their_known_values() {
    let [up, gate] =
        [3f32, 1.0].map(|value| [Weights::from(PlainWeights::new([1, 1], vec![value]).unwrap())]);
    let known = [
        (Activation::Identity, [2.0, -1.0]),
        (Activation::Relu, [2.0, 0.0]),
        (Activation::Gelu, [1.954_597_7, -0.158_808]),
        (Activation::Silu, [1.761_594_2, -0.268_941_4]),
        (Activation::ReluSquared, [4.0, 0.0]),
    ];
    for (activation, [at_two, at_minus_one]) in known {
        let epilogue = Epilogue { activation, out_scale: 0.5, ..Epilogue::default() };
        let operation =
            Operation { gate: Some(&gate), epilogue, ..Operation::new(&up[0], matrix(&[2.0, -1.0], 2)) };
        let expected = reference::run(&operation, DType::F32).unwrap();
        assert!((expected.value(0, 0).unwrap() - 3.0 * at_two).abs() < 1e-6, "{activation:?}");
        assert!((expected.value(1, 0).unwrap() + 1.5 * at_minus_one).abs() < 1e-6, "{activation:?}");
    }
}

#[test]
fn a_lost_slice_of_k_or_a_slightly_wrong_scale_is_caught() {
    for &op in Op::ALL {
        for data in [Data::Exact, Data::Real] {
            let case = Case::generate(&Spec::new(op, [8, 64, 4096], data, 5)).unwrap();
            let y = run_on_cpu(&case);
            case.expected().unwrap().check_matrix(as_output(&case, &y)).unwrap();

            let mut x: Vec<bf16> = bytemuck::cast_slice(case.x.as_bytes()).to_vec();
            x.chunks_mut(4096).for_each(|row| row[4080..].fill(bf16::ZERO));
            let shortened = Operation { x: Matrix::new(&x, [8, 4096]).unwrap(), ..case.operation() };
            let rescaled =
                Operation { epilogue: Epilogue { out_scale: 1.03, ..case.epilogue }, ..case.operation() };
            for wrong in [shortened, rescaled] {
                let expected = Reference::new(&wrong, DType::Bf16).exact(data == Data::Exact).run().unwrap();
                assert!(expected.check_matrix(as_output(&case, &y)).is_err(), "{}", case.spec);
            }
        }
    }
}

#[test]
fn rounding_each_weight_to_xs_type_is_within_the_bound() {
    for (op, [m, n, k]) in [(Op::Int4, [1, 1, 3]), (Op::Int4, [4, 32, 4096]), (Op::Int8, [4, 32, 576])] {
        for seed in 0..20 {
            let mut spec = Spec::new(op, [m, n, k], Data::Real, seed);
            (spec.y, spec.scale_type, spec.zeros) = (DType::F32, DType::F32, seed % 2 == 0);
            let case = Case::generate(&spec).unwrap();
            let x: &[bf16] = bytemuck::cast_slice(case.x.as_bytes());
            let rows: Vec<Vec<f64>> = (0..n).map(|row| case.weights[0].dequantize_row(row)).collect();
            let dot = |x: &[bf16], w: &[f64]| -> f32 {
                x.iter().zip(w).map(|(x, &w)| x.to_f32() * bf16::from_f64(w).to_f32()).sum()
            };
            let y: Vec<f32> = x.chunks(k).flat_map(|x| rows.iter().map(move |w| dot(x, w))).collect();
            case.expected().unwrap().check(&y).unwrap();
        }
    }
}

/// Hopper's FP8 sum: 32 products and the accumulator align to the largest, and keep 13 bits below it.
fn truncating_sum(x: &[E4m3], w: &[E4m3]) -> f64 {
    let cut = |value: f64, largest: f64| {
        let step = 2f64.powi(largest.max(1e-30).log2().floor() as i32 - 13);
        (value / step).trunc() * step
    };
    x.chunks(32).zip(w.chunks(32)).fold(0.0, |sum, (x, w)| {
        let terms: Vec<f64> =
            x.iter().zip(w).map(|(x, w)| f64::from(x.to_f32() * w.to_f32())).chain([sum]).collect();
        let largest = terms.iter().fold(0.0, |largest, term| term.abs().max(largest));
        let sum: f64 = terms.iter().map(|&term| cut(term, largest)).sum();
        cut(sum, sum.abs())
    })
}

#[test]
fn a_truncating_fp8_accumulator_is_within_its_modes_bound() {
    for [m, n, k] in [[1, 1, 40], [1, 1, 8192], [4, 16, 200], [4, 16, 8192]] {
        for seed in 0..8 {
            let mut spec = Spec::new(Op::Fp8, [m, n, k], Data::Real, seed);
            (spec.x, spec.y) = (DType::E4m3, DType::F32);
            let case = Case::generate(&spec).unwrap();
            let Weights::Fp8(weights) = &case.weights[0] else { unreachable!() };
            // Products of one sign are the worst case, because no losses cancel.
            let mask = if seed % 2 == 0 { 0xff } else { 0x7f };
            let masked =
                |bytes: &[u8]| bytes.iter().map(|byte| E4m3::from_bits(byte & mask)).collect::<Vec<_>>();
            let (x, w) = (masked(case.x.as_bytes()), masked(bytemuck::cast_slice(weights.values())));
            let unscaled =
                lowbit_formats::Fp8Weights::new([n, k], w.clone(), lowbit_formats::Fp8Scales::Tensor(1.0));
            let unscaled = unscaled.unwrap().into();
            for (accumulation, run) in [(Accumulation::Fast, k), (Accumulation::Promoted, 128)] {
                let dot = |x: &[E4m3], w: &[E4m3]| {
                    x.chunks(run).zip(w.chunks(run)).map(|(x, w)| truncating_sum(x, w)).sum::<f64>()
                };
                let y: Vec<f32> =
                    x.chunks(k).flat_map(|x| w.chunks(k).map(move |w| dot(x, w) as f32)).collect();
                let operation =
                    Operation { accumulation, ..Operation::new(&unscaled, Matrix::new(&x, [m, k]).unwrap()) };
                let outcome = reference::run(&operation, DType::F32).unwrap().check(&y);
                outcome.unwrap_or_else(|error| panic!("{spec} {accumulation:?}: {error}"));
            }
        }
    }
}

#[test]
fn a_sample_covers_the_ends_and_agrees_with_the_whole() {
    let case = Case::generate(&Spec::new(Op::Int8, [50, 300, 16], Data::Real, 0)).unwrap();
    let (whole, sample) = (case.expected().unwrap(), case.expected_sample(4, 10).unwrap());
    for [row, column] in [[0, 0], [0, 299], [49, 0], [49, 299]] {
        assert_eq!(sample.value(row, column), Some(whole.value(row, column).unwrap()));
    }
    assert_eq!(sample.check_matrix(as_output(&case, &run_on_cpu(&case))).unwrap().elements, 40);
}

#[test]
fn a_spec_always_gives_the_same_case_and_absurd_ones_are_refused() {
    let spec = Spec::varied(Op::Sparse, [9, 70, 130], Data::Real, 11);
    assert_eq!(Case::generate(&spec), Case::generate(&spec));
    assert_refused(
        Case::generate(&Spec::new(Op::Fp8, [1 << 24, 1 << 20, 8], Data::Real, 0)),
        "largest tensor",
    );
    assert_refused(Case::generate(&Spec::new(Op::Fp8, [1, 1, 0], Data::Real, 0)), "K (input channels) is 0");
}
