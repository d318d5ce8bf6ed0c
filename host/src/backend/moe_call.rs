//! One call of an expert block, validated and reduced to plain numbers, and what runs it.
//!
//! Its operands keep the rules of a [`Call`](super::call::Call)'s.

use lowbit_formats::DType;
use lowbit_formats::op::{Accumulation, RmsNorm};

use super::operand::Operand;
use crate::error::Result;
use crate::gpu::RawStream;

/// The addresses of an engine's own routing: dense, unsorted `[M, top_k]` ids and their f32 weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ChoicesAt {
    /// The experts. -1 means none, and so does `u32::MAX`, which has its bits.
    pub ids: u64,
    /// i32, u32 or i64.
    pub id_type: DType,
    /// What multiplies each one's output. The weight beside an id of -1 may be anything.
    pub weights: u64,
    /// The places of each token. It need not be the router's.
    pub top_k: usize,
}

impl ChoicesAt {
    /// A launch checks them.
    pub fn new(ids: u64, id_type: DType, weights: u64, top_k: usize) -> Self {
        Self { ids, id_type, weights, top_k }
    }
}

/// How a GPU brings tokens and experts together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ExpertPath {
    /// A few clusters take each choice through its whole expert. A call that they do not take runs as `Direct`.
    Whole,
    /// Each choice is a tile by itself, so nothing has to be sorted.
    Direct,
    /// Choices are sorted into tiles of a few tokens.
    Narrow,
    /// The same, with the widest tiles that the experts' own product has.
    Wide,
    /// They are sorted into tiles of any width, for the queued product. A block that it does not take runs as `Tiled`.
    Queued,
    /// The same for the `mma` products of layers. A block that they do not take runs as `Wide`.
    Tiled,
}

/// How the warps of a block of the experts' own product divide its work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Division {
    /// The base-2 logarithm of its row tiles.
    pub row_shift: u32,
    /// The base-2 logarithm of the warps that take turns along K in each of them.
    pub k_shift: u32,
}

/// A way to run a block on a GPU, in place of the planner's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ExpertWay {
    /// The path.
    pub path: ExpertPath,
    /// That of every product that it fits. The planner chooses for the others.
    pub division: Option<Division>,
}

/// What a user may change on a block once its weights are packed.
#[derive(Clone, Copy, Debug)]
pub struct MoeOptions {
    /// The factor of c.
    pub beta: f32,
    /// For FP8 and sparse weights.
    pub accumulation: Accumulation,
    /// Whether to use dependent launch where the card has it.
    pub dependent: bool,
    /// Whether a token's bits must depend only on that token, its choices and the weights.
    pub batch_invariant: bool,
    /// The way to run on a GPU, in place of the planner's.
    pub way: Option<ExpertWay>,
}

/// One run of a block.
#[derive(Clone, Copy, Debug)]
pub struct MoeCall {
    /// Rows of x, y and c; at least 1.
    pub m: usize,
    /// `[M, H]`, in f16 or bf16.
    pub x: Operand,
    /// `[M, H]`, in those or f32.
    pub y: Operand,
    /// Likewise. There is none where beta is zero.
    pub c: Option<Operand>,
    /// Without them, the block has a router.
    pub choices: Option<ChoicesAt>,
    /// The experts of each token, whoever chooses them.
    pub top_k: usize,
    /// A u32 that is set to 1 if an id is out of range, and never cleared. Such an id counts as -1.
    pub status: u64,
    /// The block's settings.
    pub options: MoeOptions,
    /// At least `workspace_bytes(m, top_k)` bytes that may hold anything, aligned as a layer's.
    pub workspace: u64,
    /// Where the work is queued.
    pub stream: RawStream,
}

/// A block's weights in the form that one back end wants. The options and sizes that it is given are valid.
pub trait MoeEngine: Send + Sync {
    /// One that shares these weights, and has this norm in place of any other. The norm has H weights.
    fn with_norm(&self, norm: &RmsNorm) -> Result<Box<dyn MoeEngine>>;

    /// The GPU memory that it takes.
    fn device_bytes(&self) -> usize;

    /// The scratch memory that is enough for any call of up to `max_m` tokens with `top_k` experts each.
    fn workspace_bytes(&self, max_m: usize, top_k: usize) -> usize;

    /// Plans every such call, and loads their kernels.
    fn prepare(&self, max_m: usize, top_k: usize, options: &MoeOptions) -> Result<()>;

    /// How it runs `m` bf16 tokens.
    fn describe(&self, m: usize, top_k: usize, options: &MoeOptions) -> Result<String>;

    /// # Safety
    /// As for `Moe::launch`.
    unsafe fn launch(&self, call: &MoeCall) -> Result<()>;
}
