//! Grouped experts: empty, lopsided, many, and badly routed.

use anyhow::{Context, Result, bail, ensure};
use lowbit::harness::Failure;
use lowbit::launch::Routing;
use lowbit::{ActivationScaling, DType, Error};
use lowbit_formats::cases::{Case, Data, Grouping, Op, Spec};
use lowbit_formats::quantize::Granularity;

use crate::support::{ALIGNED, Rig, Trial, edit_x, pairs};

tests!(everywhere together: [
    empty_and_lopsided_experts,
    more_experts_than_tokens,
    nan_in_padding_rows_reaches_no_token,
    a_bad_table_stays_in_bounds_and_is_reported,
]);

mod graphs {
    use super::*;
    tests!([emulator, emulator_sm80, cuda, cuda_sm80] together: [one_graph_serves_any_routing]);
}

const OPS: &[Op] = &[Op::Fp8, Op::Swiglu, Op::Sparse];
/// The rows of x with prefix sums, and of each expert with counts.
const ROWS: usize = 70;

#[derive(Clone, Copy, Debug)]
enum Table {
    Sums([i32; 5]),
    Counts([i32; 4]),
}

fn routed(op: Op, table: Table) -> Result<Case> {
    let mut spec = Spec::new(op, [ROWS, 72, 272], Data::Exact, 12);
    let (grouping, table) = match &table {
        Table::Sums(sums) => (Grouping::PrefixSums(4), &sums[..]),
        Table::Counts(counts) => (Grouping::Counts(4), &counts[..]),
    };
    (spec.x, spec.bias, spec.grouping) = (DType::E4m3, true, Some(grouping));
    if op == Op::Fp8 {
        (spec.weight_scales, spec.x_scaling) = (Granularity::Block, ActivationScaling::Block);
    }
    let mut case = Case::generate(&spec)?;
    case.routing = table.to_vec();
    Ok(case)
}

/// The harness fails a case if a row that belongs to no expert is written.
fn empty_and_lopsided_experts(rig: &Rig) {
    let tables = [
        Table::Sums([0, 70, 70, 70, 70]),
        Table::Sums([0, 0, 0, 0, 70]),
        Table::Sums([0, 1, 1, 67, 70]),
        Table::Sums([5, 8, 41, 41, 60]),
        Table::Sums([0; 5]),
        Table::Counts([0, 70, 0, 1]),
        Table::Counts([7, 0, 33, 64]),
        Table::Counts([0; 4]),
    ];
    rig.each(&pairs(OPS, &tables), |device, &(op, table)| {
        Trial::new(device, routed(op, table)?)?.check_ways(ALIGNED)
    });
}

fn more_experts_than_tokens(rig: &Rig) {
    let groupings =
        [(9, Grouping::PrefixSums(rig.effort(70, 1024))), (2, Grouping::Counts(rig.effort(35, 256)))];
    rig.each(&pairs(OPS, &groupings), |device, &(op, (m, grouping))| {
        let mut spec = Spec::new(op, [m, 24, 144], Data::Exact, 13);
        (spec.bias, spec.grouping) = (true, Some(grouping));
        Trial::of(device, &spec)?.check_ways(ALIGNED)
    });
}

fn nan_in_padding_rows_reaches_no_token(rig: &Rig) {
    let counts = [7, 0, 33, 69];
    rig.each(OPS, |device, &op| {
        let mut case = routed(op, Table::Counts(counts))?;
        let is_padding = |token: usize| token % ROWS >= counts[token / ROWS] as usize;
        edit_x(&mut case, |token, row| {
            row.iter_mut().filter(|_| is_padding(token)).for_each(|x| *x = f32::NAN)
        })?;
        let scales =
            case.x_scales.chunks_mut(case.spec.shape[2].div_ceil(if op == Op::Fp8 { 128 } else { 272 }));
        scales
            .enumerate()
            .filter(|&(token, _)| is_padding(token))
            .for_each(|(_, scales)| scales.fill(f32::NAN));
        Trial::new(device, case)?.check_ways(ALIGNED)
    });
}

fn a_bad_table_stays_in_bounds_and_is_reported(rig: &Rig) {
    let tables = [
        Table::Sums([0, 40, 10, 50, 70]),
        Table::Sums([0, 10, 20, 30, 71]),
        Table::Sums([-1, 10, 20, 30, 70]),
        Table::Sums([0, i32::MAX, i32::MIN, i32::MAX, 70]),
        Table::Sums([70, 70, 70, 70, 0]),
        Table::Counts([1, 0, 0, 71]),
        Table::Counts([0, -1, 0, 0]),
        Table::Counts([i32::MIN, 0, 0, i32::MAX]),
    ];
    rig.each(&pairs(OPS, &tables), |device, &(op, table)| {
        let sound = match table {
            Table::Sums(_) => Table::Sums([0, 3, 3, 30, 70]),
            Table::Counts(_) => Table::Counts([3, 0, 0, 9]),
        };
        let mut trial = Trial::new(device, routed(op, sound)?)?;
        let sound = std::mem::replace(&mut trial.case, routed(op, table)?);
        for way in trial.ways(ALIGNED)? {
            // The harness checks every guard and input before it reads the table, which it then refuses.
            match trial.launch(ALIGNED, way)?.output() {
                Err(Failure::Error(Error::Format(_))) => {}
                other => bail!("{way:?}: {:?}", other.map(drop)),
            }
            ensure!(trial.layer.take_routing_fault()?, "{way:?} reported no fault");
        }
        trial.case = sound;
        trial.check(ALIGNED, None).map(drop).context("after a bad table")
    });
}

fn one_graph_serves_any_routing(rig: &Rig) {
    let tables = [Table::Sums([0, 0, 0, 69, 70]), Table::Sums([0, 17, 35, 52, 70])];
    rig.each(OPS, |device, &op| {
        let [first, second] = tables.map(|table| Trial::new(device, routed(op, table)?));
        let (first, second) = (first?, second?);
        let (staged, mut table) = (first.stage(ALIGNED)?, device.zeros::<i32>([5])?);
        first.layer.prepare(ROWS)?;
        let mut graph = device.stream().capture(|stream| {
            let mut launch = staged.launch(stream);
            launch.routing = Some(Routing::PrefixSums(table.address()));
            // SAFETY: the layer and its operands outlive the graph.
            unsafe { first.layer.launch(&launch) }
        })?;
        for trial in [&first, &second, &first] {
            table.write(&trial.case.routing)?;
            // SAFETY: as above, and the check waits for the stream.
            unsafe { graph.replay() }?;
            staged.check(&trial.expected).with_context(|| format!("{:?}", trial.case.routing))?;
        }
        Ok(())
    });
}
