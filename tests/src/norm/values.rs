//! Outliers, zeros, NaN and padding.

use anyhow::{Result, ensure};
use lowbit::{ActivationScaling, DType, Device, bf16};
use lowbit_formats::cases::{Case, Data, Grouping, Op, Spec, Tensor};
use lowbit_formats::op::{Matrix, RmsNorm};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use crate::support::{ALIGNED, MISALIGNED, Rig, Trial, base_seed, edit_x, is_weight_only, pairs, set_x};

tests!(everywhere together: [
    outliers_and_large_weights_do_not_overflow,
    small_values_count_beside_outliers,
    the_error_is_no_worse_than_a_separate_norms,
    a_row_of_zeros_gives_the_bias,
    nan_stays_in_its_token,
]);

mod experts {
    use super::*;
    tests!(everywhere together: [padding_does_no_harm]);
}

const HALVES: [DType; 2] = [DType::F16, DType::Bf16];
/// A product applies the norm to the first count itself, if it can, and a prologue to the second.
const TOKENS: [usize; 2] = [3, 11];
const EPSILON: f32 = 1e-6;

fn spec(op: Op, shape: [usize; 3], x: DType) -> Spec {
    let mut spec = Spec::new(op, shape, Data::Real, base_seed()).normed();
    (spec.x, spec.y) = (x, x);
    spec
}

fn rows(matrix: Matrix) -> Vec<Vec<f32>> {
    let read = |row| {
        let mut values = vec![0.0; matrix.shape()[1]];
        matrix.read_row(row, &mut values);
        values
    };
    (0..matrix.shape()[0]).map(read).collect()
}

/// y, once it has passed the reference.
fn checked_output(device: &Device, case: Case) -> Result<Vec<Vec<f32>>> {
    let (dtype, shape) = (case.spec.y, case.output_shape());
    let y = Trial::new(device, case)?.check(ALIGNED, None)?.output()?;
    Ok(rows(Matrix::from_bytes(dtype, &y, shape, shape[1])?))
}

/// Hidden states of about 0.01 with this many outliers of about 10^4 in each token, and weights like Gemma's largest.
/// Both are exact in bf16, and the outliers in f16 too.
fn hidden_states(spec: &Spec, outliers: usize) -> Result<Case> {
    let ([m, _, k], mut case) = (spec.shape, Case::generate(spec)?);
    let rng = &mut SmallRng::seed_from_u64(spec.seed);
    let mut draw = |size: f32| {
        let sign = if rng.random() { 1.0 } else { -1.0 };
        bf16::from_f32(sign * size * rng.random_range(0.75..1.5)).to_f32()
    };
    let weight = Vec::from_iter((0..k).map(|_| draw(2000.0)));
    let is_outlier = |token: usize, column: usize| (column + 37 * token) % k < outliers;
    let x = Vec::from_iter((0..m * k).map(|at| draw(if is_outlier(at / k, at % k) { 1e4 } else { 1e-2 })));
    (case.x, case.norm) = (Tensor::new(spec.x, [m, k], &x)?, Some(RmsNorm::new(&weight, EPSILON)?));
    // So that y fits f16, even where two such sums are multiplied.
    case.epilogue.alpha = 1.0 / 65536.0;
    Ok(case)
}

fn outliers_and_large_weights_do_not_overflow(rig: &Rig) {
    rig.each(&pairs(Op::ALL, &pairs(&HALVES, &TOKENS)), |device, &(op, (x, m))| {
        let mut spec = spec(op, [m, 24, 2304], x);
        (spec.act_scale, spec.act_order) = (true, m == TOKENS[0]);
        // Each outlier becomes sqrt(K) times its weight, which is at least 72,000.
        let y = checked_output(device, hidden_states(&spec, 1)?)?;
        ensure!(y.concat().iter().all(|value| value.is_finite()), "y is not finite");
        Ok(())
    });
}

/// With the outliers' weights zero, y comes from values a millionth of their size, which f16 must not flush.
fn small_values_count_beside_outliers(rig: &Rig) {
    rig.each(&pairs(Op::ALL, &pairs(&HALVES, &TOKENS)), |device, &(op, (x, m))| {
        let mut case = Case::generate(&spec(op, [m, 24, 520], x))?;
        edit_x(&mut case, |_, row| {
            row.iter_mut().for_each(|value| *value *= 1e-2);
            row[0] = 1e4;
        })?;
        let weight = Vec::from_iter((0..520).map(|column| if column == 0 { 0.0 } else { 0.1 }));
        (case.norm, case.epilogue.alpha) = (Some(RmsNorm::new(&weight, EPSILON)?), 65536.0);
        checked_output(device, case).map(drop)
    });
}

/// transformers rounds the normalised value to bf16, and then its product with the weight.
fn the_error_is_no_worse_than_a_separate_norms(rig: &Rig) {
    let ops = Vec::from_iter(Op::ALL.iter().copied().filter(|&op| op != Op::Swiglu));
    // A decode product applies the norm in its own way. Its few tokens have more outliers, so that chance counts as little.
    let many = pairs(&ops, &[([96, 24, 520], 0), ([96, 24, 520], 6)]);
    let few = pairs(&[Op::Int4, Op::Int8], &[([4, 576, 520], 0), ([4, 576, 520], 144)]);
    rig.each(&pairs(&[many, few].concat(), &HALVES), |device, &((op, (shape, outliers)), x)| {
        let [m, n, k] = shape;
        let fused = hidden_states(&spec(op, shape, x), outliers)?;
        let gains = fused.norm.as_ref().expect("asked for").gains();
        let (mut exact, mut rounded) = (Vec::new(), Vec::new());
        let weights = Vec::from_iter((0..n).map(|row| fused.weights[0].dequantize_row(row)));
        for token in rows(fused.x.as_matrix()) {
            let mean = token.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>() / k as f64;
            let root = (mean + f64::from(EPSILON)).sqrt();
            let unit = || token.iter().map(|&value| f64::from(value) / root).zip(gains);
            rounded.extend(unit().map(|(value, gain)| bf16::from_f64(value).to_f32() * gain));
            let dot =
                |w: &Vec<f64>| unit().zip(w).map(|((x, &gain), w)| x * f64::from(gain) * w).sum::<f64>();
            exact.extend(weights.iter().map(|w| dot(w) * f64::from(fused.epilogue.alpha)));
        }
        let mut separate = fused.clone();
        (separate.x, separate.norm) = (Tensor::new(DType::Bf16, [m, k], &rounded)?, None);
        (separate.spec.x, separate.spec.y) = (DType::Bf16, DType::Bf16);

        let error = |case| -> Result<f64> {
            let y = checked_output(device, case)?.concat();
            Ok(y.iter().zip(&exact).map(|(&y, exact)| (f64::from(y) - exact).powi(2)).sum::<f64>().sqrt())
        };
        let (fused, separate) = (error(fused)?, error(separate)?);
        // A quantiser's error is much larger than the norm's, and falls now one way and now the other.
        let most = if is_weight_only(op) { separate } else { 1.05 * separate };
        ensure!(fused <= most, "the error is {fused:e}, and {separate:e} with a separate norm");
        Ok(())
    });
}

fn a_row_of_zeros_gives_the_bias(rig: &Rig) {
    let ops = Vec::from_iter(Op::ALL.iter().copied().filter(|&op| op != Op::Swiglu));
    rig.each(&pairs(&ops, &pairs(&[0.0, EPSILON], &TOKENS)), |device, &(op, (epsilon, m))| {
        let mut spec = spec(op, [m, 24, 136], DType::Bf16);
        spec.bias = true;
        let mut case = Case::generate(&spec)?;
        case.norm = Some(RmsNorm::new(&[1.5; 136], epsilon)?);
        set_x(&mut case, |token, column| if token == 1 { 0.0 } else { (token + column) as f32 })?;
        let bias = case.weights[0].bias().expect("asked for");
        let bias = Vec::from_iter(bias.iter().map(|&bias| bf16::from_f32(bias).to_f32()));
        let y = checked_output(device, case)?;
        ensure!(y[1] == bias, "the row is {:?}", y[1]);
        Ok(())
    });
}

fn nan_stays_in_its_token(rig: &Rig) {
    let spoilers = [f32::NAN, f32::INFINITY];
    rig.each(&pairs(Op::ALL, &pairs(&spoilers, &TOKENS)), |device, &(op, (spoiler, m))| {
        let clean = Case::generate(&spec(op, [m, 24, 136], DType::F16))?;
        let mut spoilt = clean.clone();
        edit_x(&mut spoilt, |token, row| row[135] = if token == 1 { spoiler } else { row[135] })?;
        let (mut clean, mut spoilt) = (checked_output(device, clean)?, checked_output(device, spoilt)?);
        let (_, row) = (clean.remove(1), spoilt.remove(1));
        ensure!(clean == spoilt, "other tokens changed");
        ensure!(!spoiler.is_nan() || row.iter().all(|value| value.is_nan()), "its own row is {row:?}");
        Ok(())
    });
}

/// Even a scale for the whole tensor, since a row that is not finite has no largest normalised value.
fn padding_does_no_harm(rig: &Rig) {
    use ActivationScaling::{Block, Tensor, Token};
    let fillers = [0.0, f32::NAN, f32::INFINITY, 3e38];
    rig.each(&pairs(&[Token, Block, Tensor], &fillers), |device, &(scaling, filler)| {
        let mut spec = spec(Op::Swiglu, [4, 24, 136], DType::Bf16);
        (spec.x_scaling, spec.grouping) = (scaling, Some(Grouping::Counts(3)));
        let mut case = Case::generate(&spec)?;
        let counts = [2, 0, 3];
        case.routing = counts.to_vec();
        edit_x(&mut case, |token, row| {
            if token % 4 >= counts[token / 4] as usize {
                row.fill(filler);
            }
        })?;
        let trial = Trial::new(device, case)?;
        [ALIGNED, MISALIGNED].into_iter().try_for_each(|placement| trial.check(placement, None).map(drop))
    });
}
