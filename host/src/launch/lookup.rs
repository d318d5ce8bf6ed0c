//! What one lookup of a layer's rows is given.

use lowbit_formats::DType;

use crate::backend::Operand;
use crate::gpu::RawStream;

/// The operands of [`Linear::launch_lookup`](crate::Linear::launch_lookup).
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Lookup {
    /// Rows of y.
    pub m: usize,
    /// The address and type of `[M]` ids: i32, u32 or i64. Without them, y has the first M rows of the weights.
    pub ids: Option<(u64, DType)>,
    /// `[M, K]`, in f16, bf16 or f32.
    pub y: Operand,
    /// Where the work is queued. The CPU ignores it.
    pub stream: RawStream,
}

impl Lookup {
    /// The first `m` rows.
    pub fn new(m: usize, y: Operand, stream: RawStream) -> Self {
        Self { m, ids: None, y, stream }
    }

    /// Takes the rows that these ids name instead.
    #[must_use]
    pub fn ids(self, address: u64, dtype: DType) -> Self {
        Self { ids: Some((address, dtype)), ..self }
    }
}
