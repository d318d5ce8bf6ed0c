//! Copies matrices out of a file: some of their rows and columns, from either orientation.

use std::ops::Range;

use bytemuck::Pod;
use rayon::prelude::*;

use crate::buffer;
use crate::checkpoint::error::Result;
use crate::checkpoint::layer::{Layer, Rows};
use crate::format::Window;

/// The row-major elements in a window of a layer whose matrix is not packed. `T` has `BYTES` bytes.
pub(super) fn elements<const BYTES: usize, T: Pod + Send>(layer: &Layer, window: &Window) -> Result<Vec<T>> {
    let [stored_rows, k] = layer.stored_shape()?;
    let (rows, columns) = (layer.rows(stored_rows).part(&window.rows), &window.columns);
    let width = columns.len();
    let mut values = layer.checked(buffer::try_zeroed::<T>(rows.count * width))?;
    // The file's elements need not be aligned.
    let (stored, out) = (layer.matrix.bytes.as_chunks::<BYTES>().0, bytemuck::cast_slice_mut(&mut values));
    if layer.transposed {
        gather_columns(
            &stored[columns.start * stored_rows..columns.end * stored_rows],
            stored_rows,
            rows,
            out,
        );
    } else {
        let lines = out.par_chunks_mut(width).with_min_len(buffer::SHARE.div_ceil(width)).enumerate();
        lines.for_each(|(row, out)| out.copy_from_slice(&stored[rows.source(row) * k..][columns.clone()]));
    }
    Ok(values)
}

/// Keeps the layer's own of the values that there are for each stored row.
pub(super) fn own_rows(layer: &Layer, mut values: Vec<f32>) -> Vec<f32> {
    let rows = layer.rows(values.len());
    (0..rows.count).for_each(|row| values[row] = values[rows.source(row)]);
    values.truncate(rows.count);
    values
}

/// The transpose of a non-empty row-major matrix.
pub(super) fn transpose<T: Pod + Send + Sync>(matrix: &[T], columns: usize) -> crate::Result<Vec<T>> {
    let rows = matrix.len() / columns;
    transpose_part(matrix, columns, [&(0..rows), &(0..columns)], rows)
}

/// The transpose of some rows and columns of a matrix that is `width` wide. Zeros bring each new row to `length`.
pub(super) fn transpose_part<T: Pod + Send + Sync>(
    matrix: &[T],
    width: usize,
    [rows, columns]: [&Range<usize>; 2],
    length: usize,
) -> crate::Result<Vec<T>> {
    let mut result = buffer::try_zeroed(length * columns.len())?;
    let band = &matrix[rows.start * width..rows.end * width];
    gather_columns(band, width, Rows::all(width).part(columns), &mut result);
    Ok(result)
}

/// Writes each chosen column of `matrix` at the start of a row of `result`.
fn gather_columns<T: Pod + Send + Sync>(matrix: &[T], columns: usize, chosen: Rows, result: &mut [T]) {
    // A tile's rows stay in the cache while its columns are gathered.
    const TILE: usize = 32;
    let length = result.len() / chosen.count;
    result.par_chunks_mut(TILE * length).enumerate().for_each(|(strip, out)| {
        let mut tile = [[T::zeroed(); TILE]; TILE];
        let (first, width) = (chosen.source(strip * TILE), out.len() / length);
        for (band, source) in matrix.chunks(TILE * columns).enumerate() {
            for (line, source) in tile.iter_mut().zip(source.chunks(columns)) {
                let (line, source) = (&mut line[..width], &source[first..]);
                match chosen.step {
                    1 => line.copy_from_slice(&source[..width]),
                    step => {
                        line.iter_mut().zip(source.iter().step_by(step)).for_each(|(to, from)| *to = *from)
                    }
                }
            }
            let lines = &tile[..source.len() / columns];
            for (column, out) in out.chunks_mut(length).enumerate() {
                out[band * TILE..].iter_mut().zip(lines).for_each(|(out, line)| *out = line[column]);
            }
        }
    });
}
