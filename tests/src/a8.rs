//! W8A8 and W4A8: their extremes, their stacks of experts, and the forms that no kernel takes.

use anyhow::{Context, Result, ensure};
use lowbit::{ActivationScaling, DeviceKind, Linear, Weights, bf16};
use lowbit_formats::cases::{Case, Data, Grouping, Op, Spec};
use lowbit_formats::{A8Input, A8Weights, Codes, Groups, Int8Scaling, IntWeights};

use crate::support::{ALIGNED, Rig, Trial, pairs, set_x};

tests!(everywhere together: [
    the_greatest_sums_do_not_overflow,
    a_token_of_zeros_gives_zeros_under_any_zero_point,
    the_rarer_forms_are_refused_by_their_cause,
]);

mod on_hopper {
    use super::*;
    tests!(everywhere together: [every_w4a8_code_under_every_zero_point, experts_in_one_launch]);
}

fn w8a8(shape: [usize; 2], code: impl Fn(usize) -> u8, scaling: Int8Scaling) -> Result<Weights> {
    let codes = Codes::from_unsigned(8, shape, &Vec::from_iter((0..shape[0] * shape[1]).map(code)))?;
    let integers = IntWeights::new(codes, Groups::PerChannel, vec![1.0; shape[0]])?;
    Ok(A8Weights::new(integers, A8Input::Int8(scaling))?.into())
}

fn the_greatest_sums_do_not_overflow(rig: &Rig) {
    const K: usize = 1 << 16;
    rig.each(&[(i8::MIN, 255.0), (i8::MAX, -255.0), (0, -128.0)], |device, &(zero_point, x)| {
        let weights =
            w8a8([2, K], |at| if at < K { 0 } else { 192 }, Int8Scaling::Static { scale: 1.0, zero_point })?;
        let y =
            Linear::new(device, &weights)?.forward(&device.upload(&vec![bf16::from_f32(x); K], [1, K])?)?;
        let wanted = [-128.0, 64.0].map(|weight| bf16::from_f32(weight * x * K as f32));
        ensure!(y.to_vec()? == wanted, "y is {:?}", y.to_vec()?);
        Ok(())
    });
}

fn a_token_of_zeros_gives_zeros_under_any_zero_point(rig: &Rig) {
    rig.each(&pairs(&[i8::MIN, -3, 77], &[1, 70]), |device, &(zero_point, m)| {
        let weights =
            w8a8([70, 300], |at| (at * 37) as u8, Int8Scaling::Static { scale: 0.0137, zero_point })?;
        let y = Linear::new(device, &weights)?.forward(&device.zeros::<bf16>([m, 300])?)?.to_vec()?;
        ensure!(y.iter().all(|&value| value == bf16::ZERO), "y starts with {:?}", &y[..4]);
        Ok(())
    });
}

fn every_w4a8_code_under_every_zero_point(rig: &Rig) {
    let [n, k] = [64, 256];
    rig.each(&[8, 256], |device, &m| {
        let mut case = Case::generate(&Spec::new(Op::W4a8, [m, n, k], Data::Exact, 1))?;
        let codes = Vec::from_iter((0..n * k).map(|at| ((at / k / 16 + at) % 16) as u8));
        let integers =
            IntWeights::new(Codes::from_unsigned(4, [n, k], &codes)?, Groups::Size(128), vec![1.0; 2 * n])?
                .with_zero_points((0..2 * n).map(|at| ((at / 2 + at % 2 * 5) % 16) as u8).collect())?;
        case.weights[0] = A8Weights::new(integers, A8Input::E4m3(ActivationScaling::Token))?.into();
        set_x(&mut case, |token, column| if column == token * 19 % k { 7.0 } else { 0.0 })?;
        Trial::new(device, case)?.check_ways(ALIGNED)
    });
}

fn experts_in_one_launch(rig: &Rig) {
    rig.each(&pairs(&[Op::W8a8, Op::W4a8, Op::Fp8A16], &[7, 150]), |device, &(op, m)| {
        let mut spec = Spec::new(op, [m, 72, 272], Data::Exact, 0);
        (spec.x_scaling, spec.x_zero_point) = (ActivationScaling::Static(0.0625), 9);
        let mut case = Case::generate(&spec)?;
        for seed in [1, 2] {
            spec.seed = seed;
            case.weights.extend(Case::generate(&spec)?.weights);
        }
        (case.spec.grouping, case.routing) = (Some(Grouping::PrefixSums(3)), vec![0, 2, 5, m as i32]);
        Trial::new(device, case)?.check_ways(ALIGNED)
    });
}

fn the_rarer_forms_are_refused_by_their_cause(rig: &Rig) {
    const INT8: A8Input = A8Input::Int8(Int8Scaling::Token);
    const E4M3: A8Input = A8Input::E4m3(ActivationScaling::Token);
    let forms = [
        (8, 256, 256, A8Input::Int8(Int8Scaling::AsymmetricToken), "a zero point of its own"),
        (8, 256, 128, INT8, "a scale for each group"),
        (8, 65537, 65537, INT8, "K is over 65536"),
        (8, 256, 256, E4M3, "8-bit codes need int8 x"),
        (4, 256, 256, INT8, "4-bit codes need e4m3 x"),
        (4, 256, 64, E4M3, "no multiple of 128"),
    ];
    rig.each(&forms, |device, &(bits, k, group, input, cause)| {
        let codes = Codes::from_unsigned(bits, [1, k], &vec![3; k])?;
        let integers = IntWeights::new(codes, Groups::Size(group), vec![1.0; k / group])?;
        let weights = Weights::from(A8Weights::new(integers, input)?);
        ensure!(!weights.has_gpu_kernel());
        let layer = Linear::new(device, &weights);
        if device.kind() == DeviceKind::Cpu {
            return Ok(layer.map(drop)?);
        }
        let error = layer.err().context("it was not refused")?.to_string();
        ensure!(error.contains(cause) && error.contains("only the CPU device"), "{error}");
        Ok(())
    });
}
