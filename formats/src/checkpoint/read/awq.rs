//! AWQ's GEMM layout.

use rayon::prelude::*;
use safetensors::Dtype;

use super::integer::Packing;
use super::packing::{self, Word, field, words};
use super::{checked_shape, matrix};
use crate::checkpoint::error::Result;
use crate::checkpoint::layer::Layer;
use crate::format::{Window, covering};
use crate::{IntWeights, Weights};

const BITS: u32 = 4;
/// The nibble that holds each of a word's eight channels.
const NIBBLE_OF: [usize; 8] = [0, 4, 1, 5, 2, 6, 3, 7];

pub(super) fn read(layer: &Layer, settings: &Packing, needs_zero_points: bool) -> Result<Weights> {
    let packed = layer.matrix_named("qweight")?.of_type(Dtype::I32)?;
    let [k, across] = packed.matrix()?;
    let shape = checked_shape(layer, [across * NIBBLE_OF.len(), k])?;
    // GPTQModel may write `desc_act` for AWQ, which has no act-order.
    let groups = packing::groups(layer, "g_idx", shape, &settings.groups, false)?;
    let scales = packing::scales(layer.required("scales")?, shape, &groups)?;
    let zeros = if needs_zero_points { Some(layer.required("qzeros")?) } else { layer.optional("qzeros") };
    let read_field = |word, channel: usize| field(word, BITS, NIBBLE_OF[channel]);
    let zero_points =
        zeros.map(|zeros| packing::zero_points(zeros, BITS, shape, &groups, read_field)).transpose()?;

    let window = layer.narrow(shape, 1);
    let weights = pack_along_k(words(&packed), across, &window)
        .and_then(|words| packing::codes_from_words(BITS, window.shape(), words))
        .and_then(|codes| IntWeights::in_window(&window, k, codes, groups, scales, zero_points));
    layer.checked(weights).map(Weights::from)
}

/// Turns a window of `[K, N / 8]` words into `[N, K / 8]`.
fn pack_along_k(words: &[Word], across: usize, window: &Window) -> crate::Result<Vec<Word>> {
    let (depth, eights) = (window.columns.len().div_ceil(8), covering(&window.rows, 8));
    let mut result = matrix::transpose_part(words, across, [&window.columns, &eights], 8 * depth)?;
    // Each row now holds eight channels, which are separated where they lie.
    result.par_chunks_mut(8 * depth).for_each_init(Vec::new, |mixed, channels| {
        channels.clone_into(mixed);
        for (at, square) in mixed.as_chunks::<8>().0.iter().enumerate() {
            let square = transpose_nibbles(square.map(u32::from_le_bytes));
            for (channel, nibble) in NIBBLE_OF.into_iter().enumerate() {
                channels[channel * depth + at] = square[nibble].to_le_bytes();
            }
        }
    });
    result.drain(..window.rows.start % 8 * depth);
    result.truncate(window.rows.len() * depth);
    Ok(result)
}

/// Transposes 8 x 8 nibbles, by swapping the off-diagonal quarters of ever smaller squares.
#[inline]
fn transpose_nibbles(mut rows: [u32; 8]) -> [u32; 8] {
    for (size, low_halves) in [(4, 0x0000_ffff), (2, 0x00ff_00ff), (1, 0x0f0f_0f0f)] {
        for pair in 0..4 {
            let upper = pair / size * 2 * size + pair % size;
            let difference = (rows[upper] >> (4 * size) ^ rows[upper + size]) & low_halves;
            rows[upper] ^= difference << (4 * size);
            rows[upper + size] ^= difference;
        }
    }
    rows
}
