//! What each format's stored fields mean.

use super::numbers::{e2m1_value, e4m3_value};
use super::scaled::{BLOCK, Scaled};
use crate::{
    A8Input, A8Weights, ActivationScaling, Codes, DType, E4m3, Fp4Scales, Fp4Weights, Fp8A16Weights,
    Fp8Scales, Fp8Weights, Groups, Int8Scaling, IntWeights, KQuantWeights, KScales, PlainValues,
    PlainWeights, SparseWeights, TernaryWeights, Weights,
};

/// How a format's weights meet x.
#[derive(Clone, Copy)]
pub(super) enum Product<'a> {
    /// As they are, in f32.
    Unrounded,
    /// Each weight may be rounded to x's type. x is first multiplied by any factors.
    WeightOnly { act_scale: Option<&'a [f32]> },
    /// x is as for that, with no factors, but no weight is rounded.
    ExactWeights,
    /// x becomes int8, and the sum is exact.
    Int8,
    /// x becomes int8 with a zero point and a scale that multiplies, and the sum is in f32.
    ScaledInt8(Int8Scaling),
    /// x becomes e4m3, and a tensor core may truncate the sum.
    E4m3(ActivationScaling),
}

pub(super) trait Definition {
    /// For an x of this type.
    fn product(&self, x: DType) -> Product<'_>;

    /// One output channel's weights.
    fn channel_weights(&self, row: usize) -> Scaled;

    /// The part of a weight that is added to it after its scale.
    fn addend(&self, _row: usize, _column: usize) -> f64 {
        0.0
    }
}

pub(super) fn definition(weights: &Weights) -> &dyn Definition {
    match weights {
        Weights::Plain(weights) => weights,
        Weights::Int(weights) => weights,
        Weights::Ternary(weights) => weights,
        Weights::Fp8(weights) => weights,
        Weights::Sparse(weights) => weights,
        Weights::Fp4(weights) => weights,
        Weights::A8(weights) => weights,
        Weights::Fp8A16(weights) => weights,
        Weights::KQuant(weights) => weights,
    }
}

impl Weights {
    /// The K real values that a row stands for, without `act_scale`. Panics if there is no such row.
    pub fn dequantize_row(&self, row: usize) -> Vec<f64> {
        definition(self).channel_weights(row).into_real()
    }
}

impl Definition for PlainWeights {
    fn product(&self, x: DType) -> Product<'_> {
        match (&self.values, x) {
            (PlainValues::F32(_), _) | (_, DType::F32) => Product::Unrounded,
            (PlainValues::F16(_), DType::F16) | (PlainValues::Bf16(_), DType::Bf16) => Product::ExactWeights,
            (PlainValues::F16(_) | PlainValues::Bf16(_), _) => Product::WeightOnly { act_scale: None },
        }
    }

    fn channel_weights(&self, row: usize) -> Scaled {
        let k = self.shape[1];
        let weight = |at: usize| match &self.values {
            PlainValues::F16(values) => values[at].into(),
            PlainValues::Bf16(values) => values[at].into(),
            PlainValues::F32(values) => values[at].into(),
        };
        Scaled::new((row * k..(row + 1) * k).map(weight), |_| 1.0)
    }
}

impl Definition for IntWeights {
    fn product(&self, _: DType) -> Product<'_> {
        Product::WeightOnly { act_scale: self.act_scale.as_deref() }
    }

    fn channel_weights(&self, row: usize) -> Scaled {
        let middle = 1 << (self.codes.bits - 1);
        let weight = |(column, code): (usize, u8)| {
            let at = place_of_group(&self.groups, self.codes.columns, row, column);
            let zero_point = self.zero_points.as_ref().map_or(middle, |points| points[at]);
            (f64::from(code) - f64::from(zero_point)) * f64::from(self.scales[at]) + self.addend(row, column)
        };
        Scaled::new(codes_in(&self.codes, row).enumerate().map(weight), |_| 1.0)
    }

    fn addend(&self, row: usize, column: usize) -> f64 {
        let at = || place_of_group(&self.groups, self.codes.columns, row, column);
        self.zeros.as_ref().map_or(0.0, |zeros| zeros[at()].into())
    }
}

impl Definition for TernaryWeights {
    fn product(&self, _: DType) -> Product<'_> {
        Product::Int8
    }

    fn channel_weights(&self, row: usize) -> Scaled {
        Scaled::new(codes_in(&self.codes, row).map(|code| f64::from(code) - 2.0), |_| self.scales[row].into())
    }
}

impl Definition for Fp8Weights {
    fn product(&self, _: DType) -> Product<'_> {
        Product::E4m3(self.activations)
    }

    fn channel_weights(&self, row: usize) -> Scaled {
        let k = self.shape[1];
        Scaled::new(self.values[row * k..][..k].iter().map(real), |block| match &self.scales {
            Fp8Scales::Tensor(scale) => (*scale).into(),
            Fp8Scales::Channel(scales) => scales[row].into(),
            Fp8Scales::Block(scales) => scales[row * k.div_ceil(BLOCK) + block].into(),
        })
    }
}

impl Definition for SparseWeights {
    fn product(&self, _: DType) -> Product<'_> {
        Product::E4m3(self.activations)
    }

    fn channel_weights(&self, row: usize) -> Scaled {
        let k = self.shape[1];
        let pairs = &self.values.as_chunks().0[row * k.div_ceil(4)..];
        let fours = codes_in(&self.positions, row).zip(pairs).flat_map(|(places, [first, second])| {
            let mut four = [0.0; 4];
            four[usize::from(places % 4)] = real(first);
            four[usize::from(places / 4)] = real(second);
            four
        });
        Scaled::new(fours.take(k), |_| self.scales[row].into())
    }
}

impl Definition for Fp4Weights {
    fn product(&self, _: DType) -> Product<'_> {
        Product::ExactWeights
    }

    fn channel_weights(&self, row: usize) -> Scaled {
        let k = self.codes.columns;
        let factor = |column: usize| match &self.scales {
            Fp4Scales::Mx(bytes) => 2f64.powi(i32::from(bytes[row * k.div_ceil(32) + column / 32]) - 127),
            Fp4Scales::Nv { blocks, channels } => {
                real(&blocks[row * k.div_ceil(16) + column / 16]) * f64::from(channels[row])
            }
        };
        let weight = |(column, code): (usize, u8)| e2m1_value(code) * factor(column);
        Scaled::new(codes_in(&self.codes, row).enumerate().map(weight), |_| 1.0)
    }
}

impl Definition for A8Weights {
    fn product(&self, _: DType) -> Product<'_> {
        match self.input {
            A8Input::Int8(scaling) => Product::ScaledInt8(scaling),
            A8Input::E4m3(scaling) => Product::E4m3(scaling),
        }
    }

    fn channel_weights(&self, row: usize) -> Scaled {
        let weights = self.integers.channel_weights(row);
        if matches!(self.input, A8Input::Int8(_)) {
            return weights;
        }
        // The bound on an e4m3 sum is for values in e4m3's range. A step of a code is its least subnormal, 2^-9, and
        // a power of two brings each block's largest step there, exactly.
        let IntWeights { groups, codes, scales, .. } = &self.integers;
        let unit_of = |block: usize| {
            let columns = block * BLOCK..codes.columns.min((block + 1) * BLOCK);
            let steps =
                columns.map(|column| scales[place_of_group(groups, codes.columns, row, column)].abs());
            f64::from(steps.fold(f32::MIN_POSITIVE, f32::max)).log2().floor().exp2() * 512.0
        };
        let units = Vec::from_iter((0..codes.columns.div_ceil(BLOCK)).map(unit_of));
        let values = weights.values.iter().enumerate().map(|(column, value)| value / units[column / BLOCK]);
        Scaled::new(values, |block| units[block])
    }
}

impl Definition for Fp8A16Weights {
    fn product(&self, _: DType) -> Product<'_> {
        match self.matrix.scales {
            Fp8Scales::Tensor(_) | Fp8Scales::Channel(_) => Product::ExactWeights,
            Fp8Scales::Block(_) => Product::WeightOnly { act_scale: None },
        }
    }

    fn channel_weights(&self, row: usize) -> Scaled {
        Scaled::new(self.matrix.channel_weights(row).into_real().into_iter(), |_| 1.0)
    }
}

impl Definition for KQuantWeights {
    fn product(&self, _: DType) -> Product<'_> {
        Product::WeightOnly { act_scale: None }
    }

    fn channel_weights(&self, row: usize) -> Scaled {
        let mut high = self.high.iter().flat_map(|high| codes_in(high, row));
        let weight = |(column, low): (usize, u8)| {
            let q = f64::from(low + 16 * high.next().unwrap_or(0));
            let KScales { d, multiples, .. } = span_of(self, row, column);
            if self.bits == 6 {
                f64::from(d) * f64::from(multiples[column / 16 % 4]) * (q - 32.0)
            } else {
                f64::from(d) * f64::from(multiples[column / 32 % 2]) * q + self.addend(row, column)
            }
        };
        Scaled::new(codes_in(&self.low, row).enumerate().map(weight), |_| 1.0)
    }

    /// Q6_K's m is zero.
    fn addend(&self, row: usize, column: usize) -> f64 {
        let KScales { m, multiples, .. } = span_of(self, row, column);
        -f64::from(m) * f64::from(multiples[2 + column / 32 % 2])
    }
}

fn span_of(weights: &KQuantWeights, row: usize, column: usize) -> KScales {
    weights.scales[row * weights.low.columns.div_ceil(64) + column / 64]
}

fn real(value: &E4m3) -> f64 {
    e4m3_value(value.0).into()
}

/// A row's codes. Each row starts on a byte, and a byte fills from its lowest bit.
fn codes_in(codes: &Codes, row: usize) -> impl Iterator<Item = u8> {
    let bits = codes.bits as usize;
    let bytes = &codes.bytes[row * (codes.bytes.len() / codes.rows)..];
    (0..codes.columns)
        .map(move |column| bytes[column * bits / 8] << (8 - bits - column * bits % 8) >> (8 - bits))
}

/// Where a weight's group is in an `[N, groups]` table.
fn place_of_group(groups: &Groups, k: usize, row: usize, column: usize) -> usize {
    match groups {
        Groups::PerChannel => row,
        Groups::Size(size) => row * k.div_ceil(*size) + column / size,
        Groups::Indexed { count, index } => row * count + index[column] as usize,
    }
}
