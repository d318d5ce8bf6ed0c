//! Turns a layer's tensors into logical weights, with a module for each format.

mod awq;
mod bitnet;
mod compressed;
mod compressed_config;
mod fp8;
mod gptq;
mod matrix;
mod packing;

use half::{bf16, f16};
use safetensors::Dtype;

use super::config::{CONFIG_FILE, Config};
use super::error::Result;
use super::json::Section;
use super::layer::Layer;
use crate::limits::check_shape;
use crate::{PlainValues, PlainWeights, Weights, threads};

/// A method of quantisation, with its settings.
#[derive(Debug)]
pub(super) enum Method {
    Gptq(gptq::Gptq),
    Awq(awq::Awq),
    Compressed(compressed_config::Compressed),
    Fp8(fp8::Fp8),
    Bitnet(bitnet::Bitnet),
}

impl Method {
    pub fn parse(settings: &Section, implied: Option<&str>) -> Result<Self> {
        let named = settings.name(&["quant_method", "method"])?;
        match named.as_deref().or(implied) {
            Some("gptq") => gptq::Gptq::parse(settings).map(Self::Gptq),
            Some("awq") => awq::Awq::parse(settings).map(Self::Awq),
            Some("compressed-tensors" | "compressed_tensors") => {
                compressed_config::Compressed::parse(settings).map(Self::Compressed)
            }
            Some("fp8") => fp8::Fp8::parse(settings).map(Self::Fp8),
            Some("bitnet") => bitnet::Bitnet::parse(settings).map(Self::Bitnet),
            Some(other) => {
                Err(settings.unsupported("quant_method", other, "gptq, awq, compressed-tensors, fp8, bitnet"))
            }
            None => Err(settings.malformed("quant_method", "is missing")),
        }
    }

    pub fn name(&self) -> &'static str {
        match self {
            Self::Gptq(_) => "gptq",
            Self::Awq(_) => "awq",
            Self::Compressed(_) => "compressed-tensors",
            Self::Fp8(_) => "fp8",
            Self::Bitnet(_) => "bitnet",
        }
    }
}

pub(super) fn layer(layer: &Layer, config: &Config) -> Result<Weights> {
    let weights = match &config.method {
        Ok(Some(Method::Bitnet(bitnet))) if bitnet.has_master_weights(layer) => bitnet.ternarise(layer)?,
        _ if layer.is_plain() => plain(layer)?.into(),
        Ok(Some(Method::Gptq(gptq))) => gptq.read(layer)?,
        Ok(Some(Method::Awq(awq))) => awq.read(layer)?,
        Ok(Some(Method::Compressed(compressed))) => compressed::read(compressed, layer)?,
        Ok(Some(Method::Fp8(fp8))) => fp8.read(layer)?,
        Ok(Some(Method::Bitnet(bitnet))) => return bitnet.read(layer),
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
    let shape = if layer.expert.is_some() { layer.stored_shape()? } else { weights.shape() };
    let mut values = matrix::own_rows(layer, bias.shaped(&[shape[0]], Shape(shape))?.finite()?, 1);
    values.iter_mut().for_each(|value| *value *= factor);
    weights.with_bias(values).map_err(|error| bias.refused(error))
}

/// The matrix of a layer that [is plain](Layer::is_plain), without its bias.
pub(super) fn plain(layer: &Layer) -> Result<PlainWeights> {
    fn read<const BYTES: usize, T: bytemuck::Pod + Send>(layer: &Layer) -> Result<PlainWeights>
    where
        PlainValues: From<Vec<T>>,
    {
        let (shape, values) = matrix::elements::<BYTES, T>(layer)?;
        layer.checked(PlainWeights::new(shape, values))
    }
    threads::run(|| match layer.matrix.dtype {
        Dtype::F16 => read::<2, f16>(layer),
        Dtype::BF16 => read::<2, bf16>(layer),
        _ => layer.matrix.of_type(Dtype::F32).and_then(|_| read::<4, f32>(layer)),
    })
}

/// For the formats whose writers store each expert alone.
fn refuse_stack(layer: &Layer) -> Result<()> {
    match layer.expert {
        Some(_) => {
            Err(layer.matrix.unsupported("lowbit reads stacked experts only unquantised or as dense FP8"))
        }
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
