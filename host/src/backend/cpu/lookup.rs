//! Writes rows of a layer's weights as real numbers.

use lowbit_formats::op::{Ids, MatrixMut};
use lowbit_formats::{DType, Weights, bf16, cpu, f16};

use crate::backend::call::LookupCall;
use crate::buffer::{host_slice, host_slice_mut};
use crate::error::Result;

/// Goes a row at a time, since the gaps between y's rows may be another thread's.
///
/// # Safety
/// As for `Linear::launch_lookup`.
pub unsafe fn look_up(weights: &Weights, &LookupCall { m, ids, y, .. }: &LookupCall) -> Result<()> {
    let ([n, k], size) = (weights.shape(), y.dtype.size());
    // SAFETY: the caller's promise.
    let ids =
        ids.map(|(address, dtype)| Ids::from_bytes(dtype, unsafe { host_slice(address, m * dtype.size()) }));
    let ids = ids.transpose()?;
    let nan: &[u8] = match y.dtype {
        DType::F16 => &f16::NAN.to_ne_bytes(),
        DType::Bf16 => &bf16::NAN.to_ne_bytes(),
        _ => &f32::NAN.to_ne_bytes(),
    };
    for token in 0..m {
        // SAFETY: the caller's promise.
        let out: &mut [u8] =
            unsafe { host_slice_mut(y.address + (token * y.stride * size) as u64, k * size) };
        let id = ids.map_or(token as i64, |ids| ids.at(token));
        if (0..n as i64).contains(&id) {
            cpu::embed(weights, Ids::I64(&[id]), MatrixMut::from_bytes(y.dtype, out, [1, k], k)?)?;
        } else {
            out.chunks_mut(size).for_each(|element| element.copy_from_slice(nan));
        }
    }
    Ok(())
}
