//! What weights are, and new weights from old ones: fused, sliced or quantised.

use std::ffi::c_char;

use lowbit::{Error, Result, Weights};

use crate::moe_weights::LowbitMoeWeights;
use crate::pointer::{answer_sized, array, borrow, checked_address, create, describe, text};
use crate::status::{LowbitStatus, guard, unknown};
use crate::weights::LowbitWeights;

/// An expert's `[I, H]` layer that goes through the activation.
pub const LOWBIT_PROJECTION_GATE: u32 = 0;
/// Its other `[I, H]` layer.
pub const LOWBIT_PROJECTION_UP: u32 = 1;
/// Its `[H, I]` layer.
pub const LOWBIT_PROJECTION_DOWN: u32 = 2;

/// The sizes of a layer's weights.
#[repr(C)]
pub struct LowbitWeightsSizes {
    /// `sizeof(LowbitWeightsSizes)`, which the caller sets.
    pub size: usize,
    /// Output channels.
    pub n: usize,
    /// Input channels.
    pub k: usize,
    /// A cut of K at a multiple of this leaves every group of scales whole.
    pub k_multiple: usize,
    /// Whether there is a bias.
    pub has_bias: bool,
}

/// Gives the sizes of a layer's weights.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lowbit_weights_sizes(
    weights: *const LowbitWeights,
    out: *mut LowbitWeightsSizes,
) -> LowbitStatus {
    // SAFETY: the crate's rule.
    unsafe {
        answer_sized(out, |size| {
            let weights = &borrow("weights", weights)?.0;
            let ([n, k], k_multiple) = (weights.shape(), weights.k_multiple());
            Ok(LowbitWeightsSizes { size, n, k, k_multiple, has_bias: weights.bias().is_some() })
        })
    }
}

/// Writes the format's name, such as "int4" or "plain", cut to fit `capacity` bytes with its NUL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lowbit_weights_format(
    weights: *const LowbitWeights,
    out: *mut c_char,
    capacity: usize,
) -> LowbitStatus {
    // SAFETY: the crate's rule.
    unsafe { describe(out, capacity, || Ok(borrow("weights", weights)?.0.format_name().into())) }
}

/// Writes the real values that the rows from `start` to before `end` stand for, row-major, without `act_scale`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lowbit_weights_dequantize(
    weights: *const LowbitWeights,
    start: usize,
    end: usize,
    out: *mut f32,
) -> LowbitStatus {
    guard(|| {
        // SAFETY: the crate's rule.
        let weights = &unsafe { borrow("weights", weights) }?.0;
        checked_address("out", out, align_of::<f32>() as u64)?;
        if start > end || end > weights.n() {
            return Err(Error::Invalid(format!("{start}..{end} are not rows of N = {}", weights.n())));
        }
        for (at, value) in (start..end).flat_map(|row| weights.dequantize_row(row)).enumerate() {
            // SAFETY: `out` has K elements for each of these rows, by the crate's rule.
            unsafe { out.add(at).write(value as f32) };
        }
        Ok(())
    })
}

/// Joins `count` layers that share an input, such as q, k and v, into one whose outputs are theirs side by side.
/// Each keeps its scales and bias. They must agree in format, K and groups.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lowbit_weights_fuse(
    count: usize,
    parts: *const *const LowbitWeights,
    out: *mut *mut LowbitWeights,
) -> LowbitStatus {
    // SAFETY: the crate's rule.
    unsafe {
        create(out, || {
            let parts = array("parts", parts, count)?.iter();
            let copies = parts.map(|&part| Ok(borrow("parts", part)?.0.try_clone()?));
            Ok(LowbitWeights(Weights::fuse(&copies.collect::<Result<Vec<_>>>()?)?))
        })
    }
}

/// Makes a column-parallel rank's weights: the output channels from `start` to before `end`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lowbit_weights_slice_n(
    weights: *const LowbitWeights,
    start: usize,
    end: usize,
    out: *mut *mut LowbitWeights,
) -> LowbitStatus {
    // SAFETY: the crate's rule.
    unsafe { create(out, || Ok(LowbitWeights(borrow("weights", weights)?.0.slice_n(start..end)?))) }
}

/// Makes a row-parallel rank's weights: the input channels from `start` to before `end`. The ranks' results add up,
/// and the slice from 0 has the bias.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lowbit_weights_slice_k(
    weights: *const LowbitWeights,
    start: usize,
    end: usize,
    out: *mut *mut LowbitWeights,
) -> LowbitStatus {
    // SAFETY: the crate's rule.
    unsafe { create(out, || Ok(LowbitWeights(borrow("weights", weights)?.0.slice_k(start..end)?))) }
}

/// Quantises plain weights, with their bias. `scheme` and `group_size` are as for `lowbit_weights_quantize`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lowbit_weights_quantized(
    weights: *const LowbitWeights,
    scheme: *const c_char,
    group_size: usize,
    out: *mut *mut LowbitWeights,
) -> LowbitStatus {
    // SAFETY: the crate's rule.
    unsafe {
        create(out, || {
            let (weights, scheme) = (&borrow("weights", weights)?.0, text("scheme", scheme)?.parse()?);
            let Weights::Plain(plain) = weights else {
                return Err(Error::Invalid(format!("the weights are {} already", weights.format_name())));
            };
            Ok(LowbitWeights(lowbit::quantize(plain, scheme, (group_size > 0).then_some(group_size))?))
        })
    }
}

/// Makes a block whose experts' plain layers are quantised as they are read. Other layers, and the router, stay.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lowbit_moe_weights_quantized(
    weights: *const LowbitMoeWeights,
    scheme: *const c_char,
    group_size: usize,
    out: *mut *mut LowbitMoeWeights,
) -> LowbitStatus {
    // SAFETY: the crate's rule.
    unsafe {
        create(out, || {
            let (weights, scheme) = (borrow("weights", weights)?, text("scheme", scheme)?.parse()?);
            weights.quantized(scheme, (group_size > 0).then_some(group_size))
        })
    }
}

/// Reads one `LOWBIT_PROJECTION_*` of a routed expert.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lowbit_moe_weights_layer(
    weights: *const LowbitMoeWeights,
    expert: usize,
    projection: u32,
    out: *mut *mut LowbitWeights,
) -> LowbitStatus {
    // SAFETY: the crate's rule.
    unsafe {
        create(out, || {
            let expert = borrow("weights", weights)?.block().expert(expert)?;
            let layer = match projection {
                LOWBIT_PROJECTION_GATE => expert.gate(),
                LOWBIT_PROJECTION_UP => expert.up(),
                LOWBIT_PROJECTION_DOWN => expert.down(),
                other => return Err(unknown("LOWBIT_PROJECTION", other)),
            };
            Ok(LowbitWeights(layer.try_clone()?))
        })
    }
}
