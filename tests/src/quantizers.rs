//! The activation quantisers, bit for bit against their definitions on the CPU.

use anyhow::{Result, ensure};
use lowbit::launch::{self, Operand, Quantize};
use lowbit::{ActivationScaling, DType, Device, E4m3, bf16, f16};
use lowbit_formats::cases::{Case, Data, Op, Spec, Tensor};
use lowbit_formats::quantize::activations::{to_fp8, to_int8};

use crate::support::{ALIGNED, Memory, Rig, Trial, base_seed, edit_x, pairs, takes_ready_x};

tests!(everywhere together: [random_tokens, every_finite_value, a_product_quantises_as_the_quantiser_does]);

mod e4m3 {
    use super::*;
    tests!(everywhere together: [every_value_converts_at_a_scale_of_one, quotients_round_as_a_division_does]);
}

const POISON: u8 = 0xa5;
const HALVES: &[DType] = &[DType::F16, DType::Bf16];

/// `None` is int8.
fn quantizers() -> [Option<ActivationScaling>; 5] {
    use ActivationScaling::{Block, Static, Tensor, Token};
    [Some(Token), Some(Block), Some(Tensor), Some(Static(0.0037)), None]
}

/// Rows that start `skew` elements into a buffer of poison, and are as many apart.
fn spaced(bytes: &[u8], row_bytes: usize, skew_bytes: usize) -> Vec<u8> {
    let gap = vec![POISON; skew_bytes];
    let rows = bytes.chunks(row_bytes).flat_map(|row| [&gap[..], row]);
    rows.chain([&[POISON; 64][..]]).flatten().copied().collect()
}

fn check(device: &Device, x: &Tensor, scaling: Option<ActivationScaling>, skew: usize) -> Result<()> {
    let [m, k] = x.as_matrix().shape();
    let (dtype, codes, scales): (_, Vec<u8>, _) = match scaling {
        Some(scaling) => {
            let (codes, scales) = to_fp8(x.as_matrix(), scaling)?;
            (DType::E4m3, bytemuck::cast_vec(codes), scales)
        }
        None => {
            let (codes, scales) = to_int8(x.as_matrix());
            (DType::I8, bytemuck::cast_vec(codes), scales)
        }
    };
    let wanted = [spaced(&codes, k, skew), spaced(bytemuck::cast_slice(&scales), 4 * scales.len(), 4)];
    let [codes, scales] = [0, 1].map(|part| Memory::holding(device, &vec![POISON; wanted[part].len()]));
    let (input, codes, scales) =
        (Memory::holding(device, &spaced(x.as_bytes(), 2 * k, 2 * skew))?, codes?, scales?);
    let skewed = |memory: &Memory, dtype: DType| Operand {
        address: memory.address() + (skew * dtype.size()) as u64,
        dtype,
        stride: k + skew,
    };
    let (from, to) = (skewed(&input, x.as_matrix().dtype()), skewed(&codes, dtype));
    let scaling = scaling.unwrap_or(ActivationScaling::Token);
    let launch = Quantize::new([m, k], from, to, scales.address() + 4, scaling, device.stream().raw());
    // SAFETY: each buffer has the size of what belongs in it, and the stream is waited for.
    unsafe { launch::quantize(device, &launch) }?;
    device.stream().synchronize()?;

    for (name, memory, wanted) in [("scales", &scales, &wanted[1]), ("codes", &codes, &wanted[0])] {
        let found = memory.read(0, wanted.len())?;
        // The sign of a NaN means nothing.
        let both_nan =
            |at: usize| name == "codes" && dtype == DType::E4m3 && found[at] & wanted[at] & 0x7f == 0x7f;
        if let Some(at) = (0..wanted.len()).find(|&at| found[at] != wanted[at] && !both_nan(at)) {
            anyhow::bail!("byte {at} of the {name} is {:#04x}, but should be {:#04x}", found[at], wanted[at]);
        }
    }
    Ok(())
}

fn random_tokens(rig: &Rig) {
    let many = rig.effort(37, 1200);
    let shapes = [
        ([1, 1], 0),
        ([3, 129], 1),
        ([many, 264], 0),
        ([2, 4100], 3),
        ([2, 8336], 16),
        ([2, 8184], 0),
        ([1, 16376], 8),
    ];
    rig.each(
        &pairs(&pairs(&quantizers(), HALVES), &shapes),
        |device, &((scaling, dtype), ([m, k], skew))| {
            let mut spec = Spec::new(Op::Int8, [m, 1, k], Data::Real, base_seed() + k as u64);
            (spec.x, spec.y) = (dtype, dtype);
            let mut case = Case::generate(&spec)?;
            // Tokens of zeros, under each quantiser's floor, and near f16's limit.
            edit_x(&mut case, |token, row| {
                row.iter_mut().for_each(|x| *x *= [1.0, 1e-6, 0.0, 8000.0, 3e-5][token % 5])
            })?;
            check(device, &case.x, scaling, skew)
        },
    );
}

/// All 65,536 values of a 16-bit type in order, so that each token has a range of its own.
fn every_value(dtype: DType, finite: bool) -> Result<Tensor> {
    let widen = |bits| {
        if dtype == DType::F16 { f16::from_bits(bits).to_f32() } else { bf16::from_bits(bits).to_f32() }
    };
    let values: Vec<f32> =
        (0..=u16::MAX).map(widen).map(|x| if finite && !x.is_finite() { 0.0 } else { x }).collect();
    Ok(Tensor::new(dtype, [32, 2048], &values)?)
}

fn every_finite_value(rig: &Rig) {
    rig.each(&pairs(&quantizers(), HALVES), |device, &(scaling, dtype)| {
        check(device, &every_value(dtype, true)?, scaling, 0)
    });
}

/// That has each e4m3 code, each midpoint between two, all that lies past 448, and NaN.
fn every_value_converts_at_a_scale_of_one(rig: &Rig) {
    rig.each(HALVES, |device, &dtype| {
        let (x, scaling) = (every_value(dtype, false)?, ActivationScaling::Static(1.0));
        let codes = to_fp8(x.as_matrix(), scaling)?.0;
        let missing = (0..=u8::MAX)
            .map(E4m3::from_bits)
            .filter(|code| !code.is_nan())
            .find(|code| !codes.iter().any(|found| found.to_bits() == code.to_bits()));
        ensure!(missing.is_none(), "no value gives {missing:?}");
        check(device, &x, Some(scaling), 0)
    });
}

/// A product with the reciprocal alone would miss the ties at the first scales, and the last two are at the ends of f32's range.
fn quotients_round_as_a_division_does(rig: &Rig) {
    let scales = [7.0, 41.0, 61.0 / 64.0, 1.0 / 3.0, 2f32.next_down(), 1.2e-38, 3e38];
    rig.each(&pairs(&scales, HALVES), |device, &(scale, dtype)| {
        check(device, &every_value(dtype, false)?, Some(ActivationScaling::Static(scale)), 0)
    });
}

/// A product that quantises x itself has code of its own. One weight in each row reads each code back.
fn a_product_quantises_as_the_quantiser_does(rig: &Rig) {
    use lowbit_formats::{Codes, Fp8Scales, Fp8Weights, SparseWeights, TernaryWeights};
    const K: usize = 272;
    let ops: Vec<Op> = Op::ALL
        .iter()
        .copied()
        .filter(|&op| takes_ready_x(op) && !matches!(op, Op::Swiglu | Op::W4a8))
        .collect();
    rig.each(&pairs(&ops, HALVES), |device, &(op, dtype)| {
        let mut spec = Spec::new(op, [7, K, K], Data::Real, base_seed());
        (spec.x, spec.y) = (dtype, DType::F16);
        let mut case = Case::generate(&spec)?;
        let identity: Vec<i8> = (0..K * K).map(|at| (at / K == at % K).into()).collect();
        let values = identity.iter().map(|&value| E4m3::from_f32(value.into())).collect();
        let dense = Fp8Weights::new([K, K], values, Fp8Scales::Tensor(1.0))?;
        case.weights[0] = match op {
            Op::Ternary => TernaryWeights::per_tensor(Codes::from_signed(2, [K, K], &identity)?, 1.0)?.into(),
            Op::Sparse => SparseWeights::from_dense(&dense)?.into(),
            _ => dense.into(),
        };
        // f16 resolves far less than one step of a code, so a wrong code is outside the reference's bound.
        Trial::new(device, case)?.check_ways(ALIGNED)
    });
}
