//! The CPU against the reference, and both against values that are worked out here.

use lowbit_formats::moe::{Expert, Gating, MoeWeights};
use lowbit_formats::op::{
    Activation, Choices, Ids, Matrix, MatrixMut, MoeOperation, Operation, RmsNorm, Routing,
};
use lowbit_formats::reference::{self, MoeReference, Reference};
use lowbit_formats::{
    A8Input, A8Weights, ActivationScaling, Codes, DType, E4m3, Fp4Scales, Fp4Weights, Groups, Int8Scaling,
    IntWeights, Weights, cpu, f16, pack,
};
use proptest::prelude::*;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use crate::model::{assert_error, rows};
use crate::random::{self, Kind, kinds};
use crate::{product, run, seeded};

fn shapes() -> impl Strategy<Value = [usize; 3]> {
    [7usize, 20, 300].map(|most| prop_oneof![1 => 1..=3usize, 4 => 1..=most])
}

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn layers_match_the_reference(
        kind in kinds(), [m, n, k] in shapes(), size in -80..80, [gated, normed, routed, in_f16]: [bool; 4], seed: u64,
    ) {
        let rng = &mut StdRng::seed_from_u64(seed);
        let mut stack = |size| Vec::from_iter((0..1 + usize::from(routed)).map(|_| random::weights(kind, [n, k], size, rng)));
        let (up, gate) = (stack(size), stack(-2));
        let x = random::tokens(m * k, rng);
        let halves = Vec::from_iter(x.iter().map(|x| f16::from_f32(x.to_f32())));
        let x = if in_f16 { Matrix::new(&halves, [m, k]) } else { Matrix::new(&x, [m, k]) }.unwrap();
        let sums = [0, m as i32 / 2, m as i32];
        let mut operation = Operation { weights: &up, routing: routed.then_some(Routing::PrefixSums(&sums)), ..Operation::new(&up[0], x) };
        if gated {
            (operation.gate, operation.epilogue.activation) = (Some(&gate[..]), Activation::Silu);
        }
        let gains = Vec::from_iter((0..k).map(|_| rng.random_range(0.5f32..2.0)));
        let norm = RmsNorm::new(&gains, 1e-6).unwrap();
        let (mut y, mut expected) = (run(&operation), Reference::new(&operation, DType::F32));
        if normed {
            cpu::run_normed(&operation, &norm, MatrixMut::new(&mut y, [m, n]).unwrap()).unwrap();
            expected = expected.rms_norm(&norm);
        }
        prop_assert_eq!(expected.run().unwrap().check(&y).unwrap().elements, m * n);
    }

    #[test]
    fn expert_blocks_match_the_reference(kind in kinds(), [m, width, hidden] in shapes(), clamped: bool, seed: u64) {
        let rng = &mut StdRng::seed_from_u64(seed);
        let mut expert = || {
            let [gate, up, down] = [[width, hidden], [width, hidden], [hidden, width]].map(|shape| random::weights(kind, shape, -1, rng));
            Expert::new(gate, up, down).unwrap()
        };
        let gating = if clamped { Gating::Clamped { limit: 1.0, alpha: 1.702 } } else { Gating::SWIGLU };
        let block = MoeWeights::new(vec![expert(), expert(), expert()]).unwrap().with_gating(gating).unwrap();
        let x = random::tokens(m * hidden, rng);
        let (ids, weights): (Vec<i32>, Vec<f32>) = (0..2 * m).map(|_| (rng.random_range(0..3), rng.random::<f32>())).unzip();
        let mut operation = MoeOperation::new(&block, Matrix::new(&x, [m, hidden]).unwrap());
        operation.choices = Some(Choices::new(Ids::I32(&ids), &weights, 2));
        let mut y = vec![f32::NAN; m * hidden];
        cpu::run_moe(&operation, MatrixMut::new(&mut y, [m, hidden]).unwrap()).unwrap();
        prop_assert_eq!(MoeReference::new(&operation, DType::F32).run().unwrap().check(&y).unwrap().elements, y.len());
    }

    #[test]
    fn slices_and_fusions_change_no_weight(kind in kinds(), n in 2..9usize, k in 129..400usize, seed: u64) {
        let rng = &mut StdRng::seed_from_u64(seed);
        let [whole, other] = [0, 5].map(|size| random::weights(kind, [n, k], size, rng));
        prop_assert_eq!(&whole.try_clone().unwrap(), &whole);
        let cut = rng.random_range(1..n);
        let fused = Weights::fuse(&[whole.slice_n(0..cut).unwrap(), whole.slice_n(cut..n).unwrap(), other.clone()]).unwrap();
        prop_assert_eq!(rows(&fused), [rows(&whole), rows(&other)].concat());
        prop_assert_eq!(fused.bias().unwrap(), [whole.bias().unwrap(), other.bias().unwrap()].concat());
        let [left, right] = [0..128, 128..k].map(|columns| whole.slice_k(columns).unwrap());
        let joined = Vec::from_iter(rows(&left).into_iter().zip(rows(&right)).map(|(left, right)| [left, right].concat()));
        prop_assert_eq!(joined, rows(&whole));
        prop_assert_eq!([left.bias(), right.bias()], [whole.bias(), None]);
    }

    #[test]
    fn the_reference_finds_a_small_error_and_just_what_has_a_kernel_packs(kind in kinds(), seed: u64) {
        let rng = &mut StdRng::seed_from_u64(seed);
        let (weights, x) = (random::weights(kind, [16, 256], 0, rng), random::tokens(4 * 256, rng));
        let operation = Operation::new(&weights, Matrix::new(&x, [4, 256]).unwrap());
        // The bound for e4m3 x allows for a tensor core's short sum.
        let error = match kind {
            _ if weights.activations().is_some() => 1.05,
            // A GPU rounds these to x's type.
            Kind::Fp8A16 { by_block: true } => 1.02,
            _ => 1.001,
        };
        let y = Vec::from_iter(run(&operation).into_iter().map(|value| value * error));
        prop_assert!(reference::run(&operation, DType::F32).unwrap().check(&y).is_err());
        let packed = pack::pack(std::slice::from_ref(&weights), None);
        prop_assert_eq!(packed.is_ok(), weights.has_gpu_kernel());
        if !weights.has_gpu_kernel() {
            assert!(matches!(weights, Weights::A8(_)));
            assert_error(packed, &["only the CPU device", weights.format_name()]);
        }
    }
}

fn fp4(codes: &[u8], scales: Fp4Scales) -> lowbit_formats::Result<Weights> {
    Fp4Weights::new(Codes::from_unsigned(4, [1, codes.len()], codes)?, scales).map(Weights::from)
}

fn nv(block: u8, channel: f32) -> Fp4Scales {
    Fp4Scales::Nv { blocks: vec![E4m3::from_bits(block)], channels: vec![channel] }
}

fn identity(k: usize) -> Vec<f32> {
    (0..k * k).map(|at| f32::from(at / k == at % k)).collect()
}

#[test]
fn every_code_has_its_value_under_the_least_and_greatest_scales() {
    let sizes = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0];
    let values = [sizes, sizes.map(|size: f64| -size)].concat();
    for (scales, factor) in [
        (Fp4Scales::Mx(vec![0]), 2f64.powi(-127)),
        (Fp4Scales::Mx(vec![252]), 2f64.powi(125)),
        (nv(1, 3.0), 3.0 / 512.0),
        (nv(0xfe, 0.25), -112.0),
    ] {
        let weights = fp4(&Vec::from_iter(0..16), scales).unwrap();
        let expected = Vec::from_iter(values.iter().map(|value| value * factor));
        assert_eq!(weights.dequantize_row(0), expected);
        assert_eq!(Vec::from_iter(product(&weights, &identity(16)).into_iter().map(f64::from)), expected);
        let Weights::Fp4(weights) = weights else { unreachable!() };
        assert_eq!(Weights::from(weights.to_int8().unwrap()).dequantize_row(0), expected);
    }
}

#[test]
fn mxfp4_becomes_int8_without_loss() {
    let weights = random::weights(Kind::Mxfp4, [9, 100], -100, &mut StdRng::seed_from_u64(1));
    let Weights::Fp4(fp4) = &weights else { unreachable!() };
    let widened = Weights::from(fp4.to_int8().unwrap());
    assert_eq!((rows(&widened), widened.bias()), (rows(&weights), weights.bias()));
    assert!(widened.has_gpu_kernel());
}

#[test]
fn bad_4_bit_floats_are_refused() {
    assert_error(fp4(&[0], Fp4Scales::Mx(vec![255])), &["block-scale", "NaN"]);
    assert_error(fp4(&[0], nv(0xff, 1.0)), &["block-scale", "NaN"]);
    assert_error(fp4(&[0], nv(1, f32::NAN)), &["channel-scale", "NaN"]);
    assert_error(fp4(&[0; 33], Fp4Scales::Mx(vec![1])), &["needs 2"]);
    assert_error(fp4(&[3, 12], Fp4Scales::Mx(vec![254])), &["column 1", "f32 cannot hold"]);
    assert_eq!(fp4(&[3], Fp4Scales::Mx(vec![254])).unwrap().dequantize_row(0), [1.5 * 2f64.powi(127)]);
    assert_error(fp4(&[0; 64], Fp4Scales::Mx(vec![1; 2])).unwrap().slice_k(16..64), &["multiples of 32"]);
}

/// Its y is its rounded x.
fn passing_through(k: usize, scaling: Int8Scaling) -> Weights {
    let ones = Vec::from_iter(identity(k).into_iter().map(|value| value as i8));
    let integers =
        IntWeights::new(Codes::from_signed(8, [k, k], &ones).unwrap(), Groups::PerChannel, vec![1.0; k]);
    A8Weights::new(integers.unwrap(), A8Input::Int8(scaling)).unwrap().into()
}

#[test]
fn int8_x_is_rounded_by_its_definition() {
    let odd_zero_point = Int8Scaling::Static { scale: 2.0, zero_point: 101 };
    for (scaling, x, expected) in [
        (Int8Scaling::Token, [255.0, -255.0, 1.0, 3.0], [254.0, -256.0, 0.0, 4.0]),
        (Int8Scaling::Token, [0.0; 4], [0.0; 4]),
        (Int8Scaling::AsymmetricToken, [-55.0, 200.0, 0.25, 7.75], [-55.0, 200.0, 0.0, 8.0]),
        (Int8Scaling::AsymmetricToken, [510.0, 2.0, 4.5, 100.0], [510.0, 2.0, 4.0, 100.0]),
        // A tie goes to the even code, after the zero point is added.
        (odd_zero_point, [1.0, 3.0, 1000.0, -1000.0], [2.0, 2.0, 52.0, -458.0]),
    ] {
        assert_eq!(product(&passing_through(4, scaling), &x), expected, "{scaling:?}");
    }
}

#[test]
fn a_nan_spoils_only_its_own_token() {
    for scaling in
        [Int8Scaling::Token, Int8Scaling::AsymmetricToken, Int8Scaling::Static { scale: 1.0, zero_point: 3 }]
    {
        let weights = passing_through(2, scaling);
        let y = product(&weights, &[f32::NAN, 1.0, 5.0, -2.0]);
        assert!(y[0].is_nan() && y[1].is_nan(), "{scaling:?}");
        assert_eq!(y[2..], product(&weights, &[5.0, -2.0]));
    }
}

#[test]
fn fused_parts_share_a_range_that_covers_all_of_theirs() {
    let part = |scale, zero_point| passing_through(1, Int8Scaling::Static { scale, zero_point });
    let input = |parts: &[Weights]| match Weights::fuse(parts).unwrap() {
        Weights::A8(fused) => fused.input(),
        other => panic!("{other:?}"),
    };
    assert_eq!(
        input(&[part(1.0, 0), part(3.0, 0)]),
        A8Input::Int8(Int8Scaling::Static { scale: 3.0, zero_point: 0 })
    );
    // From 0 to 510, and from -255 to 0.
    assert_eq!(
        input(&[part(2.0, -128), part(1.0, 127)]),
        A8Input::Int8(Int8Scaling::Static { scale: 3.0, zero_point: -43 })
    );
    assert_error(
        Weights::fuse(&[part(1.0, 0), passing_through(1, Int8Scaling::Token)]),
        &["Static", "Token"],
    );
    assert_error(part(1.0, 0).check_gate(&part(2.0, 0)), &["scale x as"]);
}

#[test]
fn bad_8_bit_inputs_are_refused() {
    let integers = || {
        IntWeights::new(Codes::from_signed(8, [1, 1], &[1]).unwrap(), Groups::PerChannel, vec![1.0]).unwrap()
    };
    let zero = A8Input::Int8(Int8Scaling::Static { scale: 0.0, zero_point: 0 });
    assert_error(A8Weights::new(integers(), zero), &["input scale is 0"]);
    assert_error(A8Weights::new(integers(), A8Input::E4m3(ActivationScaling::Block)), &["no block scales"]);
    let scaled = integers().with_act_scale(vec![2.0]).unwrap();
    assert_error(A8Weights::new(scaled, A8Input::Int8(Int8Scaling::Token)), &["act_scale"]);
}
