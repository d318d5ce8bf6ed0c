//! The tensors of compressed-tensors: packed integers, FP8, and 2:4 sparse FP8.

use safetensors::Dtype;

use super::compressed_config::{Compressed, Input, Kind};
use super::packing::{self, field, fields_per_word, words};
use super::{Shape, checked_shape, fp8};
use crate::checkpoint::error::Result;
use crate::checkpoint::layer::Layer;
use crate::checkpoint::tensor::StoredTensor;
use crate::weights::check_no_nan;
use crate::{
    ActivationScaling, Codes, E4m3, Fp8Scales, Fp8Weights, Groups, IntWeights, SparseWeights, Weights, buffer,
};

pub(super) fn read(config: &Compressed, layer: &Layer) -> Result<Weights> {
    let scheme = config.scheme(layer)?;
    super::refuse_stack(layer)?;
    match scheme.kind {
        Kind::Int { bits, symmetric, act_order } => {
            let packed = layer.matrix_named("weight_packed")?.of_type(Dtype::I32)?;
            let shape = checked_shape(layer, layer.required("weight_shape")?.dimensions()?)?;
            let because = format_args!("{} at {bits} bits", Shape(shape));
            packed.shaped(&[shape[0], shape[1].div_ceil(fields_per_word(bits))], because)?;
            let grid = Grid { shape, block: scheme.block };
            let scales = grid.for_each_row(grid.scales(layer)?);
            let groups = grid.groups(layer, act_order)?;
            let codes = packing::codes_from_words(bits, shape, buffer::copied(words(&packed)));
            let weights = layer.checked(codes.and_then(|codes| IntWeights::new(codes, groups, scales)))?;
            if symmetric && layer.optional("weight_zero_point").is_none() {
                return Ok(weights.into());
            }
            let points = grid.zero_points(layer.required("weight_zero_point")?, bits)?;
            layer.checked(weights.with_zero_points(grid.for_each_row(points))).map(Weights::from)
        }
        Kind::Fp8(input) if layer.matrix_kind() == "compressed" => read_sparse(layer, scheme.block, input),
        Kind::Fp8(input) => {
            let matrix = layer.matrix.of_type(Dtype::F8_E4M3)?;
            let shape = checked_shape(layer, matrix.matrix()?)?;
            let scales = Grid { shape, block: scheme.block }.fp8_scales(layer)?;
            let mut dense = layer.checked(Fp8Weights::new(
                shape,
                buffer::copied(bytemuck::cast_slice(matrix.bytes)),
                scales,
            ))?;
            dense.activations = activations(layer, input, &dense.scales)?;
            // The same values on a faster kernel. A layer that pruning skipped stays dense.
            let sparse = config.pruned_two_of_four.then(|| SparseWeights::from_dense(&dense).ok()).flatten();
            Ok(sparse.map_or_else(|| dense.into(), Weights::from))
        }
    }
}

fn read_sparse(layer: &Layer, block: [usize; 2], input: Input) -> Result<Weights> {
    let shape @ [n, k] = checked_shape(layer, layer.required("shape")?.dimensions()?)?;
    let kept = layer.matrix.of_type(Dtype::F8_E4M3)?.shaped(&[n, 2 * k.div_ceil(4)], Shape(shape))?;
    let bitmask = layer.required("bitmask")?.of_type(Dtype::U8)?.shaped(&[n, k.div_ceil(8)], Shape(shape))?;
    let scales = Grid { shape, block }.fp8_scales(layer)?;
    let activations = activations(layer, input, &scales)?;
    let values: &[E4m3] = bytemuck::cast_slice(kept.bytes);
    let compress = |scales| {
        if let Some(sparse) = adopt(shape, values, bitmask.bytes, &scales) {
            return Ok(sparse);
        }
        SparseWeights::from_bitmask(shape, values, bitmask.bytes, scales).map_err(|error| {
            let at_fault = if values.iter().any(|value| value.is_nan()) { kept } else { bitmask };
            at_fault.malformed(error)
        })
    };
    if matches!(scales, Fp8Scales::Block(_)) || activations == ActivationScaling::Block {
        // Only the dense kernel has block scales.
        return Ok(Fp8Weights { scales, activations, ..compress(Fp8Scales::Tensor(1.0))?.to_dense() }.into());
    }
    Ok(SparseWeights { activations, ..compress(scales)? }.into())
}

/// The positions for a byte of the bitmask, or zero unless each of its nibbles keeps two columns.
const POSITIONS: [u8; 256] = {
    let (mut table, mut mask) = ([0; 256], 0);
    while mask < 256 {
        let (low, high) = (mask as u32 & 15, mask as u32 >> 4);
        if low.count_ones() == 2 && high.count_ones() == 2 {
            table[mask] =
                (low.trailing_zeros() | low.ilog2() << 2 | high.trailing_zeros() << 4 | high.ilog2() << 6)
                    as u8;
        }
        mask += 1;
    }
    table
};

/// The usual 2:4 layer, whose kept values are in their final order already. Anything else, faults included, is
/// left to the much slower [`SparseWeights::from_bitmask`].
fn adopt([n, k]: [usize; 2], kept: &[E4m3], bitmask: &[u8], scales: &Fp8Scales) -> Option<SparseWeights> {
    let scales = match scales {
        Fp8Scales::Tensor(scale) => vec![*scale; n],
        Fp8Scales::Channel(scales) => scales.clone(),
        Fp8Scales::Block(_) => return None,
    };
    let positions: Vec<u8> = bitmask.iter().map(|&mask| POSITIONS[usize::from(mask)]).collect();
    if !k.is_multiple_of(8) || positions.contains(&0) || check_no_nan(kept, k / 2).is_err() {
        return None;
    }
    let positions = Codes::from_bytes(4, [n, k / 4], positions).ok()?;
    let activations = ActivationScaling::Token;
    Some(SparseWeights {
        shape: [n, k],
        values: buffer::copied(kept),
        positions,
        scales,
        activations,
        bias: None,
    })
}

fn activations(layer: &Layer, input: Input, scales: &Fp8Scales) -> Result<ActivationScaling> {
    match (input, scales) {
        (Input::Static, _) => fp8::input_scale(layer),
        (Input::Dynamic(scaling), _) => Ok(scaling),
        (Input::Unstated, Fp8Scales::Block(_)) => Ok(ActivationScaling::Block),
        (Input::Unstated, _) => Ok(ActivationScaling::Token),
    }
}

/// A matrix cut into blocks that each have a scale. Tensor, channel and group scales are special cases.
struct Grid {
    shape: [usize; 2],
    block: [usize; 2],
}

impl Grid {
    fn size(&self) -> [usize; 2] {
        [0, 1].map(|axis| self.shape[axis].div_ceil(self.block[axis]))
    }

    fn check<'a>(&self, tensor: StoredTensor<'a>, size: [usize; 2]) -> Result<StoredTensor<'a>> {
        let [height, width] = [0, 1].map(|axis| self.block[axis].min(self.shape[axis]));
        tensor.shaped(&size, format_args!("{} with a scale for each {height} x {width}", Shape(self.shape)))
    }

    fn scales(&self, layer: &Layer) -> Result<Vec<f32>> {
        self.check(layer.required("weight_scale")?, self.size())?.finite()
    }

    /// Repeats each row of blocks for the matrix rows that it covers.
    fn for_each_row<T: Copy>(&self, table: Vec<T>) -> Vec<T> {
        let ([height, _], [_, across]) = (self.block, self.size());
        if height == 1 {
            return table;
        }
        (0..self.shape[0]).flat_map(|row| &table[row / height * across..][..across]).copied().collect()
    }

    fn fp8_scales(&self, layer: &Layer) -> Result<Fp8Scales> {
        let (scales, stored) = (self.scales(layer)?, layer.required("weight_scale")?);
        match self.block {
            [usize::MAX, usize::MAX] => Ok(Fp8Scales::Tensor(scales[0])),
            [1, usize::MAX] => Ok(Fp8Scales::Channel(scales)),
            block => {
                Fp8Scales::from_blocks(self.shape, block, &scales).map_err(|error| stored.unsupported(error))
            }
        }
    }

    fn groups(&self, layer: &Layer, act_order: bool) -> Result<Groups> {
        let [_, count] = self.size();
        if count == 1 {
            return Ok(Groups::PerChannel);
        }
        let index =
            if act_order { Some(layer.required("weight_g_idx")?) } else { layer.optional("weight_g_idx") };
        match index {
            // All -1 is the writer's placeholder for the natural order.
            Some(index) if index.integers()?.iter().any(|&group| group != -1) => {
                packing::indexed_groups(index, self.shape, count)
            }
            _ => Ok(Groups::Size(self.block[1])),
        }
    }

    /// Unsigned zero points, from words packed along N, or from the signed values of old releases.
    fn zero_points(&self, stored: StoredTensor, bits: u32) -> Result<Vec<u8>> {
        let ([down, across], per_word) = (self.size(), fields_per_word(bits));
        let is_unpacked =
            stored.dtype != Dtype::I32 || (down > 1 && stored.shaped(&[down, across], "").is_ok());
        if is_unpacked {
            let middle = 1 << (bits - 1);
            let unsigned =
                |(at, point): (usize, i64)| match (-middle..middle).contains(&point) {
                    true => Ok((point + middle) as u8),
                    false => Err(stored
                        .malformed(format_args!("element {at} is {point}, which {bits} bits cannot hold"))),
                };
            return self
                .check(stored, [down, across])?
                .integers()?
                .into_iter()
                .enumerate()
                .map(unsigned)
                .collect();
        }
        let words = words(&self.check(stored, [down.div_ceil(per_word), across])?);
        packing::unpack_rows(words, [down, across], bits, |word, index| field(word, bits, index))
            .map_err(|error| stored.refused(error))
    }
}
