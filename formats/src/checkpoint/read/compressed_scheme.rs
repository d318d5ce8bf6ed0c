//! One scheme of compressed-tensors: what a group, or a preset's name, says of its layers.

use safetensors::Dtype;
use serde_json::Value;

use super::a8::ByteInput;
use super::fp4::{Fp4, Layout};
use super::fp8::Input;
use super::fp8_scales::{PER_CHANNEL, PER_TENSOR, count_shards, parse_block};
use super::packing::{parse_bits, parse_groups};
use super::unapplied::check_keys;
use crate::checkpoint::error::Result;
use crate::checkpoint::json::Section;
use crate::checkpoint::layer::Layer;
use crate::{A8Input, ActivationScaling, FP8_BLOCK, Groups, Int8Scaling, MXFP4_BLOCK, NVFP4_BLOCK};

const MX_FORMAT: &str = "mxfp4-pack-quantized";
const NV_FORMAT: &str = "nvfp4-pack-quantized";

#[derive(Debug, PartialEq)]
pub(super) struct Scheme {
    /// The rows and columns that share a scale. `usize::MAX` is all of them.
    pub block: [usize; 2],
    pub kind: Kind,
}

#[derive(Debug, PartialEq)]
pub(super) enum Kind {
    Int { bits: u32, symmetric: bool, act_order: bool, input: Option<ByteInput> },
    Fp4(Fp4),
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
        let format = parse_format(if group.name(&["format"])?.is_some() { group } else { settings })?;
        let symmetric = weights.get(&["symmetric"])?.unwrap_or(true);
        let input = group.section("input_activations")?;
        let kind = if weights.one_of(&["type"], &["int", "float"])? == "int" {
            let act_order = match weights.get(&["actorder"])? {
                Some(Value::String(order)) => ["group", "dynamic"].contains(&order.to_lowercase().as_str()),
                other => other == Some(Value::Bool(true)),
            };
            let input = input.as_ref().map(parse_byte_input).transpose()?;
            Kind::Int { bits: parse_bits(weights, &["num_bits"], &[4, 8])?, symmetric, act_order, input }
        } else if format != "float-quantized" && weights.get(&["num_bits"])? == Some(4) {
            Kind::Fp4(parse_fp4(format, weights, input.as_ref())?)
        } else {
            check_e4m3(weights)?;
            Kind::Fp8(input.as_ref().map_or(Ok(Input::Unquantised), parse_input)?)
        };
        let block = match kind {
            Kind::Fp4(fp4) => [1, fp4.block_size()],
            Kind::Int { .. } | Kind::Fp8(_) => parse_strategy(weights)?,
        };
        [group, weights].into_iter().chain(&input).try_for_each(check_keys)?;
        Ok(Self { block, kind })
    }

    /// What a preset has meant in the library's releases, the latest last.
    pub fn presets(settings: &Section, name: &str) -> Vec<Result<Self>> {
        let integers = |bits, symmetric, block, input| Self {
            block,
            kind: Kind::Int { bits, symmetric, act_order: false, input },
        };
        let int = |bits, symmetric, block| integers(bits, symmetric, block, None);
        let a8 = |bits, block, input| integers(bits, true, block, Some(ByteInput::Dynamic(input)));
        let fp4 = |layout, made_for_4_bit_x| {
            let fp4 = Fp4 { layout, made_for_4_bit_x };
            Self { block: [1, fp4.block_size()], kind: Kind::Fp4(fp4) }
        };
        let fp8 = |block, input| Self { block, kind: Kind::Fp8(input) };
        let schemes = match name.trim().to_uppercase().as_str() {
            "UNQUANTIZED" => vec![],
            "W4A16" => vec![int(4, true, [1, 128])],
            "W4A16_ASYM" => vec![int(4, false, [1, 128])],
            "W8A16" => vec![int(8, true, PER_CHANNEL), int(8, true, [1, 128])],
            "FP8" => vec![fp8(PER_TENSOR, Input::Static)],
            "FP8_DYNAMIC" => vec![fp8(PER_CHANNEL, Input::Usual)],
            "FP8_BLOCK" => vec![fp8([FP8_BLOCK; 2], Input::Usual)],
            "W8A8" | "INT8" => vec![a8(8, PER_CHANNEL, A8Input::Int8(Int8Scaling::Token))],
            "W4AFP8" => vec![a8(4, [1, 128], A8Input::E4m3(ActivationScaling::Token))],
            "MXFP4" => vec![fp4(Layout::CompressedMx, true)],
            "MXFP4A16" => vec![fp4(Layout::CompressedMx, false)],
            "NVFP4" => vec![fp4(Layout::CompressedNv, true)],
            "NVFP4A16" => vec![fp4(Layout::CompressedNv, false)],
            _ => {
                let known = "the presets W4A16, W4A16_ASYM, W8A16, W8A8, W4AFP8, FP8, FP8_DYNAMIC, FP8_BLOCK, MXFP4, \
                             MXFP4A16, NVFP4, NVFP4A16";
                return vec![Err(settings.unsupported("config_groups", name, known))];
            }
        };
        schemes.into_iter().map(|scheme| parse_format(settings).map(|_| scheme)).collect()
    }

    /// Whether the layer has the tensors of this scheme, in their shapes.
    pub fn fits(&self, layer: &Layer) -> bool {
        let has = |part| layer.peek(part).is_some();
        let (number, has_all) = match self.kind {
            Kind::Int { bits, symmetric, act_order, input } => (
                Number { is_float: false, bits },
                (symmetric || has("weight_zero_point"))
                    && (!act_order || has("weight_g_idx"))
                    && input.is_none_or(|input| input.fits(layer)),
            ),
            Kind::Fp4(fp4) => (
                Number { is_float: true, bits: 4 },
                fp4.layout == Layout::CompressedMx || has("weight_global_scale"),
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
            (Dtype::U8, ..) => self.is_float && self.bits == 4,
            (Dtype::I8, ..) => !self.is_float,
            (Dtype::I32, &[_, words], Some([_, k])) => {
                !self.is_float && words == k.saturating_mul(self.bits as usize).div_ceil(32)
            }
            _ => true,
        }
    }
}

fn shape_of(layer: &Layer) -> Option<[usize; 2]> {
    match layer.matrix_kind() {
        "weight_packed" if layer.matrix.dtype == Dtype::U8 => {
            layer.matrix.matrix().ok().map(|[n, pairs]| [n, 2 * pairs])
        }
        "weight_packed" => layer.peek("weight_shape")?.dimensions().ok(),
        "compressed" => layer.peek("shape")?.dimensions().ok(),
        _ => layer.stored_shape().ok(),
    }
}

fn parse_format(holder: &Section) -> Result<&'static str> {
    #[rustfmt::skip]
    const FORMATS: [&str; 7] = [
        "pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mixed-precision", MX_FORMAT, NV_FORMAT,
    ];
    holder.one_of(&["format"], &FORMATS)
}

/// The size of a block tells the two formats apart, since `mixed-precision` does not.
fn parse_fp4(format: &str, weights: &Section, input: Option<&Section>) -> Result<Fp4> {
    weights.one_of(&["strategy"], &["group", "tensor_group"])?;
    if weights.get(&["symmetric"])? == Some(false) {
        return Err(weights.unsupported("symmetric", false, "4-bit floats without zero points"));
    }
    let layout = match weights.require(&["group_size"])? {
        MXFP4_BLOCK if format != NV_FORMAT => Layout::CompressedMx,
        NVFP4_BLOCK if format != MX_FORMAT => Layout::CompressedNv,
        size => {
            return Err(weights.unsupported("group_size", size, "MXFP4 in blocks of 32, and NVFP4 of 16"));
        }
    };
    if let Some(input) = input {
        input.one_of(&["type"], &["float"])?;
        parse_bits(input, &["num_bits"], &[4])?;
    }
    Ok(Fp4 { layout, made_for_4_bit_x: input.is_some() })
}

fn parse_byte_input(input: &Section) -> Result<ByteInput> {
    if input.one_of(&["type"], &["int", "float"])? == "float" {
        return match parse_input(input)? {
            Input::Dynamic(ActivationScaling::Block) => Err(input.unsupported(
                "strategy",
                "group",
                "integer weights with x scaled by tensor or token",
            )),
            Input::Dynamic(scaling) => Ok(ByteInput::Dynamic(A8Input::E4m3(scaling))),
            _ => Ok(ByteInput::StaticE4m3),
        };
    }
    parse_bits(input, &["num_bits"], &[8])?;
    let symmetric = input.get(&["symmetric"])?.unwrap_or(true);
    if input.get(&["dynamic"])? != Some(true) {
        return input.one_of(&["strategy"], &["tensor"]).map(|_| ByteInput::StaticInt8 { symmetric });
    }
    // Without a strategy, the library scales the whole tensor.
    match input.name(&["strategy"])?.as_deref().unwrap_or("tensor") {
        "token" if symmetric => Ok(ByteInput::Dynamic(A8Input::Int8(Int8Scaling::Token))),
        "token" => Ok(ByteInput::Dynamic(A8Input::Int8(Int8Scaling::AsymmetricToken))),
        other => Err(input.unsupported("strategy", other, "dynamic int8 activations by token")),
    }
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
