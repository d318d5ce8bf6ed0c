//! Races: between dependent launches, and inside a kernel.
//!
//! The emulator reports a missing wait or fence at once. A GPU shows it only as wrong bits now and then, so it
//! repeats each run.

use anyhow::{Context, Result, ensure};
use lowbit::launch::{self, Launch, Quantize, Routing, ScalesAt};
use lowbit::{ActivationScaling, DType, Device, E4m3, RawStream, bf16};
use lowbit_formats::cases::{Case, Data, Grouping, Op, Spec, Tensor};
use lowbit_formats::op::Matrix;

use crate::support::{ALIGNED, Memory, Rig, Trial, pairs, takes_ready_x};

tests!([emulator, emulator_sm80, cuda, cuda_sm80] together: [
    a_chain_of_layers_reuses_its_buffers,
    x_and_its_scales_come_from_the_kernel_before,
    long_sums_leave_their_registers_to_the_tensor_cores,
    shared_stores_reach_the_tensor_cores_and_copies,
]);

mod routing {
    use super::*;
    tests!([emulator, emulator_sm80, cuda, cuda_sm80] together: [counts_come_from_the_kernel_before]);
}

/// Captures the launches and replays them, so that they run back to back however slow the host is.
///
/// # Safety
/// The launches' memory is valid, and nothing else uses it.
unsafe fn run_closely(device: &Device, work: impl FnOnce(RawStream) -> lowbit::Result<()>) -> Result<()> {
    let mut graph = device.stream().capture(work)?;
    // SAFETY: the caller's promise, and the stream is waited for.
    unsafe { graph.replay() }?;
    Ok(device.stream().synchronize()?)
}

/// Each layer reads the last one's y, overwrites its x, and shares its workspace.
fn a_chain_of_layers_reuses_its_buffers(rig: &Rig) {
    let (width, laps, rounds) = rig.effort((144, 1, 1), (1040, 3, 5));
    let (ops, tokens) = (Op::ALL.to_vec(), rig.effort(&[3, 37][..], &[1, 8, 37, 300]));
    rig.each(tokens, |device, &m| {
        let trial = |(&op, seed): (&Op, u64)| {
            let mut spec = Spec::new(op, [m, width, width], Data::Real, seed);
            // A bias keeps the values from dying away, and a gate's product would let them explode.
            (spec.bias, spec.act_order, spec.gated) = (true, op == Op::Int8, false);
            spec.norm = op == Op::Int4 && seed >= ops.len() as u64;
            spec.x_scaling = if op == Op::Swiglu { ActivationScaling::Tensor } else { spec.x_scaling };
            let mut trial = Trial::of(device, &spec)?;
            trial.case.epilogue.alpha = 0.5;
            trial.layer = trial.layer.alpha(0.5);
            Ok(trial)
        };
        // The last is a second int4 layer, with a norm.
        let trials = ops.iter().chain([&Op::Int4]).zip(0..).map(trial).collect::<Result<Vec<_>>>()?;
        let chain: Vec<&Trial> = trials.iter().cycle().take(laps * trials.len()).collect();
        let first = trials[0].case.x.as_bytes();
        let sizes = trials.iter().map(|trial| trial.layer.workspace_bytes(m));
        let bytes = sizes.collect::<Result<Vec<_>, _>>()?.into_iter().max().unwrap_or(0);
        let workspace = Memory::new(device, bytes)?;
        let mut buffers = [Memory::holding(device, first)?, Memory::holding(device, first)?];
        let operands = [0, 1].map(|side| buffers[side].operand(DType::Bf16, width));
        let step = |index: usize, stream| {
            let launch = Launch::new(m, operands[index % 2], operands[1 - index % 2], stream);
            // SAFETY: the buffers have the layers' shape, and one stream uses them.
            unsafe { chain[index].layer.launch(&launch.workspace(workspace.address(), bytes)) }
        };

        // The truth has a wait after each layer, and is held against the reference.
        let mut truth = first.to_vec();
        for (index, trial) in chain.iter().enumerate() {
            step(index, device.stream().raw())?;
            device.stream().synchronize()?;
            let mut case = trial.case.clone();
            case.x = bf16_tensor([m, width], &truth)?;
            truth = buffers[1 - index % 2].read(0, first.len())?;
            let expected = case.expected_sample(8, 64)?;
            ensure!(expected.value(0, 0).is_some(), "the input of layer {index} is not finite");
            let y = Matrix::from_bytes(DType::Bf16, &truth, [m, width], width)?;
            expected.check_matrix(y).with_context(|| format!("layer {index}"))?;
        }
        for round in 0..rounds {
            buffers[0].write(0, first)?;
            // SAFETY: the buffers outlive the call.
            unsafe {
                run_closely(device, |stream| (0..chain.len()).try_for_each(|index| step(index, stream)))
            }?;
            ensure!(buffers[chain.len() % 2].read(0, first.len())? == truth, "round {round} has other bits");
        }
        Ok(())
    });
}

fn bf16_tensor(shape: [usize; 2], bytes: &[u8]) -> Result<Tensor> {
    let values: Vec<f32> =
        bytemuck::pod_collect_to_vec::<u8, bf16>(bytes).into_iter().map(f32::from).collect();
    Ok(Tensor::new(DType::Bf16, shape, &values)?)
}

/// A quantiser writes over the codes and scales that the layer before it reads, and the layer after reads them.
fn x_and_its_scales_come_from_the_kernel_before(rig: &Rig) {
    use ActivationScaling::{Block, Tensor, Token};
    let mut forms = pairs(Op::ALL, &[Token, Block, Tensor]);
    forms.retain(|&(op, scaling)| op == Op::Fp8 || takes_ready_x(op) && scaling == Token);
    let ([n, k], calls) = rig.effort(([72, 272], 2), ([1096, 2064], 16));
    rig.each(&pairs(&forms, &[3, 37]), |device, &((op, scaling), m)| {
        let mut spec = Spec::new(op, [m, n, k], Data::Exact, 8);
        spec.x_scaling = scaling;
        let first = Trial::of(device, &spec)?;
        let mut case = first.case.clone();
        spec.seed += 1;
        case.x = Case::generate(&spec)?.x;
        let trials = [first, Trial::new(device, case)?];
        let staged = (0..calls).map(|call| trials[call % 2].stage(ALIGNED)).collect::<Result<Vec<_>>>()?;

        let (codes, scales) = (Memory::new(device, m * k)?, Memory::new(device, 4 * m * k.div_ceil(128))?);
        let codes = codes.operand(if op.needs_fp8() { DType::E4m3 } else { DType::I8 }, k);
        let x_scales = match scaling {
            Token => ScalesAt::Token(scales.address()),
            Block => ScalesAt::Block(scales.address()),
            _ => ScalesAt::Tensor(scales.address()),
        };
        let call = |staged: &lowbit::harness::Staged, stream| {
            let mut launch = staged.launch(stream);
            let quantize = Quantize::new([m, k], launch.x, codes, scales.address(), scaling, stream);
            (launch.x, launch.x_scales) = (codes, x_scales);
            // SAFETY: the codes and scales have x's shape, and one stream uses them.
            unsafe { launch::quantize(device, &quantize).and_then(|()| trials[0].layer.launch(&launch)) }
        };
        trials[0].layer.prepare(m)?;
        // SAFETY: the operands outlive the call.
        unsafe { run_closely(device, |stream| staged.iter().try_for_each(|staged| call(staged, stream))) }?;
        for (call, staged) in staged.iter().enumerate() {
            staged.check(&trials[call % 2].expected).with_context(|| format!("call {call}"))?;
        }
        Ok(())
    });
}

/// A quantiser with a scale of 1 writes the table, a byte at a time. Some tables leave most blocks with no work.
fn counts_come_from_the_kernel_before(rig: &Rig) {
    let tables = [[40, 0, 7], [0, 0, 1], [9, 33, 40], [1, 0, 0]];
    let laps = rig.effort(1, 6);
    rig.each(&[Op::Fp8, Op::Swiglu, Op::Sparse], |device, &op| {
        let mut spec = Spec::new(op, [40, 72, 272], Data::Exact, 9);
        (spec.x, spec.grouping) = (DType::E4m3, Some(Grouping::Counts(3)));
        let routed = |counts: &[i32; 3]| {
            let mut case = Case::generate(&spec)?;
            case.routing = counts.to_vec();
            let bytes = counts.iter().flat_map(|count| count.to_le_bytes());
            let source: Vec<bf16> =
                bytes.map(|byte| bf16::from_f32(E4m3::from_bits(byte).to_f32())).collect();
            Ok((Trial::new(device, case)?, device.upload(&source, [1, 12])?))
        };
        let routings = tables.iter().map(routed).collect::<Result<Vec<_>>>()?;
        let calls = routings.iter().cycle().take(laps * tables.len());
        let calls = calls
            .map(|(trial, source)| Ok((trial, source, trial.stage(ALIGNED)?)))
            .collect::<Result<Vec<_>>>()?;

        let (table, scale, layer) = (Memory::new(device, 12)?, Memory::new(device, 4)?, &routings[0].0.layer);
        let (bytes, scaling) = (table.operand(DType::E4m3, 12), ActivationScaling::Static(1.0));
        layer.prepare(120)?;
        let work = |stream| {
            calls.iter().try_for_each(|(_, source, staged)| {
                let quantize =
                    Quantize::new([1, 12], source.operand(), bytes, scale.address(), scaling, stream);
                let mut launch = staged.launch(stream);
                launch.routing = Some(Routing::Counts(table.address()));
                // SAFETY: the table has three counts, and one stream uses it.
                unsafe { launch::quantize(device, &quantize).and_then(|()| layer.launch(&launch)) }
            })
        };
        // SAFETY: the operands outlive the call.
        unsafe { run_closely(device, work) }?;
        for (trial, _, staged) in &calls {
            staged.check(&trial.expected).with_context(|| format!("{:?}", trial.case.routing))?;
        }
        Ok(())
    });
}

/// Each way of running the case gives the right result, and then the same bits again and again.
fn check_repeatedly(device: &Device, spec: &Spec, repeats: usize) -> Result<()> {
    let trial = Trial::of(device, spec)?;
    for way in trial.ways(ALIGNED)? {
        let staged = trial.check(ALIGNED, way)?;
        let (first, layer) = (staged.output()?, trial.layer(way));
        for repeat in 0..repeats {
            // SAFETY: `staged` holds the layer's operands, and reading the output waits for the stream.
            unsafe { layer.launch(&staged.launch(device.stream().raw())) }?;
            ensure!(staged.output()? == first, "[{spec}] has other bits on repeat {repeat} of {way:?}");
        }
    }
    Ok(())
}

/// Dequantised weights and 2:4 metadata are in registers, which the next step must not overwrite too early.
fn long_sums_leave_their_registers_to_the_tensor_cores(rig: &Rig) {
    let (shapes, repeats) = rig.effort((&[[3, 24, 4112]][..], 0), (&[[8, 264, 8208], [250, 264, 8208]], 2));
    rig.each(&pairs(Op::ALL, shapes), |device, &(op, shape)| {
        check_repeatedly(device, &Spec::new(op, shape, Data::Exact, 10), repeats)
    });
}

/// At few tokens a product stores the x that it quantises, and at many it stages y for a bulk copy.
fn shared_stores_reach_the_tensor_cores_and_copies(rig: &Rig) {
    let (shapes, repeats) =
        rig.effort(([[8, 72, 528], [100, 136, 64]], 0), ([[8, 2056, 2048], [500, 1032, 64]], 2));
    rig.each(&pairs(Op::ALL, &shapes), |device, &(op, shape)| {
        check_repeatedly(device, &Spec::new(op, shape, Data::Exact, 11), repeats)
    });
}
