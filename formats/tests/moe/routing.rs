//! Routers: known choices, ties, extremes, and the reference's judgement of them.

use lowbit_formats::cases::{MoeFamily, MoeSpec, Op, Traffic};
use lowbit_formats::moe::{MoeWeights, Router, Selection};
use lowbit_formats::op::{Choices, Ids, Matrix, MoeOperation};
use lowbit_formats::reference::{self, ExpectedChoices, MoeReference};
use lowbit_formats::{DType, bf16, cpu};
use proptest::prelude::*;

use crate::model::assert_error;
use crate::{generate, plain, scalar_expert, seeded, verify};

proptest! {
    #![proptest_config(seeded(200))]

    /// The caller's traffic leaves x as it was drawn, so some tokens are undecided.
    #[test]
    fn the_cpu_chooses_as_the_reference_allows(
        family in prop::sample::select(MoeFamily::ALL),
        experts in prop_oneof![1..=24usize, Just(256)],
        top_k in 1..=8usize,
        hidden in 1..=100usize,
        seed in any::<u64>(),
    ) {
        let mut spec = MoeSpec::varied(Op::Int8, [12, hidden, 1], [experts, top_k.min(experts)], seed);
        (spec.family, spec.traffic) = (family, Traffic::Even);
        let case = generate(&spec);
        let (router, x, norm) = (case.block.router().unwrap(), case.x.as_matrix(), case.norm.as_ref());
        let routed = cpu::route(router, x, norm).unwrap();
        prop_assert_eq!(reference::routing(router, x, norm).unwrap().check(routed.as_choices()), Ok(()), "{}", spec);
    }
}

fn one() -> Matrix<'static> {
    Matrix::new(&[bf16::ONE], [1, 1]).unwrap()
}

/// The router that gives these logits to [`one`].
fn router(logits: &[f32], selection: Selection) -> Router {
    Router::new(plain([logits.len(), 1], logits), selection).unwrap()
}

/// Checks the CPU against known choices, which the reference must also accept as the only ones.
#[track_caller]
fn assert_routes(router: &Router, ids: &[i32], weights: &[f32]) -> ExpectedChoices {
    let routed = cpu::route(router, one(), None).unwrap();
    assert_eq!(routed.ids, ids);
    assert!(routed.weights.iter().zip(weights).all(|(a, b)| (a - b).abs() < 1e-6), "{:?}", routed.weights);
    let expected = reference::routing(router, one(), None).unwrap();
    expected.check(routed.as_choices()).unwrap();
    expected.check(Choices::new(Ids::I32(ids), weights, ids.len())).unwrap();
    assert_eq!(expected.undecided(), [0; 0]);
    expected
}

fn judge(expected: &ExpectedChoices, ids: &[i32], weights: &[f32]) -> Result<(), reference::Mismatch> {
    expected.check(Choices::new(Ids::I32(ids), weights, ids.len()))
}

fn grouped(top_k: usize, groups: usize, kept_groups: usize) -> Selection {
    let mut selection = Selection::sigmoid(top_k, false);
    (selection.groups, selection.kept_groups) = (groups, kept_groups);
    selection
}

#[test]
fn softmax_is_over_all_experts_unless_it_is_normalised() {
    let logits = [1f32, 4.0, 2.0, 3.0].map(f32::ln);
    assert_routes(&router(&logits, Selection::softmax(2, false)), &[1, 3], &[0.4, 0.3]);
    let expected =
        assert_routes(&router(&logits, Selection::softmax(2, true)), &[1, 3], &[4.0 / 7.0, 3.0 / 7.0]);
    judge(&expected, &[3, 1], &[3.0 / 7.0, 4.0 / 7.0]).unwrap();
    assert_error(judge(&expected, &[1, 3], &[0.4, 0.3]), &["token 0", "weight of expert 1"]);
    assert_error(judge(&expected, &[1, 3], &[4.0 / 7.0, 3.0003 / 7.0]), &["weight of expert 3"]);
    assert_error(judge(&expected, &[1, 3], &[4.0 / 7.0, f32::NAN]), &["weight of expert 3"]);
    assert_error(judge(&expected, &[1, 2], &[4.0 / 6.0, 2.0 / 6.0]), &["expert 3 comes before expert 2"]);
    assert_error(judge(&expected, &[1, 1], &[0.5, 0.5]), &["2 different"]);
    assert_error(judge(&expected, &[1, -1], &[1.0, 0.0]), &["2 different"]);
    assert_error(judge(&expected, &[1, 4], &[1.0, 0.0]), &["from -1 to 3"]);
    assert_error(judge(&expected, &[1], &[1.0]), &["should have 2"]);
}

#[test]
fn the_bias_joins_the_logits() {
    let weights = plain([3, 1], &[5.0, 1.0, 0.0]).with_bias(vec![-9.0, -1.0, 3f32.ln()]).unwrap();
    assert_routes(&Router::new(weights, Selection::softmax(2, true)).unwrap(), &[2, 1], &[0.75, 0.25]);
}

#[test]
fn deepseek_ranks_by_corrected_scores_within_groups_and_weighs_by_plain_ones() {
    // Group 0 has the best expert and group 2 the best total, but group 1 the best two, once it is corrected.
    let scores = [0.9f32, 0.1, 0.1, 0.6, 0.2, 0.3, 0.55, 0.54, 0.53];
    let logits = scores.map(|score| (score / (1.0 - score)).ln());
    let mut selection = grouped(2, 3, 1);
    selection.correction = Some(vec![0.0, 0.0, 0.0, 0.0, 0.45, 0.0, 0.0, 0.0, 0.0]);
    let expected = assert_routes(&router(&logits, selection.clone()), &[4, 3], &[0.2, 0.6]);
    assert_error(judge(&expected, &[0, 4], &[0.9, 0.2]), &["expert 0 is in group 0"]);
    assert_error(judge(&expected, &[3, 5], &[0.6, 0.3]), &["expert 4 comes before"]);
    assert_error(judge(&expected, &[4, 3], &[0.65, 0.6]), &["weight of expert 4"]);
    (selection.normalize, selection.scale) = (true, 2.5);
    assert_routes(&router(&logits, selection), &[4, 3], &[0.625, 1.875]);
}

#[test]
fn a_group_that_is_left_stays_out_though_every_corrected_score_is_negative() {
    let mut selection = grouped(2, 2, 1);
    selection.correction = Some(vec![-5.0, -6.0, -3.0, -2.0]);
    assert_routes(&router(&[0.0; 4], selection), &[3, 2], &[0.5, 0.5]);
}

#[test]
fn ties_go_to_the_lower_number() {
    let expected =
        assert_routes(&router(&[0.0, 1.0, 1.0, 1.0], Selection::softmax(2, true)), &[1, 2], &[0.5; 2]);
    assert_error(judge(&expected, &[1, 3], &[0.5; 2]), &["expert 2 comes before expert 3"]);
    assert_routes(&router(&[-0.0, 0.0], Selection::softmax(1, true)), &[0], &[1.0]);
    let expected = assert_routes(&router(&[0.0; 8], grouped(3, 4, 2)), &[0, 1, 2], &[0.5; 3]);
    assert_error(judge(&expected, &[0, 1, 4], &[0.5; 3]), &["group 2"]);
    // Both sigmoids are 1.
    assert_routes(&router(&[50.0, 60.0], Selection::sigmoid(1, false)), &[0], &[1.0]);
}

#[test]
fn extreme_logits_neither_overflow_nor_tie() {
    assert_routes(&router(&[-1e30, 1e30, -1e3], Selection::softmax(2, true)), &[1, 2], &[1.0, 0.0]);
    assert_routes(&router(&[-3e38, 3e38], Selection::softmax(2, false)), &[1, 0], &[1.0, 0.0]);
    assert_routes(&router(&[-1e3, -2e3], Selection::sigmoid(2, true)), &[0, 1], &[0.0, 0.0]);
}

#[test]
fn a_token_that_is_not_finite_has_ids_in_range_and_weights_of_nan() {
    let router = router(&[1.0, 2.0, 3.0, 4.0], grouped(2, 2, 1));
    let x = [bf16::NAN, bf16::ONE, bf16::NEG_INFINITY];
    let x = Matrix::new(&x, [3, 1]).unwrap();
    let routed = cpu::route(&router, x, None).unwrap();
    assert_eq!(routed.ids, [0, 1, 3, 2, 0, 1]);
    assert!(routed.weights.iter().map(|weight| weight.is_nan()).eq([true, true, false, false, true, true]));
    reference::routing(&router, x, None).unwrap().check(routed.as_choices()).unwrap();
}

#[test]
fn where_rounding_may_decide_either_choice_is_right_and_the_output_is_not_guessed() {
    let router = router(&[1.0, 1f32.next_up(), -1.0], Selection::softmax(1, true));
    let expected = reference::routing(&router, one(), None).unwrap();
    assert_eq!(expected.undecided(), [0]);
    assert_eq!([0, 1, 2].map(|id| judge(&expected, &[id], &[1.0]).is_ok()), [true, true, false]);

    let experts = [1.0, 2.0, 3.0].map(|down| scalar_expert(1.0, 1.0, down)).to_vec();
    let block = MoeWeights::new(experts).unwrap().with_router(router).unwrap();
    assert_error(
        MoeReference::new(&MoeOperation::new(&block, one()), DType::F32).run(),
        &["rounding may decide"],
    );
    let x = [bf16::ONE, bf16::NEG_ONE];
    assert_eq!(verify(&MoeOperation::new(&block, Matrix::new(&x, [2, 1]).unwrap())).elements, 1);
}

#[test]
fn groups_that_rounding_may_decide_are_not_mixed() {
    let close = router(&[1.0, 0.0, 1f32.next_up(), 0.0], grouped(2, 2, 1));
    let expected = reference::routing(&close, one(), None).unwrap();
    let weights = [0.731_058_6, 0.5];
    assert_eq!(expected.undecided(), [0]);
    judge(&expected, &[0, 1], &weights).and(judge(&expected, &[2, 3], &weights)).unwrap();
    assert_error(judge(&expected, &[0, 2], &[weights[0]; 2]), &["more than the 1 groups"]);
}

#[test]
fn cases_of_real_routers_leave_no_token_undecided() {
    for (family, experts) in [(MoeFamily::DeepSeekV3, [256, 8]), (MoeFamily::Qwen3Next, [512, 10])] {
        let mut spec = MoeSpec::new(Op::Int8, [24, 512, 4], experts, 2);
        (spec.family, spec.norm) = (family, true);
        assert_eq!(verify(&generate(&spec).operation()).elements, 24 * 512, "{spec}");
    }
}
