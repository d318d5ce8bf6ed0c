//! Times one case.

use std::time::{Duration, Instant};

use anyhow::Result;
use lowbit::gpu::{Timer, Timing};
use lowbit::harness::{Placement, Staged, layer_for, rotated_copies};
use lowbit::launch::{Launch, Routing};
use lowbit::{Device, DeviceKind, Linear};
use lowbit_formats::cases::{Case, Op};
use lowbit_formats::reference::Comparison;

use crate::options::reference_sample;
use crate::workload::even_routing;

const MAX_LAUNCHES: usize = 1024;
const SAMPLES: usize = 11;
const REST: Duration = Duration::from_millis(20);
/// A sample is long enough to hide a graph's own start, and short enough that the card does not slow down.
const SAMPLE_US: f64 = 2000.0;
/// Too few to fill the driver's queue, which would make the host wait for the card.
const HOST_LAUNCHES: usize = 32;

pub struct Measurement {
    pub kernel: String,
    pub time: Timing,
    /// What a launch costs the host, where that is not the work itself.
    pub host_us: Option<f64>,
    pub weight_bytes: usize,
    /// Less than `weight_bytes` where some experts have no token.
    pub read_bytes: usize,
    pub workspace_bytes: usize,
    /// How many launches pass before one reads the same weights again.
    pub rotations: usize,
    pub comparison: Comparison,
}

/// A layer, and its operands.
type Call<'a> = (&'a Linear, Launch);

/// Fails if the timed launches leave a wrong result.
pub fn measure(device: &Device, case: &Case, set_up: impl Fn(Linear) -> Linear) -> Result<Measurement> {
    let (m, experts) = (case.spec.shape[0], case.weights.len());
    let copy = || layer_for(device, case).map(&set_up);
    let mut layers = vec![copy()?];
    let weight_bytes =
        if device.kind() == DeviceKind::Cpu { code_bytes(case) } else { layers[0].device_bytes() };
    let read_bytes = weight_bytes * m.min(experts) / experts;
    // A few tokens reach only a few experts, so launches rotate through the others before they need a copy.
    let wanted = rotated_copies(device, read_bytes);
    let routings = (experts / m).clamp(1, wanted);
    for _ in 1..wanted.div_ceil(routings) {
        layers.push(copy()?);
    }
    layers.iter().try_for_each(|layer| layer.prepare(m))?;
    let workspace_bytes = layers[0].workspace_bytes(m)?;
    let staged = Staged::new(device, case, Placement::default(), workspace_bytes)?;
    let own = staged.launch(device.stream().raw());
    let table = |first| device.upload(&even_routing(m, experts, first), [experts + 1]);
    let tables = (1..routings).map(table).collect::<Result<Vec<_>, _>>()?;
    let rerouted = tables.iter().map(|table| {
        let mut launch = own;
        launch.routing = Some(Routing::PrefixSums(table.address()));
        launch
    });
    // The case's own routing is last, since its result is the one that is checked.
    let launches = rerouted.chain([own]);
    let calls: Vec<Call> =
        launches.flat_map(|launch| layers.iter().map(move |layer| (layer, launch))).collect();

    // SAFETY: `staged` and `tables` hold the operands of each call, and outlive the timing, which waits for its work.
    let time = unsafe { device_time(device, &calls) }?;
    let [tokens, channels] = reference_sample(case.spec.shape);
    let comparison = staged.check(&case.expected_sample(tokens.div_ceil(m.min(experts)), channels)?)?;
    let host_us = match device.kind() {
        // SAFETY: as above.
        DeviceKind::Cuda => Some(unsafe { host_time(device, &calls, HOST_LAUNCHES) }?.median_us),
        _ => None,
    };
    let (kernel, rotations) = (layers[0].describe(m)?, calls.len());
    Ok(Measurement {
        kernel,
        time,
        host_us,
        weight_bytes,
        read_bytes,
        workspace_bytes,
        rotations,
        comparison,
    })
}

/// The size of the weights without their scales, for the CPU, which packs nothing.
fn code_bytes(case: &Case) -> usize {
    let bits = match case.spec.op {
        Op::Ternary => 2,
        Op::Int4 | Op::Mxfp4 | Op::Nvfp4 | Op::Q4K | Op::W4a8 => 4,
        Op::Sparse | Op::Q5K => 5,
        Op::Q6K => 6,
        Op::Plain => 16,
        _ => 8,
    };
    let matrices = case.weights.iter().chain(case.gate.iter().flatten());
    matrices.map(|weights| (weights.n() * weights.k() * bits).div_ceil(8)).sum()
}

/// The last of `calls` is the last to run.
///
/// # Safety
/// Each of `calls` may be made, on any stream.
unsafe fn device_time(device: &Device, calls: &[Call]) -> Result<Timing> {
    let Some(gpu) = device.gpu() else {
        // SAFETY: the caller's promise.
        return unsafe { host_time(device, calls, 1) };
    };
    // SAFETY: the caller's promise, and the timer uses one stream at a time.
    let time = |timer: Timer| unsafe {
        timer.time(gpu, |index, stream| {
            let (layer, mut launch) = calls[index % calls.len()];
            launch.stream = stream;
            layer.launch(&launch)
        })
    };
    let first = time(Timer { launches: calls.len(), samples: 1, rest: Duration::ZERO })?;
    if device.kind() == DeviceKind::Emulator {
        return Ok(first);
    }
    let launches =
        ((SAMPLE_US / first.median_us) as usize).clamp(2, MAX_LAUNCHES).next_multiple_of(calls.len());
    Ok(time(Timer { launches, samples: SAMPLES, rest: REST })?)
}

/// The host's time in one call of `launch`, from batches of this many. The last of `calls` is the last to run.
///
/// # Safety
/// Each of `calls` may be made, and is on the device's default stream.
unsafe fn host_time(device: &Device, calls: &[Call], batch: usize) -> Result<Timing> {
    let first = calls.len() - SAMPLES * batch % calls.len();
    let (mut calls, mut samples) = (calls.iter().cycle().skip(first), Vec::new());
    for _ in 0..SAMPLES {
        let started = Instant::now();
        // SAFETY: the caller's promise.
        calls.by_ref().take(batch).try_for_each(|(layer, launch)| unsafe { layer.launch(launch) })?;
        samples.push(started.elapsed().as_secs_f64() * 1e6 / batch as f64);
        device.stream().synchronize()?;
    }
    Ok(Timing::of(samples))
}
