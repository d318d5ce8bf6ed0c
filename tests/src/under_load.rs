//! What an engine does to a GPU over hours, in seconds. Each test has the process to itself.

use anyhow::{Context, Result, bail, ensure};
use lowbit::harness::layer_for;
use lowbit::launch::Launch;
use lowbit::{DType, Device, Error, Tensor, bf16};
use lowbit_formats::cases::{Case, Data, Op, Spec};
use lowbit_formats::op::Matrix;
use rayon::prelude::*;

use crate::support::{ALIGNED, MISALIGNED, Memory, Rig, Trial, pairs, run_apart};

tests!([cuda] alone: [
    eight_threads_make_100_000_launches,
    activations_past_2_to_the_31_elements,
    weights_past_2_to_the_31_elements,
    running_out_of_memory_is_survived,
    dropping_with_work_in_flight_is_safe,
    a_new_process_captures_its_first_launch,
]);

const THREADS: usize = 8;
/// The launches between two checks. Each has its own output.
const BATCH: usize = 500;
const BATCHES: usize = 25;
/// Under 100 bytes a launch.
const MOST_HOST_GROWTH: usize = 8 << 20;

/// The card's free memory, and this process's resident memory.
fn memory_in_use(device: &Device) -> Result<[usize; 2]> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:")).context("there is no VmRSS")?;
    let kilobytes: usize = line.trim().trim_end_matches(" kB").parse()?;
    Ok([device.free_bytes()?.context("the card has no size")?, kilobytes << 10])
}

fn eight_threads_make_100_000_launches(rig: &Rig) {
    let shapes = [[1, 520, 4096], [7, 264, 1040], [16, 136, 2064], [33, 200, 777], [130, 72, 528]];
    let calls = pairs(Op::ALL, &shapes);
    rig.each_in_turn(&[()], |device, ()| {
        let placement = |index: usize| if index % 4 == 3 { MISALIGNED } else { ALIGNED };
        let first_run = |(index, &(op, shape))| {
            let mut spec = Spec::varied(op, shape, Data::Real, index as u64);
            spec.grouping = spec.grouping.filter(|_| shape[0] < 32);
            let trial = Trial::of(device, &spec)?;
            let bits = trial.check(placement(index), None)?.output()?;
            Ok((trial, bits))
        };
        let truths = calls.par_iter().enumerate().map(first_run).collect::<Result<Vec<_>>>()?;
        let slot = truths.iter().map(|(_, bits)| bits.len()).max().unwrap_or(0).next_multiple_of(256);
        let poison = vec![0xff; BATCH * slot];
        let lane = |_| {
            let staged = truths.iter().enumerate().map(|(index, (trial, _))| trial.stage(placement(index)));
            Ok((
                device.new_stream()?,
                staged.collect::<Result<Vec<_>>>()?,
                device.gpu().context("no card")?.upload(&poison)?,
                poison.clone(),
            ))
        };
        let mut lanes = (0..THREADS).map(lane).collect::<Result<Vec<_>>>()?;

        let mut run = |batches: std::ops::Range<usize>| {
            std::thread::scope(|scope| {
                let mut threads = Vec::new();
                for (thread, (stream, staged, outputs, found)) in lanes.iter_mut().enumerate() {
                    let (truths, batches) = (&truths, batches.clone());
                    threads.push(scope.spawn(move || {
                        for batch in batches {
                            let call =
                                |index: usize| (index * index % 509 + batch + 5 * thread) % truths.len();
                            outputs.fill(0xff)?;
                            for index in 0..BATCH {
                                let (trial, mut launch) =
                                    (&truths[call(index)].0, staged[call(index)].launch(stream.raw()));
                                (launch.y.address, launch.y.stride) =
                                    (outputs.address() + (index * slot) as u64, trial.layer.n());
                                // SAFETY: the slot holds the output, and the operands are this stream's own.
                                unsafe { trial.layer.launch(&launch) }?;
                            }
                            stream.synchronize()?;
                            outputs.read(0, found)?;
                            for (index, found) in found.chunks(slot).enumerate() {
                                let (trial, bits) = &truths[call(index)];
                                ensure!(
                                    found.starts_with(bits),
                                    "[{}] has other bits in batch {batch}",
                                    trial.case.spec
                                );
                            }
                        }
                        Ok(())
                    }));
                }
                threads.into_iter().try_for_each(|thread| thread.join().expect("no thread panics"))
            })
        };
        // The driver sizes its queues on first use.
        run(0..2)?;
        let [free, resident] = memory_in_use(device)?;
        run(2..2 + BATCHES)?;
        let [free_now, resident_now] = memory_in_use(device)?;
        ensure!(free_now >= free, "the card lost {} bytes", free - free_now);
        ensure!(
            resident_now <= resident + MOST_HOST_GROWTH,
            "the process grew by {} bytes",
            resident_now - resident
        );
        Ok(())
    });
}

/// x, y and the workspace all pass 2^31 elements. x repeats with a prime period, so a wrapped offset shows.
fn activations_past_2_to_the_31_elements(rig: &Rig) {
    const PERIOD: usize = 1021;
    const WIDTH: usize = 2064;
    let periods = (1usize << 31).div_ceil(PERIOD * WIDTH) + 1;
    let (m, period_bytes) = (periods * PERIOD, 2 * PERIOD * WIDTH);
    let device = rig.target().open();
    let spec = |op| Spec::new(op, [PERIOD, WIDTH, WIDTH], Data::Real, 17);
    let tokens = Case::generate(&spec(Op::Int4)).unwrap().x;
    let mut x = Memory::new(&device, periods * period_bytes).unwrap();
    (0..periods).for_each(|period| x.write(period * period_bytes, tokens.as_bytes()).unwrap());

    rig.each_in_turn(Op::ALL, |device, &op| {
        let mut spec = spec(op);
        spec.act_order = op == Op::Int8;
        let mut case = Case::generate(&spec)?;
        case.x = tokens.clone();
        let (gpu, trial) = (device.gpu().context("no card")?, Trial::new(device, case)?);
        let (y, workspace) =
            (gpu.allocate(periods * period_bytes)?, gpu.allocate(trial.layer.workspace_bytes(m)?)?);
        y.fill(0xff)?;
        let x = x.operand(DType::Bf16, WIDTH);
        let launch =
            Launch::new(m, x, lowbit::launch::Operand { address: y.address(), ..x }, device.stream().raw());
        // SAFETY: the buffers have these shapes, and the stream is waited for.
        unsafe { trial.layer.launch(&launch.workspace(workspace.address(), workspace.bytes())) }?;
        device.stream().synchronize()?;
        let mut bytes = vec![0; period_bytes];
        for period in [0, periods / 2 - 1, periods / 2, periods - 2, periods - 1] {
            y.read(period * period_bytes, &mut bytes)?;
            let found = Matrix::from_bytes(DType::Bf16, &bytes, [PERIOD, WIDTH], WIDTH)?;
            trial.expected.check_matrix(found).with_context(|| format!("period {period}"))?;
        }
        Ok(())
    });
}

fn weights_past_2_to_the_31_elements(rig: &Rig) {
    rig.each_in_turn(&[Op::Int8], |device, &op| {
        let trial = Trial::of(device, &Spec::new(op, [3, (1 << 17) + 2056, 1 << 14], Data::Exact, 18))?;
        trial.check(ALIGNED, None).map(drop)
    });
}

fn expect_no_memory<T>(what: &str, result: lowbit::Result<T>) -> Result<()> {
    match result {
        Err(Error::OutOfMemory { .. }) => Ok(()),
        other => bail!("{what} gave {:?} on a full card", other.map(drop)),
    }
}

fn running_out_of_memory_is_survived(rig: &Rig) {
    rig.each_in_turn(&[Op::Int8], |device, &op| {
        let trial = Trial::of(device, &Spec::new(op, [5, 16384, 4096], Data::Exact, 19))?;
        let staged = trial.check(ALIGNED, None)?;
        let (gpu, x) = (device.gpu().context("no card")?, device.zeros::<bf16>([4096, 4096])?);
        let mut hoard = Vec::new();
        for size in [8 << 30, 512 << 20, 32 << 20] {
            hoard.extend(std::iter::from_fn(|| gpu.allocate(size).ok()));
        }
        expect_no_memory("a tensor", device.zeros::<u8>([64 << 20]))?;
        expect_no_memory("a layer", layer_for(device, &trial.case))?;
        expect_no_memory("an output", trial.layer.forward(&x))?;
        // SAFETY: `staged` holds the layer's operands, and the check waits for the stream.
        unsafe { trial.layer.launch(&staged.launch(device.stream().raw())) }?;
        staged.check(&trial.expected).context("on a full card")?;

        drop(hoard);
        trial.layer.forward(&x)?.stream().synchronize()?;
        Trial::new(device, trial.case.clone())?.check(ALIGNED, None).map(drop)
    });
}

/// Only y is left when the card starts on most of its work, and what was freed is reused at once.
fn dropping_with_work_in_flight_is_safe(rig: &Rig) {
    let target = rig.target();
    rig.each(Op::ALL, |other, &op| {
        let [m, n, k] = [1024, 2048, 2048];
        let case = Case::generate(&Spec::new(op, [m, n, k], Data::Exact, 20))?;
        let expected = case.expected_sample(32, 64)?;
        for order in 0..3 {
            let device = target.open();
            let layer = layer_for(&device, &case)?;
            let x: Tensor<bf16> = device.upload(bytemuck::cast_slice(case.x.as_bytes()), [m, k])?;
            let mut y = device.zeros::<bf16>([m, n])?;
            (0..200).try_for_each(|_| layer.forward_into(&x, &mut y))?;
            match order {
                0 => drop((layer, x, device)),
                1 => drop((x, device, layer)),
                _ => drop((device, layer, x)),
            }
            let _reused = [other.zeros::<u8>([n * k])?, other.zeros::<u8>([2 * m * k])?];
            expected.check(&y.to_vec()?).with_context(|| format!("order {order}"))?;
        }
        Ok(())
    });
}

fn a_new_process_captures_its_first_launch(_: &Rig) {
    run_apart("faults::streams::graphs::cuda::a_first_launch_may_be_captured_after_prepare", &[]);
}
