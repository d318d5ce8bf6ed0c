//! One call, validated and reduced to plain numbers. Every back end takes this.
//!
//! Each address is aligned to its element, and each stride is at least a row. Nothing wider is promised.
//! No output has a byte in common with another operand, except that c may be y.

use lowbit_formats::op::{Accumulation, Epilogue};
use lowbit_formats::{ActivationScaling, DType};
use lowbit_kernels::layout::Quantizer;

use super::choice::Choice;
use super::operand::{Operand, ScalesAt};
use crate::gpu::RawStream;

/// Which rows belong to which expert.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RoutingAt {
    /// E + 1 prefix sums or E counts, as i32. They may be anything, so a kernel clamps them.
    pub address: u64,
    /// `None` for prefix sums. For counts, the P of `[E, P, K]`, and M is then E x P.
    pub capacity: Option<usize>,
    /// A u32 that a kernel sets to 1 if it had to clamp, and never clears.
    pub status: u64,
}

/// What a user may change on a layer once its weights are packed.
#[derive(Clone, Copy, Debug)]
pub struct Options {
    /// alpha, beta, `out_scale` and the activation.
    pub epilogue: Epilogue,
    /// For FP8 and sparse weights.
    pub accumulation: Accumulation,
    /// How 16-bit x becomes e4m3; `None` unless the weights are FP8 or sparse.
    pub activations: Option<ActivationScaling>,
    /// Whether to use dependent launch where the kernel supports it.
    pub dependent: bool,
    /// Whether a token's bits must depend only on that token and the weights.
    pub batch_invariant: bool,
    /// Whether y is e4m3, with a scale for each 128 channels of a token.
    pub block_scaled_output: bool,
    /// The way to run on a GPU, in place of the planner's.
    pub choice: Option<Choice>,
}

/// One run of a layer.
#[derive(Clone, Copy, Debug)]
pub struct Call {
    /// Rows of x, y and c; at least 1.
    pub m: usize,
    /// `[M, K]`.
    pub x: Operand,
    /// The scales of x.
    pub x_scales: ScalesAt,
    /// `[M, N]`.
    pub y: Operand,
    /// Receives `[M, ceil(N / 128)]` f32, exactly when the options say that y has block scales.
    pub y_scales: Option<u64>,
    /// `[M, N]`, which beta multiplies.
    pub c: Option<Operand>,
    /// Present exactly when the layer is a stack of experts.
    pub routing: Option<RoutingAt>,
    /// The layer's settings.
    pub options: Options,
    /// At least `workspace_bytes(m)` bytes that may hold anything, at a multiple of [`WORKSPACE_ALIGNMENT`].
    pub workspace: u64,
    /// Where the work is queued.
    pub stream: RawStream,
}

impl Call {
    /// For a y of `n` channels with block scales: a call that leaves bf16 in `staged`, and the one that makes y of that.
    pub fn staged(&self, n: usize, staged: Operand) -> Option<(Self, QuantizeCall)> {
        let quantize = QuantizeCall {
            m: self.m,
            k: n,
            x: staged,
            values: self.y,
            scales: self.y_scales?,
            quantizer: Quantizer::E4m3,
            scaling: Some(ActivationScaling::Block),
            stream: self.stream,
        };
        Some((Self { y: staged, y_scales: None, ..*self }, quantize))
    }
}

/// What a workspace's address must be a multiple of. Every CUDA allocation is.
pub const WORKSPACE_ALIGNMENT: u64 = 256;

/// One run of an activation quantiser.
#[derive(Clone, Copy, Debug)]
pub struct QuantizeCall {
    /// Rows; at least 1.
    pub m: usize,
    /// Columns.
    pub k: usize,
    /// f16 or bf16.
    pub x: Operand,
    /// e4m3 or int8.
    pub values: Operand,
    /// Receives the f32 scales, laid out as in [`ScalesAt`]. A static scale is written as one value.
    pub scales: u64,
    /// What makes the values.
    pub quantizer: Quantizer,
    /// How to scale e4m3; `None` for int8, which is scaled by token.
    pub scaling: Option<ActivationScaling>,
    /// Where the work is queued.
    pub stream: RawStream,
}

/// A lookup of at least one row, whose operands have been checked.
#[derive(Clone, Copy, Debug)]
pub struct LookupCall {
    pub m: usize,
    pub ids: Option<(u64, DType)>,
    pub y: Operand,
    pub stream: RawStream,
}
