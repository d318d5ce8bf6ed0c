//! Gated layers whose y is e4m3 with block scales.

use anyhow::{Result, ensure};
use lowbit::gemm::Choice;
use lowbit::harness::Placement;
use lowbit::launch::Launch;
use lowbit::{ActivationScaling, DType, Device, DeviceKind, Linear, bf16};
use lowbit_formats::FP8_BLOCK;
use lowbit_formats::cases::{Case, Data, Grouping, Op, Spec};
use lowbit_formats::op::Matrix;
use lowbit_formats::quantize::Granularity;
use lowbit_formats::quantize::activations::to_fp8;

use crate::support::{ALIGNED, MISALIGNED, Memory, Rig, Trial, base_seed, cover, edit_x, is_hopper};

tests!(everywhere together: [it_is_the_quantised_bf16_output, an_mlp_needs_no_other_call, misuse_is_refused]);

mod sanitize {
    use super::*;
    tests!([cuda] together: [it_is_the_quantised_bf16_output]);
}

fn spec(op: Op, shape: [usize; 3], weight_scales: Granularity, seed: u64) -> Spec {
    let mut spec = Spec::new(op, shape, Data::Real, base_seed() + seed);
    (spec.gated, spec.weight_scales, spec.bias) = (true, weight_scales, seed % 2 == 1);
    if weight_scales == Granularity::Block {
        spec.x_scaling = ActivationScaling::Block;
    }
    spec
}

/// Runs with y and its scales in memory of their own, and gives the bytes of each.
fn run(trial: &Trial, layer: &Linear, Placement { offset, gap }: Placement) -> Result<[Vec<u8>; 2]> {
    let ([m, n], device) = (trial.case.output_shape(), trial.device);
    let (y_bytes, scale_bytes) = (offset + m * (n + gap), 4 * m * n.div_ceil(FP8_BLOCK));
    let bytes = layer.workspace_bytes(m)?;
    let poisoned = |bytes| Memory::holding(device, &vec![0xff; bytes]);
    let (y, scales, workspace) = (poisoned(y_bytes)?, poisoned(scale_bytes + 4)?, poisoned(bytes.max(1))?);
    let staged = trial.stage(ALIGNED)?;
    let mut launch =
        scaled(staged.launch(device.stream().raw()), &scales).workspace(workspace.address(), bytes);
    launch.y = y.operand(DType::E4m3, n + gap);
    launch.y.address += offset as u64;
    // SAFETY: each operand has its size, and outlives the wait.
    unsafe { layer.launch(&launch) }?;
    device.stream().synchronize()?;
    let y = y.read(offset, y_bytes - offset)?;
    let gaps = y.chunks(n + gap).flat_map(|row| row[n..].to_vec()).chain(scales.read(scale_bytes, 4)?);
    ensure!(gaps.into_iter().all(|byte| byte == 0xff), "it wrote past a row's end");
    Ok([y.chunks(n + gap).flat_map(|row| row[..n].to_vec()).collect(), scales.read(0, scale_bytes)?])
}

fn scaled(mut launch: Launch, scales: &Memory) -> Launch {
    (launch.y.dtype, launch.y_scales) = (DType::E4m3, Some(scales.address()));
    launch
}

/// What the CPU's quantiser makes of the plain layer's checked output.
fn quantized(trial: &Trial, choice: Option<Choice>) -> Result<[Vec<u8>; 2]> {
    let (y, shape) = (trial.check(ALIGNED, choice)?.output()?, trial.case.output_shape());
    let (codes, scales) =
        to_fp8(Matrix::from_bytes(DType::Bf16, &y, shape, shape[1])?, ActivationScaling::Block)?;
    Ok([bytemuck::cast_vec(codes), bytemuck::cast_slice(&scales).to_vec()])
}

fn it_is_the_quantised_bf16_output(rig: &Rig) {
    use Granularity::{Block, Channel};
    // The first three can be scaled inside the product.
    let forms = [
        (Op::Swiglu, [150, 384, 1000], Block, ALIGNED),
        (Op::Swiglu, [70, 256, 512], Block, ALIGNED),
        (Op::Swiglu, [3, 128, 256], Block, ALIGNED),
        (Op::Swiglu, [70, 256, 256], Block, MISALIGNED),
        (Op::Swiglu, [37, 201, 256], Channel, ALIGNED),
        (Op::Sparse, [5, 136, 256], Channel, MISALIGNED),
    ];
    rig.each(&Vec::from_iter((0..).zip(forms)), |device, &(seed, (op, shape, weight_scales, placement))| {
        let mut case = Case::generate(&spec(op, shape, weight_scales, seed))?;
        edit_x(&mut case, |token, row| row.iter_mut().for_each(|value| *value *= f32::from(token != 1)))?;
        let mut trial = Trial::new(device, case)?;
        // So that every choice makes the same bf16.
        trial.layer = trial.layer.batch_invariant(true);
        let (layer, expected) = (trial.layer.clone().block_scaled_output(true), quantized(&trial, None)?);
        ensure!(run(&trial, &layer, placement)? == expected, "the planner's choice differs");
        if device.kind() == DeviceKind::Cpu || placement != ALIGNED {
            return Ok(());
        }

        let scales = Memory::new(device, 4 * shape[0] * shape[1].div_ceil(FP8_BLOCK))?;
        let choices = layer.choices(&scaled(trial.stage(ALIGNED)?.launch(device.stream().raw()), &scales))?;
        let (inside, after): (Vec<Choice>, _) =
            choices.iter().partition(|choice| choice.to_string().contains(" scales-y"));
        ensure!(
            inside.is_empty() == (seed > 2 || !is_hopper(device)),
            "{} choices scale y inside the product",
            inside.len()
        );
        for choice in inside.into_iter().chain(cover(&after).into_iter().take(2)) {
            ensure!(run(&trial, &layer.clone().force(choice), ALIGNED)? == expected, "{choice} differs");
        }
        Ok(())
    });
}

fn an_mlp_needs_no_other_call(rig: &Rig) {
    rig.each(&[0, 2, 130], |device, &m| {
        let gated = Trial::of(device, &spec(Op::Swiglu, [1, 256, 128], Granularity::Block, 0))?
            .layer
            .batch_invariant(true);
        let mut down = spec(Op::Fp8, [1, 128, 256], Granularity::Block, 2);
        down.gated = false;
        let down = Trial::of(device, &down)?.layer;
        let x = Vec::from_iter((0..m * 128).map(|at| bf16::from_f32((at as f32).sin())));
        let x = device.upload(&x, [m, 128])?;
        let fused = down.forward_as::<bf16>(&gated.forward_quantized(&x)?)?.to_vec()?;
        ensure!(fused == down.forward(&gated.forward(&x)?)?.to_vec()?, "it differs from two plain calls");
        Ok(())
    });
}

fn misuse_is_refused(rig: &Rig) {
    let device = rig.target().open();
    let refuses = |spec: Spec, is_set: bool, edit: &dyn Fn(&mut Launch), words: &str| {
        refusal(&device, &spec, is_set, edit)
            .map(|message| assert!(message.contains(words), "{message}"))
            .unwrap();
    };
    let sound = spec(Op::Swiglu, [2, 128, 128], Granularity::Block, 0);
    refuses(sound, true, &|launch| launch.y_scales = None, "needs room for them");
    refuses(sound, false, &|_| {}, "not set to give block scales");
    refuses(sound, true, &|launch| launch.y.dtype = DType::Bf16, "an output with block scales needs");
    refuses(sound, true, &|launch| launch.y_scales = Some(0), "y's scales is null");
    refuses(sound, true, &|launch| launch.y_scales = Some(launch.y.address), "scales overlaps y");
    refuses(sound, true, &|launch| launch.y_scales = Some(launch.x.address), "scales overlaps x");
    let (mut plain, mut stack) = (sound, sound);
    (plain.op, plain.gated, stack.grouping) = (Op::Fp8, false, Some(Grouping::PrefixSums(2)));
    refuses(plain, true, &|_| {}, "only a gated layer");
    refuses(spec(Op::Int4, sound.shape, Granularity::Channel, 0), true, &|_| {}, "give no e4m3");
    refuses(stack, true, &|_| {}, "a stack of experts");
}

fn refusal(device: &Device, spec: &Spec, is_set: bool, edit: &dyn Fn(&mut Launch)) -> Result<String> {
    let trial = Trial::of(device, spec)?;
    let (staged, scales, workspace) =
        (trial.stage(ALIGNED)?, Memory::new(device, 64)?, Memory::new(device, 1 << 20)?);
    let mut launch =
        scaled(staged.launch(device.stream().raw()), &scales).workspace(workspace.address(), 1 << 20);
    edit(&mut launch);
    // SAFETY: the operands are large enough, and are dropped only once any work has ended.
    let result = unsafe { trial.layer.clone().block_scaled_output(is_set).launch(&launch) };
    result.err().map(|error| error.to_string()).ok_or_else(|| anyhow::anyhow!("it was accepted"))
}
