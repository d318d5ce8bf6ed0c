//! What one launch of a layer is given.

use crate::backend::{Operand, ScalesAt};
use crate::gpu::RawStream;

/// The address of the i32 array that says which rows belong to which expert.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Routing {
    /// E + 1 prefix sums over packed rows.
    PrefixSums(u64),
    /// E counts over a padded `[E, P, K]`. M is E x P.
    Counts(u64),
}

/// The operands of one call of a layer.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Launch {
    /// Rows of x, y and c.
    pub m: usize,
    /// `[M, K]`.
    pub x: Operand,
    /// The scales of an e4m3 or int8 x, which must have them.
    pub x_scales: ScalesAt,
    /// `[M, N]`.
    pub y: Operand,
    /// Receives y's f32 scales, `[M, ceil(N / 128)]`, from a layer with [`block_scaled_output`](crate::Linear::block_scaled_output).
    pub y_scales: Option<u64>,
    /// `[M, N]`, which beta multiplies. It may be y itself.
    pub c: Option<Operand>,
    /// For a stack of experts.
    pub routing: Option<Routing>,
    /// Scratch memory at a multiple of [`WORKSPACE_ALIGNMENT`](crate::launch::WORKSPACE_ALIGNMENT). What it holds does not matter.
    pub workspace: u64,
    /// The workspace's size: at least [`workspace_bytes(m)`](crate::Linear::workspace_bytes).
    pub workspace_bytes: usize,
    /// Where the work is queued. The CPU ignores it.
    pub stream: RawStream,
}

impl Launch {
    /// `y = layer(x)`, with no workspace yet.
    pub fn new(m: usize, x: Operand, y: Operand, stream: RawStream) -> Self {
        Self {
            m,
            x,
            x_scales: ScalesAt::None,
            y,
            y_scales: None,
            c: None,
            routing: None,
            workspace: 0,
            workspace_bytes: 0,
            stream,
        }
    }

    /// Sets the workspace.
    #[must_use]
    pub fn workspace(self, address: u64, bytes: usize) -> Self {
        Self { workspace: address, workspace_bytes: bytes, ..self }
    }
}
