//! GPTQ, as AutoGPTQ and GPTQModel write it.

use safetensors::Dtype;

use super::integer::Packing;
use super::packing::{self, field, fields_per_word, words};
use super::{checked_shape, matrix};
use crate::checkpoint::error::Result;
use crate::checkpoint::layer::Layer;
use crate::checkpoint::tensor::StoredTensor;
use crate::format::covering;
use crate::{IntWeights, Weights};

/// `version_1` is the label's word that zero points are stored less one.
pub(super) fn read(layer: &Layer, settings: &Packing, version_1: bool) -> Result<Weights> {
    let packed = layer.matrix_named("qweight")?.of_type(Dtype::I32)?;
    let (scales, zeros) = (layer.required("scales")?, layer.required("qzeros")?);
    let ([depth, n], bits) = (packed.matrix()?, settings.bits);
    let shape = checked_shape(layer, [n, columns(layer, depth, bits)])?;
    let groups = packing::groups(layer, "g_idx", shape, &settings.groups, settings.act_order)?;
    let scales = packing::scales(scales, shape, &groups)?;
    let offset = zero_offset(zeros, settings, version_1);
    let read_point = |word: u32, index| field(word.wrapping_add(offset), bits, index);
    let zero_points = packing::zero_points(zeros, bits, shape, &groups, read_point)?;
    let window = layer.narrow(shape, fields_per_word(bits));
    let depths = covering(&window.columns, fields_per_word(bits));
    let weights = matrix::transpose_part(words(&packed), n, [&depths, &window.rows], depths.len())
        .and_then(|words| packing::codes_from_words(bits, window.shape(), words))
        .and_then(|codes| IntWeights::in_window(&window, shape[1], codes, groups, scales, Some(zero_points)));
    layer.checked(weights).map(Weights::from)
}

/// K, for `depth` rows of words. Only `g_idx` can tell that the last is not full.
pub(super) fn columns(layer: &Layer, depth: usize, bits: u32) -> usize {
    let indexed = layer.peek("g_idx").map(|index| index.shape.iter().product::<usize>());
    let fills = |k: &usize| k.saturating_mul(bits as usize).div_ceil(32) == depth;
    indexed.filter(fills).unwrap_or(depth * 32 / bits as usize)
}

/// What to add to a whole word of stored zero points. Version 1 subtracted across the word, with borrows.
fn zero_offset(zeros: StoredTensor, &Packing { bits, symmetric, .. }: &Packing, version_1: bool) -> u32 {
    let ones = u32::MAX / ((1 << bits) - 1);
    let middle = ones << (bits - 1);
    // A symmetric zero point is always the middle code, which exposes a wrong label.
    let all_are = |value: u32| words(&zeros).iter().all(|word| *word == value.to_le_bytes());
    match symmetric {
        true if all_are(middle) => 0,
        true if all_are(middle - ones) => ones,
        _ => u32::from(version_1) * ones,
    }
}
