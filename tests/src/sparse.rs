//! The 2:4 patterns.

use anyhow::Result;
use lowbit::{DType, E4m3};
use lowbit_formats::cases::{Case, Data, Op, Spec};
use lowbit_formats::{Fp8Scales, Fp8Weights, SparseWeights};

use crate::support::{ALIGNED, Rig, Trial, set_x};

tests!(everywhere together: [all_six_patterns_in_every_position, groups_with_fewer_than_two_values]);

/// A row tile, and the two steps that a kernel takes together.
const SHAPE: [usize; 2] = [64, 256];
const PATTERNS: [[usize; 2]; 6] = [[0, 1], [0, 2], [0, 3], [1, 2], [1, 3], [2, 3]];

fn dense(weight: impl Fn(usize, usize) -> f32) -> Result<Fp8Weights> {
    let [n, k] = SHAPE;
    let values = (0..n * k).map(|at| E4m3::from_f32(weight(at / k, at % k))).collect();
    Ok(Fp8Weights::new(SHAPE, values, Fp8Scales::Tensor(1.0))?)
}

/// x is the identity, so that y is the weights themselves, and no two faults can cancel.
fn read_back(weights: &Fp8Weights) -> Result<Case> {
    let mut spec = Spec::new(Op::Sparse, [SHAPE[1], SHAPE[0], SHAPE[1]], Data::Exact, 14);
    spec.x = DType::E4m3;
    let mut case = Case::generate(&spec)?;
    case.weights[0] = SparseWeights::from_dense(weights)?.into();
    case.x_scales.fill(1.0);
    set_x(&mut case, |token, column| f32::from(token == column))?;
    // The reference must see the matrix as it was before it was compressed.
    let expected = case.expected()?;
    for (at, weight) in weights.values().iter().enumerate() {
        let (row, column) = (at / SHAPE[1], at % SHAPE[1]);
        anyhow::ensure!(
            expected.value(column, row) == Some(weight.to_f32().into()),
            "[{row}, {column}] changed"
        );
    }
    Ok(case)
}

fn all_six_patterns_in_every_position(rig: &Rig) {
    rig.each(&[0, 1, 2, 3, 4, 5], |device, &turn| {
        let weights = dense(|row, column| {
            // Neighbours differ, in no period that a tile has, and each place takes each pattern in its turn.
            let place = row * SHAPE[1] / 4 + column / 4;
            let [first, second] = PATTERNS[(place * place % 8191 + turn) % 6];
            match column % 4 {
                kept if kept == first => 1.0 + (place % 7) as f32,
                kept if kept == second => -1.0 - (place % 5) as f32,
                _ => 0.0,
            }
        })?;
        Trial::new(device, read_back(&weights)?)?.check_ways(ALIGNED)
    });
}

fn groups_with_fewer_than_two_values(rig: &Rig) {
    rig.each(&[0.0, -0.0], |device, &zero| {
        // One group in five is empty, and the others have one value, in each place.
        let weights = dense(|row, column| if (row + column / 4) % 5 == column % 4 { 2.0 } else { zero })?;
        Trial::new(device, read_back(&weights)?)?.check_ways(ALIGNED)
    });
}

#[test]
fn three_values_in_a_group_are_refused_by_row_and_column() {
    let weights = dense(|row, column| f32::from(row == 41 && (132..135).contains(&column))).unwrap();
    let message = SparseWeights::from_dense(&weights).unwrap_err().to_string();
    assert!(message.contains("row 41") && message.contains("132"), "{message}");
}
