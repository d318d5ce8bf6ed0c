//! What one launch of an expert block is given.

use crate::backend::{ChoicesAt, Operand};
use crate::gpu::RawStream;

/// The operands of one call of a [`Moe`](crate::Moe).
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct MoeLaunch {
    /// Rows of x, y and c.
    pub m: usize,
    /// `[M, H]`, in f16 or bf16.
    pub x: Operand,
    /// `[M, H]`, in f16, bf16 or f32.
    pub y: Operand,
    /// `[M, H]`, which beta multiplies, in any of y's types. It may be y itself.
    pub c: Option<Operand>,
    /// The engine's own routing. Without it, the block's router chooses.
    pub choices: Option<ChoicesAt>,
    /// Scratch memory at a multiple of [`WORKSPACE_ALIGNMENT`](crate::launch::WORKSPACE_ALIGNMENT). What it holds does not matter.
    pub workspace: u64,
    /// The workspace's size: at least [`workspace_bytes(m, top_k)`](crate::Moe::workspace_bytes).
    pub workspace_bytes: usize,
    /// Where the work is queued. The CPU ignores it.
    pub stream: RawStream,
}

impl MoeLaunch {
    /// `y = block(x)`, with the router, and no workspace yet.
    pub fn new(m: usize, x: Operand, y: Operand, stream: RawStream) -> Self {
        Self { m, x, y, c: None, choices: None, workspace: 0, workspace_bytes: 0, stream }
    }

    /// Sets the engine's own routing.
    #[must_use]
    pub fn choices(self, choices: ChoicesAt) -> Self {
        Self { choices: Some(choices), ..self }
    }

    /// Sets c.
    #[must_use]
    pub fn c(self, c: Operand) -> Self {
        Self { c: Some(c), ..self }
    }

    /// Sets the workspace.
    #[must_use]
    pub fn workspace(self, address: u64, bytes: usize) -> Self {
        Self { workspace: address, workspace_bytes: bytes, ..self }
    }
}
