//! Random weights of each format, with every code and scales far apart.

use lowbit_formats::{
    A8Input, A8Weights, ActivationScaling, Codes, E4m3, Fp4Scales, Fp4Weights, Fp8A16Weights, Fp8Scales,
    Fp8Weights, Groups, Int8Scaling, IntWeights, Weights, bf16,
};
use proptest::prelude::*;
use rand::Rng;
use rand::rngs::StdRng;

#[derive(Debug, Clone, Copy)]
pub enum Kind {
    Mxfp4,
    Nvfp4,
    Fp8A16 { by_block: bool },
    A8 { bits: u32, group_size: Option<usize>, input: A8Input },
}

pub fn kinds() -> impl Strategy<Value = Kind> {
    let input = prop_oneof![
        Just(A8Input::Int8(Int8Scaling::Token)),
        Just(A8Input::Int8(Int8Scaling::AsymmetricToken)),
        (0.002f32..0.05, any::<i8>())
            .prop_map(|(scale, zero_point)| A8Input::Int8(Int8Scaling::Static { scale, zero_point })),
        Just(A8Input::E4m3(ActivationScaling::Token)),
        Just(A8Input::E4m3(ActivationScaling::Static(0.01))),
    ];
    let a8 = (prop::sample::select(&[4, 8]), prop::sample::select(&[None, Some(32), Some(128)]), input);
    prop_oneof![
        1 => Just(Kind::Mxfp4),
        1 => Just(Kind::Nvfp4),
        1 => any::<bool>().prop_map(|by_block| Kind::Fp8A16 { by_block }),
        3 => a8.prop_map(|(bits, group_size, input)| Kind::A8 { bits, group_size, input }),
    ]
}

/// Weights of up to about `2^size`, with a bias.
pub fn weights(kind: Kind, shape @ [n, k]: [usize; 2], size: i32, rng: &mut StdRng) -> Weights {
    let codes = |bits: u32, rng: &mut StdRng| {
        let codes = Vec::from_iter((0..n * k).map(|_| rng.random::<u8>() >> (8 - bits)));
        Codes::from_unsigned(bits, shape, &codes).unwrap()
    };
    let e4m3 = |count: usize, rng: &mut StdRng| {
        Vec::from_iter(
            (0..count).map(|_| E4m3::from_bits(rng.random_range(0..127) | rng.random::<u8>() & 128)),
        )
    };
    let floats = |count: usize, power: i32, rng: &mut StdRng| {
        Vec::from_iter((0..count).map(|_| rng.random_range(-1f32..1.0) * 2f32.powi(size + power)))
    };
    let weights: Weights = match kind {
        Kind::Mxfp4 => {
            let exponents =
                (0..n * k.div_ceil(32)).map(|_| (124 + size - rng.random_range(0..12)) as u8).collect();
            Fp4Weights::new(codes(4, rng), Fp4Scales::Mx(exponents)).unwrap().into()
        }
        Kind::Nvfp4 => {
            let scales =
                Fp4Scales::Nv { blocks: e4m3(n * k.div_ceil(16), rng), channels: floats(n, -11, rng) };
            Fp4Weights::new(codes(4, rng), scales).unwrap().into()
        }
        Kind::Fp8A16 { by_block } => {
            let scales = match by_block {
                true => Fp8Scales::Block(floats(n * k.div_ceil(128), -9, rng)),
                false => Fp8Scales::Channel(floats(n, -9, rng)),
            };
            Fp8A16Weights::new(Fp8Weights::new(shape, e4m3(n * k, rng), scales).unwrap()).into()
        }
        Kind::A8 { bits, group_size, input } => {
            let groups = group_size.map_or(Groups::PerChannel, Groups::Size);
            let count = n * groups.count(k);
            let mut integers =
                IntWeights::new(codes(bits, rng), groups, floats(count, -(bits as i32), rng)).unwrap();
            if rng.random() {
                // Rows of one sign would line up the errors that the reference takes to be independent.
                let near_the_middle = (0..count).map(|_| (1 << (bits - 1)) - 1 + rng.random_range(0..2));
                integers = integers.with_zero_points(near_the_middle.collect()).unwrap();
            }
            A8Weights::new(integers, input).unwrap().into()
        }
    };
    weights.with_bias(floats(n, 0, rng)).unwrap()
}

/// Values that lean to one side, as an activation's do.
pub fn tokens(count: usize, rng: &mut StdRng) -> Vec<bf16> {
    (0..count).map(|_| bf16::from_f32(rng.random_range(-1.0..2.0))).collect()
}
