//! The kernels that take a visit through its whole expert.

use anyhow::{Context, Result, ensure};
use lowbit::Device;
use lowbit::backend::ExpertPath;
use lowbit_formats::cases::MoeFamily;
use lowbit_kernels::catalog::WHOLE_PRODUCTS;

use super::trial::{Trial, block_for};
use crate::support::{ALIGNED, MISALIGNED, Rig, own_shard, pairs};

tests!([emulator, cuda] together: [every_kernel_in_every_size_of_cluster]);

mod sanitize {
    use super::every_kernel_briefly;

    tests!([cuda] together: [every_kernel_briefly]);
}

fn names() -> Vec<&'static str> {
    WHOLE_PRODUCTS.iter().map(|kernel| kernel.name).collect()
}

/// Runs x as it lies and through a prologue, and then with a place that is empty.
fn check_kernel(device: &Device, name: &str, [m, hidden, width, top_k]: [usize; 4]) -> Result<()> {
    let kernel = WHOLE_PRODUCTS.iter().find(|kernel| kernel.name == name).context("no such kernel")?;
    let mut spec = block_for(kernel, [m, hidden, width], [top_k + 1, top_k])?;
    if top_k > 1 {
        (spec.family, spec.shared_width, spec.norm, spec.c) = (MoeFamily::Qwen2, width, true, true);
    }
    let trial = Trial::of(device, &spec)?;
    let block = trial.forced(ExpertPath::Whole, None);
    let described = block.describe(m, top_k)?;
    // A description is for bf16.
    ensure!(described.contains(&format!("{} ", name.replace("_f16", "_bf16"))), "it runs as {described}");
    trial.check(&block, ALIGNED)?;
    trial.check(&block, MISALIGNED)?;
    if top_k == 1 {
        return Ok(());
    }
    let mut case = trial.case;
    case.ids[0] = -1;
    let trial = Trial::new(device, case)?;
    trial.check(&trial.forced(ExpertPath::Whole, None), ALIGNED)
}

/// A cluster shrinks as the visits' slices grow in number, until blocks share SMs. K and the last slice end within a step.
fn every_kernel_in_every_size_of_cluster(rig: &Rig) {
    let emulated = vec![[1, 1160, 72, 1], [1, 648, 136, 1], [2, 264, 72, 2], [1, 392, 200, 2]];
    let mut real = Vec::from_iter([1, 7, 8, 10, 14, 18, 30, 60].map(|top_k| [1, 2120, 136, top_k]));
    real.extend([[4, 2120, 136, 25], [1, 4168, 1160, 4]]);
    rig.each(&pairs(&names(), &rig.effort(emulated, real)), |device, &(name, sizes)| {
        check_kernel(device, name, sizes)
    });
}

fn every_kernel_briefly(rig: &Rig) {
    rig.each_in_turn(&own_shard(names()), |device, name| check_kernel(device, name, [1, 648, 136, 2]));
}
