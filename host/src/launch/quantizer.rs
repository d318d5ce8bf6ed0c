//! The activation quantisers, on the caller's stream and memory.

use lowbit_formats::limits::{check_shape, check_tokens};
use lowbit_formats::{ActivationScaling, DType};
use lowbit_kernels::layout::Quantizer;

use super::checks::{check_address, check_apart};
use crate::backend::{self, Operand, QuantizeCall, XScaling};
use crate::device::Device;
use crate::error::{Result, ensure};
use crate::gpu::{Gpu, RawStream};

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
pub(crate) unsafe fn quantize_on(gpu: Option<&Gpu>, launch: &Quantize) -> Result<()> {
    let Quantize { shape: [m, k], x, values, scales, scaling, stream } = *launch;
    check_tokens(m)?;
    check_shape(1, k)?;
    let scales_at = XScaling::of(Some(scaling))?.at(scales);
    x.check_type("x", &[DType::F16, DType::Bf16], "a quantiser")?;
    values.check_type("the output", &[DType::E4m3, DType::I8], "a quantiser")?;
    let (quantizer, scaling) = if values.dtype == DType::E4m3 {
        (Quantizer::E4m3, Some(scaling))
    } else {
        ensure!(scaling == ActivationScaling::Token, "int8 is scaled by token, and not as {scaling:?}");
        (Quantizer::Int8, None)
    };
    if m == 0 {
        return Ok(());
    }
    check_address("the scales", scales, 4)?;
    let (x, values) = (x.checked("x", [m, k])?, values.checked("the output", [m, k])?);
    let (x_region, scales_region) = (("x", Some(x.region([m, k]))), scales_at.region([m, k]));
    check_apart("the output", values.region([m, k]), &[x_region, ("the scales", scales_region)])?;
    scales_region.map_or(Ok(()), |region| check_apart("the array of scales", region, &[x_region]))?;
    // SAFETY: the caller's promise.
    unsafe { backend::quantize(gpu, &QuantizeCall { m, k, x, values, scales, quantizer, scaling, stream }) }
}
