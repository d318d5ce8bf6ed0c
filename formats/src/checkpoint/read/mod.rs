//! Turns a layer's tensors into logical weights, with a module for each format.

mod a8;
mod awq;
mod bitnet;
mod compressed;
mod compressed_config;
mod compressed_scheme;
mod fp4;
mod fp8;
mod fp8_scales;
mod gptq;
mod integer;
mod matrix;
mod modelopt;
mod packing;
mod scaled_activation;
mod unapplied;

use half::{bf16, f16};
use safetensors::Dtype;
pub(super) use scaled_activation::activation_scales;
pub(super) use unapplied::ExtraStep;

use self::bitnet::Bitnet;
use self::compressed_config::Compressed;
use self::fp8::Fp8;
use self::integer::Integer;
use self::modelopt::ModelOpt;
use super::config::{CONFIG_FILE, Config};
use super::error::Result;
use super::json::Section;
use super::layer::Layer;
use super::settings::Settings;
use super::shards::Shards;
use crate::format::Window;
use crate::limits::check_shape;
use crate::{PlainValues, PlainWeights, Weights, threads};

type Parser = fn(&Section) -> Result<Reader>;

/// Each `quant_method` that lowbit reads.
const METHODS: [(&str, Parser); 9] = [
    ("gptq", |settings| Integer::gptq(settings).map(Reader::Integer)),
    ("awq", |settings| Integer::awq(settings).map(Reader::Integer)),
    ("auto-round", |settings| Integer::auto_round(settings).map(Reader::Integer)),
    ("compressed-tensors", |settings| Ok(Reader::Compressed(Compressed::parse(settings)?.into()))),
    ("fp8", |settings| Fp8::parse(settings).map(Reader::Fp8)),
    ("fbgemm_fp8", |settings| Fp8::fbgemm(settings).map(Reader::Fp8)),
    ("modelopt", |settings| ModelOpt::parse(settings).map(Reader::ModelOpt)),
    ("mxfp4", |_| Ok(Reader::GptOss)),
    ("bitnet", |settings| Bitnet::parse(settings).map(Reader::Bitnet)),
];

/// A method of quantisation, with its settings.
#[derive(Debug)]
pub(super) struct Method {
    pub name: &'static str,
    reader: Reader,
}

#[derive(Debug)]
enum Reader {
    Integer(Integer),
    Compressed(Box<Compressed>),
    Fp8(Fp8),
    ModelOpt(ModelOpt),
    GptOss,
    Bitnet(Bitnet),
}

impl Method {
    pub fn parse(Settings { keys, implied }: &Settings) -> Result<Self> {
        let named = method_named(keys)?;
        let named =
            named.as_deref().or(*implied).ok_or_else(|| keys.malformed("quant_method", "is missing"))?;
        let Some((name, parse)) = METHODS.into_iter().find(|(name, _)| *name == named) else {
            return Err(keys.unsupported("quant_method", named, &METHODS.map(|(name, _)| name).join(", ")));
        };
        let reader = parse(keys)?;
        unapplied::check_keys(keys)?;
        Ok(Self { name, reader })
    }
}

/// The method that the settings name, in its usual spelling.
pub(super) fn method_named(settings: &Section) -> Result<Option<String>> {
    let usual = |name: String| match name.as_str() {
        "compressed_tensors" => "compressed-tensors".to_owned(),
        "auto_round" | "autoround" => "auto-round".to_owned(),
        "modelopt_fp4" | "modelopt_fp8" | "modelopt_mixed" => "modelopt".to_owned(),
        _ => name,
    };
    Ok(settings.name(&["quant_method", "method"])?.map(usual))
}

/// Reads a layer with all that bears on its result, or refuses it.
pub(super) fn layer(layer: &Layer, shards: &Shards, config: &Config) -> Result<Weights> {
    config.extra_step.as_ref().map_or(Ok(()), |step| step.check(layer))?;
    let weights = scaled_activation::apply(layer, shards, own_tensors(layer, config)?)?;
    let is_left_plain = matches!(weights, Weights::Plain(_)) && !matches!(config.method, Ok(None));
    let follows_config = matches!(weights, Weights::Fp4(_) | Weights::A8(_) | Weights::Fp8A16(_));
    unapplied::check_tensors(layer, is_left_plain || follows_config || weights.activations().is_some())?;
    Ok(weights)
}

fn own_tensors(layer: &Layer, config: &Config) -> Result<Weights> {
    let weights = match config.method.as_ref().map(|method| method.as_ref().map(|method| &method.reader)) {
        Ok(Some(Reader::Bitnet(bitnet))) if bitnet.has_master_weights(layer)? => bitnet.ternarise(layer)?,
        Ok(Some(Reader::Compressed(compressed))) if layer.is_plain() => {
            compressed.check_plain(layer).and_then(|()| wanted_plain(layer))?.into()
        }
        _ if layer.is_plain() => wanted_plain(layer)?.into(),
        Ok(Some(Reader::Integer(integer))) => integer.read(layer)?,
        Ok(Some(Reader::Compressed(compressed))) => compressed::read(compressed, layer)?,
        Ok(Some(Reader::Fp8(fp8))) => fp8.read(layer)?,
        Ok(Some(Reader::ModelOpt(modelopt))) => modelopt.read(layer)?,
        Ok(Some(Reader::GptOss)) => fp4::read_gpt_oss(layer)?,
        Ok(Some(Reader::Bitnet(bitnet))) => return bitnet.read(layer),
        Ok(None) => {
            return Err(layer.matrix.unsupported(format_args!(
                "it is {} and not a plain F16, BF16 or F32 matrix, but no `quantization_config` in {} says how \
                 to read it",
                layer.matrix.dtype,
                config.folder.join(CONFIG_FILE).display()
            )));
        }
        Err(unreadable) => return Err(unreadable.clone().in_tensor(layer.matrix.name)),
    };
    add_bias(layer, weights, 1.0)
}

fn add_bias(layer: &Layer, weights: Weights, factor: f32) -> Result<Weights> {
    let Some(bias) = layer.optional("bias") else { return Ok(weights) };
    let (whole, window) = layer.extent(&weights);
    let shape = if layer.expert.is_some() { layer.stored_shape()? } else { whole };
    let mut values = matrix::own_rows(layer, bias.shaped(&[shape[0]], Shape(shape))?.finite()?);
    if window.columns.start > 0 {
        return Ok(weights);
    }
    values.truncate(window.rows.end);
    values.drain(..window.rows.start);
    values.iter_mut().for_each(|value| *value *= factor);
    weights.with_bias(values).map_err(|error| bias.refused(error))
}

/// The matrix of a layer that [is plain](Layer::is_plain), without its bias.
pub(super) fn plain(layer: &Layer) -> Result<PlainWeights> {
    plain_window(layer, &Window::whole(checked_shape(layer, layer.shape()?)?))
}

fn wanted_plain(layer: &Layer) -> Result<PlainWeights> {
    plain_window(layer, &layer.narrow(checked_shape(layer, layer.shape()?)?, 1))
}

fn plain_window(layer: &Layer, window: &Window) -> Result<PlainWeights> {
    fn read<const BYTES: usize, T: bytemuck::Pod + Send>(
        layer: &Layer,
        window: &Window,
    ) -> Result<PlainWeights>
    where
        PlainValues: From<Vec<T>>,
    {
        layer.checked(PlainWeights::new(window.shape(), matrix::elements::<BYTES, T>(layer, window)?))
    }
    threads::run(|| match layer.matrix.dtype {
        Dtype::F16 => read::<2, f16>(layer, window),
        Dtype::BF16 => read::<2, bf16>(layer, window),
        _ => layer.matrix.of_type(Dtype::F32).and_then(|_| read::<4, f32>(layer, window)),
    })
}

/// For the formats whose writers store each expert alone.
fn refuse_stack(layer: &Layer) -> Result<()> {
    match layer.expert {
        Some(_) => Err(layer.matrix.unsupported(
            "lowbit reads stacked experts only unquantised, as dense FP8, or as gpt-oss's MXFP4",
        )),
        None => Ok(()),
    }
}

/// Refuses a shape that passes the limits, before anything of its size is allocated.
fn checked_shape(layer: &Layer, [n, k]: [usize; 2]) -> Result<[usize; 2]> {
    check_shape(n, k).map(|()| [n, k]).map_err(|error| layer.matrix.unsupported(error))
}

/// A layer's shape, as the reason for another tensor's.
struct Shape([usize; 2]);

impl std::fmt::Display for Shape {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "a layer of N = {} and K = {}", self.0[0], self.0[1])
    }
}
