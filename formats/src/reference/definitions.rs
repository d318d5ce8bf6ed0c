//! What each format's stored fields mean.

use super::numbers::{e2m1_value, e4m3_value};
use super::scaled::{BLOCK, Scaled};
use crate::{
    A8Input, A8Weights, ActivationScaling, Codes, E4m3, Fp4Scales, Fp4Weights, Fp8A16Weights, Fp8Scales,
    Fp8Weights, Groups, Int8Scaling, IntWeights, PlainValues, PlainWeights, SparseWeights, TernaryWeights,
    Weights,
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
    fn product(&self) -> Product<'_>;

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
    }
}

impl Weights {
    /// The K real values that a row stands for, without `act_scale`. Panics if there is no such row.
    pub fn dequantize_row(&self, row: usize) -> Vec<f64> {
        definition(self).channel_weights(row).into_real()
    }
}

impl Definition for PlainWeights {
    fn product(&self) -> Product<'_> {
        Product::Unrounded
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
    fn product(&self) -> Product<'_> {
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
    fn product(&self) -> Product<'_> {
        Product::Int8
    }

    fn channel_weights(&self, row: usize) -> Scaled {
        Scaled::new(codes_in(&self.codes, row).map(|code| f64::from(code) - 2.0), |_| self.scales[row].into())
    }
}

impl Definition for Fp8Weights {
    fn product(&self) -> Product<'_> {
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
    fn product(&self) -> Product<'_> {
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
    fn product(&self) -> Product<'_> {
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
    fn product(&self) -> Product<'_> {
        match self.input {
            A8Input::Int8(scaling) => Product::ScaledInt8(scaling),
            A8Input::E4m3(scaling) => Product::E4m3(scaling),
        }
    }

    fn channel_weights(&self, row: usize) -> Scaled {
        let weights = self.integers.channel_weights(row);
        let largest = weights.largest();
        if matches!(self.input, A8Input::Int8(_)) || largest == 0.0 {
            return weights;
        }
        // The bound on an e4m3 sum is for values in e4m3's range. A power of two brings these there, exactly.
        let unit = (largest.log2().ceil() - 8.0).exp2();
        Scaled::new(weights.values.iter().map(|value| value / unit), |_| unit)
    }
}

impl Definition for Fp8A16Weights {
    fn product(&self) -> Product<'_> {
        Product::Unrounded
    }

    fn channel_weights(&self, row: usize) -> Scaled {
        Scaled::new(self.matrix.channel_weights(row).into_real().into_iter(), |_| 1.0)
    }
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
