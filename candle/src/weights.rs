//! candle's tensors as lowbit's [`Weights`], to be quantised, fused, sliced or gated before they become a layer.
//!
//! ```
//! use candle_core::{DType, Device, Tensor};
//! use lowbit_candle::lowbit::Weights;
//! use lowbit_candle::{Linear, weights};
//!
//! let part = |n| weights::from_tensor(&Tensor::ones((n, 64), DType::BF16, &Device::Cpu)?);
//! let qkv = Linear::new(&Device::Cpu, &Weights::fuse(&[part(64)?, part(16)?, part(16)?])?)?;
//! assert_eq!(qkv.n(), 96);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

use candle_core::quantized::{GgmlDType, QTensor};
use candle_core::{DType, Error, Result, Tensor, bail};
use lowbit::{PlainWeights, Weights, bf16, f16};

use crate::rows::check_real;

/// Copies an `[N, K]` tensor of f16, bf16 or f32, in its own type.
pub fn from_tensor(matrix: &Tensor) -> Result<Weights> {
    plain(matrix).map(Weights::from)
}

/// Copies a layer's weight and any bias.
pub fn from_linear(layer: &candle_nn::Linear) -> Result<Weights> {
    plain_with_bias(layer).map(Weights::from)
}

/// Copies the blocks of an `[N, K]` tensor. No weight changes.
///
/// # Errors
/// Q8_1 and Q8_K, which are types for activations, are refused.
pub fn from_qtensor(matrix: &QTensor) -> Result<Weights> {
    let shape = matrix_shape(matrix.shape().dims())?;
    Weights::from_gguf_blocks(gguf_name(matrix.dtype()), shape, &matrix.data()?).map_err(Error::wrap)
}

pub(crate) fn plain_with_bias(layer: &candle_nn::Linear) -> Result<PlainWeights> {
    let weights = plain(layer.weight())?;
    let Some(bias) = layer.bias() else { return Ok(weights) };
    weights.with_bias(vector("the bias", bias)?).map_err(Error::wrap)
}

pub(crate) fn vector(name: &str, tensor: &Tensor) -> Result<Vec<f32>> {
    check_real(name, tensor.dtype())?;
    if tensor.rank() != 1 {
        bail!("{name} has the shape {:?}, but must have one axis", tensor.dims())
    }
    tensor.to_dtype(DType::F32)?.to_vec1()
}

fn plain(matrix: &Tensor) -> Result<PlainWeights> {
    check_real("the matrix of weights", matrix.dtype())?;
    let shape = matrix_shape(matrix.dims())?;
    let values = matrix.flatten_all()?;
    match matrix.dtype() {
        DType::F16 => PlainWeights::new(shape, values.to_vec1::<f16>()?),
        DType::BF16 => PlainWeights::new(shape, values.to_vec1::<bf16>()?),
        _ => PlainWeights::new(shape, values.to_vec1::<f32>()?),
    }
    .map_err(Error::wrap)
}

fn matrix_shape(dims: &[usize]) -> Result<[usize; 2]> {
    dims.try_into()
        .map_err(|_| Error::msg(format_args!("the weights have the shape {dims:?}, but must be [N, K]")))
}

fn gguf_name(dtype: GgmlDType) -> &'static str {
    match dtype {
        GgmlDType::F32 => "F32",
        GgmlDType::F16 => "F16",
        GgmlDType::BF16 => "BF16",
        GgmlDType::Q4_0 => "Q4_0",
        GgmlDType::Q4_1 => "Q4_1",
        GgmlDType::Q5_0 => "Q5_0",
        GgmlDType::Q5_1 => "Q5_1",
        GgmlDType::Q8_0 => "Q8_0",
        GgmlDType::Q8_1 => "Q8_1",
        GgmlDType::Q2K => "Q2_K",
        GgmlDType::Q3K => "Q3_K",
        GgmlDType::Q4K => "Q4_K",
        GgmlDType::Q5K => "Q5_K",
        GgmlDType::Q6K => "Q6_K",
        GgmlDType::Q8K => "Q8_K",
    }
}
