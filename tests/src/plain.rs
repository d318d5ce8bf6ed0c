//! 16-bit weights, and their f32 output.

use anyhow::ensure;
use lowbit::{DType, Linear, PlainWeights, bf16, f16};
use lowbit_formats::cases::{Data, Op, Spec};

use crate::support::{ALIGNED, MISALIGNED, Rig, Trial, cover, pairs, read_back};

tests!(everywhere together: [
    either_type_serves_either_x,
    bf16_rows_beyond_f16s_range_serve_f16_x,
    f32_outputs_under_every_split,
    a_head_of_262144_rows,
]);

const N: usize = 64;
const K: usize = 136;
const HALVES: &[DType] = &[DType::F16, DType::Bf16];

fn either_type_serves_either_x(rig: &Rig) {
    rig.each(&pairs(HALVES, &pairs(HALVES, &[8, K])), |device, &(stored, call)| {
        let values =
            (0..N * K).map(|at| (at as f32).sin() * 2f32.powi((at % 13) as i32 - (at / K % 9) as i32));
        let weights = match stored {
            DType::F16 => PlainWeights::new([N, K], Vec::from_iter(values.map(f16::from_f32)))?,
            _ => PlainWeights::new([N, K], Vec::from_iter(values.map(bf16::from_f32)))?,
        };
        read_back(device, weights, call)
    });
}

fn bf16_rows_beyond_f16s_range_serve_f16_x(rig: &Rig) {
    rig.each(&[1, 70], |device, &m| {
        let sizes = [1e30, 1e-30, 3e5, 1e-7].map(|size| bf16::from_f32(size).to_f32());
        let values = sizes.iter().flat_map(|size| [2.0, -0.5, 4.0].map(|share| bf16::from_f32(share * size)));
        let layer = Linear::new(device, &PlainWeights::new([4, 3], Vec::from_iter(values))?.into())?;
        let y = layer.forward_as::<f32>(&device.upload(&vec![f16::ONE; 3 * m], [m, 3])?)?.to_vec()?;
        ensure!(y.chunks(4).all(|row| row == sizes.map(|size| 5.5 * size)), "y starts with {:?}", &y[..4]);
        Ok(())
    });
}

/// A divided K leaves each warpgroup only some chunks to store.
fn f32_outputs_under_every_split(rig: &Rig) {
    let forms = pairs(&[false, true], &[ALIGNED, MISALIGNED]);
    rig.each(&pairs(&[5, 60, 150], &forms), |device, &(m, (gated, placement))| {
        let mut spec = Spec::new(Op::Plain, [m, 75, 520], Data::Exact, 3);
        (spec.y, spec.bias, spec.gated, spec.c) = (DType::F32, true, gated, !gated);
        let trial = Trial::of(device, &spec)?;
        let ways = cover(&trial.choices(placement)?).into_iter().map(Some).chain([None]);
        ways.into_iter().try_for_each(|way| trial.check(placement, way).map(drop))
    });
}

fn a_head_of_262144_rows(rig: &Rig) {
    rig.each(&rig.effort(vec![[1, 8]], vec![[1, 512], [70, 128]]), |device, &[m, k]| {
        let mut spec = Spec::new(Op::Plain, [m, 262_144, k], Data::Exact, 4);
        spec.y = DType::F32;
        Trial::of(device, &spec)?.check(ALIGNED, None).map(drop)
    });
}
