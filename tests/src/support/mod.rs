//! What the suites share.

#[macro_use]
mod rig;
mod edit;
mod memory;
mod read_back;
pub mod strategies;
mod trial;

use anyhow::{Context, Result};
pub use edit::{IntParts, edit_ints, edit_rows, edit_x, set_x, values_of};
use lowbit::{DType, Device};
use lowbit_formats::cases::{Case, Data, Op, Spec};
use lowbit_kernels::layout::Format;
pub use memory::Memory;
pub use read_back::read_back;
pub use rig::{Rig, Target, is_hopper};
pub use trial::{Trial, cover};

pub const MISALIGNED: lowbit::harness::Placement = lowbit::harness::Placement { offset: 1, gap: 3 };
pub const ALIGNED: lowbit::harness::Placement = lowbit::harness::Placement { offset: 0, gap: 0 };

/// The seed from which the random suites draw all others.
pub fn base_seed() -> u64 {
    std::env::var("LOWBIT_TEST_SEED").map_or(0, |seed| seed.parse().expect("LOWBIT_TEST_SEED is a number"))
}

fn is_thorough() -> bool {
    std::env::var_os("LOWBIT_TEST_THOROUGH").is_some()
}

/// This process's share of a run that `LOWBIT_TEST_SHARD` divides.
pub fn own_shard<T>(items: impl IntoIterator<Item = T>) -> Vec<T> {
    let shard = std::env::var("LOWBIT_TEST_SHARD").unwrap_or_else(|_| "0/1".into());
    let parsed = shard.split_once('/').and_then(|(index, count)| index.parse().ok().zip(count.parse().ok()));
    let (index, count): (usize, usize) =
        parsed.filter(|(index, count)| index < count).expect("LOWBIT_TEST_SHARD is I/N, with I below N");
    items.into_iter().skip(index).step_by(count).collect()
}

fn is_under_racecheck() -> bool {
    std::env::var_os("LOWBIT_RACECHECK").is_some_and(|value| value == "1")
}

/// racecheck is slow, and sees no further than a cluster. So it gets a card of two of the largest, and layers to suit.
pub fn sized_for_racecheck(device: &Device) -> Result<Device> {
    let gpu = device.gpu().context("the CPU has no kernels")?;
    Ok(if is_under_racecheck() { Device::over(gpu.clone().hold_sm_count(16))? } else { device.clone() })
}

/// Runs one test in a new process, with these variables set, and gives what it wrote to standard error.
pub fn run_apart(test: &str, variables: &[(&str, &std::ffi::OsStr)]) -> String {
    let mut command = std::process::Command::new(std::env::current_exe().unwrap());
    let run = command
        .args(["--include-ignored", "--exact", test])
        .envs(variables.iter().copied())
        .output()
        .unwrap();
    let [report, errors] = [run.stdout, run.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    assert!(run.status.success() && report.contains(" 1 passed"), "{report}{errors}");
    errors
}

pub fn is_fp8(op: Op) -> bool {
    matches!(op, Op::Fp8 | Op::Swiglu | Op::Sparse)
}

/// Whether x stays in 16 bits.
pub fn is_weight_only(op: Op) -> bool {
    !op.needs_fp8() && !matches!(op, Op::Ternary | Op::W8a8)
}

/// Whether the caller may quantise x.
pub fn takes_ready_x(op: Op) -> bool {
    op.needs_fp8() || op == Op::Ternary
}

/// The operation that makes weights of this format, and the type of any plain ones.
pub fn maker_of(format: Format) -> anyhow::Result<(Op, DType)> {
    let makes_it = |&(op, weight_type): &(Op, DType)| {
        let mut spec = Spec::new(op, [1, 8, 8], Data::Exact, 0);
        spec.weight_type = weight_type;
        Case::generate(&spec).is_ok_and(|case| case.weights[0].format() == format)
    };
    let makers = pairs(Op::ALL, &[DType::Bf16, DType::F16]);
    makers.into_iter().find(makes_it).ok_or_else(|| anyhow::anyhow!("no operation makes {format:?}"))
}

/// Every pair of one item from each list.
pub fn pairs<A: Copy, B: Copy>(first: &[A], second: &[B]) -> Vec<(A, B)> {
    first.iter().flat_map(|&a| second.iter().map(move |&b| (a, b))).collect()
}
