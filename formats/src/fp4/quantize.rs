//! The MXFP4 and NVFP4 quantisers.

use super::{Fp4Scales, Fp4Weights, MXFP4_BLOCK, NVFP4_BLOCK};
use crate::format::Codes;
use crate::number::{E2M1_MAX, absmax, e2m1_to_f32, e8m0_to_f32, nearest_e2m1};
use crate::{E4m3, PlainWeights, Result, buffer};

/// The largest e8m0 byte under which every code is finite in f32.
const GREATEST_EXPONENT: u8 = 252;

/// MXFP4. A block's scale is the better of two powers: the one that may clip its largest weight, and the next.
pub fn mxfp4(weights: &PlainWeights) -> Result<Fp4Weights> {
    let exponents = for_each_block(weights, MXFP4_BLOCK, |block| {
        // It brings the largest weight to between 4 and 8.
        let clipping = ((absmax(block).to_bits() >> 23) as u8).saturating_sub(2);
        least_error(block, [clipping, GREATEST_EXPONENT.min(clipping + 1)], e8m0_to_f32)
    })?;
    let codes = encode(weights, MXFP4_BLOCK, |at| e8m0_to_f32(exponents[at]))?;
    Ok(Fp4Weights { bias: weights.copy_bias()?, ..Fp4Weights::new(codes, Fp4Scales::Mx(exponents))? })
}

/// NVFP4. A block's scale is the best of the three e4m3 values nearest to a sixth of its largest weight.
///
/// The tensor's scale is a power of two, so it is exact whether a file multiplies or divides by it.
pub fn nvfp4(weights: &PlainWeights) -> Result<Fp4Weights> {
    let least = absmax(&weights.map_rows(absmax)?) / (E2M1_MAX * E4m3::MAX.to_f32());
    let tensor = f32::from_bits(least.max(f32::MIN_POSITIVE).to_bits().next_multiple_of(1 << 23));
    let scale_of = |byte| E4m3::from_bits(byte).to_f32() * tensor;
    let bytes = for_each_block(weights, NVFP4_BLOCK, |block| {
        let nearest = E4m3::from_f32(absmax(block) / E2M1_MAX / tensor).to_bits();
        // Never zero, which other loaders divide by.
        let near = [nearest, nearest.saturating_sub(1), nearest + 1];
        least_error(block, near.map(|byte| byte.clamp(1, E4m3::MAX.to_bits())), scale_of)
    })?;
    let codes = encode(weights, NVFP4_BLOCK, |at| scale_of(bytes[at]))?;
    let channels = buffer::try_filled(tensor, weights.shape()[0])?;
    let scales = Fp4Scales::Nv { blocks: bytemuck::cast_vec(bytes), channels };
    Ok(Fp4Weights { bias: weights.copy_bias()?, ..Fp4Weights::new(codes, scales)? })
}

fn for_each_block(weights: &PlainWeights, size: usize, fit: impl Fn(&[f32]) -> u8 + Sync) -> Result<Vec<u8>> {
    weights.tabulate_rows(weights.shape()[1].div_ceil(size), |row, bytes| {
        bytes.iter_mut().zip(row.chunks(size)).for_each(|(byte, block)| *byte = fit(block));
    })
}

/// The candidate whose scale leaves the least squared error. Of those that tie, the first.
fn least_error<const COUNT: usize>(
    block: &[f32],
    candidates: [u8; COUNT],
    scale_of: impl Fn(u8) -> f32,
) -> u8 {
    let error = |byte: u8| -> f64 {
        let scale = scale_of(byte);
        let rounded = |value: f32| e2m1_to_f32(nearest_e2m1(value / scale)) * scale;
        block.iter().map(|&value| f64::from(rounded(value) - value).powi(2)).sum()
    };
    let errors = candidates.map(|byte| (error(byte), byte));
    errors.into_iter().fold(errors[0], |best, next| if next.0 < best.0 { next } else { best }).1
}

/// `scale_at` takes a position in `[N, blocks]`.
fn encode(weights: &PlainWeights, size: usize, scale_at: impl Fn(usize) -> f32 + Sync) -> Result<Codes> {
    let across = weights.shape()[1].div_ceil(size);
    Codes::from_rows(4, weights.shape(), |row, codes| {
        let values = weights.row_values(row);
        for (block, (codes, values)) in codes.chunks_mut(size).zip(values.chunks(size)).enumerate() {
            let scale = scale_at(row * across + block);
            codes.iter_mut().zip(values).for_each(|(code, &value)| *code = nearest_e2m1(value / scale));
        }
    })
}
