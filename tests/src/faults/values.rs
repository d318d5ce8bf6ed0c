//! Zeros, tiny scales, extreme codes and NaN.

use anyhow::{Result, bail, ensure};
use lowbit::{ActivationScaling, DType, E4m3, Weights};
use lowbit_formats::cases::{Case, Data, Op, Spec};
use lowbit_formats::op::Matrix;
use lowbit_formats::quantize::Granularity;
use lowbit_formats::{Codes, Fp4Scales, Fp4Weights, Fp8Scales, Fp8Weights, SparseWeights, TernaryWeights};

use lowbit_formats::{A8Weights, Fp8A16Weights, K_SPAN, KQuantWeights, KScales, PlainWeights, bf16, f16};

use crate::support::{ALIGNED, IntParts, Rig, Trial, edit_ints, edit_x, is_fp8, pairs};

tests!(everywhere together: [
    all_zero_rows_and_blocks,
    scales_near_1e_minus_23,
    the_least_and_greatest_zero_points,
    every_scale_and_bias_differs,
    nan_in_one_token_leaves_the_others,
]);

/// Each operation in each form whose scales take another path, with a narrow tile and a wide one.
fn forms(data: Data) -> Vec<Spec> {
    let mut forms = Vec::new();
    for (op, m) in pairs(Op::ALL, &[5, 37]) {
        let mut spec = Spec::new(op, [m, 72, 400], data, m as u64);
        forms.push(spec);
        match op {
            Op::Int4 | Op::Int8 => (spec.group_size, spec.act_scale) = (Some(32), true),
            Op::Mxfp4 | Op::Nvfp4 | Op::Q4K | Op::Q5K | Op::Q6K | Op::Plain => {
                (spec.x, spec.y) = (DType::F16, DType::F16)
            }
            Op::Fp8A16 => spec.weight_scales = Granularity::Block,
            Op::W8a8 => (spec.x_scaling, spec.x_zero_point) = (ActivationScaling::Static(0.125), -90),
            Op::W4a8 => (spec.zero_points, spec.act_order) = (true, true),
            Op::Ternary => spec.x = DType::I8,
            Op::Sparse => spec.x_scaling = ActivationScaling::Tensor,
            _ => (spec.weight_scales, spec.x_scaling) = (Granularity::Block, ActivationScaling::Block),
        }
        if op == Op::Swiglu {
            spec.x = DType::E4m3;
        }
        forms.push(spec);
    }
    forms
}

/// Multiplies each row's scales by `factor(row)`. FP8 and FP4 rows whose factor is zero get zero values too.
fn rescale(case: &mut Case, factor: impl Fn(usize) -> f32) -> Result<()> {
    let scaled = |scales: &[f32], n: usize| -> Vec<f32> {
        scales.iter().enumerate().map(|(at, scale)| scale * factor(at / (scales.len() / n))).collect()
    };
    let dense = |old: &Fp8Weights| {
        let ([n, k], mut values) = (old.shape(), old.values().to_vec());
        (0..n).filter(|&row| factor(row) == 0.0).for_each(|row| values[row * k..][..k].fill(E4m3::ZERO));
        let scales = match old.scales() {
            Fp8Scales::Channel(scales) => Fp8Scales::Channel(scaled(scales, n)),
            Fp8Scales::Block(scales) => Fp8Scales::Block(scaled(scales, n)),
            other => bail!("{other:?} has no rows"),
        };
        Ok(Fp8Weights::new([n, k], values, scales)?.with_activations(old.activations())?)
    };
    let scale_ints =
        |row: usize, parts: IntParts| parts.scales.iter_mut().for_each(|scale| *scale *= factor(row));
    case.weights[0] = match &case.weights[0] {
        Weights::Fp8(old) => dense(old)?.into(),
        Weights::Fp8A16(old) => Fp8A16Weights::new(dense(&old.clone().into_fp8())?).into(),
        Weights::A8(old) => {
            let input = old.input();
            case.weights[0] = old.clone().into_weight_only().into();
            edit_ints(case, scale_ints)?;
            let Weights::Int(integers) = case.weights[0].clone() else { bail!("the format has changed") };
            A8Weights::new(integers, input)?.into()
        }
        Weights::Plain(old) => {
            let values = (0..old.shape()[0])
                .flat_map(|row| case.weights[0].dequantize_row(row))
                .map(|value| value as f32);
            let values = scaled(&Vec::from_iter(values), old.shape()[0]).into_iter().map(bf16::from_f32);
            PlainWeights::new(old.shape(), Vec::from_iter(values))?.into()
        }
        Weights::KQuant(old) => {
            let [n, k] = old.shape();
            let times = |unit: f16, at: usize| f16::from_f32(unit.to_f32() * factor(at / k.div_ceil(K_SPAN)));
            let spans = old.scales().iter().enumerate();
            let scales =
                spans.map(|(at, span)| KScales::new(times(span.d, at), times(span.m, at), span.multiples));
            let codes = Vec::from_iter((0..n * k).map(|at| old.code(at / k, at % k)));
            KQuantWeights::new(old.bits(), [n, k], &codes, scales.collect())?.into()
        }
        Weights::Sparse(old) => SparseWeights::from_dense(&dense(&old.to_dense())?)?.into(),
        Weights::Ternary(old) => {
            TernaryWeights::per_channel(old.codes().clone(), scaled(old.scales(), old.shape()[0]))?.into()
        }
        Weights::Fp4(old) => {
            let ([n, k], mut codes) = (old.shape(), old.codes().as_bytes().to_vec());
            (0..n).filter(|&row| factor(row) == 0.0).for_each(|row| codes[row * k / 2..][..k / 2].fill(0));
            let scales = match old.scales() {
                Fp4Scales::Mx(bytes) => {
                    let powers =
                        Vec::from_iter(bytes.iter().map(|&byte| f32::from_bits(u32::from(byte) << 23)));
                    Fp4Scales::Mx(
                        scaled(&powers, n).iter().map(|power| (power.to_bits() >> 23) as u8).collect(),
                    )
                }
                Fp4Scales::Nv { blocks, channels } => {
                    Fp4Scales::Nv { blocks: blocks.clone(), channels: scaled(channels, n) }
                }
                other => bail!("{other:?} has no rows"),
            };
            Fp4Weights::new(Codes::from_bytes(4, [n, k], codes)?, scales)?.into()
        }
        _ => return edit_ints(case, scale_ints),
    };
    Ok(())
}

fn all_zero_rows_and_blocks(rig: &Rig) {
    rig.each(&forms(Data::Exact), |device, spec| {
        let mut case = Case::generate(spec)?;
        rescale(&mut case, |row| if row % 9 == 4 { 0.0 } else { 1.0 })?;
        edit_x(&mut case, |token, row| match token % 4 {
            1 => row.fill(0.0),
            // Only a block's own scale stays a power of two when the block is cleared.
            2 if spec.x_scaling == ActivationScaling::Block => row[128..256].fill(-0.0),
            _ => {}
        })?;
        Trial::new(device, case)?.check_ways(ALIGNED)
    });
}

fn scales_near_1e_minus_23(rig: &Rig) {
    // A power of two, so that the sums stay exact.
    let tiny = 2f32.powi(-72);
    rig.each(&forms(Data::Exact), |device, spec| {
        let mut case = Case::generate(spec)?;
        rescale(&mut case, |row| if row % 2 == 0 { tiny } else { 1.0 })?;
        Trial::new(device, case.clone())?.check(ALIGNED, None)?;

        // With x as small, products underflow, and only finiteness is promised.
        case.x_scales.iter_mut().for_each(|scale| *scale *= tiny);
        if spec.x.size() == 2 {
            edit_x(&mut case, |_, row| row.iter_mut().for_each(|x| *x *= tiny))?;
        }
        let (trial, [m, n, _]) = (Trial::new(device, case)?, spec.shape);
        let y = trial.launch(ALIGNED, None)?.output()?;
        let mut values = vec![0.0; m * n];
        Matrix::from_bytes(spec.y, &y, [1, m * n], m * n)?.read_row(0, &mut values);
        ensure!(values.iter().all(|value| value.is_finite()), "[{spec}] gives an output that is not finite");
        Ok(())
    });
}

fn the_least_and_greatest_zero_points(rig: &Rig) {
    let ops = [Op::Int4, Op::Int8];
    let forms = pairs(&[DType::F16, DType::Bf16], &[(3, Some(128)), (3, None), (70, Some(32))]);
    rig.each(&pairs(&ops, &forms), |device, &(op, (dtype, (m, group_size)))| {
        let mut spec = Spec::new(op, [m, 72, 272], Data::Exact, 6);
        (spec.x, spec.y, spec.group_size) = (dtype, dtype, group_size);
        let mut case = Case::generate(&spec)?;
        edit_ints(&mut case, |row, IntParts { codes, zero_points, top, .. }| {
            zero_points
                .iter_mut()
                .zip(row..)
                .for_each(|(point, at)| *point = if at % 2 == 0 { 0 } else { top });
            match row % 8 {
                0 | 1 => codes.fill(0),
                2 | 3 => codes.fill(top),
                _ => {}
            }
        })?;
        Trial::new(device, case)?.check_ways(ALIGNED)
    });
}

/// With M equal to N, a kernel that swaps its operands and forgets their scales stays in bounds, but is wrong.
fn every_scale_and_bias_differs(rig: &Rig) {
    rig.each(&forms(Data::Real), |device, spec| {
        let mut spec = *spec;
        let side = if spec.shape[0] < 8 { 8 } else { 72 };
        spec.shape[..2].fill(side);
        (spec.bias, spec.alpha, spec.c, spec.zeros) = (true, true, !spec.gated, spec.act_scale);
        Trial::of(device, &spec)?.check_ways(ALIGNED)
    });
}

fn nan_in_one_token_leaves_the_others(rig: &Rig) {
    let mut forms = forms(Data::Exact);
    forms.retain(|spec| spec.x != DType::I8);
    rig.each(&forms, |device, spec| {
        let mut case = Case::generate(spec)?;
        // A scale that all tokens share ignores NaN, but cannot ignore infinity.
        let shared = is_fp8(spec.op) && spec.x_scaling == ActivationScaling::Tensor;
        edit_x(&mut case, |token, row| match token {
            1 => row[0] = f32::NAN,
            3 => row[399] = if shared { f32::NAN } else { f32::INFINITY },
            _ => {}
        })?;
        let trial = Trial::new(device, case)?;
        ensure!(
            [0, 2, 4].iter().all(|&token| trial.expected.value(token, 0).is_some()),
            "no token is checked"
        );
        trial.check_ways(ALIGNED)
    });
}
