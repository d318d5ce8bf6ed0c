//! Logical weights, from host memory or a checkpoint.

use std::ffi::{c_char, c_void};

use lowbit::formats::limits::check_shape;
use lowbit::formats::{
    Codes, FP8_BLOCK, Fp4Scales, Fp4Weights, Fp8Scales, Fp8Weights, Groups, IntWeights, MXFP4_BLOCK,
    NVFP4_BLOCK, PlainValues, SparseWeights, TernaryWeights, buffer,
};
use lowbit::{Checkpoint, E4m3, Error, PlainWeights, Result, Weights, bf16, f16};

use crate::checkpoint;
use crate::operand::{
    LOWBIT_DTYPE_BF16, LOWBIT_DTYPE_F16, LOWBIT_DTYPE_F32, LOWBIT_SCALING_BLOCK, LOWBIT_SCALING_ROW,
    LOWBIT_SCALING_TENSOR,
};
use crate::pointer::{array, borrow, copied, create, destroy, optional, text};
use crate::status::{LowbitStatus, unknown};

/// `[N, K]` weights with their scales and bias, in host memory. Each constructor copies what it is given.
pub struct LowbitWeights(pub Weights);

/// Weight-only int4 or int8: `W[n, k] = (code - zero_point) * scale + zero`.
#[repr(C)]
pub struct LowbitIntWeights {
    /// Output channels.
    pub n: usize,
    /// Input channels.
    pub k: usize,
    /// 4 or 8.
    pub bits: u32,
    /// Unsigned codes, row-major. A row starts on a byte, and a byte fills from its lowest bit.
    pub codes: *const u8,
    /// The columns that share a scale, or 0 for all. There are `ceil(K / group_size)` groups.
    pub group_size: usize,
    /// `[N, groups]`.
    pub scales: *const f32,
    /// `[N, groups]`, or null for `2^(bits - 1)`.
    pub zero_points: *const u8,
    /// `[N, groups]`, or null.
    pub zeros: *const f32,
    /// Each column's group (GPTQ's `g_idx`), `[K]`, or null for runs of `group_size`.
    pub group_index: *const u32,
    /// `[K]` factors for x, or null.
    pub act_scale: *const f32,
    /// `[N]`, or null.
    pub bias: *const f32,
}

/// The bytes of `[N, K]` codes.
unsafe fn codes(bits: u32, [n, k]: [usize; 2], bytes: *const u8) -> Result<Codes> {
    check_shape(n, k)?;
    // SAFETY: the crate's rule.
    let bytes = unsafe { copied("codes", bytes, n * (k * bits as usize).div_ceil(8)) }?;
    Ok(Codes::from_bytes(bits, [n, k], bytes)?)
}

unsafe fn with_bias(weights: impl Into<Weights>, bias: *const f32) -> Result<LowbitWeights> {
    let weights = weights.into();
    // SAFETY: the crate's rule.
    Ok(LowbitWeights(match unsafe { optional("bias", bias, weights.n()) }? {
        Some(bias) => weights.with_bias(bias)?,
        None => weights,
    }))
}

/// Makes int4 or int8 weights.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lowbit_weights_int(
    source: *const LowbitIntWeights,
    out: *mut *mut LowbitWeights,
) -> LowbitStatus {
    // SAFETY: the crate's rule.
    unsafe {
        create(out, || {
            let source = borrow("source", source)?;
            let LowbitIntWeights { n, k, bits, group_size, .. } = *source;
            if ![4, 8].contains(&bits) {
                return Err(Error::Invalid(format!("`bits` is {bits}, but must be 4 or 8")));
            }
            let codes = codes(bits, [n, k], source.codes)?;
            let runs = if group_size == 0 { Groups::PerChannel } else { Groups::Size(group_size) };
            let count = runs.count(k);
            let index = optional("group_index", source.group_index, k)?;
            let groups = index.map_or(runs, |index| Groups::Indexed { count, index });
            let mut weights = IntWeights::new(codes, groups, copied("scales", source.scales, n * count)?)?;
            if let Some(zero_points) = optional("zero_points", source.zero_points, n * count)? {
                weights = weights.with_zero_points(zero_points)?;
            }
            if let Some(zeros) = optional("zeros", source.zeros, n * count)? {
                weights = weights.with_zeros(zeros)?;
            }
            if let Some(act_scale) = optional("act_scale", source.act_scale, k)? {
                weights = weights.with_act_scale(act_scale)?;
            }
            with_bias(weights, source.bias)
        })
    }
}

/// Makes ternary weights. `codes` holds each weight plus 2 in two bits, laid out as in `LowbitIntWeights`.
/// `scales` is `[N]`, and `bias` is `[N]` or null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lowbit_weights_ternary(
    n: usize,
    k: usize,
    codes: *const u8,
    scales: *const f32,
    bias: *const f32,
    out: *mut *mut LowbitWeights,
) -> LowbitStatus {
    // SAFETY: the crate's rule.
    unsafe {
        create(out, || {
            let codes = self::codes(2, [n, k], codes)?;
            with_bias(TernaryWeights::per_channel(codes, copied("scales", scales, n)?)?, bias)
        })
    }
}

/// Makes FP8 weights from row-major e4m3 `values`. With `sparse`, they must be 2:4, and are compressed.
/// By `scaling`, `scales` is `[1]`, `[N]` or `[ceil(N / 128), ceil(K / 128)]`. `bias` is `[N]` or null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lowbit_weights_fp8(
    n: usize,
    k: usize,
    values: *const u8,
    scaling: u32,
    scales: *const f32,
    bias: *const f32,
    sparse: bool,
    out: *mut *mut LowbitWeights,
) -> LowbitStatus {
    // SAFETY: the crate's rule.
    unsafe {
        create(out, || {
            check_shape(n, k)?;
            let scales = match scaling {
                LOWBIT_SCALING_TENSOR => Fp8Scales::Tensor(*borrow("scales", scales)?),
                LOWBIT_SCALING_ROW => Fp8Scales::Channel(copied("scales", scales, n)?),
                LOWBIT_SCALING_BLOCK => {
                    let grid = array("scales", scales, n.div_ceil(FP8_BLOCK) * k.div_ceil(FP8_BLOCK))?;
                    Fp8Scales::from_blocks([n, k], [FP8_BLOCK; 2], grid)?
                }
                other => return Err(unknown("LOWBIT_SCALING", other)),
            };
            let values = copied("values", values.cast::<E4m3>(), n * k)?;
            let dense = Fp8Weights::new([n, k], values, scales)?;
            if sparse { with_bias(SparseWeights::from_dense(&dense)?, bias) } else { with_bias(dense, bias) }
        })
    }
}

/// Makes MXFP4 weights. `codes` is e2m1, `[N, ceil(K / 2)]` bytes with column 2j in the low nibble of byte j.
/// `scales` is e8m0, `[N, ceil(K / 32)]`, and each multiplies by `2^(byte - 127)`. `bias` is `[N]` or null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lowbit_weights_mxfp4(
    n: usize,
    k: usize,
    codes: *const u8,
    scales: *const u8,
    bias: *const f32,
    out: *mut *mut LowbitWeights,
) -> LowbitStatus {
    // SAFETY: the crate's rule.
    unsafe {
        create(out, || {
            let codes = self::codes(4, [n, k], codes)?;
            let scales = copied("scales", scales, n * k.div_ceil(MXFP4_BLOCK))?;
            with_bias(Fp4Weights::new(codes, Fp4Scales::Mx(scales))?, bias)
        })
    }
}

/// Makes NVFP4 weights, from `codes` as for MXFP4. `scales` is e4m3, `[N, ceil(K / 16)]`. By `scaling`,
/// `global_scales` is `[1]` or `[N]`. Both kinds of scale multiply. `bias` is `[N]` or null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lowbit_weights_nvfp4(
    n: usize,
    k: usize,
    codes: *const u8,
    scales: *const u8,
    scaling: u32,
    global_scales: *const f32,
    bias: *const f32,
    out: *mut *mut LowbitWeights,
) -> LowbitStatus {
    // SAFETY: the crate's rule.
    unsafe {
        create(out, || {
            let codes = self::codes(4, [n, k], codes)?;
            let blocks = copied("scales", scales.cast::<E4m3>(), n * k.div_ceil(NVFP4_BLOCK))?;
            let channels = match scaling {
                LOWBIT_SCALING_TENSOR => buffer::try_filled(*borrow("global_scales", global_scales)?, n)?,
                LOWBIT_SCALING_ROW => copied("global_scales", global_scales, n)?,
                other => {
                    return Err(Error::Invalid(format!(
                        "`scaling` is {other}, but must be LOWBIT_SCALING_TENSOR or LOWBIT_SCALING_ROW"
                    )));
                }
            };
            with_bias(Fp4Weights::new(codes, Fp4Scales::Nv { blocks, channels })?, bias)
        })
    }
}

/// Quantises row-major f16, bf16 or f32 `values`. `scheme` is "int4", "int8", "ternary", "fp8", "sparse-fp8",
/// "mxfp4", "nvfp4" or "w8a8".
/// A `group_size` of 0 is the scheme's own. `bias` is `[N]` or null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lowbit_weights_quantize(
    n: usize,
    k: usize,
    values: *const c_void,
    dtype: u32,
    scheme: *const c_char,
    group_size: usize,
    bias: *const f32,
    out: *mut *mut LowbitWeights,
) -> LowbitStatus {
    // SAFETY: the crate's rule.
    unsafe {
        create(out, || {
            let scheme = text("scheme", scheme)?.parse()?;
            let plain = plain([n, k], values, dtype)?;
            with_bias(lowbit::quantize(&plain, scheme, (group_size > 0).then_some(group_size))?, bias)
        })
    }
}

/// Makes weights that are not quantised, from row-major f16, bf16 or f32 `values`. `bias` is `[N]` or null.
/// They also serve as a block's router and its shared expert's gate. Only the CPU runs f32 ones as a layer or in an expert.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lowbit_weights_plain(
    n: usize,
    k: usize,
    values: *const c_void,
    dtype: u32,
    bias: *const f32,
    out: *mut *mut LowbitWeights,
) -> LowbitStatus {
    // SAFETY: the crate's rule.
    unsafe { create(out, || with_bias(plain([n, k], values, dtype)?, bias)) }
}

unsafe fn plain([n, k]: [usize; 2], values: *const c_void, dtype: u32) -> Result<PlainWeights> {
    check_shape(n, k)?;
    // SAFETY: the crate's rule.
    let values: PlainValues = unsafe {
        match dtype {
            LOWBIT_DTYPE_F16 => copied("values", values.cast::<f16>(), n * k)?.into(),
            LOWBIT_DTYPE_BF16 => copied("values", values.cast::<bf16>(), n * k)?.into(),
            LOWBIT_DTYPE_F32 => copied("values", values.cast::<f32>(), n * k)?.into(),
            other => return Err(unknown("LOWBIT_DTYPE", other)),
        }
    };
    Ok(PlainWeights::new([n, k], values)?)
}

/// Reads the layer `name` of a Hugging Face model folder or a `.safetensors` file. It opens the files anew, so for
/// many layers use `lowbit_checkpoint_open`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lowbit_weights_load(
    path: *const c_char,
    name: *const c_char,
    out: *mut *mut LowbitWeights,
) -> LowbitStatus {
    // SAFETY: the crate's rule.
    unsafe {
        create(out, || checkpoint::linear(&Checkpoint::open(text("path", path)?)?, text("name", name)?))
    }
}

/// Frees the weights. Layers made from them stay usable.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lowbit_weights_free(weights: *mut LowbitWeights) {
    // SAFETY: the crate's rule.
    unsafe { destroy(weights) }
}
