use lowbit_formats::op::{Matrix, MatrixMut, Operation, XScales};
use lowbit_formats::quantize::{self, Granularity, Scheme, activations, quantize, relative_error};
use lowbit_formats::{ActivationScaling, DType, Groups, PlainWeights, Weights, bf16, cpu};
use rand::{Rng, SeedableRng};

use crate::assert_refused;

fn bell(count: usize, deviation: f32) -> Vec<f32> {
    let mut rng = rand::rngs::SmallRng::seed_from_u64(3);
    (0..count).map(|_| ((0..12).map(|_| rng.random::<f32>()).sum::<f32>() - 6.0) * deviation).collect()
}

fn plain(shape: [usize; 2], values: &[f32]) -> PlainWeights {
    PlainWeights::new(shape, values.to_vec()).unwrap()
}

#[test]
fn errors_are_what_each_format_allows_at_any_size() {
    // For normal data: a step of range / levels over sqrt(12); e4m3's 3 bits; the energy that 2:4 and ternary drop.
    let limits = [0.1, 0.009, 0.52, 0.028, 0.38];
    for deviation in [1e-23, 0.02, 1e20] {
        let original = plain([130, 300], &bell(130 * 300, deviation)).with_bias(vec![1.5; 130]).unwrap();
        for (&scheme, limit) in Scheme::ALL.iter().zip(limits) {
            let weights = quantize(&original, scheme, None).unwrap();
            assert_eq!((weights.format_name(), weights.bias()), (scheme.name(), original.bias()));
            // BitNet's floor on the scale rounds tiny weights to zero.
            let limit = if scheme == Scheme::Ternary && deviation < 1e-5 { 1.0 } else { limit };
            let error = relative_error(&original, &weights);
            assert!(error <= limit, "{scheme} at {deviation}: {error}");
        }
        for granularity in [Granularity::Tensor, Granularity::Block] {
            assert!(
                relative_error(&original, &quantize::fp8(&original, granularity).unwrap().into()) < 0.028
            );
        }
    }
}

#[test]
fn the_int4_search_beats_covering_the_whole_range() {
    let values = bell(64 * 128, 0.02);
    let mut squares = 0.0;
    for group in values.chunks(128) {
        let step =
            (group.iter().copied().fold(0.0, f32::max) - group.iter().copied().fold(0.0, f32::min)) / 15.0;
        squares += group.iter().map(|value| ((value / step).round() * step - value).powi(2)).sum::<f32>();
    }
    let unclipped = (squares / values.iter().map(|value| value * value).sum::<f32>()).sqrt();
    let original = plain([64, 128], &values);
    assert!(
        relative_error(&original, &quantize(&original, Scheme::Int4, None).unwrap()) < f64::from(unclipped)
    );
}

#[test]
fn scales_are_exact_in_both_16_bit_types() {
    for deviation in [1e-4, 0.02, 30.0] {
        let original = plain([8, 100], &bell(800, deviation));
        for weights in
            [quantize::int4(&original, Groups::Size(32)), quantize::int8(&original, Groups::PerChannel)]
        {
            for &scale in weights.unwrap().scales() {
                assert_eq!([DType::F16.round(scale), DType::Bf16.round(scale)], [scale; 2]);
            }
        }
    }
}

#[test]
fn constant_and_extreme_groups_survive() {
    for value in [0.0, 0.75, -3.0, 1e-42, f32::MAX, f32::MIN] {
        let original = plain([1, 4], &[value, value, value, -value]);
        for scheme in [Scheme::Int4, Scheme::Int8, Scheme::Fp8] {
            let row = quantize(&original, scheme, None).unwrap().dequantize_row(0);
            assert!(
                (row[0] - f64::from(value)).abs() <= f64::from(value.abs()) / 10.0 + 1e-38,
                "{scheme} {value}"
            );
        }
    }
}

#[test]
fn the_ternariser_follows_bitnet() {
    let weights = quantize(&plain([1, 4], &[3.0, -0.75, 1.0, -3.25]), Scheme::Ternary, None).unwrap();
    assert_eq!(weights.dequantize_row(0), [2.0, 0.0, 0.0, -2.0]);
}

#[test]
fn pruning_keeps_the_two_largest_of_each_four() {
    let original = plain([1, 11], &[1.0, -448.0, 2.0, 3.0, 5.0, 5.0, 5.0, 5.0, 1.0, 2.0, -3.0]);
    let row = quantize(&original, Scheme::SparseFp8, None).unwrap().dequantize_row(0);
    assert_eq!(row, [0.0, -448.0, 0.0, 3.0, 5.0, 5.0, 0.0, 0.0, 0.0, 2.0, -3.0]);
}

#[test]
fn int8_activations_round_half_to_even() {
    let x = [127.0, 0.5, 1.5, -2.5, 0.0, 0.0, 0.0, 0.0f32];
    let (values, scales) = activations::to_int8(Matrix::new(&x, [2, 4]).unwrap());
    assert_eq!((values, scales), (vec![127, 0, 2, -2, 0, 0, 0, 0], vec![1.0, 127.0 / 1e-5]));
}

#[test]
fn quantising_x_beforehand_gives_the_layers_own_result() {
    let x: Vec<bf16> = bell(3 * 300, 2.0).into_iter().map(bf16::from_f32).collect();
    let x = Matrix::new(&x, [3, 300]).unwrap();
    let fp8 = quantize::fp8(&plain([5, 300], &bell(1500, 0.1)), Granularity::Channel).unwrap();
    use ActivationScaling::{Block, Static, Tensor, Token};
    for scaling in [Tensor, Token, Block, Static(0.01)] {
        let weights = Weights::from(fp8.clone().with_activations(scaling).unwrap());
        let (values, scales) = activations::to_fp8(x, scaling).unwrap();
        let x_scales = match scaling {
            Token => XScales::Token(&scales),
            Block => XScales::Block(&scales),
            _ => XScales::Tensor(scales[0]),
        };
        let ready =
            Operation { x_scales, ..Operation::new(&weights, Matrix::new(&values, [3, 300]).unwrap()) };
        let [ready, dynamic] = [ready, Operation::new(&weights, x)].map(|operation| {
            let mut y = [0f32; 15];
            cpu::run(&operation, MatrixMut::new(&mut y, [3, 5]).unwrap()).map(|()| y).unwrap()
        });
        assert_eq!(ready, dynamic, "{scaling:?}");
    }
}

#[test]
fn bad_requests_are_refused() {
    let (good, bad) = (plain([1, 2], &[1.0, 2.0]), plain([2, 2], &[1.0, 2.0, 3.0, f32::NAN]));
    for &scheme in Scheme::ALL {
        assert_refused(quantize(&bad, scheme, None), "row 1, column 1 is NaN");
        assert_eq!(scheme.name().parse(), Ok(scheme));
    }
    assert_refused(quantize(&good, Scheme::Int4, Some(0)), "group size is 0");
    assert_refused(quantize(&good, Scheme::Fp8, Some(64)), "give 128");
    assert_refused(quantize(&good, Scheme::Ternary, Some(64)), "has no groups");
    assert_refused("int3\u{1b}".parse::<Scheme>(), r#""int3\u{1b}"; use one of int4, int8"#);
}
