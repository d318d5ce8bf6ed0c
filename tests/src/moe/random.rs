//! Random blocks against the reference.

use lowbit_formats::cases::{MoeSpec, Op};
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed, TestRunner};

use super::trial::{PATHS, Trial, divisions};
use crate::support::strategies::{placement, size};
use crate::support::{Rig, base_seed};

tests!(everywhere together: [random_blocks_match_the_reference]);

fn spec(op: Op, [m, hidden, width, experts]: [usize; 4]) -> impl Strategy<Value = MoeSpec> {
    // A router over fewer columns than these may leave every token undecided.
    let shape = [
        prop_oneof![1..=4usize, 1..=m].boxed(),
        size(hidden).prop_map(|size| size.max(9)).boxed(),
        size(width).boxed(),
    ];
    let counts = (1..=experts).prop_flat_map(|experts| [Just(experts).boxed(), (1..=experts.min(4)).boxed()]);
    (shape, counts, any::<u64>().no_shrink())
        .prop_map(move |(shape, counts, seed)| MoeSpec::varied(op, shape, counts, seed))
}

fn random_blocks_match_the_reference(rig: &Rig) {
    let (cases, most) = rig.effort((14, [40, 400, 200, 8]), (60, [300, 1100, 700, 24]));
    rig.each(Op::ALL, |device, &op| {
        let rng_seed = RngSeed::Fixed(base_seed() + op as u64);
        let config =
            Config { cases, rng_seed, failure_persistence: None, max_shrink_iters: 100, ..Config::default() };
        let way =
            proptest::option::weighted(0.7, (select(&PATHS[..]), proptest::option::of(select(divisions()))));
        let check = |(spec, way, placement)| -> anyhow::Result<()> {
            let trial = Trial::of(device, &spec)?;
            let forced = Option::map(way, |(path, division)| trial.forced(path, division));
            trial.check(forced.as_ref().unwrap_or(&trial.block), placement)
        };
        let result = TestRunner::new(config).run(&(spec(op, most), way, placement()), |drawn| {
            check(drawn).map_err(|error| TestCaseError::fail(format!("{error:#}")))
        });
        result.map_err(|error| anyhow::anyhow!("{error}"))
    });
}
