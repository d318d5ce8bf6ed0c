//! The same call gives the same bits, on any stream, from a graph, and whatever its workspace holds.
//!
//! The data are real, so that the order of a sum shows.

use anyhow::{Result, ensure};
use lowbit::harness::Placement;
use lowbit::{ActivationScaling, DType, Device};
use lowbit_formats::cases::{Data, Grouping, Op, Spec};

use crate::support::{ALIGNED, MISALIGNED, Memory, Rig, Trial, pairs};

tests!(everywhere together: [a_dirty_workspace_changes_nothing, two_streams_share_a_layer]);

mod graphs {
    use super::*;
    tests!([emulator, emulator_sm80, cuda, cuda_sm80] together: [a_first_launch_may_be_captured_after_prepare]);
}

/// A call that needs no workspace where it can, and one that does.
fn calls(rig: &Rig) -> Vec<(Spec, Placement)> {
    let [n, k] = rig.effort([72, 528], [328, 4112]);
    let call = |(op, m)| {
        let mut spec = Spec::new(op, [m, n, k], Data::Real, 7);
        if m <= 8 {
            return (spec, ALIGNED);
        }
        (spec.x, spec.y, spec.act_order) = (DType::F16, DType::F16, op == Op::Int4);
        match op {
            Op::Fp8 => spec.x_scaling = ActivationScaling::Block,
            Op::Swiglu => spec.x_scaling = ActivationScaling::Tensor,
            _ => spec.grouping = Some(Grouping::PrefixSums(2)),
        }
        (spec, MISALIGNED)
    };
    pairs(Op::ALL, &[3, 21]).into_iter().map(call).collect()
}

fn a_dirty_workspace_changes_nothing(rig: &Rig) {
    rig.each(&calls(rig), |device, &(spec, placement)| {
        let trial = Trial::of(device, &spec)?;
        let first = trial.check(placement, None)?.output()?;
        // Zeros, and then the largest finite f32 that one byte spells. The first run had NaN.
        for dirt in [0, 0x7f] {
            let (staged, bytes) = (trial.stage(placement)?, trial.layer.workspace_bytes(spec.shape[0])?);
            let workspace = Memory::holding(device, &vec![dirt; bytes])?;
            let launch = staged.launch(device.stream().raw()).workspace(workspace.address(), bytes);
            // SAFETY: the workspace has the size asked for, and reading the output waits for the stream.
            unsafe { trial.layer.launch(&launch) }?;
            ensure!(staged.output()? == first, "the bits differ with a workspace of {dirt:#x}");
        }
        Ok(())
    });
}

fn two_streams_share_a_layer(rig: &Rig) {
    let rounds = rig.effort(1, 10);
    rig.each(&calls(rig), |device, &(spec, placement)| {
        let trial = Trial::of(device, &spec)?;
        let first = trial.check(placement, None)?.output()?;
        let lane = || anyhow::Ok((device.new_stream()?, trial.stage(placement)?));
        let lanes = [lane()?, lane()?];
        for (stream, staged) in lanes.iter().cycle().take(2 * rounds) {
            // SAFETY: each stream has its own operands, and is waited for.
            unsafe { trial.layer.launch(&staged.launch(stream.raw())) }?;
        }
        for (stream, staged) in &lanes {
            stream.synchronize()?;
            ensure!(staged.output()? == first, "the bits differ on a caller's stream");
        }
        Ok(())
    });
}

/// A card keeps the kernels that other tests load, so `under_load` runs this in a process of its own too.
fn a_first_launch_may_be_captured_after_prepare(rig: &Rig) {
    rig.each(&calls(rig), |device, (spec, placement)| check_capture(device, spec, *placement));
}

fn check_capture(device: &Device, spec: &Spec, placement: Placement) -> Result<()> {
    let trial = Trial::of(device, spec)?;
    trial.layer.prepare(spec.shape[0] + 5)?;
    let (staged, stream) = (trial.stage(placement)?, device.new_stream()?);
    let untouched = staged.output()?;
    // SAFETY: the layer and `staged` outlive the graph, and each replay is waited for.
    let mut graph = stream.capture(|stream| unsafe { trial.layer.launch(&staged.launch(stream)) })?;
    ensure!(staged.output()? == untouched, "the capture ran the launch");

    let direct = trial.check(placement, None)?.output()?;
    for replay in 0..2 {
        // SAFETY: as above.
        unsafe { graph.replay() }?;
        stream.synchronize()?;
        ensure!(staged.output()? == direct, "the bits of replay {replay} differ from a direct launch's");
    }
    Ok(())
}
