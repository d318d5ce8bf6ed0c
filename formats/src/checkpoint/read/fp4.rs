//! MXFP4 and NVFP4, as compressed-tensors, ModelOpt and gpt-oss store them.

use safetensors::Dtype;

use super::{Shape, checked_shape, refuse_stack};
use crate::checkpoint::error::Result;
use crate::checkpoint::layer::Layer;
use crate::checkpoint::tensor::StoredTensor;
use crate::format::{Window, covering};
use crate::{Codes, Fp4Scales, Fp4Weights, MXFP4_BLOCK, NVFP4_BLOCK, Weights, buffer};

/// Layers that are stored alone.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(in crate::checkpoint) struct Fp4 {
    pub(super) layout: Layout,
    pub(super) made_for_4_bit_x: bool,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Layout {
    CompressedMx,
    /// Its `weight_global_scale` divides.
    CompressedNv,
    /// Its `weight_scale_2` multiplies.
    ModelOptNv,
}

impl Fp4 {
    pub(super) fn block_size(self) -> usize {
        match self.layout {
            Layout::CompressedMx => MXFP4_BLOCK,
            Layout::CompressedNv | Layout::ModelOptNv => NVFP4_BLOCK,
        }
    }

    pub(super) fn read(self, layer: &Layer) -> Result<Weights> {
        refuse_stack(layer)?;
        let name = if self.layout == Layout::ModelOptNv { "weight" } else { "weight_packed" };
        let packed = layer.matrix_named(name)?.of_type(Dtype::U8)?;
        let [n, pairs] = packed.matrix()?;
        let shape @ [_, k] = checked_shape(layer, [n, 2 * pairs])?;
        let because = format_args!("{} in blocks of {}", Shape(shape), self.block_size());
        let stored = layer.required("weight_scale")?.shaped(&[n, k.div_ceil(self.block_size())], because)?;
        let tensor_scale = |part| layer.required(part)?.shaped(&[1], "a scale for the whole tensor");
        let window = layer.narrow(shape, self.block_size());
        let scales = match self.layout {
            Layout::CompressedMx => {
                let blocks = covering(&window.columns, MXFP4_BLOCK);
                Fp4Scales::Mx(layer.checked(window.table(exponents(stored)?.bytes, &blocks))?)
            }
            Layout::CompressedNv => {
                two_levels(layer, stored, &window, tensor_scale("weight_global_scale")?.reciprocals()?[0])?
            }
            Layout::ModelOptNv => {
                two_levels(layer, stored, &window, tensor_scale("weight_scale_2")?.finite()?[0])?
            }
        };
        // It serves only to round x to 4 bits.
        layer.optional("input_global_scale");
        let codes = window
            .table(packed.bytes, &covering(&window.columns, 2))
            .and_then(|bytes| Codes::from_bytes(4, window.shape(), bytes));
        let weights =
            Fp4Weights::new(layer.checked(codes)?, scales).map_err(|error| stored.refused(error))?;
        Ok(Fp4Weights { made_for_4_bit_x: self.made_for_4_bit_x, ..weights }.into())
    }
}

/// An expert of gpt-oss, whose `quant_method` is `mxfp4`.
pub(super) fn read_gpt_oss(layer: &Layer) -> Result<Weights> {
    if !layer.is_in_blocks() || layer.is_half() {
        return Err(layer.matrix.unsupported(
            "lowbit reads the method `mxfp4` only as the `experts.*_blocks` of a model whose `model_type` is `gpt_oss`",
        ));
    }
    let packed = layer.matrix.of_type(Dtype::U8)?;
    let &[stored_rows, blocks, 16] = packed.shape else {
        return Err(packed.malformed(format_args!(
            "an expert's shape is {:?}, but must be [N, K / 32, 16]",
            packed.shape
        )));
    };
    let shape = checked_shape(layer, layer.shape()?)?;
    let stored =
        exponents(layer.required("scales")?)?.shaped(&[stored_rows, blocks], Shape(layer.stored_shape()?))?;
    let window = layer.narrow(shape, MXFP4_BLOCK);
    let rows = layer.rows(stored_rows).part(&window.rows);
    // Each of the tensor's bytes stands for this many columns.
    let part = |tensor: StoredTensor, columns: usize| {
        let (width, kept) = (tensor.bytes.len() / stored_rows, covering(&window.columns, columns));
        buffer::try_concat((0..rows.count).map(|row| &tensor.bytes[rows.source(row) * width..][kept.clone()]))
    };
    let codes =
        layer.checked(part(packed, 2).and_then(|bytes| Codes::from_bytes(4, window.shape(), bytes)))?;
    let weights =
        part(stored, MXFP4_BLOCK).and_then(|exponents| Fp4Weights::new(codes, Fp4Scales::Mx(exponents)));
    weights.map(Weights::from).map_err(|error| stored.refused(error))
}

/// Writers store e8m0 under its own type, or as plain bytes.
fn exponents(stored: StoredTensor) -> Result<StoredTensor> {
    if stored.dtype == Dtype::F8_E8M0 { Ok(stored) } else { stored.of_type(Dtype::U8) }
}

fn two_levels(layer: &Layer, blocks: StoredTensor, window: &Window, tensor: f32) -> Result<Fp4Scales> {
    let blocks = bytemuck::cast_slice(blocks.of_type(Dtype::F8_E4M3)?.bytes);
    Ok(Fp4Scales::Nv {
        blocks: layer.checked(window.table(blocks, &covering(&window.columns, NVFP4_BLOCK)))?,
        channels: layer.checked(buffer::try_filled(tensor, window.rows.len()))?,
    })
}
