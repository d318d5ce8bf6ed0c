//! The activation quantisers.

use lowbit_formats::ActivationScaling;
use lowbit_formats::quantize::activations::{to_fp8, try_to_int8};
use lowbit_kernels::layout::Quantizer;

use super::memory::borrow;
use crate::backend::call::QuantizeCall;
use crate::buffer::host_slice_mut;
use crate::error::{Error, Result};

/// # Safety
/// As for `launch::quantize`.
pub unsafe fn quantize(call: &QuantizeCall) -> Result<()> {
    let QuantizeCall { m, k, values, .. } = *call;
    // SAFETY: the caller's promise. It is not used once the outputs are written.
    let x = unsafe { borrow(call.x, [m, k]) }?;
    let (codes, scales): (Vec<u8>, _) = match call.quantizer {
        Quantizer::E4m3 => {
            let (codes, scales) = to_fp8(x, call.scaling.unwrap_or(ActivationScaling::Token))?;
            (bytemuck::cast_vec(codes), scales)
        }
        Quantizer::AffineInt8 => return Err(Error::Unsupported("only a W8A8 layer quantises its x".into())),
        Quantizer::Int8 => {
            let (codes, scales) = try_to_int8(x)?;
            (bytemuck::cast_vec(codes), scales)
        }
    };
    // SAFETY: the caller's promise.
    unsafe {
        host_slice_mut(call.scales, scales.len()).copy_from_slice(&scales);
        for (row, codes) in codes.chunks(k).enumerate() {
            host_slice_mut(values.address + (row * values.stride) as u64, k).copy_from_slice(codes);
        }
    }
    Ok(())
}
