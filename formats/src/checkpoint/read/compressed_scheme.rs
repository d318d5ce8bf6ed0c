//! One scheme of compressed-tensors: what a group, or a preset's name, says of its layers.

use safetensors::Dtype;
use serde_json::Value;

use super::fp8::Input;
use super::fp8_scales::{PER_CHANNEL, PER_TENSOR, count_shards, parse_block};
use super::packing::{parse_bits, parse_groups};
use super::unapplied::check_keys;
use crate::checkpoint::error::Result;
use crate::checkpoint::json::Section;
use crate::checkpoint::layer::Layer;
use crate::{ActivationScaling, FP8_BLOCK, Groups};

#[derive(Debug, PartialEq)]
pub(super) struct Scheme {
    /// The rows and columns that share a scale. `usize::MAX` is all of them.
    pub block: [usize; 2],
    pub kind: Kind,
}

#[derive(Debug, PartialEq)]
pub(super) enum Kind {
    Int { bits: u32, symmetric: bool, act_order: bool },
    Fp8(Input),
}

/// The type of one weight.
#[derive(Clone, Copy, Debug)]
pub(super) struct Number {
    is_float: bool,
    bits: u32,
}

impl Scheme {
    pub fn parse(settings: &Section, group: &Section, weights: &Section) -> Result<Self> {
        check_format(if group.name(&["format"])?.is_some() { group } else { settings })?;
        let symmetric = weights.get(&["symmetric"])?.unwrap_or(true);
        let input = group.section("input_activations")?;
        let kind = if weights.one_of(&["type"], &["int", "float"])? == "int" {
            if input.is_some() {
                return Err(group.unsupported(
                    "input_activations",
                    "set",
                    "integer weights with 16-bit activations",
                ));
            }
            let act_order = match weights.get(&["actorder"])? {
                Some(Value::String(order)) => ["group", "dynamic"].contains(&order.to_lowercase().as_str()),
                other => other == Some(Value::Bool(true)),
            };
            Kind::Int { bits: parse_bits(weights, &["num_bits"], &[4, 8])?, symmetric, act_order }
        } else {
            check_e4m3(weights)?;
            Kind::Fp8(input.as_ref().map_or(Ok(Input::Usual), parse_input)?)
        };
        let block = parse_strategy(weights)?;
        [group, weights].into_iter().chain(&input).try_for_each(check_keys)?;
        Ok(Self { block, kind })
    }

    /// What a preset has meant in the library's releases, the latest last.
    pub fn presets(settings: &Section, name: &str) -> Vec<Result<Self>> {
        let int =
            |bits, symmetric, block| Self { block, kind: Kind::Int { bits, symmetric, act_order: false } };
        let fp8 = |block, input| Self { block, kind: Kind::Fp8(input) };
        let schemes = match name.trim().to_uppercase().as_str() {
            "UNQUANTIZED" => vec![],
            "W4A16" => vec![int(4, true, [1, 128])],
            "W4A16_ASYM" => vec![int(4, false, [1, 128])],
            "W8A16" => vec![int(8, true, PER_CHANNEL), int(8, true, [1, 128])],
            "FP8" => vec![fp8(PER_TENSOR, Input::Static)],
            "FP8_DYNAMIC" => vec![fp8(PER_CHANNEL, Input::Usual)],
            "FP8_BLOCK" => vec![fp8([FP8_BLOCK; 2], Input::Usual)],
            _ => {
                let known = "the presets W4A16, W4A16_ASYM, W8A16, FP8, FP8_DYNAMIC, FP8_BLOCK";
                return vec![Err(settings.unsupported("config_groups", name, known))];
            }
        };
        schemes.into_iter().map(|scheme| check_format(settings).map(|()| scheme)).collect()
    }

    /// Whether the layer has the tensors of this scheme, in their shapes.
    pub fn fits(&self, layer: &Layer) -> bool {
        let has = |part| layer.peek(part).is_some();
        let (number, has_all) = match self.kind {
            Kind::Int { bits, symmetric, act_order } => (
                Number { is_float: false, bits },
                (symmetric || has("weight_zero_point")) && (!act_order || has("weight_g_idx")),
            ),
            Kind::Fp8(input) => {
                (Number { is_float: true, bits: 8 }, input != Input::Static || has("input_scale"))
            }
        };
        let (Some(shape), Some(scales)) = (shape_of(layer), layer.peek("weight_scale")) else { return false };
        has_all && number.could_be_in(layer) && count_shards(layer, shape, self.block, scales).is_ok()
    }
}

impl Number {
    pub fn parse(weights: &Section) -> Result<Self> {
        let is_float = weights.name(&["type"])?.as_deref() == Some("float");
        Ok(Self { is_float, bits: weights.require(&["num_bits"])? })
    }

    /// False only where the layer's matrix rules it out.
    pub fn could_be_in(self, layer: &Layer) -> bool {
        match (layer.matrix.dtype, layer.matrix.shape, shape_of(layer)) {
            (Dtype::F8_E4M3, ..) => self.is_float && self.bits == 8,
            (Dtype::I32, &[_, words], Some([_, k])) => {
                !self.is_float && words == k.saturating_mul(self.bits as usize).div_ceil(32)
            }
            _ => true,
        }
    }
}

fn shape_of(layer: &Layer) -> Option<[usize; 2]> {
    match layer.matrix_kind() {
        "weight_packed" => layer.peek("weight_shape")?.dimensions().ok(),
        "compressed" => layer.peek("shape")?.dimensions().ok(),
        _ => layer.stored_shape().ok(),
    }
}

fn check_format(holder: &Section) -> Result<()> {
    holder
        .one_of(&["format"], &["pack-quantized", "float-quantized", "naive-quantized", "mixed-precision"])
        .map(drop)
}

fn check_e4m3(arguments: &Section) -> Result<()> {
    arguments.one_of(&["type"], &["float"])?;
    parse_bits(arguments, &["num_bits"], &[8])?;
    match arguments.get(&["symmetric"])? {
        Some(false) => Err(arguments.unsupported("symmetric", false, "FP8 without zero points")),
        _ => Ok(()),
    }
}

fn parse_strategy(weights: &Section) -> Result<[usize; 2]> {
    let groups = || parse_groups(weights, &["group_size"]);
    let strategy = match weights.name(&["strategy"])? {
        Some(_) => weights.one_of(&["strategy"], &["tensor", "channel", "group", "block"])?,
        None if groups()?.is_some() => "group",
        None => "tensor",
    };
    match strategy {
        "tensor" => Ok(PER_TENSOR),
        "channel" => Ok(PER_CHANNEL),
        "group" => match groups()?.ok_or_else(|| weights.malformed("group_size", "is missing"))? {
            Groups::Size(size) => Ok([1, size]),
            _ => Ok(PER_CHANNEL),
        },
        _ => parse_block(weights, "block_structure")?
            .ok_or_else(|| weights.malformed("block_structure", "is missing")),
    }
}

fn parse_input(input: &Section) -> Result<Input> {
    check_e4m3(input)?;
    if input.get(&["dynamic"])? != Some(true) {
        return input.one_of(&["strategy"], &["tensor"]).map(|_| Input::Static);
    }
    // The library takes a group size alone to mean groups.
    let strategy = match input.name(&["strategy"])? {
        None if parse_groups(input, &["group_size"])?.is_some() => "group",
        _ => input.one_of(&["strategy"], &["tensor", "token", "group"])?,
    };
    Ok(Input::Dynamic(match strategy {
        "tensor" => ActivationScaling::Tensor,
        "token" => ActivationScaling::Token,
        _ => match input.require(&["group_size"])? {
            FP8_BLOCK => ActivationScaling::Block,
            size => return Err(input.unsupported("group_size", size, "activations in groups of 128")),
        },
    }))
}
