//! A layer's rows as real numbers, in every format.

use anyhow::{Context, Result, ensure};
use lowbit::launch::Lookup;
use lowbit::{DType, Device, Float, Gated, Linear, Weights, bf16, f16};
use lowbit_formats::cases::{Case, Data, Op, Spec};

use crate::support::{Rig, base_seed, own_shard, pairs};

tests!(everywhere together: [
    every_form_gives_its_definition,
    ids_of_each_type_pick_rows,
    an_id_that_is_no_row_gives_nan_or_an_error,
    layers_that_are_no_table_are_refused,
]);

mod sanitize {
    use super::*;
    tests!([cuda, cuda_sm80] together: [every_format_briefly]);
}

const SHAPE: [usize; 3] = [1, 67, 290];

fn weights(op: Op, seed: u64) -> Result<Weights> {
    let mut spec = Spec::varied(op, SHAPE, Data::Real, base_seed() + seed);
    spec.act_scale = false;
    Ok(Case::generate(&spec)?.weights.swap_remove(0))
}

fn check_whole(device: &Device, op: Op, seed: u64) -> Result<()> {
    let weights = weights(op, seed)?;
    let found = Linear::new(device, &weights)?.dequantize::<f32>(device.stream())?.to_vec()?;
    for (row, found) in found.chunks(weights.k()).enumerate() {
        let wanted = weights.dequantize_row(row);
        // Two roundings to f32. An addend may cancel most of a product, but not the product's own rounding.
        let largest = wanted.iter().fold(0f64, |largest, value| largest.max(value.abs()));
        for (column, (&found, wanted)) in found.iter().zip(wanted).enumerate() {
            let is_near = (f64::from(found) - wanted).abs() <= 2.0 * f64::from(f32::EPSILON) * largest;
            ensure!(is_near, "row {row}, column {column} is {found:e}, not {wanted:e}");
        }
    }
    Ok(())
}

fn every_form_gives_its_definition(rig: &Rig) {
    let seeds = Vec::from_iter(0..rig.effort(5, 40));
    rig.each(&pairs(Op::ALL, &seeds), |device, &(op, seed)| check_whole(device, op, seed));
}

fn every_format_briefly(rig: &Rig) {
    rig.each_in_turn(&own_shard(Op::ALL.to_vec()), |device, &op| check_whole(device, op, 0));
}

fn ids_of_each_type_pick_rows(rig: &Rig) {
    rig.each(&[Op::Q6K, Op::Int4], |device, &op| {
        let layer = Linear::new(device, &weights(op, 1)?)?;
        let all = layer.dequantize::<f32>(device.stream())?.to_vec()?;
        let ids = [66u8, 0, 0, 64, 8, 63];
        let wanted = || ids.iter().flat_map(|&id| &all[usize::from(id) * layer.k()..][..layer.k()]).copied();
        let y = layer.embed::<f32, _>(&device.upload(&ids.map(i64::from), [2, 3])?)?;
        ensure!(
            y.shape() == [2, 3, layer.k()] && y.to_vec()?.into_iter().eq(wanted()),
            "i64 ids give other rows"
        );
        let y = layer.embed::<f16, _>(&device.upload(&ids.map(u32::from), [6])?)?.to_vec()?;
        ensure!(y.into_iter().eq(wanted().map(f16::from_f32)), "u32 ids give other rows");
        let y = layer.embed::<bf16, _>(&device.upload(&ids.map(i32::from), [6])?)?.to_vec()?;
        ensure!(y.into_iter().eq(wanted().map(bf16::from_f32)), "i32 ids give other rows");
        ensure!(layer.embed::<f32, _>(&device.zeros::<i32>([0])?)?.shape() == [0, layer.k()]);
        Ok(())
    });
}

fn an_id_that_is_no_row_gives_nan_or_an_error(rig: &Rig) {
    rig.each(&[-1, 67, 1 << 32, i64::MIN], |device, &bad| {
        let layer = Linear::new(device, &weights(Op::Int8, 2)?)?;
        let (ids, y) = (device.upload(&[3, bad, 5], [3])?, device.zeros::<bf16>([3, layer.k()])?);
        let error = layer.embed::<f32, _>(&ids).err().context("it was not refused")?.to_string();
        ensure!(error.contains(&format!("token 1 has the id {bad}, but the table has 67 rows")), "{error}");
        let lookup = Lookup::new(3, y.operand(), device.stream().raw()).ids(ids.address(), DType::I64);
        // SAFETY: the tensors have these shapes, and outlive the work, which `to_vec` waits for.
        unsafe { layer.launch_lookup(&lookup) }?;
        let are_right = |(at, value): (usize, bf16)| Float::to_f32(value).is_nan() == (at / layer.k() == 1);
        ensure!(y.to_vec()?.into_iter().enumerate().all(are_right), "NaN is not in the second row alone");
        Ok(())
    });
}

fn layers_that_are_no_table_are_refused(rig: &Rig) {
    rig.each(&["gated", "act_scale"], |device, &cause| {
        let mut spec = Spec::new(Op::Int4, SHAPE, Data::Real, 3);
        spec.act_scale = cause == "act_scale";
        let weights = &Case::generate(&spec)?.weights[0];
        let layer = match cause {
            "gated" => Linear::gated(device, Gated { up: weights, gate: weights })?,
            _ => Linear::new(device, weights)?,
        };
        let error = layer.dequantize::<f32>(device.stream()).err().context("it was not refused")?.to_string();
        ensure!(error.contains(cause), "{error}");
        Ok(())
    });
}
