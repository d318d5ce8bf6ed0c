//! Block-scaled FP8 with x as the A operand: blocks that lack rows, and outputs that leave through shared memory.

use anyhow::{Context, Result, ensure};
use lowbit::{ActivationScaling, DType, Device};
use lowbit_formats::cases::{Case, Data, Grouping, Op, Spec};
use lowbit_formats::quantize::Granularity;
use lowbit_kernels::catalog::{PRODUCTS, Product};
use lowbit_kernels::layout::TILE_ROWS;

use crate::support::{ALIGNED, Rig, Trial, base_seed, cover, pairs, sized_for_racecheck};
use crate::variants::setting;

tests!([emulator, cuda] together: [a_last_block_may_lack_rows, staged_outputs_stay_with_their_expert]);

mod sanitize {
    use super::*;
    tests!([cuda] together: [staged_outputs_stay_with_their_expert]);
}

/// With a bias, so that the epilogue reads each row's channel.
fn spec(op: Op, shape: [usize; 3]) -> Spec {
    let mut spec = Spec::new(op, shape, Data::Exact, base_seed());
    (spec.weight_scales, spec.x_scaling) = (Granularity::Block, ActivationScaling::Block);
    (spec.x, spec.bias) = (DType::E4m3, true);
    spec
}

/// Blocks start within a block of scales, and the last one lacks each count of rows that it can. In a gated layer, an odd half of a
/// row tile ends within a group of outputs.
fn a_last_block_may_lack_rows(rig: &Rig) {
    let straddling = Vec::from_iter(PRODUCTS.iter().filter(|product| product.method.straddles_pairs()));
    let plain = [72, 136, 200, 264, 328, 504].map(|n| (Op::Fp8, n, false));
    let others =
        [(Op::Fp8, 201, true), (Op::Fp8, 504, true), (Op::Swiglu, 128, false), (Op::Swiglu, 256, false)];
    rig.each(&pairs(&straddling, &[&plain[..], &others].concat()), |device, &(product, (op, n, c))| {
        let mut spec = spec(op, [product.tokens as usize - 28, n, 1000]);
        spec.c = c;
        let trial = Trial::of(device, &spec)?;
        let mut choices = trial.choices(ALIGNED)?;
        choices.retain(|choice| choice.product() == product);
        ensure!(!choices.is_empty(), "that kernel is not offered");
        cover(&choices).into_iter().try_for_each(|choice| trial.check(ALIGNED, Some(choice)).map(drop))
    });
}

fn staged_outputs_stay_with_their_expert(rig: &Rig) {
    let swapped =
        Vec::from_iter(PRODUCTS.iter().filter(|product| product.method.swapped_row_tiles().is_some()));
    let outputs = rig.effort(&[DType::Bf16][..], &[DType::Bf16, DType::F16]);
    rig.each(&pairs(&swapped, outputs), |device, &(product, y)| check_experts(device, product, y));
}

/// Each block takes several tiles. Each expert has a whole one, and one that ends within a warp's tokens, before rows that are
/// not its own. TMA would not stop there.
fn check_experts(device: &Device, product: &Product, y: DType) -> Result<()> {
    let device = &sized_for_racecheck(device)?;
    let sm_count = device.gpu().context("the CPU has no kernels")?.facts().sm_count;
    let row_tiles = product.method.swapped_row_tiles().context("it is not swapped")?;
    let n = (row_tiles * sm_count.div_ceil(2)).next_multiple_of(4) * TILE_ROWS - 8;
    let tokens = product.tokens as i32;
    let mut spec = spec(Op::Fp8, [2 * product.tokens, n, 256].map(|size| size as usize));
    (spec.grouping, spec.y) = (Some(Grouping::Counts(2)), y);
    let mut case = Case::generate(&spec)?;
    case.routing = vec![tokens + 5, 2 * tokens - 11];
    let trial = Trial::new(device, case)?;
    let is_whole = |choice: &_| ["turns", "slices"].iter().all(|key| setting(choice, key) == 1);
    let choice =
        trial.choices(ALIGNED)?.into_iter().find(|choice| choice.product() == product && is_whole(choice));
    trial.check(ALIGNED, Some(choice.context("this kernel is not offered")?)).map(drop)
}
