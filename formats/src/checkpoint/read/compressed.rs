//! The tensors of compressed-tensors: integers, 4-bit floats, FP8, and 2:4 sparse FP8.

use safetensors::Dtype;

use super::compressed_config::Compressed;
use super::compressed_scheme::Kind;
use super::fp8::Fp8;
use super::packing::{self, field, fields_per_word, words};
use super::{Shape, checked_shape};
use crate::checkpoint::error::Result;
use crate::checkpoint::layer::Layer;
use crate::checkpoint::tensor::StoredTensor;
use crate::format::{Window, covering};
use crate::fp8::check_no_nan;
use crate::{
    ActivationScaling, Codes, E4m3, Error, Fp8Scales, Fp8Weights, Groups, IntWeights, SparseWeights, Weights,
    buffer,
};

pub(super) fn read(config: &Compressed, layer: &Layer) -> Result<Weights> {
    let scheme = config.scheme(layer)?;
    match scheme.kind {
        Kind::Int { bits, symmetric, act_order, input } => {
            super::refuse_stack(layer)?;
            let (shape, window, codes) = if layer.matrix_kind() == "weight" {
                unpacked_codes(layer, bits)
            } else {
                packed_codes(layer, bits)
            }?;
            let grid = Grid { shape, block: scheme.block };
            let scales = grid.check(layer.required("weight_scale")?, grid.size())?.finite()?;
            let scales = layer.checked(grid.for_each_row(scales))?;
            let groups = packing::groups(layer, "weight_g_idx", shape, &grid.natural_groups(), act_order)?;
            let mut points = None;
            if !symmetric || layer.optional("weight_zero_point").is_some() {
                let stored = grid.zero_points(layer.required("weight_zero_point")?, bits)?;
                points = Some(layer.checked(grid.for_each_row(stored))?);
            }
            let weights =
                layer.checked(IntWeights::in_window(&window, shape[1], codes, groups, scales, points))?;
            match input {
                Some(input) => input.apply(layer, weights),
                None => Ok(weights.into()),
            }
        }
        Kind::Fp4(fp4) => fp4.read(layer),
        Kind::Fp8(input) if layer.matrix_kind() == "compressed" => {
            read_sparse(layer, &Fp8::new(scheme.block, input))
        }
        Kind::Fp8(input) if config.pruned_two_of_four => {
            // The same values on a faster kernel. A layer that pruning skipped stays dense, and only all of it can tell.
            let fp8 = Fp8::new(scheme.block, input);
            let dense = fp8.read_dense(layer, |shape, _| Window::whole(shape))?;
            match SparseWeights::from_dense(&dense) {
                Ok(sparse) => Ok(sparse.into()),
                Err(error @ Error::OutOfMemory { .. }) => Err(layer.matrix.refused(error)),
                Err(_) => Ok(fp8.for_its_input(dense)),
            }
        }
        Kind::Fp8(input) => Fp8::new(scheme.block, input).read(layer),
    }
}

/// The layer's N and K, the part of it that was read, and that part's codes.
type CodesRead = ([usize; 2], Window, Codes);

fn packed_codes(layer: &Layer, bits: u32) -> Result<CodesRead> {
    let packed = layer.matrix_named("weight_packed")?.of_type(Dtype::I32)?;
    let shape = checked_shape(layer, layer.required("weight_shape")?.dimensions()?)?;
    let because = format_args!("{} at {bits} bits", Shape(shape));
    packed.shaped(&[shape[0], shape[1].div_ceil(fields_per_word(bits))], because)?;
    let window = layer.narrow(shape, fields_per_word(bits));
    let words =
        layer.checked(window.table(words(&packed), &covering(&window.columns, fields_per_word(bits))))?;
    let codes = layer.checked(packing::codes_from_words(bits, window.shape(), words))?;
    Ok((shape, window, codes))
}

/// `int-quantized` has a signed byte for each weight, even of 4 bits.
fn unpacked_codes(layer: &Layer, bits: u32) -> Result<CodesRead> {
    let stored = layer.matrix.of_type(Dtype::I8)?;
    let shape = checked_shape(layer, stored.matrix()?)?;
    let (window, values) = (layer.narrow(shape, 1), bytemuck::cast_slice(stored.bytes));
    let codes = match window.shape() {
        [n, k] if k == shape[1] => {
            Codes::from_signed(bits, [n, k], &values[window.rows.start * k..][..n * k])
        }
        part => {
            window.table(values, &window.columns).and_then(|values| Codes::from_signed(bits, part, &values))
        }
    };
    Ok((shape, window, layer.checked(codes)?))
}

fn read_sparse(layer: &Layer, fp8: &Fp8) -> Result<Weights> {
    let shape @ [n, k] = checked_shape(layer, layer.required("shape")?.dimensions()?)?;
    let kept = layer.matrix.of_type(Dtype::F8_E4M3)?.shaped(&[n, 2 * k.div_ceil(4)], Shape(shape))?;
    let bitmask = layer.required("bitmask")?.of_type(Dtype::U8)?.shaped(&[n, k.div_ceil(8)], Shape(shape))?;
    let scales = fp8.scales(layer, shape)?;
    let activations = fp8.activations(layer, &scales)?;
    let values: &[E4m3] = bytemuck::cast_slice(kept.bytes);
    let compress = |scales| {
        if let Some(sparse) = layer.checked(adopt(shape, values, bitmask.bytes, &scales))? {
            return Ok(sparse);
        }
        SparseWeights::from_bitmask(shape, values, bitmask.bytes, scales).map_err(|error| {
            let at_fault = if values.iter().any(|value| value.is_nan()) { kept } else { bitmask };
            at_fault.refused(error)
        })
    };
    if matches!(scales, Fp8Scales::Block(_)) || activations == ActivationScaling::Block {
        // Only the dense kernel has block scales.
        let dense = layer.checked(compress(Fp8Scales::Tensor(1.0))?.try_to_dense())?;
        return Ok(Fp8Weights { scales, activations, ..dense }.into());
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
fn adopt(
    [n, k]: [usize; 2],
    kept: &[E4m3],
    bitmask: &[u8],
    scales: &Fp8Scales,
) -> crate::Result<Option<SparseWeights>> {
    let scales = match scales {
        Fp8Scales::Tensor(scale) => buffer::try_filled(*scale, n)?,
        Fp8Scales::Channel(scales) => buffer::try_copied(scales)?,
        Fp8Scales::Block(_) => return Ok(None),
    };
    let positions =
        buffer::try_collect(bitmask.len(), bitmask.iter().map(|&mask| POSITIONS[usize::from(mask)]))?;
    if !k.is_multiple_of(8) || positions.contains(&0) || check_no_nan(kept, k / 2).is_err() {
        return Ok(None);
    }
    Ok(Some(SparseWeights {
        shape: [n, k],
        values: buffer::try_copied(kept)?,
        positions: Codes::from_bytes(4, [n, k / 4], positions)?,
        scales,
        activations: ActivationScaling::Token,
        bias: None,
    }))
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

    /// Repeats each row of blocks for the matrix rows that it covers.
    fn for_each_row<T: Copy>(&self, table: Vec<T>) -> crate::Result<Vec<T>> {
        let ([height, _], [_, across], n) = (self.block, self.size(), self.shape[0]);
        if height == 1 {
            return Ok(table);
        }
        buffer::try_collect(
            n * across,
            (0..n).flat_map(|row| &table[row / height * across..][..across]).copied(),
        )
    }

    fn natural_groups(&self) -> Groups {
        if self.size()[1] == 1 { Groups::PerChannel } else { Groups::Size(self.block[1]) }
    }

    /// Unsigned zero points, from words packed along N, or from the signed values of old releases.
    fn zero_points(&self, stored: StoredTensor, bits: u32) -> Result<Vec<u8>> {
        let ([down, across], per_word) = (self.size(), fields_per_word(bits));
        let is_unpacked =
            stored.dtype != Dtype::I32 || (down > 1 && stored.shaped(&[down, across], "").is_ok());
        if is_unpacked {
            let middle = 1 << (bits - 1);
            let points = self.check(stored, [down, across])?.integers()?;
            if let Some((at, point)) =
                points.iter().enumerate().find(|(_, point)| !(-middle..middle).contains(*point))
            {
                return Err(
                    stored.malformed(format_args!("element {at} is {point}, which {bits} bits cannot hold"))
                );
            }
            let unsigned = points.iter().map(|point| (point + middle) as u8);
            return buffer::try_collect(points.len(), unsigned).map_err(|error| stored.refused(error));
        }
        let words = words(&self.check(stored, [down.div_ceil(per_word), across])?);
        packing::unpack_rows(words, [down, across], bits, |word, index| field(word, bits, index))
            .map_err(|error| stored.refused(error))
    }
}
