//! `lowbit bench`: the time of each operation, with its result checked in the same run.

mod measure;

use anyhow::{Context, Result};
use lowbit::{Accumulation, Device, DeviceKind, Linear};
use lowbit_formats::cases::{Case, Spec};
use serde_json::{Value, json};

use self::measure::{Measurement, measure};
use crate::options::DeviceChoice;
use crate::text::json_text;
use crate::workload::{LeftOut, Subject, Workload};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    workload: Workload,
    /// Numbers of tokens [default: 1,16,128,2048 on a GPU; 1,16 elsewhere]
    #[arg(long, value_delimiter = ',', value_parser = clap::value_parser!(u32).range(1..))]
    m: Vec<u32>,
    /// Turns dependent launch off
    #[arg(long)]
    no_dependent_launch: bool,
    /// Makes each token's bits independent of the batch
    #[arg(long)]
    batch_invariant: bool,
    /// Where to run; with no GPU, auto is the CPU
    #[arg(long, value_name = "D", value_enum, default_value_t)]
    device: DeviceChoice,
    /// Prints one JSON object, and no table
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> Result<()> {
    let device = args.device.open()?;
    let plan = args.workload.plan(&device)?;
    if !args.json {
        say!("device: {device}")?;
        if device.kind() == DeviceKind::Emulator {
            say!("The emulator's times say nothing about a GPU's.")?;
        }
        say!(
            "op            M      N      K    time us     GB/s  TFLOP/s  host us  weights MB  workspace MB  kernel"
        )?;
    }
    let set_up = |layer: Linear| {
        layer.dependent_launch(!args.no_dependent_launch).batch_invariant(args.batch_invariant)
    };
    let mut results = Vec::new();
    for subject in &plan.subjects {
        if let Some(heading) = subject.heading().filter(|_| !args.json) {
            say!("{heading}")?;
        }
        for &m in args.tokens(&device) {
            let failed = || format!("timing {} at M = {m}", subject.title());
            let case = plan.case(subject, m as usize).with_context(failed)?;
            let measurement = measure(&device, &case, set_up).with_context(failed)?;
            if args.json {
                results.push(as_json(subject, &case, &measurement));
            } else {
                say!("{}", as_row(&case.spec, &measurement))?;
            }
        }
    }
    if args.json {
        let left_out = |LeftOut { layers, reason }: &LeftOut| json!({"layers": layers, "reason": reason});
        let report = json!({
            "device": device.kind().to_string(),
            "card": device.gpu().map(|gpu| &gpu.facts().name),
            "dependent_launch": !args.no_dependent_launch,
            "batch_invariant": args.batch_invariant,
            "results": results,
            "left_out": plan.left_out.iter().map(left_out).collect::<Value>(),
        });
        say!("{}", json_text(&report))?;
    } else {
        plan.left_out.iter().try_for_each(|left_out| say!("left out: {left_out}"))?;
    }
    Ok(())
}

impl Args {
    fn tokens(&self, device: &Device) -> &[u32] {
        match &self.m[..] {
            [] if device.kind() == DeviceKind::Cuda => &[1, 16, 128, 2048],
            [] => &[1, 16],
            chosen => chosen,
        }
    }
}

/// Dense-equivalent, so that sparse and dense figures compare.
fn teraflops(spec: &Spec, measurement: &Measurement) -> f64 {
    let products =
        spec.shape.iter().map(|&size| size as f64).product::<f64>() * if spec.gated { 2.0 } else { 1.0 };
    2.0 * products / measurement.time.median_us / 1e6
}

/// The rate at which weights are read.
fn gigabytes_a_second(measurement: &Measurement) -> f64 {
    measurement.read_bytes as f64 / measurement.time.median_us / 1e3
}

fn as_row(spec: &Spec, measurement: &Measurement) -> String {
    let [m, n, k] = spec.shape;
    format!(
        "{:8} {m:6} {n:6} {k:6} {:10.2} {:8.1} {:8.2} {:>8} {:11.2} {:13.2}  {}",
        spec.op,
        measurement.time.median_us,
        gigabytes_a_second(measurement),
        teraflops(spec, measurement),
        measurement.host_us.map_or("-".into(), |time| format!("{time:.2}")),
        measurement.weight_bytes as f64 / 1e6,
        measurement.workspace_bytes as f64 / 1e6,
        measurement.kernel,
    )
}

fn as_json(Subject { origin, .. }: &Subject, case: &Case, measurement: &Measurement) -> Value {
    let spec = &case.spec;
    let [m, n, k] = spec.shape;
    json!({
        "op": spec.op.name(),
        "layers": origin.as_ref().map(|origin| &origin.layers),
        "description": origin.as_ref().map(|origin| &origin.description),
        "gated": spec.gated,
        "experts": spec.grouping.map(|_| case.weights.len()),
        "m": m,
        "n": n,
        "k": k,
        "x": spec.x.to_string(),
        "y": spec.y.to_string(),
        "fast_accumulation": spec.accumulation == Accumulation::Fast,
        "kernel": measurement.kernel,
        "median_us": measurement.time.median_us,
        "min_us": measurement.time.min_us,
        "max_us": measurement.time.max_us,
        "host_us": measurement.host_us,
        "gb_per_s": gigabytes_a_second(measurement),
        "tflop_per_s": teraflops(spec, measurement),
        "weight_bytes": measurement.weight_bytes,
        "workspace_bytes": measurement.workspace_bytes,
        "rotated_bytes": measurement.read_bytes * measurement.rotations,
        "relative_error": measurement.comparison.relative_error,
    })
}
