//! Q4_K, Q5_K and Q6_K: the kernels give each weight rounded once.

use anyhow::Result;
use lowbit::{DType, f16};
use lowbit_formats::{K_SPAN, KQuantWeights, KScales};

use crate::support::{Rig, pairs, read_back};

tests!(everywhere together: [every_code_and_multiple, every_kind_of_unit]);

const N: usize = 64;
/// The last span is short.
const K: usize = 4 * K_SPAN + 24;
const BITS: &[u32] = &[4, 5, 6];
const HALVES: &[DType] = &[DType::F16, DType::Bf16];
/// For the decode product, a narrow tile and a wide one.
const TOKENS: &[usize] = &[8, 16, K];

/// Each column has every code, and the multiples run through all their values. `units` gives a span's d and m.
fn weights(bits: u32, [n, k]: [usize; 2], units: impl Fn(usize, usize) -> [f32; 2]) -> Result<KQuantWeights> {
    let codes = Vec::from_iter((0..n * k).map(|at| ((at / k + at % k * 7) % (1 << bits)) as u8));
    let across = k.div_ceil(K_SPAN);
    let span = |at: usize| {
        let multiples = [0, 1, 2, 3].map(|place| (at * (2 * place + 5) + 41 * place) as i8);
        let [d, m] = units(at / across, at % across).map(f16::from_f32);
        match bits {
            6 => KScales::new(d, f16::ZERO, multiples),
            _ => KScales::new(d, m, multiples.map(|multiple| multiple & 63)),
        }
    };
    Ok(KQuantWeights::new(bits, [n, k], &codes, (0..n * across).map(span).collect())?)
}

fn every_code_and_multiple(rig: &Rig) {
    rig.each(&pairs(BITS, &pairs(HALVES, TOKENS)), |device, &(bits, call)| {
        let units =
            |row: usize, span: usize| [1.0 + (row * 5 + span) as f32 / 1024.0, 9.0 + row as f32 / 128.0];
        read_back(device, weights(bits, [N, K], |row, span| units(row, span).map(|unit| unit / 512.0))?, call)
    });
}

/// Negative, zero, subnormal and the greatest. f16 could not hold those weights as y.
fn every_kind_of_unit(rig: &Rig) {
    const UNITS: [f32; 8] = [0.0, -0.37, 6e-8, -3e-6, 6.1e-5, 7.99, 65504.0, -65504.0];
    rig.each(&pairs(BITS, TOKENS), |device, &(bits, m)| {
        // A row with a d of 8 or more loses any that is 2^16 times smaller, as the manual says.
        let unit = |row: usize, at: usize| if row % 4 == 3 { UNITS[5 + at % 3] } else { UNITS[at % 6] };
        let units = |row: usize, span: usize| [unit(row, row / 4 + span), unit(row, row / 8 + 2 * span)];
        read_back(device, weights(bits, [N, K], units)?, (DType::Bf16, m))
    });
}
