//! Matrices on the device, and the activation quantiser.

use std::ffi::c_void;

use lowbit::launch::{Operand, Quantize, ScalesAt, quantize};
use lowbit::{ActivationScaling, DType, Error, RawStream, Result};

use crate::device::LowbitDevice;
use crate::pointer::borrow;
use crate::status::{LowbitStatus, guard, unknown};

/// IEEE half precision.
pub const LOWBIT_DTYPE_F16: u32 = 1;
/// bfloat16.
pub const LOWBIT_DTYPE_BF16: u32 = 2;
/// IEEE single precision.
pub const LOWBIT_DTYPE_F32: u32 = 3;
/// FP8 with four exponent bits and no infinity.
pub const LOWBIT_DTYPE_E4M3: u32 = 4;
/// The quantised x of a ternary layer.
pub const LOWBIT_DTYPE_I8: u32 = 5;
/// Expert ids: 32 bits, signed.
pub const LOWBIT_DTYPE_I32: u32 = 6;
/// Expert ids: 32 bits, unsigned.
pub const LOWBIT_DTYPE_U32: u32 = 7;
/// Expert ids: 64 bits, signed.
pub const LOWBIT_DTYPE_I64: u32 = 8;

/// No scales; in a layer's options, whatever the weights say.
pub const LOWBIT_SCALING_NONE: u32 = 0;
/// One scale.
pub const LOWBIT_SCALING_TENSOR: u32 = 1;
/// A scale for each row: a token of x, or a channel of the weights.
pub const LOWBIT_SCALING_ROW: u32 = 2;
/// A scale for each 128 columns of a row of x, or for each 128 x 128 weights.
pub const LOWBIT_SCALING_BLOCK: u32 = 3;
/// One scale that was calibrated beforehand.
pub const LOWBIT_SCALING_STATIC: u32 = 4;

/// A row-major matrix on the device.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct LowbitMatrix {
    /// The first element.
    pub data: *const c_void,
    /// Elements from one row to the next.
    pub stride: usize,
    /// `LOWBIT_DTYPE_*`.
    pub dtype: u32,
}

impl LowbitMatrix {
    pub fn operand(self) -> Result<Operand> {
        let dtype = match self.dtype {
            LOWBIT_DTYPE_F16 => DType::F16,
            LOWBIT_DTYPE_BF16 => DType::Bf16,
            LOWBIT_DTYPE_F32 => DType::F32,
            LOWBIT_DTYPE_E4M3 => DType::E4m3,
            LOWBIT_DTYPE_I8 => DType::I8,
            other => return Err(unknown("LOWBIT_DTYPE", other)),
        };
        Ok(Operand { address: self.data as u64, dtype, stride: self.stride })
    }

    /// An empty matrix may be null too, so its type tells whether there is one.
    pub fn optional(self) -> Result<Option<Operand>> {
        (self.dtype != 0 || !self.data.is_null()).then(|| self.operand()).transpose()
    }
}

pub fn id_type(dtype: u32) -> Result<DType> {
    match dtype {
        LOWBIT_DTYPE_I32 => Ok(DType::I32),
        LOWBIT_DTYPE_U32 => Ok(DType::U32),
        LOWBIT_DTYPE_I64 => Ok(DType::I64),
        other => {
            Err(Error::Invalid(format!("`id_dtype` is {other}, but must be LOWBIT_DTYPE_I32, _U32 or _I64")))
        }
    }
}

pub fn scales_at(scaling: u32, scales: *const f32) -> Result<ScalesAt> {
    Ok(match scaling {
        LOWBIT_SCALING_NONE if scales.is_null() => ScalesAt::None,
        LOWBIT_SCALING_TENSOR => ScalesAt::Tensor(scales as u64),
        LOWBIT_SCALING_ROW => ScalesAt::Token(scales as u64),
        LOWBIT_SCALING_BLOCK => ScalesAt::Block(scales as u64),
        other => return Err(unknown("LOWBIT_SCALING", other)),
    })
}

pub fn activation_scaling(scaling: u32, static_scale: f32) -> Result<ActivationScaling> {
    Ok(match scaling {
        LOWBIT_SCALING_TENSOR => ActivationScaling::Tensor,
        LOWBIT_SCALING_ROW => ActivationScaling::Token,
        LOWBIT_SCALING_BLOCK => ActivationScaling::Block,
        LOWBIT_SCALING_STATIC => ActivationScaling::Static(static_scale),
        other => return Err(unknown("LOWBIT_SCALING", other)),
    })
}

/// The operands of `lowbit_quantize`.
#[repr(C)]
pub struct LowbitQuantize {
    /// Rows.
    pub m: usize,
    /// Columns.
    pub k: usize,
    /// f16 or bf16.
    pub x: LowbitMatrix,
    /// Receives e4m3, or int8, which is scaled by row.
    pub values: LowbitMatrix,
    /// On the device; receives `[1]`, `[M]` or `[M, ceil(K / 128)]` scales.
    pub scales: *mut f32,
    /// `LOWBIT_SCALING_*`, other than `NONE`.
    pub scaling: u32,
    /// For `LOWBIT_SCALING_STATIC`.
    pub static_scale: f32,
    /// A `cudaStream_t`.
    pub stream: *mut c_void,
}

/// Queues an activation quantiser, so that several layers can share its result. The first call loads a kernel.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lowbit_quantize(
    device: *const LowbitDevice,
    operands: *const LowbitQuantize,
) -> LowbitStatus {
    // SAFETY: the crate's rule, which covers device memory too.
    guard(|| unsafe {
        let call = borrow("operands", operands)?;
        let scaling = activation_scaling(call.scaling, call.static_scale)?;
        let (x, values, stream) =
            (call.x.operand()?, call.values.operand()?, RawStream::from_ptr(call.stream));
        let launch = Quantize::new([call.m, call.k], x, values, call.scales as u64, scaling, stream);
        quantize(&borrow("device", device)?.0, &launch)
    })
}
