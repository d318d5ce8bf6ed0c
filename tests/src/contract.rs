//! Each operation's whole contract, over random shapes and at every boundary.

use std::collections::BTreeSet;

use anyhow::Result;
use lowbit::harness::Placement;
use lowbit::{Activation, ActivationScaling, DType, Device};
use lowbit_formats::cases::{Data, Op, Spec};
use lowbit_formats::op::Matrix;
use lowbit_formats::quantize::Granularity;
use lowbit_kernels::catalog::PRODUCTS;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, RngSeed, TestRunner};

use crate::support::strategies::{placement, size};
use crate::support::{
    ALIGNED, MISALIGNED, Memory, Rig, Trial, base_seed, is_fp8, is_weight_only, pairs, takes_ready_x,
};

tests!(everywhere together: [
    random_cases_match_the_reference,
    every_token_tile_boundary,
    every_change_of_plan,
    every_row_and_column_boundary,
    c_may_be_y_itself,
]);

/// What [`Spec::varied`] draws, at times with a norm, and at times a mixture that no model has but every layer accepts.
fn spec(op: Op, [m, n, k]: [usize; 3]) -> impl Strategy<Value = Spec> {
    use Activation::*;
    let shape = [prop_oneof![1..=8usize, 1..=40usize, size(m)].boxed(), size(n).boxed(), size(k).boxed()];
    let data = select(&[Data::Exact, Data::Exact, Data::Real][..]);
    let activation = select(&[Identity, Relu, Gelu, Silu, ReluSquared][..]);
    let group_size = select(&[8, 16, 48, 96, 256, 384][..]);
    (shape, data, any::<u64>().no_shrink(), 0..12, activation, group_size).prop_map(
        move |(shape, data, seed, oddity, activation, group_size)| {
            let mut spec = Spec::varied(op, shape, data, seed);
            let dense_fp8 = is_fp8(op) && op != Op::Sparse;
            match oddity {
                1 => spec.activation = activation,
                2 => (spec.c, spec.alpha, spec.out_scale) = (!spec.gated, true, true),
                3 | 4 if is_weight_only(op) => spec.group_size = Some(group_size),
                3 if dense_fp8 => {
                    (spec.weight_scales, spec.x_scaling) = (Granularity::Block, ActivationScaling::Token)
                }
                4 if dense_fp8 => {
                    (spec.weight_scales, spec.x_scaling) = (Granularity::Channel, ActivationScaling::Block)
                }
                4 if op == Op::Sparse => spec.y = DType::E4m3,
                5 if takes_ready_x(op) => {
                    spec.y = if spec.x == DType::F16 { DType::Bf16 } else { DType::F16 }
                }
                6..=8 => spec = spec.normed(),
                _ => {}
            }
            spec
        },
    )
}

fn random_cases_match_the_reference(rig: &Rig) {
    let (cases, most) = rig.effort((25, [140, 200, 640]), (40, [600, 700, 2200]));
    rig.each(&pairs(Op::ALL, &[0, 1, 2]), |device, &(op, shard)| {
        let config = Config {
            cases,
            rng_seed: RngSeed::Fixed(base_seed() * 1000 + shard * 10 + op as u64),
            failure_persistence: None,
            max_shrink_iters: 24,
            ..Config::default()
        };
        let strategy = (spec(op, most), placement(), any::<Index>(), any::<bool>());
        let outcome = TestRunner::new(config).run(&strategy, |(spec, placement, way, dependent)| {
            check_two_ways(device, &spec, placement, way, dependent)
                .map_err(|error| TestCaseError::fail(format!("{error:#}")))
        });
        outcome.map_err(|error| anyhow::anyhow!("{error}"))
    });
}

/// The planner's way, and any other.
fn check_two_ways(
    device: &Device,
    spec: &Spec,
    placement: Placement,
    way: Index,
    dependent: bool,
) -> Result<()> {
    let mut trial = Trial::of(device, spec)?;
    trial.layer = trial.layer.dependent_launch(dependent);
    trial.check(placement, None)?;
    let choices = trial.choices(placement)?;
    if !choices.is_empty() {
        trial.check(placement, Some(*way.get(&choices)))?;
    }
    Ok(())
}

/// Exact, with options that differ from one shape to the next.
fn exact(op: Op, shape @ [m, n, k]: [usize; 3]) -> Spec {
    let mut spec = Spec::varied(op, shape, Data::Exact, base_seed() + (m + 3 * n + 7 * k) as u64);
    spec.grouping = None;
    spec
}

fn every_token_tile_boundary(rig: &Rig) {
    let tiles = PRODUCTS.iter().map(|product| product.tokens as usize);
    let tokens: BTreeSet<usize> = tiles.flat_map(|tile| [tile - 1, tile, tile + 1]).chain([1, 513]).collect();
    let [n, k] = rig.effort([40, 144], [328, 1168]);
    rig.each(&pairs(Op::ALL, &Vec::from_iter(tokens)), |device, &(op, m)| {
        Trial::of(device, &exact(op, [m, n, k]))?.check(ALIGNED, None).map(drop)
    });
}

/// Both sides of each M at which the planner changes its mind, wherever the cost model puts it.
fn every_change_of_plan(rig: &Rig) {
    let [most, n, k] = rig.effort([270, 72, 272], [1100, 1096, 2064]);
    rig.each(Op::ALL, |device, &op| {
        let spec = |m| Spec::new(op, [m, n, k], Data::Exact, base_seed());
        let layer = Trial::of(device, &spec(1))?.layer;
        let plan = |m| Ok(layer.describe(m)?.split(':').next().map(str::to_owned));
        let plans = (1..=most).map(plan).collect::<Result<Vec<_>>>()?;
        let changes = (1..most).filter(|&m| plans[m - 1] != plans[m]);
        let tokens: BTreeSet<usize> = changes.flat_map(|m| [m, m + 1]).chain([1, most]).collect();
        tokens.into_iter().try_for_each(|m| Trial::of(device, &spec(m))?.check(ALIGNED, None).map(drop))
    });
}

fn every_row_and_column_boundary(rig: &Rig) {
    let sizes = [1, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 129, 255, 256, 257];
    let shapes = sizes.into_iter().zip(sizes.into_iter().rev()).zip([3, 35].into_iter().cycle());
    let shapes: Vec<[usize; 3]> = shapes.map(|((n, k), m)| [m, n, k]).collect();
    rig.each(&pairs(Op::ALL, &shapes), |device, &(op, shape)| {
        Trial::of(device, &exact(op, shape))?.check(ALIGNED, None).map(drop)
    });
}

fn c_may_be_y_itself(rig: &Rig) {
    let ops: Vec<Op> = Op::ALL.iter().copied().filter(|&op| op != Op::Swiglu).collect();
    rig.each(&pairs(&ops, &[(3, MISALIGNED), (70, ALIGNED)]), |device, &(op, (m, placement))| {
        let mut spec = Spec::new(op, [m, 136, 528], Data::Exact, 5);
        spec.c = true;
        let trial = Trial::of(device, &spec)?;
        let (staged, c) = (trial.stage(placement)?, trial.case.c.as_ref().expect("asked for").as_bytes());
        for way in trial.ways(placement)? {
            let y = Memory::holding(device, c)?;
            let mut launch = staged.launch(device.stream().raw());
            launch.y = y.operand(spec.y, 136);
            launch.c = Some(launch.y);
            // SAFETY: y has the output's shape, and the stream is waited for.
            unsafe { trial.layer(way).launch(&launch) }?;
            device.stream().synchronize()?;
            trial.expected.check_matrix(Matrix::from_bytes(spec.y, &y.read(0, c.len())?, [m, 136], 136)?)?;
        }
        Ok(())
    });
}
