//! e4m3 weights with 16-bit x: the kernels give each weight rounded once.

use lowbit::{DType, E4m3};
use lowbit_formats::{Fp8A16Weights, Fp8Scales, Fp8Weights};

use crate::support::{Rig, pairs, read_back};

tests!(everywhere together: [every_code_under_each_kind_of_scale]);

const N: usize = 256;
const K: usize = 136;

fn every_code_under_each_kind_of_scale(rig: &Rig) {
    let calls = pairs(&[DType::F16, DType::Bf16], &[4, 16, K]);
    rig.each(&pairs(&["channel", "powers of two", "any"], &calls), |device, &(kind, call)| {
        let value =
            |at: usize| Some(E4m3::from_bits((at / K + at % K * 3) as u8)).filter(|value| !value.is_nan());
        let values = Vec::from_iter((0..N * K).map(|at| value(at).unwrap_or(E4m3::ZERO)));
        let scales = match kind {
            "channel" => Fp8Scales::Channel((0..N).map(|row| 0.37 + row as f32 / 7.0).collect()),
            "powers of two" => Fp8Scales::Block((0..2 * N).map(|at| 2f32.powi(at as i32 % 9 - 4)).collect()),
            _ => Fp8Scales::Block((0..2 * N).map(|at| 0.37 + at as f32 % 19.0 / 7.0).collect()),
        };
        read_back(device, Fp8A16Weights::new(Fp8Weights::new([N, K], values, scales)?), call)
    });
}
