//! The block's own router.

use anyhow::{Result, ensure};
use lowbit::{DType, PlainWeights};
use lowbit_formats::cases::{MoeCase, MoeFamily, MoeSpec, Op};
use lowbit_formats::moe::{Router, Selection};
use lowbit_formats::op::Matrix;

use super::trial::Trial;
use crate::support::{ALIGNED, MISALIGNED, Rig, base_seed, edit_rows, pairs, values_of};

tests!(everywhere together: [
    every_family_with_few_and_many_tokens,
    every_count_of_experts,
    sigmoids_that_are_not_normalised,
    the_lower_id_wins_a_tie,
    the_router_keeps_every_bit_of_its_weights_and_of_x,
    a_token_that_is_not_finite_affects_no_other,
]);

fn every_family_with_few_and_many_tokens(rig: &Rig) {
    // The first has several slices of K, and the second wide tiles.
    rig.each(&pairs(MoeFamily::ALL, &[[3, 2309], [70, 100]]), |device, &(family, [m, hidden])| {
        let mut spec = MoeSpec::new(Op::Int8, [m, hidden, 8], [20, 3], base_seed());
        (spec.family, spec.norm) = (family, family == MoeFamily::Qwen3Next);
        spec.x = if family == MoeFamily::Qwen2 { DType::F16 } else { DType::Bf16 };
        let trial = Trial::of(device, &spec)?;
        trial.check(&trial.block, if m == 3 { MISALIGNED } else { ALIGNED })
    });
}

fn every_count_of_experts(rig: &Rig) {
    let counts = [[1, 1], [33, 33], [256, 8], [1024, 10]];
    rig.each(&pairs(&counts, &[MoeFamily::Qwen2, MoeFamily::DeepSeekV3]), |device, &(counts, family)| {
        let mut spec = MoeSpec::new(Op::Int4, [2, 64, 8], counts, base_seed());
        spec.family = family;
        let trial = Trial::of(device, &spec)?;
        trial.check(&trial.block, ALIGNED)
    });
}

/// More than a warp has lanes, so that one lane compares several.
const EXPERTS: usize = 72;

/// A case of `m` tokens, whose router has these f32 weights.
fn with_router(
    x: DType,
    m: usize,
    selection: Selection,
    weight: impl Fn(usize, usize) -> f32,
) -> Result<MoeCase> {
    let mut spec = MoeSpec::new(Op::Int8, [m, 40, 16], [EXPERTS, selection.top_k], base_seed());
    spec.x = x;
    let mut case = MoeCase::generate(&spec)?;
    let weights = PlainWeights::new(
        [EXPERTS, 40],
        Vec::from_iter((0..EXPERTS * 40).map(|at| weight(at / 40, at % 40))),
    )?;
    case.block = case.block.with_router(Router::new(weights, selection)?)?;
    Ok(case)
}

/// Runs the router, and expects what these experts and weights give for every token.
fn check_as_if_chosen(device: &lowbit::Device, case: MoeCase, ids: &[i32], weights: &[f32]) -> Result<()> {
    let mut chosen = case.clone();
    chosen.spec.traffic = lowbit_formats::cases::Traffic::Even;
    (chosen.ids, chosen.weights) = (ids.repeat(case.spec.shape[0]), weights.repeat(case.spec.shape[0]));
    let mut trial = Trial::new(device, chosen)?;
    trial.case = case;
    trial.check(&trial.block, ALIGNED)
}

fn sigmoids_that_are_not_normalised(rig: &Rig) {
    rig.each(&[()], |device, ()| {
        let weight = |expert: usize, column: usize| ((expert * 7 + column * 3) % 73) as f32 / 144.0 - 0.25;
        let trial = Trial::new(device, with_router(DType::Bf16, 5, Selection::sigmoid(2, false), weight)?)?;
        trial.check(&trial.block, ALIGNED)
    });
}

fn the_lower_id_wins_a_tie(rig: &Rig) {
    let mut grouped = Selection::sigmoid(3, true);
    (grouped.groups, grouped.kept_groups) = (4, 2);
    // The last group is the best, the others tie, and so do all experts but the last.
    grouped.correction = Some([vec![0.0; EXPERTS - 1], vec![0.25]].concat());
    rig.each(
        &[(Selection::softmax(3, true), [0, 1, 2]), (grouped, [EXPERTS as i32 - 1, 0, 1])],
        |device, (selection, ids)| {
            check_as_if_chosen(
                device,
                with_router(DType::Bf16, 2, selection.clone(), |_, _| 0.0)?,
                ids,
                &[1.0 / 3.0; 3],
            )
        },
    );
}

/// Experts 2 and 5 would tie if anything were rounded to bf16, and then 2 would win.
fn the_router_keeps_every_bit_of_its_weights_and_of_x(rig: &Rig) {
    let forms = [(DType::Bf16, 1.0 + 2f32.powi(-20), 1.0), (DType::F16, 1.0, 1.0 + 2f32.powi(-10))];
    rig.each(&pairs(&forms, &[1, 70]), |device, &((x, weight, value), m)| {
        let weights = |expert, column| match (expert, column) {
            (2, 3) => 1.0,
            (5, 37) => weight,
            _ => 0.0,
        };
        let mut case = with_router(x, m, Selection::softmax(1, true), weights)?;
        edit_rows(&mut case.x, |_, row| (row[3], row[37]) = (1.0, value))?;
        check_as_if_chosen(device, case, &[5], &[1.0])
    });
}

fn a_token_that_is_not_finite_affects_no_other(rig: &Rig) {
    rig.each(&pairs(Op::ALL, &[f32::NAN, f32::INFINITY]), |device, &(op, fault)| {
        let mut spec = MoeSpec::new(op, [6, 72, 24], [4, 2], base_seed());
        (spec.family, spec.norm) = (MoeFamily::Qwen2, fault.is_nan());
        let mut case = MoeCase::generate(&spec)?;
        edit_rows(&mut case.x, |token, row| row[5] = if token == 2 { fault } else { row[5] })?;
        let trial = Trial::new(device, case)?;
        trial.check_paths()?;
        let y = values_of(Matrix::from_bytes(spec.y, &trial.run(&trial.block)?, [6, 72], 72)?);
        ensure!(
            y[2 * 72..3 * 72].iter().all(|value| value.is_nan()),
            "the token's own output hides the fault"
        );
        Ok(())
    });
}
