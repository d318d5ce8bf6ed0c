//! `quant_method: "fp8"`: DeepSeek's blocks, and the older files with one scale.

use safetensors::Dtype;

use super::{Shape, matrix};
use crate::checkpoint::error::Result;
use crate::checkpoint::json::Section;
use crate::checkpoint::layer::Layer;
use crate::checkpoint::tensor::StoredTensor;
use crate::{ActivationScaling, E4m3, FP8_BLOCK, Fp8Scales, Fp8Weights, Weights};

#[derive(Debug)]
pub(in crate::checkpoint) struct Fp8 {
    block: Option<[usize; 2]>,
    /// GPTQModel's scales divide.
    divides: bool,
    static_input: bool,
}

impl Fp8 {
    pub fn parse(settings: &Section) -> Result<Self> {
        settings.one_of(&["fmt"], &["e4m3", "float8_e4m3fn"])?;
        Ok(Self {
            block: parse_block(settings, "weight_block_size")?,
            divides: settings.name(&["weight_scale_semantics"])?.as_deref() == Some("inverse"),
            static_input: settings.one_of(&["activation_scheme"], &["dynamic", "static"])? == "static",
        })
    }

    pub fn read(&self, layer: &Layer) -> Result<Weights> {
        layer.matrix.of_type(Dtype::F8_E4M3)?;
        let (shape, codes) = matrix::elements::<1, E4m3>(layer)?;
        let stored_shape = layer.stored_shape()?;
        let stored = layer.optional("weight_scale_inv").or_else(|| layer.optional("weight_scale"));
        let stored = stored.map_or_else(|| layer.required("weight_scale_inv"), Ok)?;
        let values = if self.divides { stored.reciprocals()? } else { stored.finite()? };
        let scales = match (self.block, values.len()) {
            (None, 1) => Fp8Scales::Tensor(values[0]),
            (None, _) if stored.shaped(&[stored_shape[0]], "").is_ok() => {
                Fp8Scales::Channel(matrix::own_rows(layer, values, 1))
            }
            // The size that `transformers` takes where the config gives none.
            (block, _) => block_scales(layer, stored, block.unwrap_or([FP8_BLOCK; 2]), values)?,
        };
        let mut weights = layer.checked(Fp8Weights::new(shape, codes, scales))?;
        if self.static_input {
            weights.activations = input_scale(layer)?;
        }
        Ok(weights.into())
    }
}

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

fn block_scales(
    layer: &Layer,
    stored: StoredTensor,
    block: [usize; 2],
    mut values: Vec<f32>,
) -> Result<Fp8Scales> {
    let [n, k] = layer.stored_shape()?;
    let because = format_args!("{} in blocks of {} x {}", Shape([n, k]), block[0], block[1]);
    let [down, across] = [n.div_ceil(block[0]), k.div_ceil(block[1])];
    stored.shaped(&if layer.transposed { [across, down] } else { [down, across] }, because)?;
    if layer.transposed {
        values = layer.checked(matrix::transpose(&values, down))?;
    }
    match Fp8Scales::from_blocks([n, k], block, &values).map_err(|error| stored.unsupported(error))? {
        Fp8Scales::Block(scales) => {
            Ok(Fp8Scales::Block(matrix::own_rows(layer, scales, k.div_ceil(FP8_BLOCK))))
        }
        other => Ok(other),
    }
}

/// The calibrated scale of a layer's activations.
pub(super) fn input_scale(layer: &Layer) -> Result<ActivationScaling> {
    let stored = layer.optional("activation_scale").map_or_else(|| layer.required("input_scale"), Ok)?;
    let scale = stored.shaped(&[1], "static activations")?.finite()?[0];
    ActivationScaling::Static(scale).validated().map_err(|error| stored.malformed(error))
}
