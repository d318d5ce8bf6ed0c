//! Every kernel of a block, in every way that it can divide its work.

use anyhow::{Context, Result, ensure};
use lowbit::backend::ExpertPath;
use lowbit::{ActivationScaling, DType, Device};
use lowbit_formats::cases::{MoeFamily, Op, Traffic};
use lowbit_kernels::catalog::EXPERT_PRODUCTS;

use super::trial::{Trial, block_for, check_description, divisions, routed};
use crate::support::{ALIGNED, MISALIGNED, Rig, own_shard, pairs};

tests!([emulator, emulator_sm80, cuda, cuda_sm80] together: [
    every_product_in_every_division,
    every_count_of_tokens_in_a_tile,
    every_way_to_ready_a_row,
    a_long_call_runs_in_passes,
]);

mod sanitize {
    use super::every_kernel_briefly;

    tests!([cuda, cuda_sm80] together: [every_kernel_briefly]);
}

fn product_names(rig: &Rig) -> Vec<&'static str> {
    EXPERT_PRODUCTS
        .iter()
        .filter(|kernel| kernel.target == rig.target().kernels())
        .map(|kernel| kernel.name)
        .collect()
}

fn trial_of<'a>(device: &'a Device, name: &str, shape: [usize; 3]) -> Result<(Trial<'a>, ExpertPath)> {
    let kernel = EXPERT_PRODUCTS.iter().find(|kernel| kernel.name == name).context("no such kernel")?;
    let spec = block_for(kernel, shape, [3, 2])?;
    let path = if kernel.tokens == 8 { ExpertPath::Narrow } else { ExpertPath::Wide };
    let trial = Trial::of(device, &spec)?;
    let described = trial.forced(path, None).describe(shape[0], spec.top_k)?;
    check_description(&described, kernel, EXPERT_PRODUCTS)?;
    Ok((trial, path))
}

fn every_product_in_every_division(rig: &Rig) {
    // Gate and up have a last round that not every turn is in, and down a last item that not every row tile is in.
    let (shape, each) = rig.effort(([13, 648, 72], 3), ([29, 2440, 600], 1));
    rig.each(&Vec::from_iter(product_names(rig).into_iter().enumerate()), |device, &(index, name)| {
        let (trial, path) = trial_of(device, name, shape)?;
        let mut divisions = divisions().into_iter().skip(index % each).step_by(each);
        divisions.try_for_each(|division| trial.check(&trial.forced(path, Some(division)), ALIGNED))
    });
}

/// A token's bits do not depend on how many share its tile.
fn every_count_of_tokens_in_a_tile(rig: &Rig) {
    rig.each(Op::ALL, |device, &op| {
        let mut spec = routed(op, [70, 136, 40], [2, 1]);
        spec.traffic = Traffic::Same;
        let mut case = Trial::of(device, &spec)?.case;
        let mut first_rows = Vec::new();
        for tokens in [70, 33, 32, 25, 17, 16, 9, 8, 1] {
            case.ids[tokens..].fill(-1);
            let trial = Trial::new(device, case.clone())?;
            let block = trial.forced(ExpertPath::Wide, None);
            trial.check(&block, ALIGNED)?;
            first_rows.push(trial.run(&block)?[..2 * 136].to_vec());
        }
        ensure!(first_rows.iter().all(|row| *row == first_rows[0]), "the first token's bits changed");
        Ok(())
    });
}

fn every_way_to_ready_a_row(rig: &Rig) {
    use ActivationScaling::{Block, CappedToken, Static, Token};
    let mut forms = vec![(Op::Int4, Token, false), (Op::Int4, Token, true), (Op::Ternary, Token, false)];
    forms.extend([Token, Block, Static(0.0625), CappedToken(1.75)].map(|scaling| (Op::Fp8, scaling, false)));
    rig.each(&pairs(&forms, &[false, true]), |device, &((op, scaling, own_tables), norm)| {
        // The rows are longer than a block takes at a time, and end within a vector.
        let mut spec = routed(op, [3, 2101, 24], [4, 2]);
        (spec.norm, spec.family) = (norm, MoeFamily::DeepSeekV3);
        if own_tables {
            (spec.x, spec.y) = (DType::F16, DType::F16);
        }
        for layer in &mut spec.layers {
            (layer.x_scaling, layer.act_order, layer.act_scale) = (scaling, own_tables, own_tables);
        }
        let trial = Trial::of(device, &spec)?;
        trial.check(&trial.block, MISALIGNED)?;
        trial.check(&trial.forced(ExpertPath::Direct, None), ALIGNED)
    });
}

/// Each pass has several blocks in its sort too, and more places for a token than a warp has lanes.
fn a_long_call_runs_in_passes(rig: &Rig) {
    rig.each(&[Op::Int4], |device, &op| {
        let (m, top_k) = (67, 1000);
        let mut spec = routed(op, [m, 16, 8], [4, 1]);
        spec.c = true;
        let mut case = Trial::of(device, &spec)?.case;
        case.spec.top_k = top_k;
        case.ids = Vec::from_iter(
            (0..m * top_k).map(|place| if place % 331 == 0 { (place % 4) as i32 } else { -1 }),
        );
        case.weights = Vec::from_iter((0..m * top_k).map(|place| 0.25 + (place % 7) as f32));
        let trial = Trial::new(device, case)?;
        ensure!(trial.block.workspace_bytes(m, top_k)? == trial.block.workspace_bytes(100 * m, top_k)?);
        trial.check(&trial.forced(ExpertPath::Wide, None), MISALIGNED)
    });
}

/// Few and small launches, one at a time, for compute-sanitizer.
fn every_kernel_briefly(rig: &Rig) {
    #[derive(Debug)]
    enum Part {
        Product(&'static str),
        Block(Op, usize),
    }
    let blocks = pairs(Op::ALL, &[3, 70]).into_iter().map(|(op, m)| Part::Block(op, m));
    let parts = own_shard(product_names(rig).into_iter().map(Part::Product).chain(blocks));
    rig.each_in_turn(&parts, |device, part| match *part {
        Part::Product(name) => {
            let (trial, path) = trial_of(device, name, [40, 648, 72])?;
            trial.check(&trial.forced(path, None), ALIGNED)
        }
        Part::Block(op, m) => {
            let mut spec = routed(op, [m, 264, 72], [8, 2]);
            (spec.family, spec.traffic) = (MoeFamily::DeepSeekV3, Traffic::Router);
            (spec.norm, spec.c) = (true, true);
            Trial::of(device, &spec)?.check_paths()
        }
    });
}
