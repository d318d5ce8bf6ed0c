//! MXFP4 and NVFP4: the kernels give each weight exactly, under any scale.

use anyhow::Result;
use lowbit::{DType, E4m3};
use lowbit_formats::{Codes, Fp4Scales, Fp4Weights, MXFP4_BLOCK, NVFP4_BLOCK};

use crate::support::{Rig, pairs, read_back};

tests!(everywhere together: [every_e8m0_scale, every_e4m3_scale, a_block_of_zeros_may_have_any_scale]);

const N: usize = 64;
/// The last block of 32 is short, and has no other to share its record.
const K: usize = 144;
const HALVES: &[DType] = &[DType::F16, DType::Bf16];
/// For the decode product, a narrow tile and a wide one.
const TOKENS: &[usize] = &[8, 16, K];

/// Each row has every code in each 16 columns, and each column has every code.
fn codes(is_zero: impl Fn(usize) -> bool) -> Result<Codes> {
    let code = |at: usize| if is_zero(at % K) { at % 2 * 8 } else { (at / K + at % K * 7) % 16 } as u8;
    Ok(Codes::from_unsigned(4, [N, K], &Vec::from_iter((0..N * K).map(code)))?)
}

/// One for each block of each row.
fn table<T>(block: usize, value: impl Fn(usize, usize) -> T) -> Vec<T> {
    let across = K.div_ceil(block);
    Vec::from_iter((0..N * across).map(|at| value(at / across, at % across)))
}

/// Within a row they span all that the manual promises for x's type.
fn every_e8m0_scale(rig: &Rig) {
    rig.each(&pairs(HALVES, TOKENS), |device, &(dtype, m)| {
        let byte = |row: usize, block: usize| {
            let (top, span) = if dtype == DType::F16 { (140 - row / 4, 24) } else { (252 - 4 * row, 126) };
            top.saturating_sub([0, 1, row % span, span, span / 2][(row + block) % 5]) as u8
        };
        read_back(
            device,
            Fp4Weights::new(codes(|_| false)?, Fp4Scales::Mx(table(MXFP4_BLOCK, byte)))?,
            (dtype, m),
        )
    });
}

/// Those that are negative, zero or subnormal too.
fn every_e4m3_scale(rig: &Rig) {
    rig.each(&pairs(HALVES, TOKENS), |device, &(dtype, m)| {
        let scale = |row: usize, block: usize| {
            let scale = E4m3::from_bits((29 * (9 * row + block)) as u8);
            if scale.is_nan() || row == 5 { E4m3::ZERO } else { scale }
        };
        let reach = if dtype == DType::F16 { 0.125 } else { 3.5 };
        let channels = Vec::from_iter((0..N).map(|row| -(2f32.powi(((row as f32 - 32.0) * reach) as i32))));
        let scales = Fp4Scales::Nv { blocks: table(NVFP4_BLOCK, scale), channels };
        read_back(device, Fp4Weights::new(codes(|_| false)?, scales)?, (dtype, m))
    });
}

fn a_block_of_zeros_may_have_any_scale(rig: &Rig) {
    rig.each(&pairs(HALVES, TOKENS), |device, &call| {
        let scales = Fp4Scales::Mx(table(MXFP4_BLOCK, |_, block| if block == 1 { 254 } else { 115 }));
        read_back(device, Fp4Weights::new(codes(|column| column / MXFP4_BLOCK == 1)?, scales)?, call)
    });
}
