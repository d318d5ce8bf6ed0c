//! The tiled path, on which cards without wgmma give a sort's tiles to the products of layers.

use anyhow::{Result, ensure};
use lowbit::Device;
use lowbit::backend::ExpertPath;
use lowbit_formats::cases::{MoeFamily, MoeSpec, Op, Traffic};

use super::trial::{Trial, routed};
use crate::support::{ALIGNED, Rig, own_shard, pairs};

tests!([emulator_sm80, cuda_sm80] together: [many_tokens_take_it, a_few_long_tiles_are_balanced]);

mod sanitize {
    use super::each_format_briefly;

    tests!([cuda_sm80] together: [each_format_briefly]);
}

/// Skewed, so that one expert has several tiles and another a short one. It returns how the block ran.
fn check(device: &Device, mut spec: MoeSpec, family: MoeFamily) -> Result<String> {
    (spec.family, spec.traffic, spec.norm) = (family, Traffic::Skewed, family == MoeFamily::Qwen2);
    let trial = Trial::of(device, &spec)?;
    trial.check(&trial.block, ALIGNED)?;
    Ok(trial.block.describe(spec.shape[0], spec.top_k)?)
}

fn many_tokens_take_it(rig: &Rig) {
    let (times, [hidden, width]) = rig.effort((1, [200, 72]), (5, [1100, 520]));
    let calls = [(40, MoeFamily::Qwen2), (190, MoeFamily::DeepSeekV3)];
    rig.each(&pairs(Op::ALL, &calls), |device, &(op, (m, family))| {
        let described = check(device, routed(op, [times * m, hidden, width], [4, 2]), family)?;
        ensure!(described.starts_with("tiled"), "it runs as {described}");
        Ok(())
    });
}

fn check_balanced(device: &Device, op: Op) -> Result<()> {
    let mut spec = routed(op, [5, 40, 8712], [2, 2]);
    spec.layers.iter_mut().for_each(|layer| layer.bias = true);
    let trial = Trial::of(device, &spec)?;
    let block = trial.forced(ExpertPath::Tiled, None);
    let described = block.describe(5, 2)?;
    ensure!(described.contains("balanced"), "it runs as {described}");
    trial.check(&block, ALIGNED)
}

/// A bias must count once.
fn a_few_long_tiles_are_balanced(rig: &Rig) {
    rig.each(&[Op::Int4, Op::Fp8, Op::Mxfp4, Op::W8a8], |device, &op| check_balanced(device, op));
}

fn each_format_briefly(rig: &Rig) {
    rig.each_in_turn(&own_shard(Op::ALL.to_vec()), |device, &op| {
        check(device, routed(op, [70, 200, 72], [4, 2]), MoeFamily::Qwen2)?;
        check_balanced(device, op)
    });
}
