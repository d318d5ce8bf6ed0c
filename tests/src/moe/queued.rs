//! The queued product, at every width and in every way that it can cut its work.

use anyhow::{Context, Result, ensure};
use lowbit::backend::ExpertPath;
use lowbit::{DType, Device};
use lowbit_formats::cases::{MoeCase, MoeFamily, MoeSpec, Op, Tensor, Traffic};
use lowbit_kernels::catalog::{Method, QUEUED_PRODUCTS};

use super::trial::{Trial, block_for, check_description, routed};
use crate::support::{ALIGNED, Rig, own_shard, pairs};

tests!([emulator, cuda] together: [
    every_product_at_every_width,
    many_tokens_take_it,
    a_long_down_is_cut_into_slices,
    the_workspace_holds_the_slices_of_a_padded_down,
    a_token_has_the_same_bits_in_any_of_its_experts_tiles,
]);

mod sanitize {
    use super::every_product_briefly;

    tests!([cuda] together: [every_product_briefly]);
}

/// A tile of each width, some of them full, and an expert with two.
const LOADS: [usize; 10] = [3, 16, 17, 48, 55, 80, 81, 99, 128, 131];

/// Gives each expert its load, in one place for each token. Other places are empty.
fn with_loads(spec: &MoeSpec, loads: &[usize]) -> Result<MoeCase> {
    let mut case = MoeCase::generate(spec)?;
    let mut ids = loads.iter().zip(0..).flat_map(|(&load, expert)| std::iter::repeat_n(expert, load));
    case.ids.fill_with(|| ids.next().unwrap_or(-1));
    ensure!(ids.next().is_none(), "there are too few tokens for these loads");
    Ok(case)
}

fn check_product(device: &Device, name: &str, group: usize, [hidden, width]: [usize; 2]) -> Result<()> {
    let kernel = QUEUED_PRODUCTS.iter().find(|kernel| kernel.name == name).context("no such kernel")?;
    let (m, top_k) = (LOADS.iter().sum::<usize>().div_ceil(7), 7);
    let mut spec = block_for(kernel, [m.max(128), hidden, width], [LOADS.len(), top_k])?;
    for layer in &mut spec.layers {
        let group = if layer.op == Op::W4a8 { 4 * group } else { group };
        // Without addends, tiles of a few tokens have loops of their own.
        (layer.group_size, layer.zeros) = (Some(group), layer.zeros && group < 128);
        layer.scale_type = if kernel.method == Method::Precise { DType::F32 } else { DType::Bf16 };
    }
    let trial = Trial::new(device, with_loads(&spec, &LOADS)?)?;
    let block = trial.forced(ExpertPath::Queued, None);
    let described = block.describe(spec.shape[0], top_k)?;
    check_description(&described, kernel, QUEUED_PRODUCTS)?;
    trial.check(&block, ALIGNED)
}

fn names() -> Vec<&'static str> {
    QUEUED_PRODUCTS.iter().map(|kernel| kernel.name).collect()
}

fn every_product_at_every_width(rig: &Rig) {
    // Both products have a last row set that not every warpgroup is in, and a K that ends within a step.
    let sizes = rig.effort([264, 136], [1352, 648]);
    rig.each(&pairs(&names(), &[32, 128]), |device, &(name, group)| {
        check_product(device, name, group, sizes)
    });
}

fn every_product_briefly(rig: &Rig) {
    rig.each_in_turn(&own_shard(pairs(&names(), &[32, 128])), |device, &(name, group)| {
        check_product(device, name, group, [264, 136])
    });
}

fn many_tokens_take_it(rig: &Rig) {
    let shape = rig.effort([75, 200, 72], [900, 1100, 520]);
    rig.each(&pairs(Op::ALL, &[MoeFamily::Qwen2, MoeFamily::DeepSeekV3]), |device, &(op, family)| {
        let mut spec = routed(op, shape, [4, 2]);
        (spec.family, spec.traffic, spec.norm) = (family, Traffic::Skewed, family == MoeFamily::Qwen2);
        spec.shared_width *= 1 + usize::from(family == MoeFamily::Qwen2);
        let trial = Trial::of(device, &spec)?;
        let described = trial.block.describe(spec.shape[0], 2)?;
        ensure!(described.starts_with("queued") && !described.contains("experts"), "it runs as {described}");
        trial.check(&trial.block, ALIGNED)
    });
}

/// Its bias must count once.
fn a_long_down_is_cut_into_slices(rig: &Rig) {
    rig.each(Op::ALL, |device, &op| {
        let mut spec = routed(op, [5, 40, 4360], [2, 2]);
        spec.layers.iter_mut().for_each(|layer| layer.bias = true);
        let trial = Trial::of(device, &spec)?;
        let block = trial.forced(ExpertPath::Queued, None);
        let described = block.describe(5, 2)?;
        ensure!(described.contains("slices"), "it runs as {described}");
        trial.check(&block, ALIGNED)
    });
}

/// Each group is padded to 32 columns, which makes a long K of a narrow expert.
fn the_workspace_holds_the_slices_of_a_padded_down(rig: &Rig) {
    rig.each(&[Op::Int4, Op::Int8], |device, &op| {
        let mut spec = routed(op, [32, 256, 128], [4, 2]);
        spec.layers[2].group_size = Some(2);
        let trial = Trial::of(device, &spec)?;
        let block = trial.forced(ExpertPath::Queued, None);
        let described = block.describe(32, 2)?;
        ensure!(described.contains("slices"), "it runs as {described}");
        trial.check(&block, ALIGNED)
    });
}

/// The sort leaves an expert's tokens in any order, and tiles of different widths may have different arithmetic.
fn a_token_has_the_same_bits_in_any_of_its_experts_tiles(rig: &Rig) {
    rig.each(&pairs(&[Op::Int4, Op::Fp8], &[129, 145, 260]), |device, &(op, m)| {
        let hidden = 264;
        let mut spec = routed(op, [m, hidden, 136], [1, 1]);
        spec.layers.iter_mut().for_each(|layer| layer.group_size = Some(128));
        let mut case = MoeCase::generate(&spec)?;
        let token = Vec::from_iter((0..hidden).map(|column| (column * 37 % 101) as f32 / 64.0 - 0.75));
        case.x = Tensor::new(spec.x, [m, hidden], &token.repeat(m))?;
        case.weights.fill(1.0);
        let trial = Trial::new(device, case)?;
        let y = trial.run(&trial.forced(ExpertPath::Queued, None))?;
        ensure!(y.chunks(2 * hidden).all(|row| *row == y[..2 * hidden]), "equal tokens have different bits");
        Ok(())
    });
}
