//! From the grid of scales that a file holds to the scales of a layer's rows.

use super::{Shape, matrix};
use crate::checkpoint::error::Result;
use crate::checkpoint::json::Section;
use crate::checkpoint::layer::Layer;
use crate::checkpoint::tensor::StoredTensor;
use crate::{FP8_BLOCK, Fp8Scales, buffer};

/// Blocks that take in all of an axis.
pub(super) const PER_TENSOR: [usize; 2] = [usize::MAX; 2];
pub(super) const PER_CHANNEL: [usize; 2] = [1, usize::MAX];

/// A block's height and width: a list, or the `"128x128"` of old compressed-tensors releases.
pub(super) fn parse_block(settings: &Section, key: &str) -> Result<Option<[usize; 2]>> {
    let from_text = |text: String| {
        let (height, width) = text.split_once('x')?;
        Some([height.parse().ok()?, width.parse().ok()?])
    };
    let block = match settings.get::<String>(&[key]).ok().flatten().and_then(from_text) {
        Some(block) => Some(block),
        None => settings.get::<[usize; 2]>(&[key])?,
    };
    match block {
        Some([0, _] | [_, 0]) => Err(settings.malformed(key, "must hold two sizes above zero")),
        block => Ok(block),
    }
}

/// `values` are those of `stored`, one for each `block` of a stored matrix of `[n, k]`.
pub(super) fn arrange(
    layer: &Layer,
    [n, k]: [usize; 2],
    block: [usize; 2],
    stored: StoredTensor,
    mut values: Vec<f32>,
) -> Result<Fp8Scales> {
    let shards = count_shards(layer, [n, k], block, stored)?;
    if block == PER_TENSOR && shards == 1 {
        return Ok(Fp8Scales::Tensor(values[0]));
    }
    let ([height, width], shard_rows) = (block, n / shards);
    if !width.is_multiple_of(FP8_BLOCK) && width < k {
        return Err(stored.unsupported(format_args!(
            "FP8 blocks of {height} x {width} are not supported; their width must be a multiple of {FP8_BLOCK}"
        )));
    }
    let [down, across] = [shard_rows.div_ceil(height), k.div_ceil(width)];
    if layer.transposed {
        values = layer.checked(matrix::transpose(&values, shards * down))?;
    }
    let (rows, values) = (layer.rows(n), &values);
    let starts = (0..k).step_by(if width == usize::MAX { k } else { FP8_BLOCK });
    let of_row = |row| {
        let row = rows.source(row);
        let line = &values[(row / shard_rows * down + row % shard_rows / height) * across..];
        starts.clone().map(move |column| line[column / width])
    };
    let scales =
        layer.checked(buffer::try_collect(rows.count * starts.len(), (0..rows.count).flat_map(of_row)))?;
    Ok(if width == usize::MAX { Fp8Scales::Channel(scales) } else { Fp8Scales::Block(scales) })
}

/// How many runs of rows were quantised apart, so that each starts a new row of blocks. The model's own number comes
/// first, since its grid may have the same shape as a plain one. Gate and up may have been joined once quantised.
pub(super) fn count_shards(
    layer: &Layer,
    [n, k]: [usize; 2],
    block: [usize; 2],
    stored: StoredTensor,
) -> Result<usize> {
    let check = |shards: usize| {
        let [down, across] = [shards * (n / shards).div_ceil(block[0]), k.div_ceil(block[1])];
        let because =
            format_args!("{} with a scale for each {} x {}", Shape([n, k]), block[0].min(n), block[1].min(k));
        stored
            .shaped(&if layer.transposed { [across, down] } else { [down, across] }, because)
            .map(|_| shards)
    };
    let counts = [layer.row_shards, 1, if layer.is_half() { 2 } else { 1 }];
    let fitting =
        counts.into_iter().filter(|&shards| n.is_multiple_of(shards)).find_map(|shards| check(shards).ok());
    fitting.map_or_else(|| check(1), Ok)
}
