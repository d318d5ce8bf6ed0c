//! Blocks that take several wide tiles, and so finish one behind the next.

use anyhow::{Context, Result, ensure};
use lowbit::Device;
use lowbit_formats::cases::Data;
use lowbit_kernels::catalog::{Method, PRODUCTS, Product, Skeleton, formats};
use lowbit_kernels::layout::TILE_ROWS;
use lowbit_kernels::params::{TileClass, can_share_x};

use crate::support::{ALIGNED, MISALIGNED, Rig, Trial, base_seed};
use crate::variants::{case_for, setting};

tests!([emulator, cuda] together: [every_output_arrives]);

/// Too few steps to store anything behind, enough for a part of a tile, and enough for all of it.
const STEPS: [u32; 3] = [2, 4, 14];

fn every_output_arrives(rig: &Rig) {
    let wide = PRODUCTS
        .iter()
        .filter(|product| product.skeleton == Skeleton::Hopper && TileClass::of(product.tokens).is_wide())
        // No weights have that format, and its kernels store as the other native ones do.
        .filter(|product| product.format != formats::MXFP4_A8);
    let mut runs = Vec::new();
    for (index, product) in (0..).zip(wide) {
        for turn in rig.effort(0..1, 0..6) {
            runs.push((product.name, index + turn));
        }
    }
    let compares = rig.effort(false, true);
    rig.each(&runs, |device, &(name, turn)| {
        let product = PRODUCTS.iter().find(|product| product.name == name).context("no such kernel")?;
        check(device, product, turn, compares)
    });
}

/// Two waves and one tile more, so that the last wave is cut into row tiles.
fn check(device: &Device, product: &Product, turn: u32, compares: bool) -> Result<()> {
    let sm_count = device.gpu().context("the CPU has no kernels")?.facts().sm_count;
    let (steps, sharing) =
        (STEPS[turn as usize % 3], if can_share_x(product.tokens) { 1 + turn % 2 } else { 1 });
    // A scale that needs a precise or split kernel is one of several in its row.
    let steps = if matches!(product.method, Method::Precise | Method::Split) { steps.max(4) } else { steps };
    let placement = if turn % 5 == 4 { MISALIGNED } else { ALIGNED };
    let row_tiles = product.method.swapped_row_tiles().unwrap_or(2);
    let n = row_tiles * (2 * sm_count + sharing) * TILE_ROWS - 16;
    let shape = [product.tokens - turn % 7, n, steps * product.format.step_k()].map(|size| size as usize);
    let trial =
        Trial::new(device, case_for(product, shape, Data::Exact, base_seed() + u64::from(turn), false)?)?;

    let choices = trial.choices(placement)?;
    let wanted = [("tiles", row_tiles), ("slices", 1), ("sharing", sharing)];
    let choice = choices
        .iter()
        .find(|choice| {
            choice.product() == product
                && !choice.to_string().contains(" balanced")
                && wanted.iter().all(|&(key, n)| setting(choice, key) == n)
        })
        .context("this kernel is not offered")?;
    let output = trial.check(placement, Some(*choice))?.output()?;
    if compares {
        // The reference samples a layer this large. A narrow tile is stored another way, and gives every output.
        let narrow =
            choices.iter().find(|choice| choice.product().tokens <= 32).context("no tile is narrow")?;
        ensure!(
            output == trial.launch(placement, Some(*narrow))?.output()?,
            "{choice} differs from {narrow}"
        );
    }
    Ok(())
}
