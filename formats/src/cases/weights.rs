//! The weights of a case. Scales keep the outputs near 1, whatever K is, so that biases and activations matter.

use rand::Rng;
use rand::seq::SliceRandom;
use rayon::prelude::*;

use super::draw::Draw;
use super::{Data, Op, Spec, inputs};
use crate::quantize::Granularity;
use crate::{
    A8Input, A8Weights, ActivationScaling, Codes, DType, E4m3, FP8_BLOCK, Fp4Scales, Fp4Weights,
    Fp8A16Weights, Fp8Scales, Fp8Weights, Groups, Int8Scaling, IntWeights, K_SPAN, KQuantWeights, KScales,
    MXFP4_BLOCK, NVFP4_BLOCK, PlainWeights, Result, SparseWeights, TernaryWeights, Weights, bf16, buffer,
    f16, threads,
};

/// The deviation of real e4m3 weights, which keeps them all under 448.
const E4M3_DEVIATION: f32 = 64.0;

/// That of e2m1 codes that are all as likely.
const E2M1_DEVIATION: f32 = 3.0;

/// Makes a layer's matrices, which share their groups and `act_scale`.
pub(super) struct Maker<'a> {
    spec: &'a Spec,
    shape: [usize; 2],
    groups: Groups,
    act_scale: Option<Vec<f32>>,
}

impl<'a> Maker<'a> {
    pub fn new(spec: &'a Spec, draw: &mut Draw) -> Result<Self> {
        let [_, n, k] = spec.shape;
        let mut groups = spec.group_size.map_or(Groups::PerChannel, Groups::Size).validated(k)?;
        if spec.act_order {
            let mut index: Vec<u32> = (0..k).map(|column| groups.of(column) as u32).collect();
            index.shuffle(&mut draw.rng);
            groups = Groups::Indexed { count: groups.count(k), index };
        }
        let act_scale = spec.act_scale.then(|| draw.scales([1, k], 1.0)).transpose()?;
        Ok(Self { spec, shape: [n, k], groups, act_scale })
    }

    pub fn matrix(&self, draw: &mut Draw) -> Result<Weights> {
        let weights: Weights = match self.spec.op {
            Op::Int4 => self.int(4, draw)?.into(),
            Op::Int8 => self.int(8, draw)?.into(),
            Op::Ternary => self.ternary(draw)?.into(),
            Op::Fp8 | Op::Swiglu => self.fp8(draw, |_, _| ())?.into(),
            Op::Sparse => SparseWeights::from_dense(&self.fp8(draw, drop_two)?)?.into(),
            Op::Mxfp4 => self.mxfp4(draw)?.into(),
            Op::Nvfp4 => self.nvfp4(draw)?.into(),
            Op::Q4K => self.k_quant(4, draw)?.into(),
            Op::Q5K => self.k_quant(5, draw)?.into(),
            Op::Q6K => self.k_quant(6, draw)?.into(),
            Op::Fp8A16 => Fp8A16Weights::new(self.fp8(draw, |_, _| ())?).into(),
            Op::W8a8 => self.w8a8(draw)?.into(),
            Op::W4a8 => self.w4a8(draw)?.into(),
            Op::Plain => self.plain(draw)?.into(),
        };
        if self.spec.bias { weights.with_bias(draw.biases(self.shape[0])?) } else { Ok(weights) }
    }

    /// The power of two that brings sums of codes of this deviation near 1.
    fn centre(&self, deviation: f32) -> f32 {
        2f32.powi(-(deviation * (self.shape[1] as f32).sqrt()).log2().round() as i32)
    }

    /// Codes of every value that fits in `bits`.
    fn codes(&self, bits: u32, draw: &mut Draw, adjust: impl Fn(u8) -> u8 + Sync) -> Result<Codes> {
        let rows = draw.rows();
        Codes::from_rows(bits, self.shape, |row, codes| {
            rows(row).rng.fill(codes);
            codes.iter_mut().for_each(|code| *code = adjust(*code));
        })
    }

    fn int(&self, bits: u32, draw: &mut Draw) -> Result<IntWeights> {
        let spec = self.spec;
        // An addend must not take a weight past 256 steps, the last integer that bf16 holds with its neighbour.
        let margin = if bits == 8 && spec.zeros { 2 } else { 0 };
        let codes = self.codes(bits, draw, |code| code.clamp(margin, u8::MAX - margin))?;
        let table = [self.shape[0], self.groups.count(self.shape[1])];
        let stored = |value: f32| if spec.data == Data::Real { spec.scale_type.round(value) } else { value };
        let mut scales = draw.scales(table, self.centre((1 << bits) as f32 / 3.0))?;
        scales.iter_mut().for_each(|scale| *scale = stored(*scale));
        let zeros = scales.iter().map(|scale| stored(scale * draw.value()));
        let zeros = spec.zeros.then(|| buffer::try_collect(scales.len(), zeros)).transpose()?;
        let mut weights = IntWeights::new(codes, self.groups.clone(), scales)?;
        if spec.zero_points {
            let points = (0..table[0] * table[1]).map(|_| draw.rng.random::<u8>() >> (8 - bits));
            weights = weights.with_zero_points(buffer::try_collect(table[0] * table[1], points)?)?;
        }
        Ok(IntWeights { zeros, act_scale: self.act_scale.clone(), ..weights })
    }

    fn w8a8(&self, draw: &mut Draw) -> Result<A8Weights> {
        let scales = draw.scales([self.shape[0], 1], self.centre(256.0 / 3.0))?;
        let integers = IntWeights::new(self.codes(8, draw, |code| code)?, Groups::PerChannel, scales)?;
        let scaling = match self.spec.x_scaling {
            ActivationScaling::Static(scale) => {
                Int8Scaling::Static { scale, zero_point: self.spec.x_zero_point }
            }
            ActivationScaling::Tensor
            | ActivationScaling::Token
            | ActivationScaling::Block
            | ActivationScaling::CappedToken(_) => Int8Scaling::Token,
        };
        A8Weights::new(integers, A8Input::Int8(scaling))
    }

    fn w4a8(&self, draw: &mut Draw) -> Result<A8Weights> {
        let integers = IntWeights { zeros: None, act_scale: None, ..self.int(4, draw)? };
        A8Weights::new(integers, A8Input::E4m3(self.spec.x_scaling))
    }

    fn plain(&self, draw: &mut Draw) -> Result<PlainWeights> {
        let sizes = draw.scales([self.shape[0], 1], self.centre(1.0))?;
        let values = inputs::values(self.shape, draw, |row, values, _| {
            values.iter_mut().for_each(|value| *value *= sizes[row]);
        })?;
        let (count, values) = (values.len(), values.into_iter());
        if self.spec.weight_type == DType::F16 {
            PlainWeights::new(self.shape, buffer::try_collect(count, values.map(f16::from_f32))?)
        } else {
            PlainWeights::new(self.shape, buffer::try_collect(count, values.map(bf16::from_f32))?)
        }
    }

    /// Exact weights are whole numbers of d up to 256, which bf16 holds.
    fn k_quant(&self, bits: u32, draw: &mut Draw) -> Result<KQuantWeights> {
        let [n, k] = self.shape;
        let (s, t) = match (draw.data, bits) {
            (Data::Exact, 6) => (-8..=8, -8..=8),
            (Data::Exact, _) => (0..=4, 0..=31),
            (Data::Real, 6) => (i8::MIN..=i8::MAX, i8::MIN..=i8::MAX),
            (Data::Real, _) => (0..=63, 0..=63),
        };
        let deviation = f32::from(*s.end()) * (1 << bits) as f32 / 6.0;
        let units = draw.scales([n, k.div_ceil(K_SPAN)], self.centre(deviation))?;
        let span = |&d: &f32| {
            let ratio = if draw.data == Data::Exact {
                4.0
            } else {
                draw.rng.random_range(0.3..0.7) * (1 << bits) as f32
            };
            let m = if bits == 6 { 0.0 } else { d * ratio };
            let multiples = [&s, &s, &t, &t].map(|range| draw.rng.random_range(range.clone()));
            KScales::new(f16::from_f32(d), f16::from_f32(m), multiples)
        };
        let scales = buffer::try_collect(units.len(), units.iter().map(span))?;
        let rows = draw.rows();
        KQuantWeights::from_rows(bits, self.shape, |row, codes| rows(row).rng.fill(codes), scales)
    }

    fn mxfp4(&self, draw: &mut Draw) -> Result<Fp4Weights> {
        let [n, k] = self.shape;
        let scales = draw.scales([n, k.div_ceil(MXFP4_BLOCK)], self.centre(E2M1_DEVIATION))?;
        // e8m0 is f32's exponent.
        let bytes =
            buffer::try_collect(scales.len(), scales.iter().map(|scale| (scale.to_bits() >> 23) as u8))?;
        Fp4Weights::new(self.codes(4, draw, |code| code)?, Fp4Scales::Mx(bytes))
    }

    fn nvfp4(&self, draw: &mut Draw) -> Result<Fp4Weights> {
        let [n, k] = self.shape;
        let scales = draw.scales([n, k.div_ceil(NVFP4_BLOCK)], E4M3_DEVIATION)?;
        let blocks = buffer::try_collect(scales.len(), scales.iter().map(|&scale| E4m3::from_f32(scale)))?;
        let channels = draw.scales([n, 1], self.centre(E2M1_DEVIATION * E4M3_DEVIATION))?;
        Fp4Weights::new(self.codes(4, draw, |code| code)?, Fp4Scales::Nv { blocks, channels })
    }

    fn ternary(&self, draw: &mut Draw) -> Result<TernaryWeights> {
        let (codes, n) = (self.codes(2, draw, |code| code)?, self.shape[0]);
        let scales = draw.scales([n.max(3), 1], self.centre(1.0))?;
        match self.spec.weight_scales {
            Granularity::Tensor => TernaryWeights::per_tensor(codes, scales[0]),
            Granularity::Channel => TernaryWeights::per_channel(codes, buffer::try_copied(&scales[..n])?),
            Granularity::Block => TernaryWeights::per_part(
                codes,
                &[(n - n / 6 * 2, scales[0]), (n / 6, scales[1]), (n / 6, scales[2])],
            ),
        }
    }

    /// `prune` adjusts each four columns.
    fn fp8(&self, draw: &mut Draw, prune: impl Fn(&mut [E4m3], &mut Draw) + Sync) -> Result<Fp8Weights> {
        let [n, k] = self.shape;
        let deviation = if draw.data == Data::Exact { 1.0 } else { E4M3_DEVIATION };
        let mut values = buffer::try_zeroed(n * k)?;
        let rows = draw.rows();
        let fill_row = |(row, values): (usize, &mut [E4m3])| {
            let mut draw = rows(row);
            values.fill_with(|| E4m3::from_f32(draw.value() * deviation));
            values.chunks_mut(4).for_each(|group| prune(group, &mut draw));
        };
        threads::run(|| values.par_chunks_mut(k).enumerate().for_each(fill_row));
        let centre = self.centre(deviation);
        let scales = match self.spec.weight_scales {
            Granularity::Tensor => Fp8Scales::Tensor(draw.scales([1, 1], centre)?[0]),
            Granularity::Channel => Fp8Scales::Channel(draw.scales([n, 1], centre)?),
            Granularity::Block => {
                let grid = draw.scales([n.div_ceil(FP8_BLOCK), k.div_ceil(FP8_BLOCK)], centre)?;
                Fp8Scales::from_blocks([n, k], [FP8_BLOCK; 2], &grid)?
            }
        };
        Fp8Weights::new([n, k], values, scales)?.with_activations(self.spec.x_scaling)
    }
}

/// Leaves one of the six patterns, with zeros of both signs.
fn drop_two(group: &mut [E4m3], draw: &mut Draw) {
    let dropped = [[0, 1], [0, 2], [0, 3], [1, 2], [1, 3], [2, 3]][draw.rng.random_range(0..6)];
    for (place, zero) in dropped.into_iter().zip([E4m3::ZERO, E4m3::from_f32(-0.0)]) {
        if let Some(value) = group.get_mut(place) {
            *value = zero;
        }
    }
}
