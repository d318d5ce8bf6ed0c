//! The int4, int8 and ternary quantisers.

use super::{absmax, map_rows, nearest, read_row, storable_scale};
use crate::{Codes, DType, Groups, IntWeights, PlainWeights, Result, TernaryWeights};

/// The shares of a group's range that the int4 search tries to cover.
const COVERAGES: [f32; 8] = [1.0, 0.975, 0.95, 0.925, 0.9, 0.875, 0.85, 0.8];

/// A group's evenly spaced values.
#[derive(Clone, Copy)]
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

/// BitNet b1.58: `ws = max(mean |W|, 1e-5)` and `w = clamp(round(W / ws), -1, 1)`.
pub fn ternary(weights: &PlainWeights) -> Result<TernaryWeights> {
    let [n, k] = weights.shape();
    let sums = map_rows(weights, |row| row.iter().map(|value| f64::from(value.abs())).sum::<f64>())?;
    let scale = ((sums.iter().sum::<f64>() / (n * k) as f64) as f32).max(1e-5);
    let codes = Codes::from_rows(2, [n, k], |row, codes| {
        for (code, value) in codes.iter_mut().zip(read_row(weights, row)) {
            *code = (nearest((value / scale).clamp(-1.0, 1.0)) + 2.0) as u8;
        }
    })?;
    Ok(TernaryWeights { bias: weights.bias.clone(), ..TernaryWeights::per_tensor(codes, scale)? })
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

    let grids = map_rows(weights, |row| {
        let values = |columns: &[usize]| columns.iter().map(|&column| row[column]).collect::<Vec<_>>();
        members.iter().map(|columns| fit(&values(columns), source)).collect::<Vec<_>>()
    })?;
    let top = ((1 << bits) - 1) as f32;
    let codes = Codes::from_rows(bits, [n, k], |row, codes| {
        for ((code, value), &group) in codes.iter_mut().zip(read_row(weights, row)).zip(&group_of) {
            let grid = grids[row][group];
            *code = (nearest(value / grid.scale) + f32::from(grid.zero_point)).clamp(0.0, top) as u8;
        }
    })?;
    let (scales, zero_points) = grids.iter().flatten().map(|grid| (grid.scale, grid.zero_point)).unzip();
    let quantized = IntWeights::new(codes, groups, scales)?.with_zero_points(zero_points)?;
    Ok(IntWeights { bias: weights.bias.clone(), ..quantized })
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
