//! int4 and MXFP4 layers whose long prompts get FP8 x, from the same packed weights.

use anyhow::{Result, ensure};
use lowbit::harness::layer_for;
use lowbit::{Accumulation, ActivationScaling, DType, Device, DeviceKind, Gated, Linear, Weights};
use lowbit_formats::cases::{Case, Data, Op, Spec};
use lowbit_formats::{A8Input, A8Weights, E4m3, Fp8Scales, Fp8Weights};
use lowbit_kernels::catalog::{PRODUCTS, formats};

use crate::support::{ALIGNED, MISALIGNED, Rig, Trial, base_seed, cover, pairs};

tests!([cpu, emulator, cuda] together: [
    long_prompts_match_w4a8_and_short_ones_int4,
    long_prompts_of_mxfp4_match_fp8,
    a_norm_may_come_first_or_last,
    what_has_no_kernel_is_refused_by_its_cause,
    zeros_in_only_the_gate_are_refused_too,
]);
tests!([emulator_sm80, cuda_sm80] together: [other_cards_are_refused]);

mod sanitize {
    use super::*;
    tests!([cuda] together: [every_kernel_briefly]);
}

const TOKENS: usize = 20;

/// The same weights in e4m3, which must hold them.
fn as_fp8(weights: &Weights) -> Result<Weights> {
    let (mut values, mut scales) = (Vec::new(), Vec::new());
    for row in (0..weights.n()).map(|row| weights.dequantize_row(row)) {
        let largest = row.iter().fold(1e-30, |largest: f64, weight| largest.max(weight.abs()));
        let scale = (largest / 448.0).log2().ceil().exp2();
        let bytes = row.iter().map(|weight| E4m3::from_f32((weight / scale) as f32));
        let again = bytes.clone().map(|byte| f64::from(byte.to_f32()) * scale);
        ensure!(again.eq(row.iter().copied()), "a weight is rounded");
        values.extend(bytes);
        scales.push(scale as f32);
    }
    let fp8 = Weights::from(Fp8Weights::new(weights.shape(), values, Fp8Scales::Channel(scales))?);
    Ok(weights.bias().into_iter().try_fold(fp8, |fp8, bias| fp8.with_bias(bias.to_vec()))?)
}

/// The same call with weights whose own x is e4m3, for the reference.
fn with_fp8_x(mut case: Case) -> Result<Case> {
    for weights in case.weights.iter_mut().chain(case.gate.iter_mut().flatten()) {
        *weights = match weights.clone() {
            Weights::Int(integers) => {
                A8Weights::new(integers, A8Input::E4m3(ActivationScaling::Token))?.into()
            }
            floats => {
                case.spec.accumulation = Accumulation::Fast;
                as_fp8(&floats)?
            }
        };
    }
    Ok(case)
}

/// A layer that is built for 16-bit x, with what its call must give.
fn trial<'a>(device: &'a Device, spec: &Spec) -> Result<Trial<'a>> {
    let case = Case::generate(spec)?;
    let layer = layer_for(device, &case)?;
    let (bytes, layer) = (layer.device_bytes(), layer.fp8_prompts(TOKENS)?);
    ensure!(
        layer.device_bytes() - bytes <= 8 * spec.shape[2].next_multiple_of(256),
        "the weights were copied"
    );
    let case = if spec.shape[0] >= TOKENS { with_fp8_x(case)? } else { case };
    Ok(Trial { layer, ..Trial::new(device, case)? })
}

fn long_prompts_match_w4a8_and_short_ones_int4(rig: &Rig) {
    let shapes = [[TOKENS - 1, 70, 512], [TOKENS, 70, 512], [130, 129, 129], [33, 9, 1000], [70, 64, 2048]];
    let seeds = Vec::from_iter(0..rig.effort(6, 40));
    rig.each(&pairs(&shapes, &seeds), |device, &(shape, seed)| {
        let mut spec = Spec::varied(Op::Int4, shape, Data::Real, base_seed() + seed + shape[0] as u64);
        spec.group_size = [Some(128), None, Some(256)][seed as usize % 3];
        spec.act_order = seed % 2 == 0 && spec.group_size.is_some() && shape[2].is_multiple_of(256);
        (spec.zeros, spec.act_scale, spec.norm) = (false, false, seed % 4 >= 2);
        let trial = trial(device, &spec)?;
        let is_fp8 = trial.layer.describe(shape[0])?.starts_with("w4a8");
        ensure!(
            device.kind() == DeviceKind::Cpu || is_fp8 == (shape[0] >= TOKENS),
            "it runs the wrong kernel"
        );
        trial.check(if seed % 2 == 0 { ALIGNED } else { MISALIGNED }, None).map(drop)
    });
}

/// It is offered every kernel of MXFP4's.
const WIDEST: [usize; 3] = [253, 200, 768];

/// An odd seed has a norm.
fn check_mxfp4(device: &Device, &(shape, seed): &([usize; 3], u64)) -> Result<()> {
    let mut spec = Spec::varied(Op::Mxfp4, shape, Data::Real, base_seed() + seed + shape[0] as u64);
    spec.norm = seed % 2 == 1;
    let (trial, placement) = (trial(device, &spec)?, if seed % 4 < 2 { ALIGNED } else { MISALIGNED });
    trial.check(placement, None)?;
    let choices = cover(&trial.choices(placement)?);
    if device.kind() != DeviceKind::Cpu && shape == WIDEST {
        for kernel in PRODUCTS.iter().filter(|product| product.format == formats::MXFP4_A8) {
            ensure!(
                choices.iter().any(|choice| choice.product() == kernel),
                "{} is not offered",
                kernel.name
            );
        }
    }
    choices.into_iter().try_for_each(|choice| trial.check(placement, Some(choice)).map(drop))
}

fn long_prompts_of_mxfp4_match_fp8(rig: &Rig) {
    let shapes = [[TOKENS - 1, 70, 512], [TOKENS, 70, 200], [33, 9, 1000], WIDEST];
    rig.each(&pairs(&shapes, &Vec::from_iter(0..rig.effort(2, 12))), check_mxfp4);
}

/// The kernels that `variants` cannot reach, behind both prologues.
fn every_kernel_briefly(rig: &Rig) {
    rig.each_in_turn(&pairs(&[WIDEST], &[0, 1]), check_mxfp4);
}

fn a_norm_may_come_first_or_last(rig: &Rig) {
    rig.each(&[DType::F16, DType::Bf16], |device, &x| {
        let mut spec = Spec::new(Op::Int4, [TOKENS, 40, 256], Data::Real, base_seed()).normed();
        (spec.x, spec.y) = (x, x);
        let mut trial = trial(device, &spec)?;
        let norm = trial.case.norm.clone().unwrap();
        trial.layer = trial.layer.rms_norm(&[1.0; 256], 1.0)?.rms_norm(norm.gains(), norm.epsilon())?;
        trial.check(ALIGNED, None).map(drop)
    });
}

fn refusal(device: &Device, spec: &Spec) -> Result<String> {
    let layer = layer_for(device, &Case::generate(spec)?)?.batch_invariant(true);
    let described = layer.fp8_prompts(TOKENS).and_then(|layer| layer.describe(1));
    described.err().map(|error| error.to_string()).ok_or_else(|| anyhow::anyhow!("it is accepted"))
}

fn what_has_no_kernel_is_refused_by_its_cause(rig: &Rig) {
    let with = |change: fn(&mut Spec)| {
        let mut spec = Spec::new(Op::Int4, [1, 8, 512], Data::Real, 0);
        change(&mut spec);
        spec
    };
    let causes = [
        (with(|spec| spec.op = Op::Nvfp4), "only int4 and MXFP4"),
        (with(|spec| (spec.op, spec.shape[2]) = (Op::Mxfp4, 384)), "no multiple of 256"),
        (with(|spec| spec.zeros = true), "floating-point zeros"),
        (with(|spec| spec.act_scale = true), "act_scale"),
        (with(|spec| spec.group_size = Some(64)), "no multiple of 128"),
        (with(|spec| spec.shape[2] = 384), "no multiple of 256"),
        (with(|_| ()), "cannot be batch-invariant"),
    ];
    rig.each(&causes, |device, (spec, words)| {
        let message = refusal(device, spec)?;
        ensure!(message.contains(words), "{message}");
        Ok(())
    });
}

fn zeros_in_only_the_gate_are_refused_too(rig: &Rig) {
    let [up, gate] = &[false, true].map(|zeros| {
        let mut spec = Spec::new(Op::Int4, [1, 8, 512], Data::Real, 0);
        spec.zeros = zeros;
        Case::generate(&spec).unwrap().weights.remove(0)
    });
    let layer = Linear::gated(&rig.target().open(), Gated { up, gate }).unwrap();
    let message = layer.fp8_prompts(TOKENS).unwrap_err().to_string();
    assert!(message.contains("floating-point zeros"), "{message}");
}

fn other_cards_are_refused(rig: &Rig) {
    let message = refusal(&rig.target().open(), &Spec::new(Op::Int4, [1, 8, 512], Data::Real, 0)).unwrap();
    assert!(message.starts_with("FP8 x for long prompts"), "{message}");
}
