//! The FP8 and NVFP4 algorithms of NVIDIA's ModelOpt.

use std::collections::HashMap;

use super::fp4::{Fp4, Layout};
use super::fp8::{Fp8, Input};
use super::fp8_scales::{PER_CHANNEL, PER_TENSOR};
use super::unapplied::check_keys;
use crate::checkpoint::error::Result;
use crate::checkpoint::json::Section;
use crate::checkpoint::layer::{Layer, known_names};
use crate::{FP8_BLOCK, NVFP4_BLOCK, Weights};

#[derive(Debug)]
pub(in crate::checkpoint) enum ModelOpt {
    Uniform(Algorithm),
    /// By the name of a layer, or of a module that holds layers. An error belongs to those layers alone.
    Mixed(HashMap<String, Result<Algorithm>>),
}

#[derive(Debug)]
pub(in crate::checkpoint) enum Algorithm {
    Fp8(Fp8),
    Nvfp4(Fp4),
}

impl ModelOpt {
    pub fn parse(settings: &Section) -> Result<Self> {
        settings.pass_over(&["activation_scheme"]);
        if settings.name(&["quant_algo"])?.as_deref() != Some("mixed_precision") {
            return algorithm(settings).map(Self::Uniform);
        }
        let parse = |(name, own): (String, Section)| {
            (name, algorithm(&own).and_then(|algorithm| check_keys(&own).map(|()| algorithm)))
        };
        Ok(Self::Mixed(settings.sections_under("quantized_layers")?.into_iter().map(parse).collect()))
    }

    pub fn read(&self, layer: &Layer) -> Result<Weights> {
        let layers = match self {
            Self::Uniform(algorithm) => return algorithm.read(layer),
            Self::Mixed(layers) => layers,
        };
        let closest = |name: &String| {
            let parents = name.rmatch_indices('.').map(|(end, _)| &name[..end]);
            [name.as_str()].into_iter().chain(parents).find_map(|module| layers.get(module))
        };
        match known_names(layer.name).iter().find_map(closest) {
            Some(Ok(algorithm)) => algorithm.read(layer),
            Some(Err(refusal)) => Err(refusal.clone().in_tensor(layer.matrix.name)),
            None => Err(layer
                .matrix
                .malformed("it is quantised, but its layer is not among the `quantized_layers`")),
        }
    }
}

impl Algorithm {
    fn read(&self, layer: &Layer) -> Result<Weights> {
        match self {
            Self::Fp8(fp8) => fp8.read(layer),
            Self::Nvfp4(fp4) => fp4.read(layer),
        }
    }
}

fn algorithm(settings: &Section) -> Result<Algorithm> {
    let name: String = settings.require(&["quant_algo"])?;
    let fp8 = |block, input| Ok(Algorithm::Fp8(Fp8::new(block, input)));
    let nvfp4 = |made_for_4_bit_x| match settings.get(&["group_size"])? {
        None | Some(NVFP4_BLOCK) => {
            Ok(Algorithm::Nvfp4(Fp4 { layout: Layout::ModelOptNv, made_for_4_bit_x }))
        }
        Some(size) => Err(settings.unsupported("group_size", size, "NVFP4 in blocks of 16")),
    };
    match name.trim().to_lowercase().as_str() {
        "fp8" => fp8(PER_TENSOR, Input::Static),
        "fp8_per_channel_per_token" => fp8(PER_CHANNEL, Input::Usual),
        "fp8_pb_wo" => {
            let size =
                settings.get::<std::num::NonZeroUsize>(&["group_size"])?.map_or(FP8_BLOCK, usize::from);
            fp8([size; 2], Input::Unquantised)
        }
        "nvfp4" => nvfp4(true),
        "w4a16_nvfp4" => nvfp4(false),
        _ => {
            let known = "FP8, FP8_PER_CHANNEL_PER_TOKEN, FP8_PB_WO, NVFP4, W4A16_NVFP4";
            Err(settings.unsupported("quant_algo", name, known))
        }
    }
}
