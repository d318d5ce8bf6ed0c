//! `lowbit tune`: each M's time before and after tuning.

use anyhow::{Context, Result};
use lowbit::{Device, DeviceKind, Experts, Gated, Tuned, Tuner};
use lowbit_formats::cases::Case;

use crate::options::DeviceChoice;
use crate::text::{Log, shown};
use crate::workload::Workload;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    workload: Workload,
    /// Tunes each power of two up to the first that holds this many tokens [default: 4096 on a GPU; 2 elsewhere]
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..))]
    max_m: Option<u32>,
    /// Tunes the layers as they run with a fused RMSNorm, which for a few tokens have winners of their own
    #[arg(long)]
    norm: bool,
    /// Where to run; auto needs a GPU
    #[arg(long, value_name = "D", value_enum, default_value_t)]
    device: DeviceChoice,
}

pub fn run(args: Args) -> Result<()> {
    let device = args.device.open_or(|| Device::cuda(0))?;
    let emulated = device.kind() == DeviceKind::Emulator;
    let tuner = Tuner::new(&device)?.max_m(args.max_m.unwrap_or(if emulated { 2 } else { 4096 }) as usize);
    let tuner = tuner.rms_norm(args.norm);
    let plan = args.workload.plan(&device)?;
    let mut log = Log::default();
    log.line(format_args!("device: {device}"));
    if emulated {
        log.line("The emulator's times say nothing about a GPU's.");
    }
    log.line("op            M      N      K  untuned us   tuned us   gain  tried  kernel");
    let mut ratios = Vec::new();
    for subject in &plan.subjects {
        subject.heading().into_iter().for_each(|heading| log.line(heading));
        let failed = || format!("tuning {}", subject.title());
        let case = plan.case(subject, 1).with_context(failed)?;
        let (op, [_, n, k]) = (subject.op, case.spec.shape);
        for Tuned { m, untuned_us, tuned_us, kernel, candidates, .. } in
            tune(&tuner, case).with_context(failed)?
        {
            let ratio = untuned_us / tuned_us;
            ratios.push(ratio);
            log.line(format_args!(
                "{op:8} {m:6} {n:6} {k:6} {untuned_us:11.2} {tuned_us:10.2} {ratio:5.2}x {candidates:6}  {kernel}"
            ));
        }
    }
    plan.left_out.iter().for_each(|left_out| log.line(format_args!("left out: {left_out}")));
    let mean = ratios.iter().sum::<f64>() / ratios.len() as f64;
    log.line(format_args!("Untuned launches took {:.1}% longer on average.", 100.0 * (mean - 1.0)));
    log.line(format_args!("stored in {}", shown(tuner.path())));
    log.finish()
}

fn tune(tuner: &Tuner, Case { spec, weights, gate, .. }: Case) -> Result<Vec<Tuned>> {
    let tuner = tuner.clone().types(spec.x, spec.y).accumulation(spec.accumulation);
    Ok(match (spec.grouping, gate) {
        (None, None) => tuner.tune(&weights[0]),
        (None, Some(gate)) => tuner.tune_gated(Gated { up: &weights[0], gate: &gate[0] }),
        (Some(_), None) => tuner.tune_experts(&Experts::new(weights)?),
        (Some(_), Some(gate)) => {
            tuner.tune_gated_experts(Gated { up: &Experts::new(weights)?, gate: &Experts::new(gate)? })
        }
    }?)
}
