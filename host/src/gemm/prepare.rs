//! Launches the kernels that get x ready for a product.

use lowbit_formats::{ActivationScaling, DType};
use lowbit_kernels::params::{
    GATHER_COLUMNS, GatherParams, Matrix, Number, PREPARE_SHARED_BYTES, PREPARE_THREADS, QuantizeParams,
    SCALE_BLOCK, ScaleSource, Scales,
};

use crate::call::{Operand, QuantizeCall, ScalesAt};
use crate::gpu::{Gpu, LaunchConfig};
use crate::{RawStream, Result};

/// The blocks of these kernels that an SM holds at once.
const BLOCKS_PER_SM: u32 = 8;

const TENSOR_SCALE: &str = "tensor_scale";

/// Where and how kernels are queued.
#[derive(Clone, Copy)]
pub struct Queue<'a> {
    pub gpu: &'a Gpu,
    pub stream: RawStream,
    pub dependent: bool,
}

pub fn number(dtype: DType) -> Number {
    match dtype {
        DType::F16 => Number::F16,
        DType::Bf16 => Number::Bf16,
        _ => Number::Byte,
    }
}

pub fn matrix(operand: Operand, columns: u32) -> Matrix {
    let number = number(operand.dtype);
    Matrix {
        address: operand.address,
        pitch: (operand.stride as u64) << number.size_shift(),
        columns,
        number,
    }
}

/// The scales that a caller gives or receives, for rows of `k` columns.
pub fn scales(at: ScalesAt, k: u32) -> Scales {
    match at {
        ScalesAt::None => Scales::default(),
        ScalesAt::Tensor(address) => Scales { address, token_pitch: 0, block_pitch: 0 },
        ScalesAt::Token(address) => Scales { address, token_pitch: 4, block_pitch: 0 },
        ScalesAt::Block(address) => {
            Scales { address, token_pitch: 4 * u64::from(k.div_ceil(SCALE_BLOCK)), block_pitch: 4 }
        }
    }
}

/// Where a quantiser leaves its scales. `None` is int8's scaling.
pub fn scales_at(scaling: Option<ActivationScaling>, address: u64) -> ScalesAt {
    match scaling {
        None | Some(ActivationScaling::Token) => ScalesAt::Token(address),
        Some(ActivationScaling::Block) => ScalesAt::Block(address),
        Some(_) => ScalesAt::Tensor(address),
    }
}

pub fn gather_kernel(gpu: &Gpu) -> &'static str {
    if gpu.is_hopper() { "gather_x" } else { "gather_x_sm80" }
}

/// The kernels of a quantiser. The last writes the codes.
pub fn quantize_kernels(gpu: &Gpu, scaling: Option<ActivationScaling>) -> &'static [&'static str] {
    match scaling {
        None if gpu.is_hopper() => &["quantize_int8"],
        None => &["quantize_int8_sm80"],
        Some(ActivationScaling::Tensor) => &[TENSOR_SCALE, "quantize_e4m3"],
        Some(_) => &["quantize_e4m3"],
    }
}

impl Queue<'_> {
    /// # Safety
    /// As for [`Gpu::launch`].
    unsafe fn launch<P>(&self, name: &str, blocks: u32, params: &P) -> Result<()> {
        let config = LaunchConfig {
            grid: [blocks, 1, 1],
            block: PREPARE_THREADS,
            cluster: 1,
            shared_bytes: PREPARE_SHARED_BYTES,
            dependent: self.dependent && self.gpu.is_hopper(),
        };
        // SAFETY: the caller's promise.
        unsafe { self.gpu.launch(self.gpu.kernel(name)?, &config, params, self.stream) }
    }

    /// How many of `m` rows to work on at once, when each takes `blocks` blocks.
    fn rows_at_once(&self, m: u64, blocks: u32) -> u32 {
        m.min((BLOCKS_PER_SM * self.gpu.facts().sm_count).div_ceil(blocks).into()) as u32
    }

    /// # Safety
    /// The memory that `params` names is valid until the work ends.
    pub unsafe fn gather(&self, params: &GatherParams) -> Result<()> {
        let stretches = params.to.columns.div_ceil(GATHER_COLUMNS);
        // SAFETY: the caller's promise.
        unsafe {
            self.launch(gather_kernel(self.gpu), stretches * self.rows_at_once(params.m, stretches), params)
        }
    }

    /// # Safety
    /// The matrices have `m` rows, and they and the scales are valid until the work ends.
    pub unsafe fn quantize(
        &self,
        m: u64,
        from: Matrix,
        to: Matrix,
        scales: Scales,
        scaling: Option<ActivationScaling>,
    ) -> Result<()> {
        let (source, fixed_scale) = match scaling {
            Some(ActivationScaling::Tensor) => (ScaleSource::Stored, 0.0),
            Some(ActivationScaling::Block) => (ScaleSource::Block, 0.0),
            Some(ActivationScaling::Static(scale)) => (ScaleSource::Fixed, scale),
            Some(ActivationScaling::CappedToken(_)) => {
                return Err(crate::Error::Unsupported("a cap on x's scale runs only on the CPU".into()));
            }
            _ => (ScaleSource::Token, 0.0),
        };
        let params = QuantizeParams { from, to, scales, m, source, fixed_scale };
        // SAFETY: the caller's promise.
        unsafe {
            if source == ScaleSource::Stored {
                self.launch(TENSOR_SCALE, 1, &QuantizeParams { m: 0, ..params })?;
            }
            quantize_kernels(self.gpu, scaling)
                .iter()
                .try_for_each(|name| self.launch(name, self.rows_at_once(m, 1), &params))
        }
    }
}

/// Runs an activation quantiser by itself.
///
/// # Safety
/// As for [`crate::launch::quantize`].
pub unsafe fn quantize(gpu: &Gpu, call: &QuantizeCall) -> Result<()> {
    let (queue, k) = (Queue { gpu, stream: call.stream, dependent: true }, call.k as u32);
    let scales = scales(scales_at(call.scaling, call.scales), k);
    // SAFETY: the caller's promise.
    unsafe { queue.quantize(call.m as u64, matrix(call.x, k), matrix(call.values, k), scales, call.scaling) }
}
