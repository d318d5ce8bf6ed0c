//! Activations that are quantised already, and the quantisers that make them.
//!
//! A layer quantises 16-bit x by itself. Doing it here pays when several layers share one input.

use lowbit_formats::limits::{check_shape, check_tokens};
use lowbit_formats::{ActivationScaling, DType, E4m3, Element, FP8_BLOCK, Half};

use crate::buffer::Buffer;
use crate::call::QuantizeCall;
use crate::error::ensure;
use crate::gpu::Gpu;
use crate::launch::{Operand, ScalesAt, check_address};
use crate::{Device, RawStream, Result, Tensor, engine};

/// int8 or e4m3 activations with their f32 scales, on a device.
///
/// The scales of e4m3 multiply. Those of int8 are BitNet's `s`, which divides.
#[derive(Debug)]
pub struct Quantized<T> {
    values: Tensor<T>,
    scales: Tensor<f32>,
    layout: fn(u64) -> ScalesAt,
}

impl<T: Element> Quantized<T> {
    fn new(values: Tensor<T>, scales: Tensor<f32>, scaling: ActivationScaling) -> Result<Self> {
        scales.stream().check_same("the tensor of scales", values.stream())?;
        let (layout, shape) = scale_layout(scaling, values.untyped.matrix_shape());
        ensure!(
            scales.untyped.elements() == shape.iter().product::<usize>(),
            "x has the shape {:?}, so its scales must be {shape:?}, but are {:?}",
            values.shape(),
            scales.shape()
        );
        Ok(Self { values, scales, layout })
    }

    /// `[..., K]`.
    pub fn values(&self) -> &Tensor<T> {
        &self.values
    }

    /// `[1]`, `[M]` or `[M, ceil(K / 128)]`.
    pub fn scales(&self) -> &Tensor<f32> {
        &self.scales
    }

    pub(crate) fn scales_at(&self) -> ScalesAt {
        (self.layout)(self.scales.address())
    }
}

impl Quantized<i8> {
    /// For ternary layers: values, and the `s` of each token.
    pub fn int8(values: Tensor<i8>, scales: Tensor<f32>) -> Result<Self> {
        Self::new(values, scales, ActivationScaling::Token)
    }
}

impl Quantized<E4m3> {
    /// For FP8 and sparse layers: values, and scales in the layout that `scaling` gives.
    pub fn fp8(values: Tensor<E4m3>, scales: Tensor<f32>, scaling: ActivationScaling) -> Result<Self> {
        Self::new(values, scales, scaling)
    }
}

/// How scales of this sort are passed, and their shape.
pub(crate) fn scale_layout(
    scaling: ActivationScaling,
    [m, k]: [usize; 2],
) -> (fn(u64) -> ScalesAt, Vec<usize>) {
    match scaling {
        ActivationScaling::Token | ActivationScaling::CappedToken(_) => (ScalesAt::Token, vec![m]),
        ActivationScaling::Block => (ScalesAt::Block, vec![m, k.div_ceil(FP8_BLOCK)]),
        _ => (ScalesAt::Tensor, vec![1]),
    }
}

impl<T: Half> Tensor<T> {
    /// Quantises each token for a ternary layer, with `s = 127 / max(absmax, 1e-5)`.
    pub fn quantize_int8(&self) -> Result<Quantized<i8>> {
        self.quantize(ActivationScaling::Token)
    }

    /// Quantises for an FP8 or sparse layer. A dynamic scale is `max(absmax, 1e-4) / 448`.
    pub fn quantize_fp8(&self, scaling: ActivationScaling) -> Result<Quantized<E4m3>> {
        self.quantize(scaling)
    }

    fn quantize<Q: Element>(&self, scaling: ActivationScaling) -> Result<Quantized<Q>> {
        let (stream, [m, k]) = (self.stream(), self.untyped.matrix_shape());
        let values = Tensor::<Q>::allocate(stream, self.shape(), Buffer::new)?;
        let scales = stream.zeros(scale_layout(scaling, [m, k]).1)?;
        let launch =
            Quantize::new([m, k], self.operand(), values.operand(), scales.address(), scaling, stream.raw());
        // SAFETY: the outputs are new and of these shapes, and they and x belong to the stream.
        unsafe { quantize_on(stream.gpu(), &launch) }?;
        Quantized::new(values, scales, scaling)
    }
}

/// The operands of [`quantize`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Quantize {
    /// `[M, K]`.
    pub shape: [usize; 2],
    /// f16 or bf16.
    pub x: Operand,
    /// Receives e4m3 or int8.
    pub values: Operand,
    /// Receives f32 scales: `[1]`, `[M]` or `[M, ceil(K / 128)]`.
    pub scales: u64,
    /// int8 is scaled only by token.
    pub scaling: ActivationScaling,
    /// Where the work is queued. The CPU ignores it.
    pub stream: RawStream,
}

impl Quantize {
    /// Takes each field.
    pub fn new(
        shape: [usize; 2],
        x: Operand,
        values: Operand,
        scales: u64,
        scaling: ActivationScaling,
        stream: RawStream,
    ) -> Self {
        Self { shape, x, values, scales, scaling, stream }
    }
}

/// Queues an activation quantiser. Its first call loads a kernel; later ones never allocate, copy or wait.
///
/// # Safety
/// As for [`Linear::launch`](crate::Linear::launch), with the values and scales as outputs.
pub unsafe fn quantize(device: &Device, launch: &Quantize) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe { quantize_on(device.gpu(), launch) }
}

/// # Safety
/// As for [`quantize`].
unsafe fn quantize_on(gpu: Option<&Gpu>, launch: &Quantize) -> Result<()> {
    let Quantize { shape: [m, k], x, values, scales, scaling, stream } = *launch;
    check_tokens(m)?;
    check_shape(1, k)?;
    check_scaling(scaling)?;
    x.check_type("x", &[DType::F16, DType::Bf16], "a quantiser")?;
    values.check_type("the output", &[DType::E4m3, DType::I8], "a quantiser")?;
    let is_fp8 = values.dtype == DType::E4m3;
    ensure!(is_fp8 || scaling == ActivationScaling::Token, "int8 is scaled by token, and not as {scaling:?}");
    if let Some(gpu) = gpu.filter(|_| is_fp8) {
        gpu.require_hopper("FP8")?;
    }
    if m == 0 {
        return Ok(());
    }
    check_address("the scales", scales, 4)?;
    let (x, values) = (x.checked("x", [m, k])?, values.checked("the output", [m, k])?);
    let call = QuantizeCall { m, k, x, values, scales, scaling: is_fp8.then_some(scaling), stream };
    // SAFETY: the caller's promise.
    unsafe { engine::quantize(gpu, &call) }
}

pub(crate) fn check_scaling(scaling: ActivationScaling) -> Result<()> {
    if let ActivationScaling::Static(scale) | ActivationScaling::CappedToken(scale) = scaling {
        ensure!(
            scale.is_normal() && scale > 0.0,
            "x's static scale or cap is {scale}, but must be finite and above zero"
        );
    }
    Ok(())
}
