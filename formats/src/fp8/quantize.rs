//! The FP8 quantiser.

use rayon::prelude::*;

use super::{Fp8Scales, Fp8Weights};
use crate::format::FP8_BLOCK;
use crate::number::{E4m3, absmax, storable_scale};
use crate::plain::PlainWeights;
use crate::{Result, buffer, threads};

/// How many FP8 weights share a scale.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Granularity {
    /// All of them.
    Tensor,
    /// A row.
    Channel,
    /// 128 x 128.
    Block,
}

/// Rounds to e4m3, with scales that bring each largest magnitude near 448.
pub fn fp8(weights: &PlainWeights, granularity: Granularity) -> Result<Fp8Weights> {
    let [n, k] = weights.shape();
    let scales = match granularity {
        Granularity::Tensor => Fp8Scales::Tensor(scale_for(weights, absmax(&weights.map_rows(absmax)?))),
        Granularity::Channel => Fp8Scales::Channel(channel_scales(weights)?),
        Granularity::Block => block_scales(weights)?,
    };
    let mut quantized = Fp8Weights::new([n, k], buffer::try_zeroed(n * k)?, scales)?;
    let mut values = std::mem::take(&mut quantized.values);
    let encode_row = |(row, out): (usize, &mut [E4m3])| {
        let values = weights.row_values(row);
        for (block, (out, values)) in out.chunks_mut(FP8_BLOCK).zip(values.chunks(FP8_BLOCK)).enumerate() {
            encode(values, quantized.scale(row, block), out);
        }
    };
    threads::run(|| values.par_chunks_mut(k).enumerate().for_each(encode_row));
    Ok(Fp8Weights { values, bias: weights.copy_bias()?, ..quantized })
}

fn block_scales(weights: &PlainWeights) -> Result<Fp8Scales> {
    let [n, k] = weights.shape();
    let blocks = k.div_ceil(FP8_BLOCK);
    let peaks = weights.tabulate_rows(blocks, |row, peaks| {
        peaks.iter_mut().zip(row.chunks(FP8_BLOCK)).for_each(|(peak, block)| *peak = absmax(block));
    })?;
    let mut grid = buffer::try_with_capacity(n.div_ceil(FP8_BLOCK) * blocks)?;
    for rows in peaks.chunks(FP8_BLOCK * blocks) {
        let peak = |block: usize| rows.chunks(blocks).map(|row| row[block]).fold(0.0, f32::max);
        grid.extend((0..blocks).map(|block| scale_for(weights, peak(block))));
    }
    Fp8Scales::from_blocks([n, k], [FP8_BLOCK; 2], &grid)
}

pub(crate) fn channel_scales(weights: &PlainWeights) -> Result<Vec<f32>> {
    weights.map_rows(|row| scale_for(weights, absmax(row)))
}

fn scale_for(weights: &PlainWeights, peak: f32) -> f32 {
    storable_scale(peak / E4m3::MAX.to_f32(), weights.values().dtype())
}

pub(crate) fn encode(values: &[f32], scale: f32, out: &mut [E4m3]) {
    out.iter_mut().zip(values).for_each(|(out, &value)| *out = E4m3::from_f32(value / scale));
}
