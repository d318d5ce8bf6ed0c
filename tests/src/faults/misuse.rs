//! Calls that would give wrong numbers, or none, if they were accepted.

use anyhow::{Context, Result, ensure};
use lowbit::launch::{self, Launch, Operand, Quantize, Routing, ScalesAt};
use lowbit::{ActivationScaling, DType, Device, bf16};
use lowbit_formats::cases::{Data, Grouping, Op, Spec};
use lowbit_formats::op::Matrix;

use crate::support::{ALIGNED, MISALIGNED, Memory, Rig, Trial};

tests!(everywhere together: [
    no_output_may_overlap_another_operand,
    x_and_y_may_be_columns_of_one_buffer,
    quantised_x_needs_its_scales,
    a_quantisers_outputs_may_not_overlap,
]);

mod on_cards {
    use super::*;
    tests!([emulator, emulator_sm80, cuda, cuda_sm80] together: [
        a_choice_made_for_another_launch_is_refused,
        a_stream_that_is_being_captured_refuses_the_safe_api,
    ]);
}

fn refused<T>(result: lowbit::Result<T>, words: &str) -> Result<()> {
    let message = result.err().with_context(|| format!("accepted, where {words:?} was due"))?.to_string();
    ensure!(message.contains(words), "{message:?} lacks {words:?}");
    Ok(())
}

/// A call with every operand.
fn full_spec() -> Spec {
    let mut spec = Spec::new(Op::Fp8, [6, 128, 256], Data::Exact, 3);
    (spec.x, spec.c, spec.grouping) = (DType::E4m3, true, Some(Grouping::PrefixSums(2)));
    spec
}

fn no_output_may_overlap_another_operand(rig: &Rig) {
    rig.each(&[full_spec()], |device, spec| {
        let trial = Trial::of(device, spec)?;
        let staged = trial.stage(ALIGNED)?;
        let (sound, untouched) = (staged.launch(device.stream().raw()), staged.output()?);
        let (y, y_bytes) = (sound.y.address, 6 * 128 * 2);
        let try_with = |words: &str, change: &dyn Fn(&mut Launch)| {
            let mut launch = sound;
            change(&mut launch);
            // SAFETY: each of these is refused before anything is queued.
            refused(unsafe { trial.layer.launch(&launch) }, words)
        };
        try_with("y overlaps x;", &|launch| launch.x.address = y + y_bytes - 1)?;
        try_with("y overlaps x;", &|launch| launch.x.address = y - 6 * 256 + 1)?;
        try_with("y overlaps x's scales", &|launch| launch.x_scales = ScalesAt::Token(y - 20))?;
        try_with("y overlaps a part of c", &|launch| {
            launch.c = Some(Operand { address: y + 256, ..launch.y })
        })?;
        if sound.routing.is_some() {
            try_with("y overlaps the routing table", &|launch| {
                launch.routing = Some(Routing::PrefixSums(y - 8))
            })?;
        }
        if device.gpu().is_some() {
            try_with("the workspace overlaps x;", &|launch| launch.x.address = launch.workspace + 16)?;
            try_with("the workspace overlaps y;", &|launch| launch.y.address = launch.workspace + 16)?;
        }
        ensure!(staged.output()? == untouched, "y was written");
        Ok(())
    });
}

fn x_and_y_may_be_columns_of_one_buffer(rig: &Rig) {
    rig.each(&[[5, 72, 256], [70, 72, 256]], |device, &[m, n, k]| {
        let trial = Trial::of(device, &Spec::new(Op::Int4, [m, n, k], Data::Exact, 3))?;
        let rows = trial.case.x.as_bytes().chunks(2 * k).flat_map(|row| [row, &vec![0xff; 2 * n]].concat());
        let (buffer, staged) = (Memory::holding(device, &Vec::from_iter(rows))?, trial.stage(ALIGNED)?);
        let mut launch = staged.launch(device.stream().raw());
        launch.x = buffer.operand(DType::Bf16, k + n);
        launch.y = Operand { address: buffer.address() + 2 * k as u64 - 2, ..launch.x };
        // SAFETY: it is refused before anything is queued.
        refused(unsafe { trial.layer.launch(&launch) }, "y overlaps x")?;
        launch.y.address += 2;
        // SAFETY: the buffer has the rows of both, and the stream is waited for.
        unsafe { trial.layer.launch(&launch) }?;
        device.stream().synchronize()?;
        let y = buffer.read(2 * k, 2 * (m * (k + n) - k))?;
        Ok(trial.expected.check_matrix(Matrix::from_bytes(DType::Bf16, &y, [m, n], k + n)?).map(drop)?)
    });
}

fn quantised_x_needs_its_scales(rig: &Rig) {
    let mut ternary = Spec::new(Op::Ternary, [6, 128, 256], Data::Exact, 3);
    ternary.x = DType::I8;
    rig.each(&[full_spec(), ternary], |device, spec| {
        let trial = Trial::of(device, spec)?;
        let staged = trial.stage(ALIGNED)?;
        let mut launch = staged.launch(device.stream().raw());
        launch.x_scales = ScalesAt::None;
        // SAFETY: it is refused before anything is queued.
        refused(unsafe { trial.layer.launch(&launch) }, "the call needs its scales")
    });
}

fn a_quantisers_outputs_may_not_overlap(rig: &Rig) {
    // x is the first 512 bytes, and the values take 256.
    let cases = [
        (511, 1024, "the output overlaps x"),
        (512, 764, "the output overlaps the scales"),
        (768, 508, "scales overlaps x"),
    ];
    rig.each(&cases, |device, &(values, scales, words)| {
        let memory = Memory::new(device, 2048)?;
        let (x, base) = (memory.operand(DType::Bf16, 64), memory.address());
        let values = Operand { address: base + values, dtype: DType::I8, stride: 64 };
        let call =
            Quantize::new([4, 64], x, values, base + scales, ActivationScaling::Token, device.stream().raw());
        // SAFETY: it is refused before anything is queued.
        refused(unsafe { launch::quantize(device, &call) }, words)
    });
}

/// Each pair differs in one thing that a choice depends on: the format, M, N, K, or where x lies.
fn a_choice_made_for_another_launch_is_refused(rig: &Rig) {
    let ours = (Op::Ternary, [3, 64, 256], MISALIGNED);
    let mut others = vec![(Op::Int4, ours.1, ours.2), (ours.0, [60, 64, 256], ours.2)];
    if rig.target().is_hopper() {
        others.extend([
            (ours.0, [3, 256, 256], ours.2),
            (ours.0, [3, 64, 2048], ours.2),
            (ours.0, ours.1, ALIGNED),
        ]);
    }
    rig.each(&others, |device, &(op, shape, placement)| {
        let trial = Trial::of(device, &Spec::new(ours.0, ours.1, Data::Exact, 3))?;
        let (own, staged) = (trial.choices(ours.2)?, trial.stage(ours.2)?);
        let untouched = staged.output()?;
        let mut foreign = Trial::of(device, &Spec::new(op, shape, Data::Exact, 3))?.choices(placement)?;
        foreign.retain(|choice| !own.contains(choice));
        ensure!(!foreign.is_empty(), "the two launches have the same choices");
        for &choice in &foreign {
            // SAFETY: `staged` holds this layer's operands.
            let launched = unsafe { trial.layer(Some(choice)).launch(&staged.launch(device.stream().raw())) };
            refused(launched, &format!("`{choice}`, which is not among the choices"))?;
        }
        ensure!(staged.output()? == untouched, "y was written");

        let cpu = Device::cpu();
        let on_cpu = Trial::new(&cpu, trial.case.clone())?.layer(Some(own[0]));
        refused(on_cpu.forward(&cpu.zeros::<bf16>([1, 256])?), "is on the CPU")
    });
}

fn a_stream_that_is_being_captured_refuses_the_safe_api(rig: &Rig) {
    rig.each(&[Op::Ternary], |device, &op| {
        let trial = Trial::of(device, &Spec::new(op, [3, 64, 256], Data::Exact, 3))?;
        let (x, mut y) = (device.upload(&[bf16::ONE; 768], [3, 256])?, device.zeros::<bf16>([3, 64])?);
        let (staged, before) = (trial.stage(ALIGNED)?, trial.layer.forward(&x)?.to_vec()?);
        let mut refusals = Vec::new();
        let mut graph = device.stream().capture(|stream| {
            refusals.push(trial.layer.forward(&x).map(drop));
            refusals.push(trial.layer.forward_into(&x, &mut y));
            refusals.push(x.quantize_int8().map(drop));
            refusals.push(x.to_vec().map(drop));
            refusals.push(device.stream().capture(|_| Ok(())).map(drop));
            refusals.push(std::thread::scope(|scope| {
                scope.spawn(|| trial.layer.forward(&x).map(drop)).join().unwrap()
            }));
            // SAFETY: the layer and `staged` outlive the graph, and the replay is waited for.
            unsafe { trial.layer.launch(&staged.launch(stream)) }
        })?;
        refusals.into_iter().try_for_each(|result| refused(result, "being captured"))?;

        // None of that has harmed the capture, or the stream.
        // SAFETY: as above.
        unsafe { graph.replay() }?;
        staged.check(&trial.expected)?;
        ensure!(trial.layer.forward(&x)?.to_vec()? == before, "the stream gives another result now");
        Ok(())
    });
}
