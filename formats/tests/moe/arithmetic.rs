//! The CPU's block, against the reference and against values that are known.

use std::sync::Mutex;

use lowbit_formats::cases::{MoeFamily, MoeSpec, Op, Traffic};
use lowbit_formats::moe::{Expert, Gating, MoeWeights, Router, Selection, SharedExpert};
use lowbit_formats::op::{Activation, Choices, Ids, Matrix, MatrixMut, MoeOperation, Operation, RmsNorm};
use lowbit_formats::reference::MoeReference;
use lowbit_formats::{ActivationScaling, DType, bf16, cpu, f16};
use proptest::prelude::*;

use crate::{generate, ordinary, plain, run, scalar_expert, seeded, specs, verify};

proptest! {
    #![proptest_config(seeded(500))]

    #[test]
    fn every_element_of_every_form_is_within_its_bound(spec in specs()) {
        let case = generate(&spec);
        let shape @ [m, hidden] = case.output_shape();
        let mut y = vec![0xff; m * hidden * spec.y.size()];
        cpu::run_moe(&case.operation(), MatrixMut::from_bytes(spec.y, &mut y, shape, hidden).unwrap()).unwrap();
        let expected = case.expected().unwrap();
        // A few weights can all be zero by chance.
        let expected = if hidden.min(spec.shape[2]) <= 4 { expected.allow_all_zero() } else { expected };
        let comparison = expected.check_matrix(Matrix::from_bytes(spec.y, &y, shape, hidden).unwrap());
        prop_assert_eq!(comparison.map(|figures| figures.elements), Ok(m * hidden), "{}", spec);
    }
}

proptest! {
    #![proptest_config(seeded(60))]

    #[test]
    fn a_tokens_bits_depend_on_no_other_token_and_no_thread_count(spec in specs()) {
        let mut spec = spec;
        spec.c = false;
        let case = generate(&spec);
        let ([m, hidden], top_k) = (case.output_shape(), spec.top_k);
        let whole = run(&case.operation());
        let one_thread = rayon::ThreadPoolBuilder::new().num_threads(1).build().unwrap();
        for token in 0..m {
            let (mut alone, places) = (case.operation(), token * top_k..(token + 1) * top_k);
            alone.x = Matrix::from_bytes(spec.x, &case.x.as_bytes()[2 * token * hidden..], [1, hidden], hidden).unwrap();
            alone.choices = alone.choices.map(|_| Choices::new(Ids::I32(&case.ids[places.clone()]), &case.weights[places], top_k));
            prop_assert_eq!(&one_thread.install(|| run(&alone))[..], &whole[token * hidden..][..hidden], "{}", spec);
        }
    }
}

/// Both the CPU and the reference must give `value` for one number.
#[track_caller]
fn assert_gives(operation: &MoeOperation, value: f64) {
    let expected = MoeReference::new(operation, DType::F32).run().unwrap().value(0, 0).unwrap();
    assert!((expected - value).abs() < 1e-6, "the reference gives {expected}, not {value}");
    // The input of down is rounded to f16.
    let actual = f64::from(run(operation)[0]);
    assert!((actual - value).abs() < value.abs() / 1024.0, "the CPU gives {actual}, not {value}");
}

#[test]
fn a_known_block_has_its_known_value() {
    let experts =
        vec![scalar_expert(1.0, 2.0, 3.0), scalar_expert(9.0, 9.0, 9.0), scalar_expert(-1.0, 1.0, 5.0)];
    let router = Router::new(plain([3, 1], &[3f32.ln(), -5.0, 0.0]), Selection::softmax(2, true)).unwrap();
    let shared = SharedExpert::gated(scalar_expert(1.0, 1.0, 7.0), plain([1, 1], &[4f32.ln()])).unwrap();
    let block = MoeWeights::new(experts).unwrap().with_router(router).unwrap().with_shared(shared).unwrap();
    // The norm turns x into 1, and leaves c alone.
    let (x, norm) = ([f16::from_f32(4.0)], RmsNorm::new(&[1.0], 0.0).unwrap());
    let mut operation = MoeOperation::new(&block, Matrix::new(&x, [1, 1]).unwrap());
    (operation.norm, operation.c, operation.beta) = (Some(&norm), Some(operation.x), 0.5);
    let [silu_of_one, silu_of_minus_one] = [0.731_058_578_6, -0.268_941_421_4];
    let routed = 0.75 * silu_of_one * 6.0 + 0.25 * silu_of_minus_one * 5.0;
    assert_gives(&operation, routed + 0.8 * silu_of_one * 7.0 + 2.0);
}

#[test]
fn the_clamped_activation_follows_the_biases_and_downs_bias_is_weighted() {
    // The sums after their biases, and then what they are clamped to. Gate has no lower limit.
    for (gate, up, g, u) in [(3.0, -5.0, 2.0, -2.0), (-3.0, 5.0, -3.0, 2.0), (1.0, 0.5, 1.0, 0.5f64)] {
        let layer = |weight: f32, bias: f32| plain([1, 1], &[weight]).with_bias(vec![bias]).unwrap().into();
        let expert = Expert::new(layer(1.0, gate - 1.0), layer(2.0, up - 2.0), layer(4.0, -0.125)).unwrap();
        let block = MoeWeights::new(vec![expert]).unwrap();
        let block = block.with_gating(Gating::Clamped { limit: 2.0, alpha: 0.5 }).unwrap();
        let mut operation = MoeOperation::new(&block, Matrix::new(&[f16::ONE], [1, 1]).unwrap());
        operation.choices = Some(Choices::new(Ids::I32(&[0]), &[0.25], 1));
        assert_gives(&operation, 0.25 * (4.0 * (u + 1.0) * g / (1.0 + f64::exp(-0.5 * g)) - 0.125));
    }
}

/// The layers' own references are far tighter than a block's can be after down has quantised its input.
#[test]
fn an_expert_gives_the_bits_of_a_gated_layer_and_then_a_plain_one() {
    for (&op, activation) in
        Op::ALL.iter().flat_map(|op| [(op, Activation::Silu), (op, Activation::ReluSquared)])
    {
        let case = generate(&MoeSpec::new(op, [200, 40, 136], [1, 1], 3));
        let block = case.block.clone().with_gating(Gating::Activated(activation)).unwrap();
        let expert = block.expert(0).unwrap();
        let mut first = Operation::new(expert.up(), case.x.as_matrix());
        (first.gate, first.epilogue.activation) = (Some(std::slice::from_ref(expert.gate())), activation);
        let (mut inner, mut y) = (vec![bf16::NAN; 200 * 136], vec![f32::NAN; 200 * 40]);
        cpu::run(&first, MatrixMut::new(&mut inner, [200, 136]).unwrap()).unwrap();
        let second = Operation::new(expert.down(), Matrix::new(&inner, [200, 136]).unwrap());
        cpu::run(&second, MatrixMut::new(&mut y, [200, 40]).unwrap()).unwrap();
        let operation = MoeOperation::new(&block, case.x.as_matrix());
        assert_eq!(run(&operation), y, "{op}");
        assert_eq!(verify(&operation).elements, y.len());
    }
}

#[test]
fn ids_of_each_type_skip_minus_one_and_count_each_repeat() {
    let experts = vec![scalar_expert(32.0, 1.0, 1.0), scalar_expert(32.0, 1.0, 100.0)];
    let block = MoeWeights::new(experts).unwrap();
    let weights = [1.0, f32::NAN, 2.0, f32::NAN, f32::NAN, f32::NAN, 0.5, 1.0, 0.25];
    let ids = [0, -1, 0, -1, -1, -1, 1, 0, 1];
    for ids in [Ids::I32(&ids), Ids::U32(&ids.map(i32::cast_unsigned)), Ids::I64(&ids.map(i64::from))] {
        let mut operation = MoeOperation::new(&block, Matrix::new(&[bf16::ONE; 3], [3, 1]).unwrap());
        operation.choices = Some(Choices::new(ids, &weights, 3));
        assert_eq!(run(&operation), [96.0, 0.0, 2432.0]);
        assert_eq!(verify(&operation).elements, 3);
    }
}

#[test]
fn the_routers_own_choices_give_the_same_bits_in_any_order() {
    for &family in MoeFamily::ALL {
        let mut spec = ordinary(Op::Int4);
        (spec.family, spec.top_k, spec.norm) = (family, 3, true);
        let case = generate(&spec);
        let mut routed =
            cpu::route(case.block.router().unwrap(), case.x.as_matrix(), case.norm.as_ref()).unwrap();
        routed.ids.chunks_mut(3).for_each(<[i32]>::reverse);
        routed.weights.chunks_mut(3).for_each(<[f32]>::reverse);
        let mut operation = case.operation();
        operation.choices = Some(routed.as_choices());
        assert_eq!(run(&operation), run(&case.operation()), "{spec}");
    }
}

#[test]
fn no_tokens_are_no_work() {
    for (&family, &traffic) in
        MoeFamily::ALL.iter().flat_map(|family| Traffic::ALL.iter().map(move |to| (family, to)))
    {
        let mut spec = ordinary(Op::Fp8);
        (spec.shape[0], spec.family, spec.traffic, spec.norm, spec.c) = (0, family, traffic, true, true);
        assert_eq!(verify(&generate(&spec).operation()).elements, 0, "{spec}");
    }
}

#[test]
fn a_token_that_is_not_finite_changes_no_other() {
    let forms = Op::ALL.iter().flat_map(|&op| MoeFamily::ALL.iter().map(move |&family| (op, family)));
    for ((op, family), variant) in forms.flat_map(|form| (0..8).map(move |variant| (form, variant))) {
        let mut spec = ordinary(op);
        let poison = if variant & 1 == 0 { bf16::NAN } else { bf16::INFINITY };
        let traffic = if variant & 2 == 0 { Traffic::Router } else { Traffic::Same };
        (spec.family, spec.traffic, spec.norm) = (family, traffic, variant & 4 == 0);
        // One scale for all of x would carry an infinity to every token.
        spec.layers.iter_mut().for_each(|layer| layer.x_scaling = ActivationScaling::Tensor);
        let case = generate(&spec);
        let [m, hidden] = case.output_shape();
        let mut x: Vec<bf16> = bytemuck::cast_slice(case.x.as_bytes()).to_vec();
        x[2 * hidden + 17] = poison;
        let mut operation = case.operation();
        operation.x = Matrix::new(&x, [m, hidden]).unwrap();
        let (clean, poisoned) = (run(&case.operation()), run(&operation));
        for (token, (clean, poisoned)) in clean.chunks(hidden).zip(poisoned.chunks(hidden)).enumerate() {
            if token != 2 {
                assert_eq!(clean, poisoned, "{spec}");
            } else if poison.is_nan() || traffic == Traffic::Router {
                assert!(poisoned.iter().all(|value| value.is_nan()), "{spec} hides {poison}");
            }
        }
        assert_eq!(verify(&operation).elements, (m - 1) * hidden, "{spec}");
    }
}

#[test]
fn a_token_that_overflows_f16_between_the_layers_is_not_checked() {
    let block = MoeWeights::new(vec![scalar_expert(1.0, 1.0, 0.001)]).unwrap();
    let x = [300.0, 200.0].map(f16::from_f32);
    let mut operation = MoeOperation::new(&block, Matrix::new(&x, [2, 1]).unwrap());
    operation.choices = Some(Choices::new(Ids::I32(&[0, 0]), &[1.0, 1.0], 1));
    assert_eq!(run(&operation)[0], f32::INFINITY);
    assert_eq!(verify(&operation).elements, 1);
}

#[test]
fn a_static_or_capped_scale_saturates_the_input_of_down() {
    for scaling in [ActivationScaling::Static(1.0 / 1024.0), ActivationScaling::CappedToken(0.25)] {
        let mut spec = ordinary(Op::Fp8);
        let unsaturated = run(&generate(&spec).operation());
        spec.layers[2].x_scaling = scaling;
        let case = generate(&spec);
        verify(&case.operation());
        assert!(MoeReference::new(&case.operation(), DType::F32).run().unwrap().check(&unsaturated).is_err());
    }
}

#[test]
fn gaps_between_rows_are_left_alone_and_c_is_not_read_without_beta() {
    let case = generate(&ordinary(Op::Int8));
    let (shape @ [m, hidden], stride) = (case.output_shape(), 101);
    let mut x = vec![bf16::NAN; m * stride];
    for (to, from) in x.chunks_mut(stride).zip(bytemuck::cast_slice(case.x.as_bytes()).chunks(hidden)) {
        to[..hidden].copy_from_slice(from);
    }
    let (c, mut y) = (vec![f32::NAN; m * hidden], vec![7.0; m * stride]);
    let mut operation = case.operation();
    (operation.x, operation.c) = (Matrix::strided(&x, shape, stride).unwrap(), Matrix::new(&c, shape).ok());
    cpu::run_moe(&operation, MatrixMut::strided(&mut y, shape, stride).unwrap()).unwrap();
    for (row, contiguous) in y.chunks(stride).zip(run(&case.operation()).chunks(hidden)) {
        assert_eq!(row, [contiguous, &[7.0; 5]].concat());
    }
    assert_eq!(verify(&operation).elements, m * hidden);
}

#[test]
fn a_lazy_block_reads_each_chosen_expert_once_and_no_other() {
    let reads = Mutex::new(Vec::new());
    let read = |id| {
        reads.lock().unwrap().push(id);
        Ok(scalar_expert(32.0, 1.0, id as f32))
    };
    let block = MoeWeights::lazy([1024, 1, 1], read).unwrap();
    let mut operation = MoeOperation::new(&block, Matrix::new(&[bf16::ONE; 2], [2, 1]).unwrap());
    operation.choices = Some(Choices::new(Ids::I32(&[1023, 5, 5, 70]), &[1.0; 4], 2));
    assert_eq!(run(&operation), [32.0 * 1028.0, 32.0 * 75.0]);
    assert_eq!(*reads.lock().unwrap(), [5, 70, 1023]);
}

#[test]
fn a_sample_has_the_values_of_the_whole() {
    let mut spec = MoeSpec::new(Op::Int4, [300, 64, 32], [4, 2], 1);
    (spec.family, spec.c) = (MoeFamily::Qwen2, true);
    let case = generate(&spec);
    let (whole, sample) = (case.expected().unwrap(), case.expected_sample(7, 9).unwrap());
    let places = (0..300).flat_map(|row| (0..64).map(move |column| (row, column)));
    let sampled: Vec<_> = places.filter(|&(row, column)| sample.value(row, column).is_some()).collect();
    assert_eq!((sampled.len(), sampled.last()), (63, Some(&(299, 63))));
    assert!(sampled.iter().all(|&(row, column)| sample.value(row, column) == whole.value(row, column)));
    assert_eq!(verify(&case.operation()).elements, 300 * 64);
}

#[test]
fn each_kind_of_traffic_is_what_it_says() {
    let ids = |traffic| {
        let mut spec = MoeSpec::new(Op::Int8, [400, 8, 8], [16, 2], 5);
        spec.traffic = traffic;
        assert_eq!(generate(&spec).ids, generate(&spec).ids);
        generate(&spec).ids
    };
    let busiest =
        |ids: Vec<i32>| (0..16).map(|id| ids.iter().filter(|&&own| own == id).count()).max().unwrap();
    assert!(busiest(ids(Traffic::Even)) < 80);
    assert!((150..400).contains(&busiest(ids(Traffic::Skewed))));
    assert_eq!(busiest(ids(Traffic::Same)), 400);
    let awkward = ids(Traffic::Awkward);
    assert!(awkward.chunks(2).any(|pair| pair == [-1, -1]));
    assert!(awkward.chunks(2).any(|pair| pair[0] == pair[1] && pair[0] >= 0));
}
