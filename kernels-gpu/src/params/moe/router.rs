//! The parameters of the router's product, and of the choice of experts.

use crate::params::{Matrix, Norm};

/// The threads of a block of either kernel.
pub const ROUTER_THREADS: u32 = 256;

/// The columns that a warp multiplies at a time. The router's rows and a norm's gains are padded to a multiple of it.
pub const ROUTER_CHUNK: u32 = 32;

/// What a block of the router's product computes. Its warps take turns along K.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RouterTile {
    /// The strips of 16 rows.
    pub strips: u32,
    /// The eights of tokens.
    pub eights: u32,
    /// The chunks in a warp's turn.
    pub depth: u32,
}

impl RouterTile {
    /// For a few tokens, where many blocks should each ask for all their weights at once.
    pub const NARROW: RouterTile = RouterTile { strips: 1, eights: 2, depth: 4 };

    /// For more, where each load should serve many products.
    pub const WIDE: RouterTile = RouterTile { strips: 4, eights: 4, depth: 1 };

    /// The columns of one turn of every warp.
    #[inline(always)]
    pub const fn round_columns(self) -> u32 {
        ROUTER_THREADS / 32 * self.depth * ROUTER_CHUNK
    }

    /// A block's shared memory, in which the warps' sums meet.
    pub const fn shared_bytes(self) -> u32 {
        16 * ROUTER_THREADS * self.strips * self.eights
    }
}

/// f32 `[slices, M, rows]`: the products of the router's rows, and then any shared expert's gate, with slices of K.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct PartialLogits {
    /// Where they start.
    pub address: u64,
    /// The slices.
    pub slices: u32,
    /// The tokens.
    pub m: u32,
    /// The rows.
    pub rows: u32,
}

impl PartialLogits {
    /// The address of one.
    #[inline(always)]
    pub fn at(&self, slice: u32, token: u32, row: u32) -> u64 {
        self.address + 4 * ((slice * self.m + token) as u64 * self.rows as u64 + row as u64)
    }
}

/// The parameters of the router's product. Rows vary fastest in the grid, then slices, then tokens.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct LogitsParams {
    /// 16-bit x, at any alignment that its type allows.
    pub x: Matrix,
    /// A norm's f32 gains, which multiply x, or 0 for none.
    pub gains: u64,
    /// The first plane of bf16 weights. The planes add up to the stored weights exactly, and never change.
    pub weights: Matrix,
    /// The bytes from one plane to the next.
    pub plane_pitch: u64,
    /// The planes, from 1 to 3.
    pub planes: u32,
    /// The columns of a slice, which are whole rounds.
    pub slice_columns: u32,
    /// The tiles along the rows.
    pub row_sets: u32,
    /// The result.
    pub logits: PartialLogits,
}

/// The parameters of the choice. The grid has a block for each token.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct ChooseParams {
    /// The sums, which have yet to be multiplied by any norm's root.
    pub logits: PartialLogits,
    /// x, for that root.
    pub x: Matrix,
    /// The norm. Its factors only say whether there is one.
    pub norm: Norm,
    /// Two f32 for each row: the bias of its logit, and the correction of its rank. They never change.
    pub offsets: u64,
    /// Receives the i32 `[M, top_k]` ids.
    pub ids: u64,
    /// Receives their f32 weights.
    pub weights: u64,
    /// Receives each token's f32 weight of the shared expert, if there is a row after the experts'.
    pub shared_weights: u64,
    /// The rows that are experts. With none, the caller chooses them.
    pub experts: u32,
    /// The experts of each token.
    pub top_k: u32,
    /// 1 for sigmoids, and 0 for a softmax.
    pub is_sigmoid: u32,
    /// 1 where the chosen scores are divided by their sum.
    pub normalizes: u32,
    /// Multiplies the weights.
    pub scale: f32,
    /// The equal runs that the experts are cut into.
    pub groups: u32,
    /// Those from which experts may come.
    pub kept_groups: u32,
}

/// The choice's shared memory: two words for each warp, and four for each expert.
pub const fn choose_shared_bytes(experts: u32) -> u32 {
    8 * (ROUTER_THREADS / 32) + 16 * experts
}
