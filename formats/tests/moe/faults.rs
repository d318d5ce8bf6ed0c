//! The reference must refuse the faults that a kernel might have, and accept the roundings that it may make.

use lowbit_formats::cases::{MoeCase, MoeFamily, MoeSpec, Op};
use lowbit_formats::moe::{Expert, Gating, MoeWeights, SharedExpert};
use lowbit_formats::op::{Activation, Choices, Ids, Matrix, MoeOperation, RmsNorm};
use lowbit_formats::reference::MoeReference;
use lowbit_formats::{DType, PlainWeights, Weights, bf16, cpu};

use crate::{generate, plain, run};

const SHAPE: [usize; 3] = [8, 256, 256];
const TOP_K: usize = 4;

fn case(op: Op) -> MoeCase {
    let mut spec = MoeSpec::new(op, SHAPE, [8, TOP_K], 11);
    (spec.family, spec.norm, spec.c, spec.y) = (MoeFamily::Qwen3Next, true, true, DType::F32);
    generate(&spec)
}

/// The case's block, with each routed expert changed.
fn with_experts(case: &MoeCase, change: impl Fn(&Expert) -> [Weights; 3]) -> MoeWeights<'static> {
    let changed = |id| {
        let [gate, up, down] = change(&case.block.expert(id).unwrap());
        Expert::new(gate, up, down).unwrap()
    };
    let block = MoeWeights::new((0..case.block.expert_count()).map(changed).collect()).unwrap();
    let block = block.with_router(case.block.router().unwrap().clone()).unwrap();
    block.with_shared(case.block.shared_expert().unwrap().clone()).unwrap()
}

#[test]
fn a_faulty_block_is_caught_in_every_format() {
    for &op in Op::ALL {
        let case = case(op);
        let (right, expected) = (case.operation(), case.expected().unwrap());
        expected.check(&run(&right)).unwrap();

        let routed = cpu::route(case.block.router().unwrap(), right.x, right.norm).unwrap();
        let rerouted = |change: &dyn Fn(&mut [i32], &mut [f32])| {
            let (mut routed, mut operation) = (routed.clone(), right);
            change(&mut routed.ids, &mut routed.weights);
            operation.choices = Some(routed.as_choices());
            run(&operation)
        };
        let with_block = |block: MoeWeights| {
            let mut operation = right;
            operation.block = &block;
            run(&operation)
        };
        let with_call = |norm: Option<&RmsNorm>, beta: f32| {
            let mut operation = right;
            (operation.norm, operation.beta) = (norm, beta);
            run(&operation)
        };
        let ungated = SharedExpert::new(case.block.shared_expert().unwrap().expert().clone());
        let swapped = |expert: &Expert| [expert.up(), expert.gate(), expert.down()].map(Weights::clone);
        // The least that the format lets a cut take off.
        let end = match op {
            Op::Q4K | Op::Q5K | Op::Q6K => 64,
            Op::Mxfp4 => 32,
            _ => 16,
        };
        let faults = [
            ("one token's lost expert", rerouted(&|ids, _| ids[TOP_K] = -1)),
            ("one token's wrong expert", rerouted(&|ids, _| ids[TOP_K] ^= 1)),
            (
                "weights in the wrong order",
                rerouted(&|_, weights| weights.chunks_mut(TOP_K).for_each(<[f32]>::reverse)),
            ),
            ("gate and up swapped", with_block(with_experts(&case, swapped))),
            ("a lost end of the inner width", with_block(case.block.slice_width(0..SHAPE[2] - end).unwrap())),
            ("no gate on the shared expert", with_block(case.block.clone().with_shared(ungated).unwrap())),
            ("no norm", with_call(None, right.beta)),
            ("no residual", with_call(right.norm, 0.0)),
        ];
        for (fault, y) in faults {
            assert!(expected.check(&y).is_err(), "{fault} passes {}", case.spec);
        }
    }
}

/// These are the figures in the manual.
#[test]
fn a_small_error_in_every_element_is_caught() {
    for (op, error) in
        [(Op::Int4, 0.02), (Op::Int8, 0.02), (Op::Ternary, 0.08), (Op::Fp8, 0.08), (Op::Sparse, 0.08)]
    {
        let mut spec = MoeSpec::new(op, [16, 512, 256], [8, TOP_K], 11);
        spec.y = DType::F32;
        let case = generate(&spec);
        let (y, expected) = (run(&case.operation()), case.expected().unwrap());
        println!("{op}: {}", expected.check(&y).unwrap());
        assert!(expected.check(&Vec::from_iter(y.iter().map(|y| y * (1.0 + error)))).is_err(), "{op}");
    }
}

#[test]
fn another_activation_is_caught() {
    let case = case(Op::Int4);
    for gating in [Gating::Activated(Activation::Gelu), Gating::Clamped { limit: 7.0, alpha: 1.0 }] {
        let (block, mut operation) = (case.block.clone().with_gating(gating).unwrap(), case.operation());
        operation.block = &block;
        assert!(case.expected().unwrap().check(&run(&operation)).is_err(), "{gating:?}");
    }
}

fn rounded(value: f32) -> f32 {
    bf16::from_f32(value).to_f32()
}

fn rounded_weights(weights: &Weights) -> Weights {
    let values = (0..weights.n()).flat_map(|row| weights.dequantize_row(row)).map(bf16::from_f64);
    PlainWeights::new(weights.shape(), Vec::from_iter(values)).unwrap().into()
}

/// As a GPU might: the normalised x, the weights, the input of down and each expert's output are all bf16.
#[test]
fn every_rounding_that_a_kernel_may_make_is_within_the_bound() {
    for (shape @ [m, hidden, _], seed) in [[1, 1, 1], [1, 200, 1], [2, 3, 40], SHAPE]
        .into_iter()
        .flat_map(|shape| (0..8).map(move |seed| (shape, seed)))
    {
        let mut spec = MoeSpec::new(if seed % 2 == 0 { Op::Int4 } else { Op::Int8 }, shape, [6, TOP_K], seed);
        (spec.norm, spec.y) = (true, DType::F32);
        let case = generate(&spec);
        let x = cpu::normalize(case.x.as_matrix(), case.norm.as_ref().unwrap()).unwrap();
        let x = Vec::from_iter(x.into_iter().map(bf16::from_f32));
        let x = Matrix::new(&x, [m, hidden]).unwrap();
        let routed = cpu::route(case.block.router().unwrap(), x, None).unwrap();
        let experts = (0..6).map(|id| case.block.expert(id).unwrap()).map(|expert| {
            let [gate, up, down] = [expert.gate(), expert.up(), expert.down()].map(rounded_weights);
            Expert::new(gate, up, down).unwrap()
        });
        let block = MoeWeights::new(experts.collect()).unwrap();
        let (mut y, ones) = (vec![0.0; m * hidden], vec![1.0; m]);
        for place in 0..TOP_K {
            let ids = Vec::from_iter(routed.ids.iter().copied().skip(place).step_by(TOP_K));
            let mut operation = MoeOperation::new(&block, x);
            operation.choices = Some(Choices::new(Ids::I32(&ids), &ones, 1));
            for (at, output) in run(&operation).into_iter().enumerate() {
                y[at] += routed.weights[at / hidden * TOP_K + place] * rounded(output);
            }
        }
        case.expected().unwrap().allow_all_zero().check(&y).unwrap_or_else(|error| panic!("{spec}: {error}"));
    }
}

#[test]
fn equal_values_that_all_round_one_way_are_within_the_bound() {
    // Each inner value is 32 * 1.0039, which bf16 rounds down by nearly the most that it can.
    let [gate, up] = [32.0, 1.0039].map(|weight| plain([4096, 1], &[weight; 4096]).into());
    let block =
        MoeWeights::new(vec![Expert::new(gate, up, plain([1, 4096], &[1.0; 4096]).into()).unwrap()]).unwrap();
    let mut operation = MoeOperation::new(&block, Matrix::new(&[bf16::ONE], [1, 1]).unwrap());
    operation.choices = Some(Choices::new(Ids::I32(&[0]), &[1.0], 1));
    let expected = MoeReference::new(&operation, DType::F32).run().unwrap();
    assert!(expected.check(&run(&operation)).unwrap().relative_error > 0.0038);
    assert!(expected.check(&[4096.0 * 32.0 * 0.99f32]).is_err());
}
