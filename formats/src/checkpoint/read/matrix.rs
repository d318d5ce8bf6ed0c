//! Copies matrices out of a file: some of their rows, from either orientation.

use bytemuck::Pod;
use rayon::prelude::*;

use super::checked_shape;
use crate::buffer;
use crate::checkpoint::error::Result;
use crate::checkpoint::layer::{Layer, Rows};

/// The shape and row-major elements of a layer whose matrix is not packed. `T` has `BYTES` bytes.
pub(super) fn elements<const BYTES: usize, T: Pod + Send>(layer: &Layer) -> Result<([usize; 2], Vec<T>)> {
    let [stored_rows, k] = layer.stored_shape()?;
    let rows = layer.rows(stored_rows);
    let shape = checked_shape(layer, layer.shape()?)?;
    let mut values = layer.checked(buffer::try_zeroed::<T>(rows.count * k))?;
    // The file's elements need not be aligned.
    let (stored, out) = (layer.matrix.bytes.as_chunks::<BYTES>().0, bytemuck::cast_slice_mut(&mut values));
    if layer.transposed {
        gather_columns(stored, stored_rows, rows, out);
    } else {
        let lines = out.par_chunks_mut(k).with_min_len(buffer::SHARE.div_ceil(k)).enumerate();
        lines.for_each(|(row, out)| out.copy_from_slice(&stored[rows.source(row) * k..][..k]));
    }
    Ok((shape, values))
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
    transpose_padded(matrix, columns, matrix.len() / columns)
}

/// The transpose, once rows of zeros have brought the matrix to `rows` rows.
pub(super) fn transpose_padded<T: Pod + Send + Sync>(
    matrix: &[T],
    columns: usize,
    rows: usize,
) -> crate::Result<Vec<T>> {
    let mut result = buffer::try_zeroed(rows * columns)?;
    gather_columns(matrix, columns, Rows::all(columns), &mut result);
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
