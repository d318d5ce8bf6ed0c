//! Sizes and strides.

use anyhow::{Context, ensure};
use lowbit::{ActivationScaling, bf16};
use lowbit_formats::cases::{Data, Grouping, Op, Spec};
use lowbit_formats::op::Matrix;
use lowbit_formats::quantize::Granularity;

use crate::support::{ALIGNED, Memory, Rig, Trial, is_fp8, is_weight_only, pairs};

tests!(everywhere together: [
    k_or_n_is_no_multiple_of_128,
    more_groups_than_the_group_size,
    row_times_stride_passes_2_to_the_31,
    no_tokens_write_nothing,
]);

fn k_or_n_is_no_multiple_of_128(rig: &Rig) {
    let small = [[2, 192, 576], [20, 576, 192], [1, 40, 7392], [3, 7392, 48]];
    let shapes = rig.effort(small, [[2, 192, 576], [150, 576, 192], [5, 576, 7392], [70, 7392, 576]]);
    rig.each(&pairs(Op::ALL, &shapes), |device, &(op, shape)| {
        let mut spec = Spec::new(op, shape, Data::Exact, 1);
        if op == Op::Fp8 {
            (spec.weight_scales, spec.x_scaling) = (Granularity::Block, ActivationScaling::Block);
        }
        Trial::of(device, &spec)?.check_ways(ALIGNED)
    });
}

fn more_groups_than_the_group_size(rig: &Rig) {
    let ops: Vec<Op> = Op::ALL.iter().copied().filter(|&op| is_weight_only(op) || op == Op::Fp8).collect();
    let forms = [(128, 16384 + 272, false), (32, 1024 + 80, true), (64, 4096 + 80, true)];
    let m = rig.effort(2, 70);
    rig.each(&pairs(&ops, &forms), |device, &(op, (group_size, k, act_order))| {
        let mut spec = Spec::new(op, [m, 24, k], Data::Exact, 2);
        (spec.group_size, spec.zero_points, spec.act_order) = (Some(group_size), true, act_order);
        (spec.weight_scales, spec.x_scaling) = (Granularity::Block, ActivationScaling::Block);
        Trial::of(device, &spec)?.check_ways(ALIGNED)
    });
}

/// The last rows of x, c and y lie past 2^31 elements, and so past 2^32 bytes. Only the rows are touched.
fn row_times_stride_passes_2_to_the_31(rig: &Rig) {
    let [n, k] = [72, 272];
    rig.each_in_turn(&pairs(Op::ALL, &[(5, 0), (40, 0), (9, 1)]), |device, &(op, (m, skew))| {
        let mut spec = Spec::new(op, [m, n, k], Data::Exact, 3);
        spec.c = !spec.gated;
        let trial = Trial::of(device, &spec)?;
        let stride = (1usize << 31).div_ceil(m - 1).next_multiple_of(64) + skew;
        let spread = |bytes: &[u8]| {
            let row_bytes = bytes.len() / m;
            let mut memory = Memory::new(device, 2 * (m - 1) * stride + row_bytes)?;
            bytes
                .chunks(row_bytes)
                .enumerate()
                .try_for_each(|(row, bytes)| memory.write(2 * row * stride, bytes))?;
            anyhow::Ok(memory)
        };
        let (x, y) = (spread(trial.case.x.as_bytes())?, spread(&vec![0xff; 2 * m * n])?);
        let c = trial.case.c.as_ref().map(|c| spread(c.as_bytes())).transpose()?;

        let staged = trial.stage(ALIGNED)?;
        let mut launch = staged.launch(device.stream().raw());
        (launch.x, launch.y) = (x.operand(spec.x, stride), y.operand(spec.y, stride));
        launch.c = c.as_ref().map(|c| c.operand(spec.y, stride));
        // SAFETY: each matrix has its rows, and the stream is waited for.
        unsafe { trial.layer.launch(&launch) }?;
        device.stream().synchronize()?;
        let rows = (0..m).map(|row| y.read(2 * row * stride, 2 * n)).collect::<Result<Vec<_>, _>>()?;
        trial.expected.check_matrix(Matrix::from_bytes(spec.y, &rows.concat(), [m, n], n)?)?;
        Ok(())
    });
}

fn no_tokens_write_nothing(rig: &Rig) {
    let groupings = [None, Some(Grouping::PrefixSums(3)), Some(Grouping::Counts(3))];
    let mut items = pairs(Op::ALL, &groupings);
    items.retain(|&(op, grouping)| is_fp8(op) || grouping.is_none());
    rig.each(&items, |device, &(op, grouping)| {
        let mut spec = Spec::new(op, [4, 72, 144], Data::Exact, 4);
        (spec.bias, spec.grouping) = (true, grouping);
        let trial = Trial::of(device, &spec)?;
        let staged = trial.stage(ALIGNED)?;
        let (before, mut launch) = (staged.output()?, staged.launch(device.stream().raw()));
        launch.m = 0;
        // SAFETY: the operands have more rows than the launch needs.
        unsafe { trial.layer.launch(&launch) }?;
        ensure!(staged.output()? == before, "y was written");
        if grouping.is_none() {
            let y = trial.layer.forward(&device.zeros::<bf16>([0, 144])?).context("the safe API")?;
            ensure!(y.shape() == [0, 72] && y.to_vec()?.is_empty(), "y has the shape {:?}", y.shape());
        }
        Ok(())
    });
}
