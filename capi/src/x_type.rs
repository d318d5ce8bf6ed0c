//! The same codes and scales, for another type of x.

use std::ffi::c_int;

use lowbit::formats::{A8Input, A8Weights, Fp8A16Weights, Int8Scaling};
use lowbit::{Error, Result, Weights};

use crate::operand::{
    LOWBIT_DTYPE_BF16, LOWBIT_DTYPE_E4M3, LOWBIT_DTYPE_F16, LOWBIT_DTYPE_I8, LOWBIT_SCALING_NONE,
    LOWBIT_SCALING_ROW, LOWBIT_SCALING_STATIC, activation_scaling,
};
use crate::pointer::{borrow, create};
use crate::status::LowbitStatus;
use crate::weights::LowbitWeights;

/// Makes the same integer or dense FP8 weights for an x that the tensor cores take as `dtype`.
///
/// - `LOWBIT_DTYPE_I8` makes W8A8 of int8 weights. `scaling` is `LOWBIT_SCALING_ROW`, or `_STATIC` with any `zero_point`.
/// - `LOWBIT_DTYPE_E4M3` makes W4A8 of int4 weights, or FP8 with quantised x.
/// - `LOWBIT_DTYPE_F16` and `_BF16` both leave x in 16 bits, and take `LOWBIT_SCALING_NONE`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lowbit_weights_with_x(
    weights: *const LowbitWeights,
    dtype: u32,
    scaling: u32,
    static_scale: f32,
    zero_point: c_int,
    out: *mut *mut LowbitWeights,
) -> LowbitStatus {
    // SAFETY: the crate's rule.
    unsafe {
        create(out, || {
            let input = input(dtype, scaling, static_scale, zero_point)?;
            with_x(borrow("weights", weights)?.0.try_clone()?, input).map(LowbitWeights)
        })
    }
}

/// `None` for 16 bits.
fn input(dtype: u32, scaling: u32, scale: f32, zero_point: i32) -> Result<Option<A8Input>> {
    let refuse = |cause: &str| Err(Error::Invalid(cause.into()));
    Ok(match (dtype, scaling, i8::try_from(zero_point)) {
        (LOWBIT_DTYPE_I8, LOWBIT_SCALING_STATIC, Ok(zero_point)) => {
            Some(A8Input::Int8(Int8Scaling::Static { scale, zero_point }))
        }
        _ if zero_point != 0 => {
            return refuse("a zero point is from -128 to 127, and only for int8 x with a static scale");
        }
        (LOWBIT_DTYPE_I8, LOWBIT_SCALING_ROW, _) => Some(A8Input::Int8(Int8Scaling::Token)),
        (LOWBIT_DTYPE_I8, ..) => return refuse("int8 x is scaled by token, or has a static scale"),
        (LOWBIT_DTYPE_E4M3, ..) => Some(A8Input::E4m3(activation_scaling(scaling, scale)?)),
        (LOWBIT_DTYPE_F16 | LOWBIT_DTYPE_BF16, LOWBIT_SCALING_NONE, _) => None,
        (LOWBIT_DTYPE_F16 | LOWBIT_DTYPE_BF16, ..) => return refuse("16-bit x takes no scaling"),
        _ => return refuse("x's type must be f16, bf16, e4m3 or int8"),
    })
}

fn with_x(weights: Weights, input: Option<A8Input>) -> Result<Weights> {
    let name = weights.format_name();
    let usual = match weights {
        Weights::A8(weights) => weights.into_weight_only().into(),
        Weights::Fp8A16(weights) => weights.into_fp8().into(),
        other => other,
    };
    Ok(match (usual, input) {
        (Weights::Int(integers), None) => integers.into(),
        (Weights::Int(integers), Some(input)) => A8Weights::new(integers, input)?.into(),
        (Weights::Fp8(dense), None) => Fp8A16Weights::new(dense).into(),
        (Weights::Fp8(dense), Some(A8Input::E4m3(scaling))) => dense.with_activations(scaling)?.into(),
        (Weights::Fp8(_), Some(_)) => return Err(Error::Invalid("FP8 weights take no int8 x".into())),
        _ => {
            return Err(Error::Invalid(format!(
                "{name} weights have no choice of x; integer and dense FP8 ones do"
            )));
        }
    })
}
