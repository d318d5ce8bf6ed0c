//! The activations of a case, and their routing.

use rand::Rng;
use rayon::prelude::*;

use super::draw::Draw;
use super::op::Family;
use super::{Data, Grouping, Spec};
use crate::op::{Matrix, MatrixMut, RmsNorm};
use crate::{ActivationScaling, DType, FP8_BLOCK, Result, buffer, threads};

/// A contiguous matrix that a case owns.
#[derive(Clone, PartialEq)]
pub struct Tensor {
    dtype: DType,
    shape: [usize; 2],
    /// Words, so that the bytes are aligned for every element type.
    words: Vec<u32>,
}

impl Tensor {
    /// Rounds row-major values to `dtype`.
    pub fn new(dtype: DType, shape: [usize; 2], values: &[f32]) -> Result<Self> {
        crate::error::check_length("the matrix", values.len(), shape[0].saturating_mul(shape[1]))?;
        let mut words = buffer::try_zeroed::<u32>((values.len() * dtype.size()).div_ceil(4))?;
        MatrixMut::from_bytes(dtype, bytemuck::cast_slice_mut(&mut words), shape, shape[1])?
            .fill_rows(0..shape[0], |row, column| values[row * shape[1] + column]);
        Ok(Self { dtype, shape, words })
    }

    /// The elements' bytes, aligned so that `bytemuck::cast_slice` gives the elements.
    pub fn as_bytes(&self) -> &[u8] {
        &bytemuck::cast_slice(&self.words)[..self.shape[0] * self.shape[1] * self.dtype.size()]
    }

    /// As a matrix.
    pub fn as_matrix(&self) -> Matrix<'_> {
        Matrix::from_bytes(self.dtype, self.as_bytes(), self.shape, self.shape[1]).expect("checked when made")
    }
}

impl std::fmt::Debug for Tensor {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.as_matrix().fmt(f)
    }
}

/// `[rows, columns]` values, each row of which `finish` then adjusts.
pub(super) fn values(
    [rows, columns]: [usize; 2],
    draw: &mut Draw,
    finish: impl Fn(usize, &mut [f32], &mut Draw) + Sync,
) -> Result<Vec<f32>> {
    let mut values = buffer::try_zeroed(rows * columns)?;
    let streams = draw.rows();
    let fill_row = |(row, values): (usize, &mut [f32])| {
        let mut draw = streams(row);
        values.fill_with(|| draw.value());
        finish(row, values, &mut draw);
    };
    threads::run(|| values.par_chunks_mut(columns).enumerate().for_each(fill_row));
    Ok(values)
}

/// x, and its scales if it is quantised already.
pub(super) fn x(spec: &Spec, m: usize, draw: &mut Draw) -> Result<(Tensor, Vec<f32>)> {
    let (k, exact) = (spec.shape[2], spec.data == Data::Exact);
    let (scale_rows, width) = match spec.scaling_and_grouping().0 {
        ActivationScaling::Tensor | ActivationScaling::Static(_) => (1, k),
        ActivationScaling::Token | ActivationScaling::CappedToken(_) => (m, k),
        ActivationScaling::Block => (m, FP8_BLOCK),
    };
    let table = [scale_rows, k.div_ceil(width)];
    if matches!(spec.x, DType::I8 | DType::E4m3) {
        let deviation = if exact { 1.0 } else { 32.0 };
        let x = values([m, k], draw, |_, row, _| row.iter_mut().for_each(|value| *value *= deviation))?;
        let scales = draw.scales(table, if spec.x == DType::I8 { deviation } else { 1.0 / deviation })?;
        return Ok((Tensor::new(spec.x, [m, k], &x)?, scales));
    }

    // A quantiser's scale is a power of two only if the largest value is its top code times one: 127, 127.5 or 448.
    let peak = match spec.op.recipe().family {
        Family::Ternary => exact.then_some(127.0),
        Family::W8a8 => exact.then_some(127.5),
        Family::Fp8 { .. } | Family::W4a8 => exact.then_some(7.0),
        Family::WeightOnly { .. } | Family::OwnBlocks | Family::Fp8A16 | Family::Plain => None,
    };
    let sizes =
        if exact && peak.is_none() { buffer::try_filled(1.0, scale_rows)? } else { draw.scales(table, 1.0)? };
    let x = values([m, k], draw, |token, row, draw| {
        for (part, size) in row.chunks_mut(width).zip(&sizes[token % scale_rows * table[1]..]) {
            if let Some(peak) = peak {
                part[draw.rng.random_range(0..part.len())] = if draw.rng.random() { peak } else { -peak };
            }
            part.iter_mut().for_each(|value| *value *= size);
        }
    })?;
    Ok((Tensor::new(spec.x, [m, k], &x)?, Vec::new()))
}

/// Weights that all differ, some of them negative, and at times an epsilon so large that leaving it out would show.
pub(super) fn norm(k: usize, draw: &mut Draw) -> Result<RmsNorm> {
    let epsilon = [0.0, 1e-6, 1e-5, 0.25][draw.rng.random_range(0..4)];
    let mut gain = || draw.rng.random_range(0.5..2.0) * if draw.rng.random_ratio(1, 8) { -1.0 } else { 1.0 };
    RmsNorm::new(&buffer::try_collect(k, (0..k).map(|_| gain()))?, epsilon)
}

/// Prefix sums or counts, often with empty and full experts.
pub(super) fn routing(grouping: Grouping, m: usize, draw: &mut Draw) -> Vec<i32> {
    let m = m as i32;
    let mut place = || match draw.rng.random_range(0..6) {
        0 => 0,
        1 => m,
        _ => draw.rng.random_range(0..=m),
    };
    match grouping {
        Grouping::PrefixSums(experts) => {
            let mut sums: Vec<i32> = (1..experts).map(|_| place()).chain([0, m]).collect();
            sums.sort_unstable();
            sums
        }
        Grouping::Counts(experts) => {
            let mut counts: Vec<i32> = (0..experts).map(|_| place()).collect();
            // A case with no token at all would prove nothing.
            if counts.iter().all(|&count| count == 0) {
                counts[experts - 1] = m;
            }
            counts
        }
    }
}
