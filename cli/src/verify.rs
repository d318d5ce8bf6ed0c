//! `lowbit verify`: each operation against the reference.

use std::time::Instant;

use anyhow::{Result, ensure};
use lowbit::harness::{self, Failure, Placement};
use lowbit::{Device, DeviceKind, Error};
use lowbit_formats::cases::{Case, Data, Op, Spec};

use crate::options::{DeviceChoice, op_parser, reference_sample, runs_on};

/// `[M, N, K]`. M crosses each width of token tile, and most of N and K end inside a tile.
const SHAPES: &[[usize; 3]] = &[
    [1, 1, 1],
    [1, 128, 1024],
    [3, 192, 576],
    [16, 70, 1000],
    [17, 130, 203],
    [33, 64, 384],
    [65, 100, 264],
    [129, 72, 144],
    [260, 136, 130],
];
/// These fill a real card, and would take the others too long.
const LARGE_SHAPES: &[[usize; 3]] =
    &[[1, 4096, 4096], [16, 6144, 7392], [128, 4096, 4096], [1000, 4100, 2064]];
/// Puts rows where no fast path can take them.
const MISALIGNED: Placement = Placement { offset: 1, gap: 3 };

#[derive(clap::Args)]
pub struct Args {
    /// Where to run; with no GPU, auto is the emulator
    #[arg(long, value_name = "D", value_enum, default_value_t)]
    device: DeviceChoice,
    /// Only this operation
    #[arg(long, value_parser = op_parser())]
    op: Option<Op>,
    /// Only this shape: its tokens
    #[arg(long, requires_all = ["n", "k"])]
    m: Option<usize>,
    /// Its output channels
    #[arg(long, requires_all = ["m", "k"])]
    n: Option<usize>,
    /// Its input channels
    #[arg(long, requires_all = ["m", "n"])]
    k: Option<usize>,
    /// Decides the data and the options
    #[arg(long, value_name = "S", default_value_t = 0)]
    seed: u64,
}

pub fn run(args: Args) -> Result<()> {
    let started = Instant::now();
    let device = args.device.open_or(Device::emulator)?;
    say!("device: {device}")?;
    let (shapes, each_case) = match (args.m, args.n, args.k) {
        (Some(m), Some(n), Some(k)) => (vec![[m, n, k]], true),
        _ if device.kind() == DeviceKind::Cuda => ([SHAPES, LARGE_SHAPES].concat(), false),
        _ => (SHAPES.to_vec(), false),
    };

    let (mut total, mut failed) = (0, 0);
    for &op in args.op.as_ref().map_or(Op::ALL, std::slice::from_ref) {
        if args.op.is_none() && !runs_on(op, &device) {
            say!("{op:8} skipped: it needs Hopper")?;
            continue;
        }
        let cases = cases(op, &shapes, args.seed);
        let passed = check_all(&device, &cases, each_case)?;
        say!("{op:8} {passed} of {} cases passed", cases.len())?;
        (total, failed) = (total + cases.len(), failed + cases.len() - passed);
    }
    ensure!(failed == 0, "{failed} of {total} cases failed on {device}");
    Ok(say!(
        "ok: {total} cases match the reference on {}, in {:.1} s",
        device.kind(),
        started.elapsed().as_secs_f64()
    )?)
}

/// For each shape, on exact and on real data: the ordinary form, one whose options the seed picks, and another such
/// with a norm.
fn cases(op: Op, shapes: &[[usize; 3]], seed: u64) -> Vec<(Spec, Placement)> {
    let mut cases = Vec::new();
    for &shape in shapes {
        for (data, placement) in [(Data::Exact, MISALIGNED), (Data::Real, Placement::default())] {
            let seed = seed.wrapping_mul(1000).wrapping_add(cases.len() as u64);
            cases.push((Spec::new(op, shape, data, seed), Placement::default()));
            cases.push((Spec::varied(op, shape, data, seed), placement));
            cases.push((Spec::varied(op, shape, data, seed.wrapping_add(1)).normed(), placement));
        }
    }
    cases
}

/// Gives how many passed. A wrong result lets the rest go on, but a device that cannot run a case does not.
fn check_all(device: &Device, cases: &[(Spec, Placement)], each_case: bool) -> Result<usize> {
    let mut passed = 0;
    for (spec, placement) in cases {
        let case = Case::generate(spec)?;
        let [tokens, channels] = reference_sample(spec.shape);
        match harness::check(device, &case, *placement, &case.expected_sample(tokens, channels)?) {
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
