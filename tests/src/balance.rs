//! Schedules that deal a product's last tiles out in equal stints of K.

use anyhow::{Context, Result, bail, ensure};
use lowbit::Device;
use lowbit::backend::mma::Mma;
use lowbit::backend::{Backend, Request, Task, Tiled};
use lowbit::gemm::Choice;
use lowbit_formats::cases::Data;
use lowbit_kernels::catalog::PRODUCTS;
use lowbit_kernels::layout::TILE_ROWS;

use crate::support::{ALIGNED, Memory, Rig, Trial, base_seed, edit_x, pairs};
use crate::variants::{block_row_tiles, case_for, setting};

tests!([emulator, emulator_sm80, cuda, cuda_sm80] together: [every_kind_of_stint, a_workspace_serves_launch_after_launch]);

mod gangs {
    use super::*;
    tests!([emulator, cuda] together: [take_every_kind_of_stint]);
}

mod slices {
    use super::*;
    tests!([emulator_sm80, cuda_sm80] together: [a_short_one_comes_first, serve_fewer_tokens_too]);
}

/// One of each way to go from tile to tile, and one with integer sums.
const KERNELS: [&str; 6] = [
    "int4_bf16_summed_16",
    "int4_bf16_native_48",
    "int4_f16_native_80",
    "fp8_promoted_112",
    "fp8_swapped_128",
    "w8a8_64",
];

/// The same without wgmma: each way to take sums, and bursts of one step and of two.
const MMA_KERNELS: [&str; 5] = [
    "int4_bf16_summed_16_sm80",
    "int4_bf16_native_48_sm80",
    "int4_f16_native_112_sm80",
    "w8a8_64_sm80",
    "int8_f16_native_32_sm80",
];

fn kernels(rig: &Rig) -> &'static [&'static str] {
    if rig.target().is_hopper() { &KERNELS } else { &MMA_KERNELS }
}

/// Tiles for each four SMs, and their steps. A tile has many pieces; a stint is part of a tile, or of two; it has a whole one
/// between two parts; and a whole wave comes first.
const WORK: [(u32, u32); 5] = [(1, 26), (3, 10), (5, 6), (7, 6), (10, 4)];

/// A trial with that work in blocks of two row tiles, and its choices that have this word.
fn dealt<'a>(
    device: &'a Device,
    wanted: (&str, &str),
    work: (u32, u32),
    data: Data,
) -> Result<(Trial<'a>, Vec<Choice>)> {
    dealt_across(device, wanted, work, 1, data)
}

/// The same, with the tiles spread over this many token tiles.
fn dealt_across<'a>(
    device: &'a Device,
    (name, word): (&str, &str),
    (share, steps): (u32, u32),
    token_tiles: u32,
    data: Data,
) -> Result<(Trial<'a>, Vec<Choice>)> {
    let product = PRODUCTS.iter().find(|product| product.name == name).context("no such kernel")?;
    let tiles = (device.gpu().context("the CPU has no kernels")?.facts().sm_count * share).div_ceil(4);
    let rows = 2 * tiles.div_ceil(token_tiles) * TILE_ROWS;
    let shape = [token_tiles * product.tokens - 3, rows - 8, steps * product.format.step_k() - 16];
    // A gate or an order of columns would change the work.
    let mut cases = (base_seed() + u64::from(share)..)
        .map(|seed| case_for(product, shape.map(|size| size as usize), data, seed, false));
    let case = cases.find(|case| !case.as_ref().is_ok_and(|case| case.spec.gated || case.spec.act_order));
    let trial = Trial::new(device, case.context("the seeds ran out")??)?;
    let mut choices = trial.choices(ALIGNED)?;
    choices.retain(|choice| {
        choice.product() == product
            && choice.to_string().contains(word)
            && (block_row_tiles(choice), setting(choice, "occupancy")) == (2, 1)
    });
    ensure!(!choices.is_empty(), "it is never {word}");
    Ok((trial, choices))
}

fn every_kind_of_stint(rig: &Rig) {
    rig.each(&pairs(kernels(rig), &WORK), |device, &(name, work)| {
        let (trial, choices) = dealt(device, (name, "balanced"), work, Data::Exact)?;
        choices.into_iter().try_for_each(|choice| trial.check(ALIGNED, Some(choice)).map(drop))
    });
}

/// Gangs of two and of three, where the card's clusters allow them, and of fewer than the token tiles.
fn take_every_kind_of_stint(rig: &Rig) {
    let kernels = [("int4_bf16_native_48", 2), ("fp8_fast_72", 3), ("fp8_swapped_64", 2), ("w8a8_96", 4)];
    rig.each(&pairs(&kernels, &WORK), |device, &((name, token_tiles), work)| {
        let (trial, choices) = dealt_across(device, (name, "balanced"), work, token_tiles, Data::Exact)?;
        choices.into_iter().try_for_each(|choice| trial.check(ALIGNED, Some(choice)).map(drop))
    });
}

/// Neither K divides evenly, and the second has a whole wave before its slices.
fn a_short_one_comes_first(rig: &Rig) {
    rig.each(&pairs(&MMA_KERNELS, &[WORK[0], WORK[2]]), |device, &(name, work)| {
        let (trial, choices) = dealt(device, (name, "sliced"), work, Data::Exact)?;
        choices.into_iter().try_for_each(|choice| trial.check(ALIGNED, Some(choice)).map(drop))
    });
}

/// A launch takes the choice of its M rounded up, whose tiles may leave something to slice where its own do not.
fn serve_fewer_tokens_too(rig: &Rig) {
    rig.each(&[MMA_KERNELS[1]], |device, name| {
        let (trial, choices) = dealt(device, (name, "sliced"), WORK[0], Data::Exact)?;
        let Choice::Mma(choice) = choices[0] else { bail!("{} is not of this back end", choices[0]) };
        let launch = trial.stage(ALIGNED)?.launch(device.stream().raw());
        let (task, _) = trial.layer(None).task_and_choices(&launch)?.context("the CPU has no choices")?;
        for m in task.request.m..2048 {
            let task = Task { request: Request { m, ..task.request }, ..task };
            ensure!(Mma::FITTED.plan(&task, choice).is_some(), "{choice} has no plan for {m} tokens");
        }
        Ok(())
    });
}

/// Other sums lie in the workspace, where a block that did not wait would find them.
fn a_workspace_serves_launch_after_launch(rig: &Rig) {
    let rounds = rig.effort(1, 50);
    rig.each(&kernels(rig)[..3], |device, name| {
        let (trial, choices) = dealt(device, (name, "balanced"), WORK[0], Data::Real)?;
        let (layer, mut opposite) = (trial.layer(Some(choices[0])), trial.case.clone());
        edit_x(&mut opposite, |_, row| row.iter_mut().for_each(|value| *value = -*value))?;
        let opposite = Trial::new(device, opposite)?;
        let alone = trial.check(ALIGNED, Some(choices[0]))?.output()?;

        let [m, _, k] = trial.case.spec.shape;
        let bytes = layer.workspace_bytes(m)?;
        let workspace = Memory::holding(device, &vec![0; bytes])?;
        let both = [opposite.stage(ALIGNED)?, trial.stage(ALIGNED)?];
        for _ in 0..rounds {
            for staged in &both {
                let launch = staged.launch(device.stream().raw()).workspace(workspace.address(), bytes);
                // SAFETY: these are this layer's operands, and reading them back waits for the work.
                unsafe { layer.launch(&launch) }?;
            }
            ensure!(both[1].output()? == alone, "the bits differ in a used workspace");
        }
        // The emulator's blocks never have to wait, so there a flag that stayed raised shows only so. They follow x's copy.
        let flags = (m * (2 * k).next_multiple_of(128)).next_multiple_of(256);
        ensure!(workspace.read(flags, 128)? == [0; 128], "a flag stayed raised");
        Ok(())
    });
}
