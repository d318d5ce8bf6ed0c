//! The int4 and int8 quantisers.

use super::IntWeights;
use crate::format::{Codes, Groups};
use crate::number::{DType, absmax, nearest, storable_scale};
use crate::plain::PlainWeights;
use crate::{Result, buffer};

/// The shares of a group's range that the int4 search tries to cover.
const COVERAGES: [f32; 8] = [1.0, 0.975, 0.95, 0.925, 0.9, 0.875, 0.85, 0.8];

/// A group's evenly spaced values.
#[derive(Clone, Copy, Default)]
struct Grid {
    scale: f32,
    zero_point: u8,
}

/// Where an int4 grid has its zero.
#[derive(Clone, Copy)]
enum ZeroPoint {
    Searched,
    Middle,
}

/// int4 with zero points. Each group's scale and zero point come from a small search over clipped ranges.
pub fn int4(weights: &PlainWeights, groups: Groups) -> Result<IntWeights> {
    on_grids(weights, 4, groups, |values, source| search_int4(values, source, ZeroPoint::Searched))
}

/// int4 from -8 to 7, with no zero points. Each group's scale comes from the same search as [`int4`]'s.
pub fn int4_symmetric(weights: &PlainWeights, groups: Groups) -> Result<IntWeights> {
    on_grids(weights, 4, groups, |values, source| search_int4(values, source, ZeroPoint::Middle))
}

/// Symmetric int8, from -127 to 127.
pub fn int8(weights: &PlainWeights, groups: Groups) -> Result<IntWeights> {
    on_grids(weights, 8, groups, |values, source| Grid {
        scale: storable_scale(absmax(values) / 127.0, source),
        zero_point: 128,
    })
}

fn on_grids(
    weights: &PlainWeights,
    bits: u32,
    groups: Groups,
    fit: fn(&[f32], DType) -> Grid,
) -> Result<IntWeights> {
    let ([n, k], source) = (weights.shape(), weights.values().dtype());
    let groups = groups.validated(k)?;
    let group_of: Vec<usize> = (0..k).map(|column| groups.of(column)).collect();
    let members = groups.members(k);

    let grids = weights.tabulate_rows(members.len(), |row, grids| {
        for (grid, columns) in grids.iter_mut().zip(&members) {
            *grid = fit(&columns.iter().map(|&column| row[column]).collect::<Vec<_>>(), source);
        }
    })?;
    let top = ((1 << bits) - 1) as f32;
    let codes = Codes::from_rows(bits, [n, k], |row, codes| {
        let grids = &grids[row * members.len()..];
        for ((code, value), &group) in codes.iter_mut().zip(weights.row_values(row)).zip(&group_of) {
            let grid = grids[group];
            *code = (nearest(value / grid.scale) + f32::from(grid.zero_point)).clamp(0.0, top) as u8;
        }
    })?;
    let scales = buffer::try_collect(grids.len(), grids.iter().map(|grid| grid.scale))?;
    let zero_points = buffer::try_collect(grids.len(), grids.iter().map(|grid| grid.zero_point))?;
    let quantized = IntWeights::new(codes, groups, scales)?.with_zero_points(zero_points)?;
    Ok(IntWeights { bias: weights.copy_bias()?, ..quantized })
}

/// Finds the grid with the least squared error, in which large weights count for more: models depend on
/// their outliers, which a plain sum of squares would clip too readily.
fn search_int4(values: &[f32], source: DType, zero: ZeroPoint) -> Grid {
    let peak = absmax(values);
    if peak < f32::MIN_POSITIVE {
        return Grid { scale: 1.0, zero_point: 8 };
    }
    // In units of the peak, nothing below can overflow or vanish.
    let mut values: Vec<f32> = values.iter().map(|value| value / peak).collect();
    let (low, high) =
        values.iter().fold((0f32, 0f32), |(low, high), &value| (low.min(value), high.max(value)));
    let rms = (values.iter().map(|value| value * value).sum::<f32>() / values.len() as f32).sqrt();
    values.resize(values.len().next_multiple_of(8), 0.0);

    let mut best = (f32::INFINITY, Grid { scale: 1.0, zero_point: 8 });
    let (range, steps) = match zero {
        ZeroPoint::Searched => (high - low, 15.0),
        ZeroPoint::Middle if high / 7.0 > -low / 8.0 => (high, 7.0),
        ZeroPoint::Middle => (-low, 8.0),
    };
    for coverage in COVERAGES {
        let scale = storable_scale(coverage * range / steps * peak, source);
        let step = scale / peak;
        let centred = 7.5 - (high + low) / 2.0 / step;
        let zero_points: &[f32] = match zero {
            ZeroPoint::Searched => &[centred.floor(), centred.ceil()],
            ZeroPoint::Middle => &[8.0],
        };
        for zero_point in zero_points.iter().map(|point| point.clamp(0.0, 15.0)) {
            let error = weighted_error(&values, step, zero_point, rms);
            if error < best.0 {
                best = (error, Grid { scale, zero_point: zero_point as u8 });
            }
        }
    }
    best.1
}

fn weighted_error(values: &[f32], step: f32, zero_point: f32, rms: f32) -> f32 {
    let (inverse, lowest, highest) = (1.0 / step, -zero_point, 15.0 - zero_point);
    let mut sums = [0.0; 8];
    for values in values.as_chunks::<8>().0 {
        for (sum, &value) in sums.iter_mut().zip(values) {
            let steps = value * inverse;
            let steps = if steps < lowest { lowest } else { steps };
            let steps = if steps > highest { highest } else { steps };
            let error = nearest(steps) * step - value;
            *sum += error * error * (rms + value.abs());
        }
    }
    sums.iter().sum()
}
