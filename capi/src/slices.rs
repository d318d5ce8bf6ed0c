//! Reads one rank's part of a checkpoint, and passes over the rest.

use std::ffi::c_char;

use lowbit::{Result, Scheme, Slice, Weights};

use crate::checkpoint::LowbitCheckpoint;
use crate::moe_weights::LowbitMoeWeights;
use crate::pointer::{answer, answer_sized, borrow, create, text};
use crate::reshape::LowbitWeightsSizes;
use crate::status::{LowbitStatus, unknown};
use crate::weights::LowbitWeights;

/// Output channels, as for `lowbit_weights_slice_n`.
pub const LOWBIT_AXIS_N: u32 = 0;
/// Input channels, as for `lowbit_weights_slice_k`.
pub const LOWBIT_AXIS_K: u32 = 1;

/// A scheme and any group size.
type Quantizer = (Scheme, Option<usize>);

unsafe fn quantizer(scheme: *const c_char, group_size: usize) -> Result<Option<Quantizer>> {
    if scheme.is_null() {
        return Ok(None);
    }
    // SAFETY: the crate's rule.
    Ok(Some((unsafe { text("scheme", scheme) }?.parse()?, (group_size > 0).then_some(group_size))))
}

fn quantized(weights: Weights, quantizer: Option<Quantizer>) -> Result<Weights> {
    match (&weights, quantizer) {
        (Weights::Plain(plain), Some((scheme, group_size))) => {
            Ok(lowbit::quantize(plain, scheme, group_size)?)
        }
        _ => Ok(weights),
    }
}

/// Gives a layer's sizes, for which it reads only its scales and its first row. `scheme` and `group_size` are as for
/// `lowbit_checkpoint_slice`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lowbit_checkpoint_sizes(
    checkpoint: *const LowbitCheckpoint,
    name: *const c_char,
    scheme: *const c_char,
    group_size: usize,
    out: *mut LowbitWeightsSizes,
) -> LowbitStatus {
    // SAFETY: the crate's rule.
    unsafe {
        answer_sized(out, |size| {
            let (model, name) = (&borrow("checkpoint", checkpoint)?.model, text("name", name)?);
            let (n, sample) = match model.saved_linear(name).transpose()? {
                Some(saved) => (saved.n(), saved),
                None => model.first_row(name)?,
            };
            let sample = quantized(sample, quantizer(scheme, group_size)?)?;
            let (k, k_multiple, has_bias) = (sample.k(), sample.k_multiple(), sample.bias().is_some());
            Ok(LowbitWeightsSizes { size, n, k, k_multiple, has_bias })
        })
    }
}

/// Gives what slicing a layer from `start` to before `end` of a `LOWBIT_AXIS_*` would, but reads only that slice where
/// the format allows. Unless `scheme` is null, a plain layer is quantised first, as by `lowbit_weights_quantized`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lowbit_checkpoint_slice(
    checkpoint: *const LowbitCheckpoint,
    name: *const c_char,
    axis: u32,
    start: usize,
    end: usize,
    scheme: *const c_char,
    group_size: usize,
    out: *mut *mut LowbitWeights,
) -> LowbitStatus {
    // SAFETY: the crate's rule.
    unsafe {
        create(out, || {
            let (model, name) = (&borrow("checkpoint", checkpoint)?.model, text("name", name)?);
            let slice = match axis {
                LOWBIT_AXIS_N => Slice::N(start..end),
                LOWBIT_AXIS_K => Slice::K(start..end),
                other => return Err(unknown("LOWBIT_AXIS", other)),
            };
            Ok(LowbitWeights(match (model.saved_linear(name), quantizer(scheme, group_size)?) {
                (Some(saved), quantizer) => quantized(saved?, quantizer)?.sliced(&slice)?,
                (None, Some((scheme, group_size))) => {
                    model.quantized_slice(name, &slice, scheme, group_size)?
                }
                (None, None) => model.linear_slice(name, &slice)?,
            }))
        })
    }
}

/// Gives what `lowbit_moe_weights_slice_experts` makes of `lowbit_checkpoint_moe`, but reads nothing of another expert.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lowbit_checkpoint_moe_experts(
    checkpoint: *const LowbitCheckpoint,
    name: *const c_char,
    start: usize,
    end: usize,
    out: *mut *mut LowbitMoeWeights,
) -> LowbitStatus {
    // SAFETY: the crate's rule.
    unsafe {
        create(out, || {
            LowbitMoeWeights::open(
                &borrow("checkpoint", checkpoint)?.model,
                text("name", name)?,
                Some(start..end),
            )
        })
    }
}

/// Gives the columns at whose multiples `lowbit_moe_weights_slice_width` leaves the first expert's groups of scales whole.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lowbit_moe_weights_width_multiple(
    weights: *const LowbitMoeWeights,
    out: *mut usize,
) -> LowbitStatus {
    // SAFETY: the crate's rule.
    unsafe { answer(out, || Ok(borrow("weights", weights)?.block().width_multiple()?)) }
}
