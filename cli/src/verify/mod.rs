//! `lowbit verify`: each operation against the reference, as a layer and in expert blocks.

mod blocks;
mod layers;

use std::fmt::Display;
use std::time::Instant;

use anyhow::{Result, ensure};
use lowbit::harness::{Failure, Placement};
use lowbit::{Device, DeviceKind, Error};
use lowbit_formats::cases::Op;
use lowbit_formats::reference::Comparison;

use crate::options::{DeviceChoice, op_parser};

/// Puts rows where no fast path can take them.
const MISALIGNED: Placement = Placement { offset: 1, gap: 3 };

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Kind {
    /// Linear layers
    Layers,
    /// Whole expert blocks
    Blocks,
}

#[derive(clap::Args)]
pub struct Args {
    /// Where to run; with no GPU, auto is the emulator
    #[arg(long, value_name = "D", value_enum, default_value_t)]
    device: DeviceChoice,
    /// Only this operation
    #[arg(long, value_parser = op_parser())]
    op: Option<Op>,
    /// Only this kind of case
    #[arg(long, value_name = "KIND", value_enum, conflicts_with = "m")]
    only: Option<Kind>,
    /// Only this shape: its tokens
    #[arg(long, requires_all = ["n", "k"])]
    m: Option<usize>,
    /// Its output channels
    #[arg(long, requires_all = ["m", "k"])]
    n: Option<usize>,
    /// Its input channels
    #[arg(long, requires_all = ["m", "n"])]
    k: Option<usize>,
    /// Makes that the shape of gate and up in a block of this many experts
    #[arg(long, value_name = "E", requires_all = ["m", "top_k"])]
    experts: Option<usize>,
    /// The experts of each token
    #[arg(long, value_name = "T", requires = "experts")]
    top_k: Option<usize>,
    /// Decides the data and the options
    #[arg(long, value_name = "S", default_value_t = 0)]
    seed: u64,
}

/// The recipe of a case.
trait Recipe: Display {
    /// Makes the case, runs it, and holds the result against the reference. The outer error is a case that cannot be made.
    fn check(&self, device: &Device, placement: Placement) -> Result<Result<Comparison, Failure>>;
}

pub fn run(args: Args) -> Result<()> {
    let started = Instant::now();
    let device = args.device.open_or(Device::emulator)?;
    say!("device: {device}")?;
    let shape = args.m.zip(args.n).zip(args.k).map(|((m, n), k)| [m, n, k]);
    let only = match (shape, args.experts) {
        (None, _) => args.only,
        (Some(_), None) => Some(Kind::Layers),
        (Some(_), Some(_)) => Some(Kind::Blocks),
    };
    let mut tally = Tally { args: &args, device: &device, total: 0, failed: 0 };
    let large = device.kind() == DeviceKind::Cuda;

    if only != Some(Kind::Blocks) {
        let shapes = shape.map_or_else(|| layers::shapes(large), |shape| vec![shape]);
        tally.check_each(Op::ALL, "", |op| layers::cases(op, &shapes, args.seed))?;
    }
    if only != Some(Kind::Layers) {
        let given = shape.zip(args.experts.zip(args.top_k)).map(|([m, n, k], (e, t))| ([m, k, n], [e, t]));
        tally.check_each(&blocks::formats(), " experts", |op| match given {
            Some(sizes) => blocks::cases(op, &[sizes], &[], args.seed),
            None => {
                blocks::cases(op, blocks::SIZES, if large { blocks::LARGE_SIZES } else { &[] }, args.seed)
            }
        })?;
    }
    let Tally { total, failed, .. } = tally;
    ensure!(failed == 0, "{failed} of {total} cases failed on {device}");
    Ok(say!(
        "ok: {total} cases match the reference on {}, in {:.1} s",
        device.kind(),
        started.elapsed().as_secs_f64()
    )?)
}

struct Tally<'a> {
    args: &'a Args,
    device: &'a Device,
    total: usize,
    failed: usize,
}

impl Tally<'_> {
    /// Checks the operation that was asked for, or else `all`, and prints a line for each.
    fn check_each<R: Recipe>(
        &mut self,
        all: &[Op],
        suffix: &str,
        cases_of: impl Fn(Op) -> Vec<(R, Placement)>,
    ) -> Result<()> {
        for &op in self.args.op.as_ref().map_or(all, std::slice::from_ref) {
            let width = 8 + suffix.len();
            let title = format!("{op}{suffix}");
            let cases = cases_of(op);
            let passed = check_all(self.device, &cases, self.args.m.is_some())?;
            say!("{title:width$} {passed} of {} cases passed", cases.len())?;
            self.total += cases.len();
            self.failed += cases.len() - passed;
        }
        Ok(())
    }
}

/// Gives how many passed. A wrong result lets the rest go on, but a device that cannot run a case does not.
fn check_all(device: &Device, cases: &[(impl Recipe, Placement)], each_case: bool) -> Result<usize> {
    let mut passed = 0;
    for (spec, placement) in cases {
        match spec.check(device, *placement)? {
            Ok(comparison) => {
                passed += 1;
                if each_case {
                    say!("passed   {spec}\n         {comparison}")?;
                }
            }
            Err(Failure::Error(error)) if !matches!(error, Error::Emulator(_)) => {
                return Err(anyhow::Error::new(error).context(spec.to_string()));
            }
            Err(failure) => say!("FAILED   {spec} {placement:?}\n         {failure}")?,
        }
    }
    Ok(passed)
}
