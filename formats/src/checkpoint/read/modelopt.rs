//! The FP8 algorithms of NVIDIA's ModelOpt.

use std::collections::HashMap;

use super::fp8::{Fp8, Input};
use super::fp8_scales::{PER_CHANNEL, PER_TENSOR};
use super::unapplied::check_keys;
use crate::checkpoint::error::Result;
use crate::checkpoint::json::Section;
use crate::checkpoint::layer::{Layer, known_names};
use crate::{FP8_BLOCK, Weights};

#[derive(Debug)]
pub(in crate::checkpoint) enum ModelOpt {
    Uniform(Fp8),
    /// By the name of a layer, or of a module that holds layers. An error belongs to those layers alone.
    Mixed(HashMap<String, Result<Fp8>>),
}

impl ModelOpt {
    pub fn parse(settings: &Section) -> Result<Self> {
        settings.pass_over(&["activation_scheme"]);
        if settings.name(&["quant_algo"])?.as_deref() != Some("mixed_precision") {
            return algorithm(settings).map(Self::Uniform);
        }
        let parse = |(name, own): (String, Section)| {
            (name, algorithm(&own).and_then(|fp8| check_keys(&own).map(|()| fp8)))
        };
        Ok(Self::Mixed(settings.sections_under("quantized_layers")?.into_iter().map(parse).collect()))
    }

    pub fn read(&self, layer: &Layer) -> Result<Weights> {
        let layers = match self {
            Self::Uniform(fp8) => return fp8.read(layer),
            Self::Mixed(layers) => layers,
        };
        let closest = |name: &String| {
            let parents = name.rmatch_indices('.').map(|(end, _)| &name[..end]);
            [name.as_str()].into_iter().chain(parents).find_map(|module| layers.get(module))
        };
        match known_names(layer.name).iter().find_map(closest) {
            Some(Ok(fp8)) => fp8.read(layer),
            Some(Err(refusal)) => Err(refusal.clone().in_tensor(layer.matrix.name)),
            None => Err(layer
                .matrix
                .malformed("it is quantised, but its layer is not among the `quantized_layers`")),
        }
    }
}

fn algorithm(settings: &Section) -> Result<Fp8> {
    let name: String = settings.require(&["quant_algo"])?;
    match name.trim().to_lowercase().as_str() {
        "fp8" => Ok(Fp8::new(PER_TENSOR, Input::Static)),
        "fp8_per_channel_per_token" => Ok(Fp8::new(PER_CHANNEL, Input::Usual)),
        "fp8_pb_wo" => {
            let size =
                settings.get::<std::num::NonZeroUsize>(&["group_size"])?.map_or(FP8_BLOCK, usize::from);
            Ok(Fp8::new([size; 2], Input::Usual))
        }
        _ => Err(settings.unsupported("quant_algo", name, "FP8, FP8_PER_CHANNEL_PER_TOKEN, FP8_PB_WO")),
    }
}
