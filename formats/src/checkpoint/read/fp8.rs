//! Dense e4m3 weights: `quant_method: "fp8"`, with DeepSeek's blocks or one scale, and fbgemm's.

use safetensors::Dtype;

use super::fp8_scales::{self, PER_CHANNEL, PER_TENSOR};
use super::unapplied::check_keys;
use super::{checked_shape, matrix};
use crate::checkpoint::error::Result;
use crate::checkpoint::json::Section;
use crate::checkpoint::layer::Layer;
use crate::format::Window;
use crate::{ActivationScaling, E4m3, FP8_BLOCK, Fp8A16Weights, Fp8Scales, Fp8Weights, Weights};

/// What writers call the weights' scales, and the calibrated scale of x.
const WEIGHT_SCALES: [&str; 4] = ["weight_scale_inv", "weight_scale", "scale", "qscale_weight"];
pub(super) const INPUT_SCALES: [&str; 4] = ["input_scale", "activation_scale", "act_scale", "qscale_act"];

/// What `transformers` takes where an fbgemm config has no `activation_scale_ub`.
const DEFAULT_CAP: f32 = 1200.0;

#[derive(Debug)]
pub(in crate::checkpoint) struct Fp8 {
    /// The rows and columns that share a scale, where the config says.
    block: Option<[usize; 2]>,
    /// The method's own name for the scales.
    scale_name: &'static str,
    /// GPTQModel's scales divide.
    divides: bool,
    /// A U8 scale is an exponent.
    has_exponents: bool,
    input: Input,
}

/// How an FP8 layer's activations are scaled.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Input {
    /// By block if the weights are, and otherwise by token.
    Usual,
    /// Not at all. Where x is quantised all the same, as it is on a GPU, it is as for `Usual`.
    Unquantised,
    Dynamic(ActivationScaling),
    Static,
    /// By token, under the config's cap if it has one.
    Capped(Option<f32>),
}

impl Fp8 {
    /// For a method whose `weight_scale` multiplies.
    pub(super) fn new(block: [usize; 2], input: Input) -> Self {
        Self { block: Some(block), scale_name: "weight_scale", divides: false, has_exponents: false, input }
    }

    pub fn parse(settings: &Section) -> Result<Self> {
        settings.one_of(&["fmt", "qformat_weight"], &["e4m3", "float8_e4m3fn", "fp8_e4m3"])?;
        settings.sections_under("dynamic")?.iter().try_for_each(|(_, own)| check_keys(own))?;
        if let Some(bits @ (..=7 | 9..=15)) = settings.get::<u32>(&["act_bits"])? {
            return Err(settings.unsupported("act_bits", bits, "FP8 weights with FP8 activations"));
        }
        // Mistral's own format calls a static scale `TENSOR`.
        let scheme = settings
            .one_of(&["activation_scheme", "qscheme_act"], &["dynamic", "static", "tensor", "no_scales"])?;
        let input = match (scheme, settings.get(&["act_per_tensor", "activation_per_tensor"])?) {
            ("static" | "tensor", _) => Input::Static,
            (_, Some(true)) => Input::Dynamic(ActivationScaling::Tensor),
            _ => Input::Usual,
        };
        Ok(Self {
            block: fp8_scales::parse_block(settings, "weight_block_size")?,
            scale_name: WEIGHT_SCALES[0],
            divides: settings.one_of(&["weight_scale_semantics"], &["multiplier", "inverse"])? == "inverse",
            has_exponents: settings.one_of(&["scale_fmt"], &["float", "ue8m0", "float32", "fp32"])?
                == "ue8m0",
            input,
        })
    }

    pub fn fbgemm(settings: &Section) -> Result<Self> {
        let keys = ["activation_scale_ub", "input_scale_ub"];
        let cap = settings.get::<f32>(&keys)?;
        if let Some(Err(error)) = cap.map(|cap| ActivationScaling::CappedToken(cap).validated()) {
            return Err(settings.malformed(keys[0], format_args!("is wrong: {error}")));
        }
        settings.one_of(&["activation_scheme"], &["dynamic"])?;
        Ok(Self::new(PER_CHANNEL, Input::Capped(cap)))
    }

    pub fn read(&self, layer: &Layer) -> Result<Weights> {
        self.read_dense(layer, |shape, k_unit| layer.narrow(shape, k_unit))
            .map(|dense| self.for_its_input(dense))
    }

    pub(super) fn for_its_input(&self, dense: Fp8Weights) -> Weights {
        if self.input == Input::Unquantised { Fp8A16Weights::new(dense).into() } else { dense.into() }
    }

    /// `part` chooses what is read, as [`Layer::narrow`] does.
    pub(super) fn read_dense(
        &self,
        layer: &Layer,
        part: impl FnOnce([usize; 2], usize) -> Window,
    ) -> Result<Fp8Weights> {
        if layer.matrix.dtype != Dtype::F8_E4M3 {
            return Err(layer.matrix.unsupported(format_args!(
                "its type is {}, but lowbit reads FP8 layers only as F8_E4M3: not e5m2, packed 4-bit floats, or \
                 wider floats that have a scale",
                layer.matrix.dtype
            )));
        }
        let shape = checked_shape(layer, layer.shape()?)?;
        let scales = self.scales(layer, layer.stored_shape()?)?;
        let window = part(shape, scales.k_unit());
        let (codes, scales) =
            (matrix::elements::<1, E4m3>(layer, &window)?, layer.checked(scales.slice(&window))?);
        let mut weights = layer.checked(Fp8Weights::new(window.shape(), codes, scales))?;
        weights.activations = self.activations(layer, &weights.scales)?;
        Ok(weights)
    }

    /// The scales of the layer's own rows, for a stored matrix of this shape.
    pub(super) fn scales(&self, layer: &Layer, shape: [usize; 2]) -> Result<Fp8Scales> {
        let name = [self.scale_name].into_iter().chain(WEIGHT_SCALES).find(|name| layer.peek(name).is_some());
        let mut stored = layer.required(name.unwrap_or(self.scale_name))?;
        if self.has_exponents && stored.dtype == Dtype::U8 {
            stored.dtype = Dtype::F8_E8M0;
        }
        let values = if self.divides { stored.reciprocals()? } else { stored.finite()? };
        let block = match self.block {
            None if values.len() == 1 => PER_TENSOR,
            Some(_) if values.len() == 1 && layer.expert.is_some() => PER_TENSOR,
            Some(block) => block,
            None if stored.shaped(&[shape[0]], "").is_ok() => PER_CHANNEL,
            None if values.len() == 2 && layer.is_half() => PER_TENSOR,
            // The size that `transformers` takes where the config gives none.
            None => [FP8_BLOCK; 2],
        };
        fp8_scales::arrange(layer, shape, block, stored, values)
    }

    pub(super) fn activations(&self, layer: &Layer, scales: &Fp8Scales) -> Result<ActivationScaling> {
        match (self.input, scales) {
            (Input::Usual | Input::Unquantised, Fp8Scales::Block(_)) => Ok(ActivationScaling::Block),
            (Input::Usual | Input::Unquantised, _) => Ok(ActivationScaling::Token),
            (Input::Dynamic(scaling), _) => Ok(scaling),
            (Input::Static, _) => static_scale(layer),
            (Input::Capped(cap), _) => capped(layer, cap),
        }
    }
}

pub(super) fn static_scale(layer: &Layer) -> Result<ActivationScaling> {
    let name = INPUT_SCALES.into_iter().find(|name| layer.peek(name).is_some());
    let stored = layer.required(name.unwrap_or(INPUT_SCALES[0]))?;
    let scale = stored.shaped(&[1], "static activations")?.finite()?[0];
    ActivationScaling::Static(scale).validated().map_err(|error| stored.malformed(error))
}

/// Early writers stored the cap with each layer too.
fn capped(layer: &Layer, configured: Option<f32>) -> Result<ActivationScaling> {
    let Some(stored) = layer.optional("input_scale_ub") else {
        return Ok(ActivationScaling::CappedToken(configured.unwrap_or(DEFAULT_CAP)));
    };
    let cap = stored.shaped(&[1], "a cap on x")?.finite()?[0];
    match configured {
        // It may have been rounded to bf16 with the rest of the model.
        Some(other) if (other - cap).abs() > other / 256.0 => {
            Err(stored
                .malformed(format_args!("it is {cap}, but the config's `activation_scale_ub` is {other}")))
        }
        _ => ActivationScaling::CappedToken(configured.unwrap_or(cap))
            .validated()
            .map_err(|error| stored.malformed(error)),
    }
}
