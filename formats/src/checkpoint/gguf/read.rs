//! Turns a layer's rows into logical weights, without changing a value.

use std::ops::Range;

use bytemuck::Pod;
use half::{bf16, f16};
use rayon::prelude::*;
use safetensors::Dtype;

use super::blocks::{Block, fields};
use super::types::{self, Coding, Integers, Type};
use super::{Gguf, Layer, k_blocks};
use crate::checkpoint::error::Result;
use crate::checkpoint::slices::Part;
use crate::error::check_length;
use crate::format::Window;
use crate::limits::check_shape;
use crate::number::e8m0_to_f32;
use crate::{
    Codes, Error, Fp4Scales, Fp4Weights, Groups, IntWeights, K_SPAN, KQuantWeights, MXFP4_BLOCK, PlainValues,
    PlainWeights, Slice, Weights, buffer, threads,
};

/// A layer's rows, as GGUF stores them.
struct StoredRows<'a> {
    /// The stored row for each of the layer's.
    source: &'a (dyn Fn(usize) -> usize + Sync),
    shape: [usize; 2],
    bytes: &'a [u8],
    /// From one stored row to the next.
    stride: usize,
    /// The bytes of each that hold the layer's columns.
    kept: Range<usize>,
}

impl Weights {
    /// Takes the bytes of an `[N, K]` GGUF tensor that is already in memory, without changing a weight. `type_name` is
    /// GGUF's, such as `Q4_K` or `F16`.
    ///
    /// ```
    /// use lowbit_formats::{Weights, f16};
    /// let block = [&f16::from_f32(0.5).to_le_bytes()[..], &[6; 32]].concat();
    /// assert_eq!(Weights::from_gguf_blocks("Q8_0", [1, 32], &block)?.dequantize_row(0), [3.0; 32]);
    /// # Ok::<(), lowbit_formats::Error>(())
    /// ```
    ///
    /// # Errors
    /// A type that lowbit does not read, rows that are not whole blocks, the wrong number of bytes, or a scale that is
    /// not finite.
    pub fn from_gguf_blocks(type_name: &str, [n, k]: [usize; 2], bytes: &[u8]) -> crate::Result<Self> {
        let kind = types::named(type_name)?;
        check_shape(n, k)?;
        if !k.is_multiple_of(kind.block_weights) {
            return Err(Error::Invalid(format!(
                "K is {k}, but a row of {type_name} is whole blocks of {} weights",
                kind.block_weights
            )));
        }
        let row_bytes = k / kind.block_weights * kind.block_bytes;
        check_length("the array of the blocks' bytes", bytes.len(), n * row_bytes)?;
        threads::run(|| {
            StoredRows { source: &|row| row, shape: [n, k], bytes, stride: row_bytes, kept: 0..row_bytes }
                .weights(kind)
        })
    }
}

pub(super) fn layer(model: &Gguf, layer: &Layer, wanted: Option<&Slice>) -> Result<Part> {
    let (matrix, shape) = (layer.matrix, [layer.rows.count, layer.matrix.columns()]);
    let (kind, stored) = (matrix.kind()?, matrix.stored()?);
    check_shape(shape[0], shape[1]).map_err(|error| matrix.unsupported(error))?;
    let window = wanted.and_then(|slice| slice.window(shape, kind.block_weights));
    let Window { rows, columns, .. } = window.unwrap_or(Window::whole(shape));
    let bias = bias(model, layer)?.filter(|_| columns.start == 0).map(|bias| bias[rows.clone()].to_vec());
    let bytes_before = |column: usize| column / kind.block_weights * kind.block_bytes;
    StoredRows {
        source: &|row| layer.source(rows.start + row),
        shape: [rows.len(), columns.len()],
        bytes: stored.bytes,
        stride: matrix.row_bytes()?,
        kept: bytes_before(columns.start)..bytes_before(columns.end),
    }
    .weights(kind)
    .and_then(|weights| bias.into_iter().try_fold(weights, Weights::with_bias))
    .map(|weights| Part { weights, whole: shape })
    .map_err(|error| stored.refused(error))
}

/// Also refuses any other companion of the matrix, such as a `.scale`.
fn bias(model: &Gguf, layer: &Layer) -> Result<Option<Vec<f32>>> {
    let mut bias = None;
    // A tied head has the companions of the embeddings too, but for their bias.
    let tied = Some(layer.matrix.module()).filter(|&module| module != layer.module);
    let prefixes = Vec::from_iter([layer.module].into_iter().chain(tied).map(|module| format!("{module}.")));
    for (prefix, tensor) in
        prefixes.iter().flat_map(|prefix| model.tensors_under(prefix).map(move |tensor| (prefix, tensor)))
    {
        match &tensor.entry.name[prefix.len()..] {
            "weight" => {}
            "bias" if *prefix != prefixes[0] => {}
            "bias" => {
                let shape = &layer.matrix.entry.shape;
                let stored = tensor
                    .stored()?
                    .shaped(&shape[..shape.len() - 1], format_args!("a matrix of {shape:?}"))?;
                let values = stored.finite()?;
                let own = (0..layer.rows.count).map(|row| values[layer.source(row)]);
                bias =
                    Some(buffer::try_collect(layer.rows.count, own).map_err(|error| stored.refused(error))?);
            }
            _ => {
                return Err(tensor.unsupported(format_args!(
                    "it could change the result of `{}`, and lowbit does not apply it",
                    layer.module
                )));
            }
        }
    }
    Ok(bias)
}

impl StoredRows<'_> {
    fn weights(&self, kind: &Type) -> crate::Result<Weights> {
        match kind.coding {
            Coding::Plain(Dtype::F16) => self.plain::<f16>(),
            Coding::Plain(Dtype::BF16) => self.plain::<bf16>(),
            Coding::Plain(_) => self.plain::<f32>(),
            Coding::Blocks(integers) => self.integers(kind, integers).map(Weights::from),
            Coding::KQuant(bits) => self.k_quant(kind, bits).map(Weights::from),
            Coding::Mxfp4 => self.mxfp4(kind).map(Weights::from),
        }
    }

    fn row(&self, row: usize) -> &[u8] {
        &self.bytes[(self.source)(row) * self.stride..][self.kept.clone()]
    }

    fn plain<T: Pod + Send>(&self) -> crate::Result<Weights>
    where
        PlainValues: From<Vec<T>>,
    {
        let [n, k] = self.shape;
        let mut values = buffer::try_zeroed::<T>(n * k)?;
        let rows = values.par_chunks_mut(k).with_min_len(buffer::SHARE.div_ceil(k)).enumerate();
        rows.for_each(|(row, out)| bytemuck::cast_slice_mut(out).copy_from_slice(self.row(row)));
        PlainWeights::new(self.shape, values).map(Weights::from)
    }

    fn bad_scale(&self, row: usize, block: usize) -> Error {
        let row = (self.source)(row);
        Error::Invalid(format!(
            "block {block} of row {row} has a scale that is NaN, or that makes a weight infinite"
        ))
    }

    fn mxfp4(&self, kind: &Type) -> crate::Result<Fp4Weights> {
        let blocks = |row: usize| self.row(row).chunks_exact(kind.block_bytes);
        let codes = Codes::from_rows(4, self.shape, |row, codes| {
            for (codes, block) in codes.as_chunks_mut().0.iter_mut().zip(blocks(row)) {
                *codes = fields::<MXFP4_BLOCK>(&block[1..], 4, MXFP4_BLOCK / 2);
            }
        })?;
        let [n, k] = self.shape;
        let exponents =
            buffer::try_collect(n * k / MXFP4_BLOCK, (0..n).flat_map(blocks).map(|block| block[0]))?;
        if let Some(at) = exponents.iter().position(|&byte| e8m0_to_f32(byte).is_nan()) {
            return Err(self.bad_scale(at / (k / MXFP4_BLOCK), at % (k / MXFP4_BLOCK)));
        }
        Fp4Weights::new(codes, Fp4Scales::Mx(exponents))
    }

    fn k_quant(&self, kind: &Type, bits: u32) -> crate::Result<KQuantWeights> {
        let ([n, k], blocks) = (self.shape, |row: usize| self.row(row).chunks_exact(kind.block_bytes));
        let spans = (0..n).flat_map(blocks).flat_map(|block| k_blocks::scales(bits, block));
        let scales = buffer::try_collect(n * k / K_SPAN, spans)?;
        if let Some(at) = scales.iter().position(|span| !(span.d.is_finite() && span.m.is_finite())) {
            return Err(self.bad_scale(at * K_SPAN / k, at * K_SPAN % k / k_blocks::WEIGHTS));
        }
        let fill = |row: usize, codes: &mut [u8]| {
            for (codes, block) in codes.as_chunks_mut().0.iter_mut().zip(blocks(row)) {
                *codes = k_blocks::codes(bits, block);
            }
        };
        KQuantWeights::from_rows(bits, self.shape, fill, scales)
    }

    fn integers(&self, kind: &Type, integers: Integers) -> crate::Result<IntWeights> {
        let ([n, k], Integers { bits, zero_point, group_size, has_addends, .. }) = (self.shape, integers);
        let (groups, code_bytes) = (k / group_size, k * bits as usize / 8);
        let mut codes = buffer::try_zeroed::<u8>(n * code_bytes)?;
        let mut scales = buffer::try_zeroed::<f32>(n * groups)?;
        // Without addends there is one for each row, which nothing reads, so that all types share the loop.
        let addends_in_row = if has_addends { groups } else { 1 };
        let mut addends = buffer::try_zeroed::<f32>(n * addends_in_row)?;
        let rows = (
            codes.par_chunks_mut(code_bytes),
            scales.par_chunks_mut(groups),
            addends.par_chunks_mut(addends_in_row),
        );
        let rows = rows.into_par_iter().with_min_len(buffer::SHARE.div_ceil(k)).enumerate();
        let outcomes = rows.map(|(row, (codes, scales, addends))| {
            unpack_row(self.row(row), kind, integers, codes, scales, addends)
                .map_err(|block| self.bad_scale(row, block))
        });
        outcomes.find_first(|outcome| outcome.is_err()).transpose()?;

        let mut weights =
            IntWeights::new(Codes::from_bytes(bits, self.shape, codes)?, Groups::Size(group_size), scales)?;
        if zero_point != weights.middle_code() {
            weights = weights.with_zero_points(buffer::try_filled(zero_point, n * groups)?)?;
        }
        if has_addends { weights.with_zeros(addends) } else { Ok(weights) }
    }
}

/// Fails with the number of the first block that has a weight that is not finite.
fn unpack_row(
    stored: &[u8],
    kind: &Type,
    integers: Integers,
    codes: &mut [u8],
    scales: &mut [f32],
    addends: &mut [f32],
) -> std::result::Result<(), usize> {
    let (mut block, groups) = (Block::EMPTY, kind.block_weights / integers.group_size);
    let codes = codes.chunks_exact_mut(kind.block_weights * integers.bits as usize / 8);
    let code = |q: i8| integers.zero_point.wrapping_add_signed(q);
    for (number, (bytes, codes)) in stored.chunks_exact(kind.block_bytes).zip(codes).enumerate() {
        (integers.unpack)(bytes, &mut block);
        if !block.scales[..groups].iter().chain(&block.addends[..groups]).all(|value| value.is_finite()) {
            return Err(number);
        }
        if integers.bits == 4 {
            let pairs = block.q.as_chunks().0;
            codes.iter_mut().zip(pairs).for_each(|(byte, &[low, high])| *byte = code(low) | code(high) << 4);
        } else {
            codes.iter_mut().zip(&block.q).for_each(|(byte, &q)| *byte = code(q));
        }
        scales[number * groups..][..groups].copy_from_slice(&block.scales[..groups]);
        if integers.has_addends {
            addends[number * groups..][..groups].copy_from_slice(&block.addends[..groups]);
        }
    }
    Ok(())
}
