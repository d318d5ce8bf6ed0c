//! Every format and every kernel that ships, listed once. The list gives the GPU its entry points, the emulator
//! its table, and the host its choices.

#[macro_use]
mod entries;
pub mod formats;

use crate::layout::Format;
use crate::layout::Quantizer::{self, AffineInt8, E4m3, Int8};
pub use crate::method::Method;
use crate::params::{Number, RouterTile, NARROW_EXPERT_TOKENS};
use crate::target::{Card, Sm80, Sm90a, Target};
// Each GPU build selects one family, and leaves the others' imports unused.
#[cfg(any(target_os = "cuda", feature = "emulator"))]
#[allow(unused_imports)]
use crate::{
    a8::{InParts, Mxfp4A8, W4A8, W8A8},
    bitnet::BitnetParams,
    conformance::{copies, products, threads, ProbeParams},
    fp4::Fp4,
    fp8::{convert::InHalves, stored::Stored, BlockScaled, Dense, Promoted},
    fp8_a16::{Rounded, Scaled, Widened},
    k_quant::{InQuads, KCodes, KWeights, Q6Summed},
    moe::product::{DenseBytes, Expanding, Joint, SparseBytes, Widening},
    moe::queued::{Promoting, Scaling, Summing},
    moe::{choose::choose, combine::combine, logits::logits, ready::ready, sort::sort},
    params::{
        ChooseParams, CombineParams, LogitsParams, LookupParams, NormedParams, PrologueParams, ReadyParams,
        SortParams,
    },
    plain::Plain,
    prologue::rows::{self, prologue},
    prologue::{few_rows, normed_rows, staged_gather},
    read_limit::ReadParams,
    sparse::{FastSparse, Sparse},
    swapped::Swapped,
    target::Sm89,
    ternary::{LongTernary, Ternary},
    tile::direct::Direct,
    tile::expand::Expanded,
    tile::number::{Bf16, F16},
    weight_only::{Centered, Native, Precise, Split, Summed, SummedShort},
};

/// The kernel around an inner loop. Each has a back end of its own on the host.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Skeleton {
    /// wgmma, fed by TMA.
    Hopper,
    /// `mma`, fed by `cp.async`.
    Mma,
    /// `mma` for a few tokens, fed by warps of its own. It serves beside either of the others.
    Decode(Target),
}

impl Skeleton {
    /// The least that its kernels are built for.
    pub const fn target(self) -> Target {
        match self {
            Skeleton::Hopper => Target::SM_90A,
            Skeleton::Mma => Target::SM_80,
            Skeleton::Decode(target) => target,
        }
    }
}

/// One matrix-product kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Product {
    /// Its entry point.
    pub name: &'static str,
    /// The kernel around its inner loop.
    pub skeleton: Skeleton,
    /// What it is built for.
    pub target: Target,
    /// The weights that it takes.
    pub format: Format,
    /// The x that it takes.
    pub x: Number,
    /// Its inner loop.
    pub method: Method,
    /// The tokens of its tile.
    pub tokens: u32,
    /// The columns for which it reads one record, if it is built for a number of them. Otherwise 0.
    pub run: u32,
}

/// One of the experts' own products.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ExpertProduct {
    /// Its entry point.
    pub name: &'static str,
    /// What it is built for.
    pub target: Target,
    /// The weights that it takes.
    pub format: Format,
    /// The x that it takes.
    pub x: Number,
    /// Its inner loop. Only [`Method::Precise`] takes groups' addends.
    pub method: Method,
    /// The most tokens of its tile.
    pub tokens: u32,
    /// The columns for which it reads one record, and so the shortest group that it takes.
    pub run: u32,
}

impl ExpertProduct {
    /// Whether its warps multiply four together. It then takes 16-bit x too, and quantises that by blocks.
    pub const fn is_joint(&self) -> bool {
        matches!(self.x, Number::E4m3) && self.tokens == NARROW_EXPERT_TOKENS
    }
}

/// What a kernel that is no product is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Job {
    /// Gets x ready, with this quantiser if any.
    Prologue(Option<Quantizer>),
    /// Quantises a few plain rows by token, sooner than `Prologue` does.
    FewRows(Quantizer),
    /// Only gathers, and for many rows sooner than `Prologue` does.
    StagedGather,
    /// Finds the e4m3 scale of all of x.
    TensorScale,
    /// As `Prologue`, for a layer with a norm.
    NormedPrologue(Option<Quantizer>),
    /// As `TensorScale`, for a layer with a norm. It does not reset the scale.
    NormedTensorScale,
    /// Multiplies BitNet's own packed bytes.
    Bitnet,
    /// Multiplies x by an expert block's router, in tiles of this shape.
    Logits(RouterTile),
    /// Chooses and weighs each token's experts.
    Choose,
    /// Brings each expert's visits together.
    Sort,
    /// As `Prologue` and `NormedPrologue`, for visits.
    Ready,
    /// The same with W8A8's quantiser.
    ReadyAffine,
    /// Adds up each token's weighted outputs.
    Combine,
    /// The same where each is left in slices of f32.
    CombineSlices,
    /// Writes rows of a layer's weights as real numbers.
    Lookup,
    /// Only reads, as a yardstick.
    ReadLimit,
    /// Tests instructions. Only tests embed its PTX.
    Probe,
}

/// One kernel that is no product.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Other {
    /// Its entry point.
    pub name: &'static str,
    /// What it is built for.
    pub target: Target,
    /// What it does.
    pub job: Job,
}

impl Job {
    /// The entry point that does it on a target, if there is one.
    pub fn kernel(self, target: Target) -> Option<&'static str> {
        OTHERS.iter().find(|other| other.job == self && other.target == target.base()).map(|other| other.name)
    }
}

catalog! {
  products {
    "sm90-int4-f16" Hopper INT4 F16 {
        int4_f16_summed_8: Summed 8 = Summed<Centered<F16, 4>, 4>;
        int4_f16_summed_16: Summed 16 = Summed<Centered<F16, 4>, 8>;
        int4_f16_summed_32: Summed 32 = Summed<Centered<F16, 4>, 16>;
        int4_f16_summed_48: Summed 48 = Summed<Centered<F16, 4>, 24>;
        int4_f16_summed64_16: Summed 16 by 64 = SummedShort<F16, 4, 8, 64>;
        int4_f16_summed32_16: Summed 16 by 32 = SummedShort<F16, 4, 8, 32>;
        int4_f16_native_16: Native 16 = Expanded<Native<F16, 4>>;
        int4_f16_native_32: Native 32 = Expanded<Native<F16, 4>>;
        int4_f16_native_48: Native 48 = Expanded<Native<F16, 4>>;
        int4_f16_native_64: Native 64 = Expanded<Native<F16, 4>>;
        int4_f16_native_80: Native 80 = Expanded<Native<F16, 4>>;
        int4_f16_native_96: Native 96 = Expanded<Native<F16, 4>>;
        int4_f16_native_112: Native 112 = Expanded<Native<F16, 4>>;
        int4_f16_native_128: Native 128 = Expanded<Native<F16, 4>>;
        int4_f16_native_144: Native 144 = Expanded<Native<F16, 4>>;
        int4_f16_native_160: Native 160 = Expanded<Native<F16, 4>>;
        int4_f16_native_176: Native 176 = Expanded<Native<F16, 4>>;
        int4_f16_native_192: Native 192 = Expanded<Native<F16, 4>>;
        int4_f16_native_208: Native 208 = Expanded<Native<F16, 4>>;
        int4_f16_native_224: Native 224 = Expanded<Native<F16, 4>>;
        int4_f16_native_256: Native 256 = Expanded<Native<F16, 4>>;
        int4_f16_precise_16: Precise 16 = Expanded<Precise<F16, 4>>;
        int4_f16_precise_64: Precise 64 = Expanded<Precise<F16, 4>>;
        int4_f16_precise_128: Precise 128 = Expanded<Precise<F16, 4>>;
        int4_f16_precise_256: Precise 256 = Expanded<Precise<F16, 4>>;
    }
    "sm90-int4-bf16" Hopper INT4 Bf16 {
        int4_bf16_summed_8: Summed 8 = Summed<Centered<Bf16, 4>, 4>;
        int4_bf16_summed_16: Summed 16 = Summed<Centered<Bf16, 4>, 8>;
        int4_bf16_summed_32: Summed 32 = Summed<Centered<Bf16, 4>, 16>;
        int4_bf16_summed_48: Summed 48 = Summed<Centered<Bf16, 4>, 24>;
        int4_bf16_summed64_16: Summed 16 by 64 = SummedShort<Bf16, 4, 8, 64>;
        int4_bf16_summed32_16: Summed 16 by 32 = SummedShort<Bf16, 4, 8, 32>;
        int4_bf16_native_16: Native 16 = Expanded<Native<Bf16, 4>>;
        int4_bf16_native_32: Native 32 = Expanded<Native<Bf16, 4>>;
        int4_bf16_native_48: Native 48 = Expanded<Native<Bf16, 4>>;
        int4_bf16_native_64: Native 64 = Expanded<Native<Bf16, 4>>;
        int4_bf16_native_80: Native 80 = Expanded<Native<Bf16, 4>>;
        int4_bf16_native_96: Native 96 = Expanded<Native<Bf16, 4>>;
        int4_bf16_native_112: Native 112 = Expanded<Native<Bf16, 4>>;
        int4_bf16_native_128: Native 128 = Expanded<Native<Bf16, 4>>;
        int4_bf16_native_144: Native 144 = Expanded<Native<Bf16, 4>>;
        int4_bf16_native_160: Native 160 = Expanded<Native<Bf16, 4>>;
        int4_bf16_native_176: Native 176 = Expanded<Native<Bf16, 4>>;
        int4_bf16_native_192: Native 192 = Expanded<Native<Bf16, 4>>;
        int4_bf16_native_208: Native 208 = Expanded<Native<Bf16, 4>>;
        int4_bf16_native_224: Native 224 = Expanded<Native<Bf16, 4>>;
        int4_bf16_native_256: Native 256 = Expanded<Native<Bf16, 4>>;
        int4_bf16_split_32: Split 32 = Expanded<Split<4>>;
        int4_bf16_split_48: Split 48 = Expanded<Split<4>>;
        int4_bf16_split_64: Split 64 = Expanded<Split<4>>;
        int4_bf16_split_80: Split 80 = Expanded<Split<4>>;
        int4_bf16_split_96: Split 96 = Expanded<Split<4>>;
        int4_bf16_split_112: Split 112 = Expanded<Split<4>>;
        int4_bf16_split_128: Split 128 = Expanded<Split<4>>;
        int4_bf16_split_144: Split 144 = Expanded<Split<4>>;
        int4_bf16_split_160: Split 160 = Expanded<Split<4>>;
        int4_bf16_split_176: Split 176 = Expanded<Split<4>>;
        int4_bf16_split_192: Split 192 = Expanded<Split<4>>;
        int4_bf16_split_208: Split 208 = Expanded<Split<4>>;
        int4_bf16_split_224: Split 224 = Expanded<Split<4>>;
        int4_bf16_split_256: Split 256 = Expanded<Split<4>>;
        int4_bf16_precise_16: Precise 16 = Expanded<Precise<Bf16, 4>>;
        int4_bf16_precise_64: Precise 64 = Expanded<Precise<Bf16, 4>>;
        int4_bf16_precise_128: Precise 128 = Expanded<Precise<Bf16, 4>>;
        int4_bf16_precise_256: Precise 256 = Expanded<Precise<Bf16, 4>>;
    }
    "sm90-int8-f16" Hopper INT8 F16 {
        int8_f16_summed_8: Summed 8 = Summed<Centered<F16, 8>, 4>;
        int8_f16_summed_16: Summed 16 = Summed<Centered<F16, 8>, 8>;
        int8_f16_summed_32: Summed 32 = Summed<Centered<F16, 8>, 16>;
        int8_f16_summed32_16: Summed 16 by 32 = SummedShort<F16, 8, 8, 32>;
        int8_f16_native_16: Native 16 = Expanded<Native<F16, 8>>;
        int8_f16_native_32: Native 32 = Expanded<Native<F16, 8>>;
        int8_f16_native_64: Native 64 = Expanded<Native<F16, 8>>;
        int8_f16_native_96: Native 96 = Expanded<Native<F16, 8>>;
        int8_f16_native_128: Native 128 = Expanded<Native<F16, 8>>;
        int8_f16_native_192: Native 192 = Expanded<Native<F16, 8>>;
        int8_f16_native_256: Native 256 = Expanded<Native<F16, 8>>;
        int8_f16_precise_16: Precise 16 = Expanded<Precise<F16, 8>>;
        int8_f16_precise_64: Precise 64 = Expanded<Precise<F16, 8>>;
        int8_f16_precise_128: Precise 128 = Expanded<Precise<F16, 8>>;
        int8_f16_precise_256: Precise 256 = Expanded<Precise<F16, 8>>;
    }
    "sm90-int8-bf16" Hopper INT8 Bf16 {
        int8_bf16_summed_8: Summed 8 = Summed<Centered<Bf16, 8>, 4>;
        int8_bf16_summed_16: Summed 16 = Summed<Centered<Bf16, 8>, 8>;
        int8_bf16_summed_32: Summed 32 = Summed<Centered<Bf16, 8>, 16>;
        int8_bf16_summed32_16: Summed 16 by 32 = SummedShort<Bf16, 8, 8, 32>;
        int8_bf16_native_16: Native 16 = Expanded<Native<Bf16, 8>>;
        int8_bf16_native_32: Native 32 = Expanded<Native<Bf16, 8>>;
        int8_bf16_native_64: Native 64 = Expanded<Native<Bf16, 8>>;
        int8_bf16_native_96: Native 96 = Expanded<Native<Bf16, 8>>;
        int8_bf16_native_128: Native 128 = Expanded<Native<Bf16, 8>>;
        int8_bf16_native_192: Native 192 = Expanded<Native<Bf16, 8>>;
        int8_bf16_native_256: Native 256 = Expanded<Native<Bf16, 8>>;
        int8_bf16_split_32: Split 32 = Expanded<Split<8>>;
        int8_bf16_split_64: Split 64 = Expanded<Split<8>>;
        int8_bf16_split_96: Split 96 = Expanded<Split<8>>;
        int8_bf16_split_128: Split 128 = Expanded<Split<8>>;
        int8_bf16_split_192: Split 192 = Expanded<Split<8>>;
        int8_bf16_split_256: Split 256 = Expanded<Split<8>>;
        int8_bf16_precise_16: Precise 16 = Expanded<Precise<Bf16, 8>>;
        int8_bf16_precise_64: Precise 64 = Expanded<Precise<Bf16, 8>>;
        int8_bf16_precise_128: Precise 128 = Expanded<Precise<Bf16, 8>>;
        int8_bf16_precise_256: Precise 256 = Expanded<Precise<Bf16, 8>>;
    }
    "sm90-mxfp4" Hopper MXFP4 F16 {
        mxfp4_f16_16: Native 16 = Expanded<Fp4<F16, 32>>;
        mxfp4_f16_32: Native 32 = Expanded<Fp4<F16, 32>>;
        mxfp4_f16_64: Native 64 = Expanded<Fp4<F16, 32>>;
        mxfp4_f16_96: Native 96 = Expanded<Fp4<F16, 32>>;
        mxfp4_f16_128: Native 128 = Expanded<Fp4<F16, 32>>;
        mxfp4_f16_192: Native 192 = Expanded<Fp4<F16, 32>>;
        mxfp4_f16_256: Native 256 = Expanded<Fp4<F16, 32>>;
    }
    "sm90-mxfp4" Hopper MXFP4 Bf16 {
        mxfp4_bf16_16: Native 16 = Expanded<Fp4<Bf16, 32>>;
        mxfp4_bf16_32: Native 32 = Expanded<Fp4<Bf16, 32>>;
        mxfp4_bf16_64: Native 64 = Expanded<Fp4<Bf16, 32>>;
        mxfp4_bf16_96: Native 96 = Expanded<Fp4<Bf16, 32>>;
        mxfp4_bf16_128: Native 128 = Expanded<Fp4<Bf16, 32>>;
        mxfp4_bf16_192: Native 192 = Expanded<Fp4<Bf16, 32>>;
        mxfp4_bf16_256: Native 256 = Expanded<Fp4<Bf16, 32>>;
    }
    "sm90-nvfp4" Hopper NVFP4 F16 {
        nvfp4_f16_16: Native 16 = Expanded<Fp4<F16, 16>>;
        nvfp4_f16_32: Native 32 = Expanded<Fp4<F16, 16>>;
        nvfp4_f16_64: Native 64 = Expanded<Fp4<F16, 16>>;
        nvfp4_f16_96: Native 96 = Expanded<Fp4<F16, 16>>;
        nvfp4_f16_128: Native 128 = Expanded<Fp4<F16, 16>>;
        nvfp4_f16_192: Native 192 = Expanded<Fp4<F16, 16>>;
        nvfp4_f16_256: Native 256 = Expanded<Fp4<F16, 16>>;
    }
    "sm90-nvfp4" Hopper NVFP4 Bf16 {
        nvfp4_bf16_16: Native 16 = Expanded<Fp4<Bf16, 16>>;
        nvfp4_bf16_32: Native 32 = Expanded<Fp4<Bf16, 16>>;
        nvfp4_bf16_64: Native 64 = Expanded<Fp4<Bf16, 16>>;
        nvfp4_bf16_96: Native 96 = Expanded<Fp4<Bf16, 16>>;
        nvfp4_bf16_128: Native 128 = Expanded<Fp4<Bf16, 16>>;
        nvfp4_bf16_192: Native 192 = Expanded<Fp4<Bf16, 16>>;
        nvfp4_bf16_256: Native 256 = Expanded<Fp4<Bf16, 16>>;
    }
    "sm90-k-quants" Hopper Q4_K F16 {
        q4k_f16_16: Precise 16 = InQuads<F16, 4>;
        q4k_f16_32: Precise 32 = InQuads<F16, 4>;
        q4k_f16_64: Precise 64 = InQuads<F16, 4>;
        q4k_f16_128: Precise 128 = InQuads<F16, 4>;
        q4k_f16_256: Precise 256 = Expanded<KWeights<F16, 4>>;
    }
    "sm90-k-quants" Hopper Q4_K Bf16 {
        q4k_bf16_16: Precise 16 = InQuads<Bf16, 4>;
        q4k_bf16_32: Precise 32 = InQuads<Bf16, 4>;
        q4k_bf16_64: Precise 64 = InQuads<Bf16, 4>;
        q4k_bf16_128: Precise 128 = InQuads<Bf16, 4>;
        q4k_bf16_256: Precise 256 = Expanded<KWeights<Bf16, 4>>;
    }
    "sm90-k-quants" Hopper Q5_K F16 {
        q5k_f16_16: Precise 16 = InQuads<F16, 5>;
        q5k_f16_32: Precise 32 = InQuads<F16, 5>;
        q5k_f16_64: Precise 64 = InQuads<F16, 5>;
        q5k_f16_128: Precise 128 = InQuads<F16, 5>;
        q5k_f16_256: Precise 256 = Expanded<KWeights<F16, 5>>;
    }
    "sm90-k-quants" Hopper Q5_K Bf16 {
        q5k_bf16_16: Precise 16 = InQuads<Bf16, 5>;
        q5k_bf16_32: Precise 32 = InQuads<Bf16, 5>;
        q5k_bf16_64: Precise 64 = InQuads<Bf16, 5>;
        q5k_bf16_128: Precise 128 = InQuads<Bf16, 5>;
        q5k_bf16_256: Precise 256 = Expanded<KWeights<Bf16, 5>>;
    }
    "sm90-k-quants" Hopper Q6_K F16 {
        q6k_f16_summed_16: Summed 16 by 64 = Q6Summed<F16>;
        q6k_f16_16: Precise 16 = Expanded<KWeights<F16, 6>>;
        q6k_f16_32: Precise 32 = Expanded<KWeights<F16, 6>>;
        q6k_f16_64: Precise 64 = Expanded<KWeights<F16, 6>>;
        q6k_f16_128: Precise 128 = Expanded<KWeights<F16, 6>>;
        q6k_f16_256: Precise 256 = Expanded<KWeights<F16, 6>>;
    }
    "sm90-k-quants" Hopper Q6_K Bf16 {
        q6k_bf16_summed_16: Summed 16 by 64 = Q6Summed<Bf16>;
        q6k_bf16_16: Precise 16 = Expanded<KWeights<Bf16, 6>>;
        q6k_bf16_32: Precise 32 = Expanded<KWeights<Bf16, 6>>;
        q6k_bf16_64: Precise 64 = Expanded<KWeights<Bf16, 6>>;
        q6k_bf16_128: Precise 128 = Expanded<KWeights<Bf16, 6>>;
        q6k_bf16_256: Precise 256 = Expanded<KWeights<Bf16, 6>>;
    }
    "sm90-ternary" Hopper TERNARY Int8 {
        ternary_8: Native 8 = Expanded<Ternary>;
        ternary_16: Native 16 = Expanded<Ternary>;
        ternary_32: Native 32 = Expanded<Ternary>;
        ternary_64: Native 64 = Expanded<Ternary>;
        ternary_96: Native 96 = Expanded<Ternary>;
        ternary_128: Native 128 = Expanded<Ternary>;
        ternary_192: Native 192 = Expanded<Ternary>;
        ternary_256: Native 256 = Expanded<Ternary>;
    }
    "sm90-fp8" Hopper FP8 E4m3 {
        fp8_fast_48: Fast 48 = Direct<Dense>;
        fp8_fast_64: Fast 64 = Direct<Dense>;
        fp8_fast_72: Fast 72 = Direct<Dense>;
        fp8_fast_80: Fast 80 = Direct<Dense>;
        fp8_fast_88: Fast 88 = Direct<Dense>;
        fp8_fast_96: Fast 96 = Direct<Dense>;
        fp8_fast_104: Fast 104 = Direct<Dense>;
        fp8_fast_112: Fast 112 = Direct<Dense>;
        fp8_fast_120: Fast 120 = Direct<Dense>;
        fp8_fast_128: Fast 128 = Direct<Dense>;
        fp8_fast_136: Fast 136 = Direct<Dense>;
        fp8_fast_144: Fast 144 = Direct<Dense>;
        fp8_fast_152: Fast 152 = Direct<Dense>;
        fp8_fast_160: Fast 160 = Direct<Dense>;
        fp8_fast_168: Fast 168 = Direct<Dense>;
        fp8_fast_176: Fast 176 = Direct<Dense>;
        fp8_fast_192: Fast 192 = Direct<Dense>;
        fp8_fast_208: Fast 208 = Direct<Dense>;
        fp8_fast_224: Fast 224 = Direct<Dense>;
        fp8_fast_256: Fast 256 = Direct<Dense>;
        fp8_promoted_8: Promoted 8 = Promoted<Dense, 4>;
        fp8_promoted_16: Promoted 16 = Promoted<Dense, 8>;
        fp8_promoted_32: Promoted 32 = Promoted<Dense, 16>;
        fp8_promoted_48: Promoted 48 = Promoted<Dense, 24>;
        fp8_promoted_64: Promoted 64 = Promoted<Dense, 32>;
        fp8_promoted_112: Promoted 112 = Promoted<Dense, 56>;
        fp8_promoted_128: Promoted 128 = Promoted<Dense, 64>;
        fp8_promoted_160: Promoted 160 = Promoted<Dense, 80>;
        fp8_promoted_176: Promoted 176 = Promoted<Dense, 88>;
        fp8_promoted_192: Promoted 192 = Promoted<Dense, 96>;
        fp8_promoted_256: Promoted 256 = Promoted<Dense, 64>;
        fp8_block_8: BlockScaled 8 = BlockScaled<4>;
        fp8_block_16: BlockScaled 16 = BlockScaled<8>;
        fp8_block_32: BlockScaled 32 = BlockScaled<16>;
        fp8_block_48: BlockScaled 48 = BlockScaled<24>;
        fp8_block_64: BlockScaled 64 = BlockScaled<32>;
        fp8_block_128: BlockScaled 128 = BlockScaled<32>;
        fp8_single_64: SingleSwapped 64 = Swapped<32, 32, 1>;
        fp8_single_128: SingleSwapped 128 = Swapped<32, 32, 1>;
        fp8_three_halves_128: ThreeHalvesSwapped 128 = Swapped<48, 48, 1>;
        fp8_three_halves_192: ThreeHalvesSwapped 192 = Swapped<48, 48, 1>;
        fp8_swapped_64: Swapped 64 = Swapped<64, 64, 1>;
        fp8_swapped_128: Swapped 128 = Swapped<64, 64, 1>;
        fp8_swapped_192: Swapped 192 = Swapped<64, 64, 1>;
        fp8_swapped_256: Swapped 256 = Swapped<128, 64, 1>;
        fp8_five_halves_128: FiveHalvesSwapped 128 = Swapped<80, 80, 1>;
        fp8_triple_128: TripleSwapped 128 = Swapped<96, 96, 1>;
        fp8_double_128: DoubleSwapped 128 = Swapped<128, 64, 2>;
    }
    "sm90-sparse" Hopper SPARSE_FP8 E4m3 {
        sparse_fast_64: Fast 64 = FastSparse;
        sparse_fast_128: Fast 128 = FastSparse;
        sparse_fast_192: Fast 192 = FastSparse;
        sparse_fast_256: Fast 256 = FastSparse;
        sparse_promoted_8: Promoted 8 = Promoted<Sparse, 4>;
        sparse_promoted_16: Promoted 16 = Promoted<Sparse, 8>;
        sparse_promoted_32: Promoted 32 = Promoted<Sparse, 16>;
        sparse_promoted_64: Promoted 64 = Promoted<Sparse, 32>;
        sparse_promoted_128: Promoted 128 = Promoted<Sparse, 64>;
        sparse_promoted_192: Promoted 192 = Promoted<Sparse, 96>;
        sparse_promoted_256: Promoted 256 = Promoted<Sparse, 64>;
    }
    "sm90-fp8-a16" Hopper FP8_A16 F16 {
        fp8_f16_summed_8: Summed 8 = Summed<Widened<F16>, 4>;
        fp8_f16_summed_16: Summed 16 = Summed<Widened<F16>, 8>;
        fp8_f16_summed_32: Summed 32 = Summed<Widened<F16>, 16>;
        fp8_f16_native_64: Native 64 = Expanded<Scaled<F16>>;
        fp8_f16_native_96: Native 96 = Expanded<Scaled<F16>>;
        fp8_f16_native_128: Native 128 = Expanded<Scaled<F16>>;
        fp8_f16_native_192: Native 192 = Expanded<Scaled<F16>>;
        fp8_f16_native_256: Native 256 = Expanded<Scaled<F16>>;
        fp8_f16_precise_64: Precise 64 = Expanded<Rounded<F16>>;
        fp8_f16_precise_128: Precise 128 = Expanded<Rounded<F16>>;
        fp8_f16_precise_256: Precise 256 = Expanded<Rounded<F16>>;
    }
    "sm90-fp8-a16" Hopper FP8_A16 Bf16 {
        fp8_bf16_summed_8: Summed 8 = Summed<Widened<Bf16>, 4>;
        fp8_bf16_summed_16: Summed 16 = Summed<Widened<Bf16>, 8>;
        fp8_bf16_summed_32: Summed 32 = Summed<Widened<Bf16>, 16>;
        fp8_bf16_native_64: Native 64 = Expanded<Scaled<Bf16>>;
        fp8_bf16_native_96: Native 96 = Expanded<Scaled<Bf16>>;
        fp8_bf16_native_128: Native 128 = Expanded<Scaled<Bf16>>;
        fp8_bf16_native_192: Native 192 = Expanded<Scaled<Bf16>>;
        fp8_bf16_native_256: Native 256 = Expanded<Scaled<Bf16>>;
        fp8_bf16_precise_64: Precise 64 = Expanded<Rounded<Bf16>>;
        fp8_bf16_precise_128: Precise 128 = Expanded<Rounded<Bf16>>;
        fp8_bf16_precise_256: Precise 256 = Expanded<Rounded<Bf16>>;
    }
    "sm90-a8" Hopper W8A8 Int8 {
        w8a8_8: Native 8 = Expanded<W8A8>;
        w8a8_16: Native 16 = Expanded<W8A8>;
        w8a8_32: Native 32 = Expanded<W8A8>;
        w8a8_64: Native 64 = Direct<W8A8>;
        w8a8_96: Native 96 = Direct<W8A8>;
        w8a8_128: Native 128 = Direct<W8A8>;
        w8a8_160: Native 160 = Direct<W8A8>;
        w8a8_176: Native 176 = Direct<W8A8>;
        w8a8_192: Native 192 = Direct<W8A8>;
        w8a8_256: Native 256 = Direct<W8A8>;
    }
    "sm90-a8" Hopper W4A8 E4m3 {
        w4a8_8: Summed 8 = InParts<4, false>;
        w4a8_16: Summed 16 = InParts<8, false>;
        w4a8_32: Summed 32 = InParts<16, false>;
        w4a8_64: Summed 64 = InParts<32, false>;
        w4a8_96: Summed 96 = InParts<48, false>;
        w4a8_128: Summed 128 = InParts<32, false>;
        w4a8_160: Summed 160 = InParts<40, true>;
        w4a8_192: Summed 192 = InParts<48, true>;
        w4a8_256: Summed 256 = InParts<64, false>;
    }
    "sm90-a8" Hopper MXFP4_A8 E4m3 {
        mxfp4a8_64: Native 64 = Expanded<Mxfp4A8>;
        mxfp4a8_128: Native 128 = Expanded<Mxfp4A8>;
        mxfp4a8_192: Native 192 = Expanded<Mxfp4A8>;
        mxfp4a8_256: Native 256 = Expanded<Mxfp4A8>;
    }
    "sm90-plain" Hopper PLAIN_F16 F16 {
        f16_8: Native 8 = Expanded<Plain<F16, F16>>;
        f16_16: Native 16 = Expanded<Plain<F16, F16>>;
        f16_32: Native 32 = Expanded<Plain<F16, F16>>;
        f16_64: Native 64 = Direct<Plain<F16, F16>>;
        f16_96: Native 96 = Direct<Plain<F16, F16>>;
        f16_104: Native 104 = Direct<Plain<F16, F16>>;
        f16_128: Native 128 = Direct<Plain<F16, F16>>;
        f16_160: Native 160 = Direct<Plain<F16, F16>>;
        f16_176: Native 176 = Direct<Plain<F16, F16>>;
        f16_192: Native 192 = Direct<Plain<F16, F16>>;
        f16_256: Native 256 = Direct<Plain<F16, F16>>;
    }
    "sm90-plain" Hopper PLAIN_F16 Bf16 {
        f16_as_bf16_16: Native 16 = Expanded<Plain<F16, Bf16>>;
        f16_as_bf16_64: Native 64 = Expanded<Plain<F16, Bf16>>;
        f16_as_bf16_256: Native 256 = Expanded<Plain<F16, Bf16>>;
    }
    "sm90-plain" Hopper PLAIN_BF16 F16 {
        bf16_as_f16_16: Native 16 = Expanded<Plain<Bf16, F16>>;
        bf16_as_f16_64: Native 64 = Expanded<Plain<Bf16, F16>>;
        bf16_as_f16_256: Native 256 = Expanded<Plain<Bf16, F16>>;
    }
    "sm90-plain" Hopper PLAIN_BF16 Bf16 {
        bf16_8: Native 8 = Expanded<Plain<Bf16, Bf16>>;
        bf16_16: Native 16 = Expanded<Plain<Bf16, Bf16>>;
        bf16_32: Native 32 = Expanded<Plain<Bf16, Bf16>>;
        bf16_64: Native 64 = Direct<Plain<Bf16, Bf16>>;
        bf16_96: Native 96 = Direct<Plain<Bf16, Bf16>>;
        bf16_104: Native 104 = Direct<Plain<Bf16, Bf16>>;
        bf16_128: Native 128 = Direct<Plain<Bf16, Bf16>>;
        bf16_160: Native 160 = Direct<Plain<Bf16, Bf16>>;
        bf16_176: Native 176 = Direct<Plain<Bf16, Bf16>>;
        bf16_192: Native 192 = Direct<Plain<Bf16, Bf16>>;
        bf16_256: Native 256 = Direct<Plain<Bf16, Bf16>>;
    }
    "sm80-int4-f16" Mma INT4 F16 {
        int4_f16_summed_16_sm80: Summed 16 = Centered<F16, 4>;
        int4_f16_summed_32_sm80: Summed 32 = Centered<F16, 4>;
        int4_f16_native_16_sm80: Native 16 = Native<F16, 4>;
        int4_f16_native_32_sm80: Native 32 = Native<F16, 4>;
        int4_f16_native_48_sm80: Native 48 = Native<F16, 4>;
        int4_f16_native_64_sm80: Native 64 = Native<F16, 4>;
        int4_f16_native_80_sm80: Native 80 = Native<F16, 4>;
        int4_f16_native_96_sm80: Native 96 = Native<F16, 4>;
        int4_f16_native_112_sm80: Native 112 = Native<F16, 4>;
        int4_f16_native_128_sm80: Native 128 = Native<F16, 4>;
        int4_f16_precise_16_sm80: Precise 16 = Precise<F16, 4>;
        int4_f16_precise_64_sm80: Precise 64 = Precise<F16, 4>;
        int4_f16_precise_128_sm80: Precise 128 = Precise<F16, 4>;
    }
    "sm80-int4-bf16" Mma INT4 Bf16 {
        int4_bf16_summed_16_sm80: Summed 16 = Centered<Bf16, 4>;
        int4_bf16_summed_32_sm80: Summed 32 = Centered<Bf16, 4>;
        int4_bf16_native_16_sm80: Native 16 = Native<Bf16, 4>;
        int4_bf16_native_32_sm80: Native 32 = Native<Bf16, 4>;
        int4_bf16_native_48_sm80: Native 48 = Native<Bf16, 4>;
        int4_bf16_native_64_sm80: Native 64 = Native<Bf16, 4>;
        int4_bf16_native_80_sm80: Native 80 = Native<Bf16, 4>;
        int4_bf16_native_96_sm80: Native 96 = Native<Bf16, 4>;
        int4_bf16_native_112_sm80: Native 112 = Native<Bf16, 4>;
        int4_bf16_native_128_sm80: Native 128 = Native<Bf16, 4>;
        int4_bf16_split_16_sm80: Split 16 = Split<4>;
        int4_bf16_split_32_sm80: Split 32 = Split<4>;
        int4_bf16_split_64_sm80: Split 64 = Split<4>;
        int4_bf16_split_96_sm80: Split 96 = Split<4>;
        int4_bf16_split_128_sm80: Split 128 = Split<4>;
        int4_bf16_precise_16_sm80: Precise 16 = Precise<Bf16, 4>;
        int4_bf16_precise_64_sm80: Precise 64 = Precise<Bf16, 4>;
        int4_bf16_precise_128_sm80: Precise 128 = Precise<Bf16, 4>;
    }
    "sm80-int8" Mma INT8 F16 {
        int8_f16_native_16_sm80: Native 16 = Native<F16, 8>;
        int8_f16_native_32_sm80: Native 32 = Native<F16, 8>;
        int8_f16_native_64_sm80: Native 64 = Native<F16, 8>;
        int8_f16_native_128_sm80: Native 128 = Native<F16, 8>;
        int8_f16_precise_16_sm80: Precise 16 = Precise<F16, 8>;
        int8_f16_precise_64_sm80: Precise 64 = Precise<F16, 8>;
        int8_f16_precise_128_sm80: Precise 128 = Precise<F16, 8>;
    }
    "sm80-int8" Mma INT8 Bf16 {
        int8_bf16_native_16_sm80: Native 16 = Native<Bf16, 8>;
        int8_bf16_native_32_sm80: Native 32 = Native<Bf16, 8>;
        int8_bf16_native_64_sm80: Native 64 = Native<Bf16, 8>;
        int8_bf16_native_128_sm80: Native 128 = Native<Bf16, 8>;
        int8_bf16_precise_16_sm80: Precise 16 = Precise<Bf16, 8>;
        int8_bf16_precise_64_sm80: Precise 64 = Precise<Bf16, 8>;
        int8_bf16_precise_128_sm80: Precise 128 = Precise<Bf16, 8>;
    }
    "sm80-fp4" Mma MXFP4 F16 {
        mxfp4_f16_16_sm80: Native 16 = Fp4<F16, 32>;
        mxfp4_f16_32_sm80: Native 32 = Fp4<F16, 32>;
        mxfp4_f16_64_sm80: Native 64 = Fp4<F16, 32>;
        mxfp4_f16_128_sm80: Native 128 = Fp4<F16, 32>;
    }
    "sm80-fp4" Mma MXFP4 Bf16 {
        mxfp4_bf16_16_sm80: Native 16 = Fp4<Bf16, 32>;
        mxfp4_bf16_32_sm80: Native 32 = Fp4<Bf16, 32>;
        mxfp4_bf16_64_sm80: Native 64 = Fp4<Bf16, 32>;
        mxfp4_bf16_128_sm80: Native 128 = Fp4<Bf16, 32>;
    }
    "sm80-fp4" Mma NVFP4 F16 {
        nvfp4_f16_16_sm80: Native 16 = Fp4<F16, 16>;
        nvfp4_f16_32_sm80: Native 32 = Fp4<F16, 16>;
        nvfp4_f16_64_sm80: Native 64 = Fp4<F16, 16>;
        nvfp4_f16_128_sm80: Native 128 = Fp4<F16, 16>;
    }
    "sm80-fp4" Mma NVFP4 Bf16 {
        nvfp4_bf16_16_sm80: Native 16 = Fp4<Bf16, 16>;
        nvfp4_bf16_32_sm80: Native 32 = Fp4<Bf16, 16>;
        nvfp4_bf16_64_sm80: Native 64 = Fp4<Bf16, 16>;
        nvfp4_bf16_128_sm80: Native 128 = Fp4<Bf16, 16>;
    }
    "sm80-k-quants" Mma Q4_K F16 {
        q4k_f16_32_sm80: Precise 32 = KWeights<F16, 4>;
        q4k_f16_128_sm80: Precise 128 = KWeights<F16, 4>;
    }
    "sm80-k-quants" Mma Q4_K Bf16 {
        q4k_bf16_32_sm80: Precise 32 = KWeights<Bf16, 4>;
        q4k_bf16_128_sm80: Precise 128 = KWeights<Bf16, 4>;
    }
    "sm80-k-quants" Mma Q5_K F16 {
        q5k_f16_32_sm80: Precise 32 = KWeights<F16, 5>;
        q5k_f16_128_sm80: Precise 128 = KWeights<F16, 5>;
    }
    "sm80-k-quants" Mma Q5_K Bf16 {
        q5k_bf16_32_sm80: Precise 32 = KWeights<Bf16, 5>;
        q5k_bf16_128_sm80: Precise 128 = KWeights<Bf16, 5>;
    }
    "sm80-k-quants" Mma Q6_K F16 {
        q6k_f16_32_sm80: Precise 32 = KWeights<F16, 6>;
        q6k_f16_128_sm80: Precise 128 = KWeights<F16, 6>;
    }
    "sm80-k-quants" Mma Q6_K Bf16 {
        q6k_bf16_32_sm80: Precise 32 = KWeights<Bf16, 6>;
        q6k_bf16_128_sm80: Precise 128 = KWeights<Bf16, 6>;
    }
    "sm80-ternary" Mma TERNARY Int8 {
        ternary_16_sm80: Native 16 = Ternary;
        ternary_64_sm80: Native 64 = Ternary;
        ternary_128_sm80: Native 128 = Ternary;
        ternary_long_16_sm80: Precise 16 = LongTernary;
    }
    "sm80-bytes-plain" Mma FP8_A16 F16 {
        fp8_f16_summed_16_sm80: Summed 16 = Widened<F16>;
        fp8_f16_summed_32_sm80: Summed 32 = Widened<F16>;
        fp8_f16_summed_64_sm80: Summed 64 = Widened<F16>;
        fp8_f16_native_64_sm80: Native 64 = Scaled<F16>;
        fp8_f16_native_128_sm80: Native 128 = Scaled<F16>;
        fp8_f16_precise_64_sm80: Precise 64 = Rounded<F16>;
        fp8_f16_precise_128_sm80: Precise 128 = Rounded<F16>;
    }
    "sm80-bytes-plain" Mma FP8_A16 Bf16 {
        fp8_bf16_summed_16_sm80: Summed 16 = Widened<Bf16>;
        fp8_bf16_summed_32_sm80: Summed 32 = Widened<Bf16>;
        fp8_bf16_summed_64_sm80: Summed 64 = Widened<Bf16>;
        fp8_bf16_native_16_sm80: Native 16 = Scaled<Bf16>;
        fp8_bf16_native_64_sm80: Native 64 = Scaled<Bf16>;
        fp8_bf16_native_128_sm80: Native 128 = Scaled<Bf16>;
        fp8_bf16_precise_64_sm80: Precise 64 = Rounded<Bf16>;
        fp8_bf16_precise_128_sm80: Precise 128 = Rounded<Bf16>;
    }
    "sm80-bytes-plain" Mma W8A8 Int8 {
        w8a8_16_sm80: Native 16 = W8A8;
        w8a8_64_sm80: Native 64 = W8A8;
        w8a8_128_sm80: Native 128 = W8A8;
    }
    "sm80-bytes-plain" Mma PLAIN_F16 F16 {
        f16_16_sm80: Native 16 = Plain<F16, F16>;
        f16_64_sm80: Native 64 = Plain<F16, F16>;
        f16_128_sm80: Native 128 = Plain<F16, F16>;
    }
    "sm80-bytes-plain" Mma PLAIN_F16 Bf16 {
        f16_as_bf16_16_sm80: Native 16 = Plain<F16, Bf16>;
        f16_as_bf16_64_sm80: Native 64 = Plain<F16, Bf16>;
    }
    "sm80-bytes-plain" Mma PLAIN_BF16 F16 {
        bf16_as_f16_16_sm80: Native 16 = Plain<Bf16, F16>;
        bf16_as_f16_64_sm80: Native 64 = Plain<Bf16, F16>;
    }
    "sm80-bytes-plain" Mma PLAIN_BF16 Bf16 {
        bf16_16_sm80: Native 16 = Plain<Bf16, Bf16>;
        bf16_64_sm80: Native 64 = Plain<Bf16, Bf16>;
        bf16_128_sm80: Native 128 = Plain<Bf16, Bf16>;
    }
    "sm80-fp8" Mma FP8 E4m3 {
        fp8_promoted_16_sm80: Promoted 16 = Stored<false, false>;
        fp8_promoted_32_sm80: Promoted 32 = Stored<false, false>;
        fp8_promoted_64_sm80: Promoted 64 = Stored<false, false>;
        fp8_block_16_sm80: BlockScaled 16 = Stored<false, true>;
        fp8_block_32_sm80: BlockScaled 32 = Stored<false, true>;
        fp8_block_64_sm80: BlockScaled 64 = Stored<false, true>;
    }
    "sm80-fp8" Mma SPARSE_FP8 E4m3 {
        sparse_32_sm80: Promoted 32 = Stored<true, false>;
        sparse_64_sm80: Promoted 64 = Stored<true, false>;
    }
    "sm80-fp8" Mma W4A8 E4m3 {
        w4a8_16_sm80: Summed 16 = W4A8;
        w4a8_64_sm80: Summed 64 = W4A8;
    }
    "sm89-fp8" Sm89Mma FP8 E4m3 {
        fp8_promoted_16_sm89: Promoted 16 = Stored<false, false>;
        fp8_promoted_32_sm89: Promoted 32 = Stored<false, false>;
        fp8_promoted_64_sm89: Promoted 64 = Stored<false, false>;
        fp8_block_16_sm89: BlockScaled 16 = Stored<false, true>;
        fp8_block_32_sm89: BlockScaled 32 = Stored<false, true>;
        fp8_block_64_sm89: BlockScaled 64 = Stored<false, true>;
    }
    "sm89-fp8" Sm89Mma SPARSE_FP8 E4m3 {
        sparse_32_sm89: Promoted 32 = Stored<true, false>;
        sparse_64_sm89: Promoted 64 = Stored<true, false>;
    }
    "sm89-fp8" Sm89Mma W4A8 E4m3 {
        w4a8_16_sm89: Summed 16 = W4A8;
        w4a8_64_sm89: Summed 64 = W4A8;
    }
    // Above eight tokens, and for the precise method, `wgmma` is faster, even with a prologue.
    "sm90-decode" Sm90Decode INT4 F16 {
        int4_f16_decode128_8: Summed 8 by 128 = Centered<F16, 4>;
        int4_f16_decode64_8: Summed 8 by 64 = Centered<F16, 4>;
        int4_f16_decode32_8: Summed 8 by 32 = Centered<F16, 4>;
    }
    "sm90-decode" Sm90Decode INT4 Bf16 {
        int4_bf16_decode128_8: Summed 8 by 128 = Centered<Bf16, 4>;
        int4_bf16_decode64_8: Summed 8 by 64 = Centered<Bf16, 4>;
        int4_bf16_decode32_8: Summed 8 by 32 = Centered<Bf16, 4>;
    }
    "sm90-decode" Sm90Decode INT8 F16 {
        int8_f16_decode64_8: Summed 8 by 64 = Centered<F16, 8>;
        int8_f16_decode32_8: Summed 8 by 32 = Centered<F16, 8>;
    }
    "sm90-decode" Sm90Decode INT8 Bf16 {
        int8_bf16_decode64_8: Summed 8 by 64 = Centered<Bf16, 8>;
        int8_bf16_decode32_8: Summed 8 by 32 = Centered<Bf16, 8>;
    }
    "sm90-decode" Sm90Decode MXFP4 F16 {
        mxfp4_f16_decode_8: Native 8 by 64 = Fp4<F16, 32>;
    }
    "sm90-decode" Sm90Decode MXFP4 Bf16 {
        mxfp4_bf16_decode_8: Native 8 by 64 = Fp4<Bf16, 32>;
    }
    "sm90-decode" Sm90Decode NVFP4 F16 {
        nvfp4_f16_decode_8: Native 8 by 32 = Fp4<F16, 16>;
    }
    "sm90-decode" Sm90Decode NVFP4 Bf16 {
        nvfp4_bf16_decode_8: Native 8 by 32 = Fp4<Bf16, 16>;
    }
    "sm90-fp8-a16" Sm90Decode FP8_A16 F16 {
        fp8_f16_decode_8: Summed 8 by 64 = Widened<F16>;
    }
    "sm90-fp8-a16" Sm90Decode FP8_A16 Bf16 {
        fp8_bf16_decode_8: Summed 8 by 64 = Widened<Bf16>;
    }
    "sm90-k-quant-decode" Sm90Decode Q4_K F16 {
        q4k_f16_decode_8: Summed 8 by 64 = KCodes<F16, 4>;
    }
    "sm90-k-quant-decode" Sm90Decode Q4_K Bf16 {
        q4k_bf16_decode_8: Summed 8 by 64 = KCodes<Bf16, 4>;
    }
    "sm90-k-quant-decode" Sm90Decode Q5_K F16 {
        q5k_f16_decode_8: Summed 8 by 64 = KCodes<F16, 5>;
    }
    "sm90-k-quant-decode" Sm90Decode Q5_K Bf16 {
        q5k_bf16_decode_8: Summed 8 by 64 = KCodes<Bf16, 5>;
    }
    "sm90-k-quant-decode" Sm90Decode Q6_K F16 {
        q6k_f16_decode_8: Summed 8 by 64 = KCodes<F16, 6>;
    }
    "sm90-k-quant-decode" Sm90Decode Q6_K Bf16 {
        q6k_bf16_decode_8: Summed 8 by 64 = KCodes<Bf16, 6>;
    }
    "sm80-decode" Sm80Decode INT4 F16 {
        int4_f16_decode128_8_sm80: Summed 8 by 128 = Centered<F16, 4>;
        int4_f16_decode64_8_sm80: Summed 8 by 64 = Centered<F16, 4>;
        int4_f16_decode32_8_sm80: Summed 8 by 32 = Centered<F16, 4>;
        int4_f16_decode128_16_sm80: Summed 16 by 128 = Centered<F16, 4>;
        int4_f16_decode64_16_sm80: Summed 16 by 64 = Centered<F16, 4>;
        int4_f16_decode32_16_sm80: Summed 16 by 32 = Centered<F16, 4>;
        int4_f16_decode_precise_16_sm80: Precise 16 by 32 = Precise<F16, 4>;
    }
    "sm80-decode" Sm80Decode INT4 Bf16 {
        int4_bf16_decode128_8_sm80: Summed 8 by 128 = Centered<Bf16, 4>;
        int4_bf16_decode64_8_sm80: Summed 8 by 64 = Centered<Bf16, 4>;
        int4_bf16_decode32_8_sm80: Summed 8 by 32 = Centered<Bf16, 4>;
        int4_bf16_decode128_16_sm80: Summed 16 by 128 = Centered<Bf16, 4>;
        int4_bf16_decode64_16_sm80: Summed 16 by 64 = Centered<Bf16, 4>;
        int4_bf16_decode32_16_sm80: Summed 16 by 32 = Centered<Bf16, 4>;
        int4_bf16_decode_precise_16_sm80: Precise 16 by 32 = Precise<Bf16, 4>;
    }
    "sm80-decode" Sm80Decode INT8 F16 {
        int8_f16_decode64_8_sm80: Summed 8 by 64 = Centered<F16, 8>;
        int8_f16_decode32_8_sm80: Summed 8 by 32 = Centered<F16, 8>;
        int8_f16_decode64_16_sm80: Summed 16 by 64 = Centered<F16, 8>;
        int8_f16_decode32_16_sm80: Summed 16 by 32 = Centered<F16, 8>;
        int8_f16_decode_precise_16_sm80: Precise 16 by 32 = Precise<F16, 8>;
    }
    "sm80-decode" Sm80Decode INT8 Bf16 {
        int8_bf16_decode64_8_sm80: Summed 8 by 64 = Centered<Bf16, 8>;
        int8_bf16_decode32_8_sm80: Summed 8 by 32 = Centered<Bf16, 8>;
        int8_bf16_decode64_16_sm80: Summed 16 by 64 = Centered<Bf16, 8>;
        int8_bf16_decode32_16_sm80: Summed 16 by 32 = Centered<Bf16, 8>;
        int8_bf16_decode_precise_16_sm80: Precise 16 by 32 = Precise<Bf16, 8>;
    }
    "sm80-fp4" Sm80Decode MXFP4 F16 {
        mxfp4_f16_decode_8_sm80: Native 8 by 64 = Fp4<F16, 32>;
        mxfp4_f16_decode_16_sm80: Native 16 by 64 = Fp4<F16, 32>;
    }
    "sm80-fp4" Sm80Decode MXFP4 Bf16 {
        mxfp4_bf16_decode_8_sm80: Native 8 by 64 = Fp4<Bf16, 32>;
        mxfp4_bf16_decode_16_sm80: Native 16 by 64 = Fp4<Bf16, 32>;
    }
    "sm80-fp4" Sm80Decode NVFP4 F16 {
        nvfp4_f16_decode_8_sm80: Native 8 by 32 = Fp4<F16, 16>;
        nvfp4_f16_decode_16_sm80: Native 16 by 32 = Fp4<F16, 16>;
    }
    "sm80-fp4" Sm80Decode NVFP4 Bf16 {
        nvfp4_bf16_decode_8_sm80: Native 8 by 32 = Fp4<Bf16, 16>;
        nvfp4_bf16_decode_16_sm80: Native 16 by 32 = Fp4<Bf16, 16>;
    }
    "sm80-bytes-plain" Sm80Decode FP8_A16 F16 {
        fp8_f16_decode_8_sm80: Summed 8 by 64 = Widened<F16>;
        fp8_f16_decode_16_sm80: Summed 16 by 64 = Widened<F16>;
    }
    "sm80-bytes-plain" Sm80Decode FP8_A16 Bf16 {
        fp8_bf16_decode_8_sm80: Summed 8 by 64 = Widened<Bf16>;
        fp8_bf16_decode_16_sm80: Summed 16 by 64 = Widened<Bf16>;
    }
    "sm80-k-quants" Sm80Decode Q4_K F16 {
        q4k_f16_decode_16_sm80: Summed 16 by 64 = KCodes<F16, 4>;
    }
    "sm80-k-quants" Sm80Decode Q4_K Bf16 {
        q4k_bf16_decode_16_sm80: Summed 16 by 64 = KCodes<Bf16, 4>;
    }
    "sm80-k-quants" Sm80Decode Q5_K F16 {
        q5k_f16_decode_16_sm80: Summed 16 by 64 = KCodes<F16, 5>;
    }
    "sm80-k-quants" Sm80Decode Q5_K Bf16 {
        q5k_bf16_decode_16_sm80: Summed 16 by 64 = KCodes<Bf16, 5>;
    }
    "sm80-k-quants" Sm80Decode Q6_K F16 {
        q6k_f16_decode_16_sm80: Summed 16 by 64 = KCodes<F16, 6>;
    }
    "sm80-k-quants" Sm80Decode Q6_K Bf16 {
        q6k_bf16_decode_16_sm80: Summed 16 by 64 = KCodes<Bf16, 6>;
    }
  }
  expert_products {
    "sm90-experts" Sm90a INT4 F16 {
        int4_f16_experts128_8: Summed 8 by 128 = Expanding<Centered<F16, 4>, 128>;
        int4_f16_experts32_8: Summed 8 by 32 = Expanding<Centered<F16, 4>, 32>;
        int4_f16_experts128_32: Summed 32 by 128 = Expanding<Centered<F16, 4>, 128>;
        int4_f16_experts32_32: Summed 32 by 32 = Expanding<Centered<F16, 4>, 32>;
        int4_f16_experts_precise_32: Precise 32 by 32 = Expanding<Precise<F16, 4>, 32>;
    }
    "sm90-experts" Sm90a INT4 Bf16 {
        int4_bf16_experts128_8: Summed 8 by 128 = Expanding<Centered<Bf16, 4>, 128>;
        int4_bf16_experts32_8: Summed 8 by 32 = Expanding<Centered<Bf16, 4>, 32>;
        int4_bf16_experts128_32: Summed 32 by 128 = Expanding<Centered<Bf16, 4>, 128>;
        int4_bf16_experts32_32: Summed 32 by 32 = Expanding<Centered<Bf16, 4>, 32>;
        int4_bf16_experts_precise_32: Precise 32 by 32 = Expanding<Precise<Bf16, 4>, 32>;
    }
    "sm90-experts" Sm90a INT8 F16 {
        int8_f16_experts64_8: Summed 8 by 64 = Expanding<Centered<F16, 8>, 64>;
        int8_f16_experts32_8: Summed 8 by 32 = Expanding<Centered<F16, 8>, 32>;
        int8_f16_experts64_32: Summed 32 by 64 = Expanding<Centered<F16, 8>, 64>;
        int8_f16_experts32_32: Summed 32 by 32 = Expanding<Centered<F16, 8>, 32>;
        int8_f16_experts_precise_32: Precise 32 by 32 = Expanding<Precise<F16, 8>, 32>;
    }
    "sm90-experts" Sm90a INT8 Bf16 {
        int8_bf16_experts64_8: Summed 8 by 64 = Expanding<Centered<Bf16, 8>, 64>;
        int8_bf16_experts32_8: Summed 8 by 32 = Expanding<Centered<Bf16, 8>, 32>;
        int8_bf16_experts64_32: Summed 32 by 64 = Expanding<Centered<Bf16, 8>, 64>;
        int8_bf16_experts32_32: Summed 32 by 32 = Expanding<Centered<Bf16, 8>, 32>;
        int8_bf16_experts_precise_32: Precise 32 by 32 = Expanding<Precise<Bf16, 8>, 32>;
    }
    "sm90-fp4-experts" Sm90a MXFP4 F16 {
        mxfp4_f16_experts_8: Native 8 by 64 = Expanding<Fp4<F16, 32>, 64>;
        mxfp4_f16_experts_32: Native 32 by 64 = Expanding<Fp4<F16, 32>, 64>;
    }
    "sm90-fp4-experts" Sm90a MXFP4 Bf16 {
        mxfp4_bf16_experts_8: Native 8 by 64 = Expanding<Fp4<Bf16, 32>, 64>;
        mxfp4_bf16_experts_32: Native 32 by 64 = Expanding<Fp4<Bf16, 32>, 64>;
    }
    "sm90-fp4-experts" Sm90a NVFP4 F16 {
        nvfp4_f16_experts_8: Native 8 by 32 = Expanding<Fp4<F16, 16>, 32>;
        nvfp4_f16_experts_32: Native 32 by 32 = Expanding<Fp4<F16, 16>, 32>;
    }
    "sm90-fp4-experts" Sm90a NVFP4 Bf16 {
        nvfp4_bf16_experts_8: Native 8 by 32 = Expanding<Fp4<Bf16, 16>, 32>;
        nvfp4_bf16_experts_32: Native 32 by 32 = Expanding<Fp4<Bf16, 16>, 32>;
    }
    "sm90-experts" Sm90a TERNARY Int8 {
        ternary_experts_8: Native 8 by 256 = Expanding<Ternary, 256>;
        ternary_experts_32: Native 32 by 256 = Expanding<Ternary, 256>;
    }
    "sm90-experts" Sm90a FP8 E4m3 {
        fp8_experts_8: BlockScaled 8 by 128 = Joint<Dense>;
        fp8_experts_32: BlockScaled 32 by 128 = Widening<Sm90a, DenseBytes>;
    }
    "sm90-experts" Sm90a SPARSE_FP8 E4m3 {
        sparse_experts_8: BlockScaled 8 by 128 = Joint<Sparse>;
        sparse_experts_32: BlockScaled 32 by 128 = Widening<Sm90a, SparseBytes>;
    }
    "sm90-bytes-plain-experts" Sm90a FP8_A16 F16 {
        fp8_f16_experts_8: Summed 8 by 64 = Expanding<Widened<F16>, 64>;
        fp8_f16_experts_32: Summed 32 by 64 = Expanding<Widened<F16>, 64>;
    }
    "sm90-bytes-plain-experts" Sm90a FP8_A16 Bf16 {
        fp8_bf16_experts_8: Summed 8 by 64 = Expanding<Widened<Bf16>, 64>;
        fp8_bf16_experts_32: Summed 32 by 64 = Expanding<Widened<Bf16>, 64>;
    }
    "sm90-bytes-plain-experts" Sm90a W8A8 Int8 {
        w8a8_experts_8: Native 8 by 128 = Expanding<W8A8, 128>;
        w8a8_experts_32: Native 32 by 128 = Expanding<W8A8, 128>;
    }
    "sm90-bytes-plain-experts" Sm90a W4A8 E4m3 {
        w4a8_experts_8: Summed 8 by 128 = Expanding<W4A8, 128>;
        w4a8_experts_32: Summed 32 by 128 = Expanding<W4A8, 128>;
    }
    "sm90-bytes-plain-experts" Sm90a PLAIN_F16 F16 {
        f16_experts_8: Native 8 by 64 = Expanding<Plain<F16, F16>, 64>;
        f16_experts_32: Native 32 by 64 = Expanding<Plain<F16, F16>, 64>;
    }
    "sm90-bytes-plain-experts" Sm90a PLAIN_F16 Bf16 {
        f16_as_bf16_experts_32: Native 32 by 64 = Expanding<Plain<F16, Bf16>, 64>;
    }
    "sm90-bytes-plain-experts" Sm90a PLAIN_BF16 F16 {
        bf16_as_f16_experts_32: Native 32 by 64 = Expanding<Plain<Bf16, F16>, 64>;
    }
    "sm90-bytes-plain-experts" Sm90a PLAIN_BF16 Bf16 {
        bf16_experts_8: Native 8 by 64 = Expanding<Plain<Bf16, Bf16>, 64>;
        bf16_experts_32: Native 32 by 64 = Expanding<Plain<Bf16, Bf16>, 64>;
    }
    "sm90-k-quant-experts" Sm90a Q4_K F16 {
        q4k_f16_experts_32: Precise 32 by 64 = Expanding<KWeights<F16, 4>, 64>;
    }
    "sm90-k-quant-experts" Sm90a Q4_K Bf16 {
        q4k_bf16_experts_32: Precise 32 by 64 = Expanding<KWeights<Bf16, 4>, 64>;
    }
    "sm90-k-quant-experts" Sm90a Q5_K F16 {
        q5k_f16_experts_32: Precise 32 by 64 = Expanding<KWeights<F16, 5>, 64>;
    }
    "sm90-k-quant-experts" Sm90a Q5_K Bf16 {
        q5k_bf16_experts_32: Precise 32 by 64 = Expanding<KWeights<Bf16, 5>, 64>;
    }
    "sm90-k-quant-experts" Sm90a Q6_K F16 {
        q6k_f16_experts_32: Precise 32 by 64 = Expanding<KWeights<F16, 6>, 64>;
    }
    "sm90-k-quant-experts" Sm90a Q6_K Bf16 {
        q6k_bf16_experts_32: Precise 32 by 64 = Expanding<KWeights<Bf16, 6>, 64>;
    }
    "sm80-experts" Sm80 INT4 F16 {
        int4_f16_experts128_32_sm80: Summed 32 by 128 = Expanding<Centered<F16, 4>, 128>;
        int4_f16_experts32_32_sm80: Summed 32 by 32 = Expanding<Centered<F16, 4>, 32>;
        int4_f16_experts_precise_32_sm80: Precise 32 by 32 = Expanding<Precise<F16, 4>, 32>;
    }
    "sm80-experts" Sm80 INT4 Bf16 {
        int4_bf16_experts128_32_sm80: Summed 32 by 128 = Expanding<Centered<Bf16, 4>, 128>;
        int4_bf16_experts32_32_sm80: Summed 32 by 32 = Expanding<Centered<Bf16, 4>, 32>;
        int4_bf16_experts_precise_32_sm80: Precise 32 by 32 = Expanding<Precise<Bf16, 4>, 32>;
    }
    "sm80-experts" Sm80 INT8 F16 {
        int8_f16_experts64_32_sm80: Summed 32 by 64 = Expanding<Centered<F16, 8>, 64>;
        int8_f16_experts32_32_sm80: Summed 32 by 32 = Expanding<Centered<F16, 8>, 32>;
        int8_f16_experts_precise_32_sm80: Precise 32 by 32 = Expanding<Precise<F16, 8>, 32>;
    }
    "sm80-experts" Sm80 INT8 Bf16 {
        int8_bf16_experts64_32_sm80: Summed 32 by 64 = Expanding<Centered<Bf16, 8>, 64>;
        int8_bf16_experts32_32_sm80: Summed 32 by 32 = Expanding<Centered<Bf16, 8>, 32>;
        int8_bf16_experts_precise_32_sm80: Precise 32 by 32 = Expanding<Precise<Bf16, 8>, 32>;
    }
    "sm80-fp4" Sm80 MXFP4 F16 {
        mxfp4_f16_experts_32_sm80: Native 32 by 64 = Expanding<Fp4<F16, 32>, 64>;
    }
    "sm80-fp4" Sm80 MXFP4 Bf16 {
        mxfp4_bf16_experts_32_sm80: Native 32 by 64 = Expanding<Fp4<Bf16, 32>, 64>;
    }
    "sm80-fp4" Sm80 NVFP4 F16 {
        nvfp4_f16_experts_32_sm80: Native 32 by 32 = Expanding<Fp4<F16, 16>, 32>;
    }
    "sm80-fp4" Sm80 NVFP4 Bf16 {
        nvfp4_bf16_experts_32_sm80: Native 32 by 32 = Expanding<Fp4<Bf16, 16>, 32>;
    }
    "sm80-experts" Sm80 TERNARY Int8 {
        ternary_experts_32_sm80: Native 32 by 256 = Expanding<Ternary, 256>;
    }
    "sm80-bytes-plain" Sm80 FP8_A16 F16 {
        fp8_f16_experts_32_sm80: Summed 32 by 64 = Expanding<Widened<F16>, 64>;
    }
    "sm80-bytes-plain" Sm80 FP8_A16 Bf16 {
        fp8_bf16_experts_32_sm80: Summed 32 by 64 = Expanding<Widened<Bf16>, 64>;
    }
    "sm80-bytes-plain" Sm80 W8A8 Int8 {
        w8a8_experts_32_sm80: Native 32 by 128 = Expanding<W8A8, 128>;
    }
    "sm80-bytes-plain" Sm80 PLAIN_F16 F16 {
        f16_experts_32_sm80: Native 32 by 64 = Expanding<Plain<F16, F16>, 64>;
    }
    "sm80-bytes-plain" Sm80 PLAIN_F16 Bf16 {
        f16_as_bf16_experts_32_sm80: Native 32 by 64 = Expanding<Plain<F16, Bf16>, 64>;
    }
    "sm80-bytes-plain" Sm80 PLAIN_BF16 F16 {
        bf16_as_f16_experts_32_sm80: Native 32 by 64 = Expanding<Plain<Bf16, F16>, 64>;
    }
    "sm80-bytes-plain" Sm80 PLAIN_BF16 Bf16 {
        bf16_experts_32_sm80: Native 32 by 64 = Expanding<Plain<Bf16, Bf16>, 64>;
    }
    "sm80-k-quants" Sm80 Q4_K F16 {
        q4k_f16_experts_32_sm80: Precise 32 by 64 = Expanding<KWeights<F16, 4>, 64>;
    }
    "sm80-k-quants" Sm80 Q4_K Bf16 {
        q4k_bf16_experts_32_sm80: Precise 32 by 64 = Expanding<KWeights<Bf16, 4>, 64>;
    }
    "sm80-k-quants" Sm80 Q5_K F16 {
        q5k_f16_experts_32_sm80: Precise 32 by 64 = Expanding<KWeights<F16, 5>, 64>;
    }
    "sm80-k-quants" Sm80 Q5_K Bf16 {
        q5k_bf16_experts_32_sm80: Precise 32 by 64 = Expanding<KWeights<Bf16, 5>, 64>;
    }
    "sm80-k-quants" Sm80 Q6_K F16 {
        q6k_f16_experts_32_sm80: Precise 32 by 64 = Expanding<KWeights<F16, 6>, 64>;
    }
    "sm80-k-quants" Sm80 Q6_K Bf16 {
        q6k_bf16_experts_32_sm80: Precise 32 by 64 = Expanding<KWeights<Bf16, 6>, 64>;
    }
    "sm80-fp8" Sm80 FP8 E4m3 {
        fp8_experts_32_sm80: BlockScaled 32 by 128 = Widening<Sm80, DenseBytes>;
    }
    "sm80-fp8" Sm80 SPARSE_FP8 E4m3 {
        sparse_experts_32_sm80: BlockScaled 32 by 128 = Widening<Sm80, SparseBytes>;
    }
    "sm80-fp8" Sm80 W4A8 E4m3 {
        w4a8_experts_32_sm80: Summed 32 by 128 = Expanding<InHalves<W4A8>, 128>;
    }
  }
  whole_products {
    "sm90-whole" INT4 F16 {
        int4_f16_whole128: Summed by 128 = Expanding<Centered<F16, 4>, 128>;
        int4_f16_whole32: Summed by 32 = Expanding<Centered<F16, 4>, 32>;
    }
    "sm90-whole" INT4 Bf16 {
        int4_bf16_whole128: Summed by 128 = Expanding<Centered<Bf16, 4>, 128>;
        int4_bf16_whole32: Summed by 32 = Expanding<Centered<Bf16, 4>, 32>;
    }
    "sm90-whole" INT8 F16 {
        int8_f16_whole64: Summed by 64 = Expanding<Centered<F16, 8>, 64>;
        int8_f16_whole32: Summed by 32 = Expanding<Centered<F16, 8>, 32>;
    }
    "sm90-whole" INT8 Bf16 {
        int8_bf16_whole64: Summed by 64 = Expanding<Centered<Bf16, 8>, 64>;
        int8_bf16_whole32: Summed by 32 = Expanding<Centered<Bf16, 8>, 32>;
    }
    "sm90-fp4-experts" MXFP4 F16 {
        mxfp4_f16_whole: Native by 64 = Expanding<Fp4<F16, 32>, 64>;
    }
    "sm90-fp4-experts" MXFP4 Bf16 {
        mxfp4_bf16_whole: Native by 64 = Expanding<Fp4<Bf16, 32>, 64>;
    }
    "sm90-fp4-experts" NVFP4 F16 {
        nvfp4_f16_whole: Native by 32 = Expanding<Fp4<F16, 16>, 32>;
    }
    "sm90-fp4-experts" NVFP4 Bf16 {
        nvfp4_bf16_whole: Native by 32 = Expanding<Fp4<Bf16, 16>, 32>;
    }
    "sm90-whole" FP8 E4m3 {
        fp8_whole: BlockScaled by 128 = Joint<Dense>;
    }
    "sm90-bytes-plain-experts" FP8_A16 F16 {
        fp8_f16_whole: Summed by 64 = Expanding<Widened<F16>, 64>;
    }
    "sm90-bytes-plain-experts" FP8_A16 Bf16 {
        fp8_bf16_whole: Summed by 64 = Expanding<Widened<Bf16>, 64>;
    }
  }
  queued_products {
    "sm90-queued-int4" INT4 F16 {
        int4_f16_queued: Native 128 = Scaling<Native<F16, 4>, Centered<F16, 4>>;
        int4_f16_queued_precise: Precise 128 = Scaling<Precise<F16, 4>, Centered<F16, 4>>;
    }
    "sm90-queued-int4" INT4 Bf16 {
        int4_bf16_queued: Native 128 = Scaling<Native<Bf16, 4>, Centered<Bf16, 4>>;
        int4_bf16_queued_precise: Precise 128 = Scaling<Precise<Bf16, 4>, Centered<Bf16, 4>>;
    }
    "sm90-queued-int8" INT8 F16 {
        int8_f16_queued: Native 128 = Scaling<Native<F16, 8>, Centered<F16, 8>>;
        int8_f16_queued_precise: Precise 128 = Scaling<Precise<F16, 8>, Centered<F16, 8>>;
    }
    "sm90-queued-int8" INT8 Bf16 {
        int8_bf16_queued: Native 128 = Scaling<Native<Bf16, 8>, Centered<Bf16, 8>>;
        int8_bf16_queued_precise: Precise 128 = Scaling<Precise<Bf16, 8>, Centered<Bf16, 8>>;
    }
    "sm90-queued-fp4" MXFP4 F16 {
        mxfp4_f16_queued: Native 128 = Scaling<Fp4<F16, 32>, Fp4<F16, 32>>;
    }
    "sm90-queued-fp4" MXFP4 Bf16 {
        mxfp4_bf16_queued: Native 128 = Scaling<Fp4<Bf16, 32>, Fp4<Bf16, 32>>;
    }
    "sm90-queued-fp4" NVFP4 F16 {
        nvfp4_f16_queued: Native 128 = Scaling<Fp4<F16, 16>, Fp4<F16, 16>>;
    }
    "sm90-queued-fp4" NVFP4 Bf16 {
        nvfp4_bf16_queued: Native 128 = Scaling<Fp4<Bf16, 16>, Fp4<Bf16, 16>>;
    }
    "sm90-queued-bytes" TERNARY Int8 {
        ternary_queued: Native 128 = Scaling<Ternary, Ternary>;
    }
    "sm90-queued-bytes" FP8 E4m3 {
        fp8_queued: BlockScaled 128 = Promoting<Dense>;
    }
    "sm90-queued-bytes" SPARSE_FP8 E4m3 {
        sparse_queued: BlockScaled 128 = Promoting<Sparse>;
    }
    "sm90-queued-bytes-plain" FP8_A16 F16 {
        fp8_f16_queued: Precise 128 = Scaling<Rounded<F16>, Widened<F16>>;
    }
    "sm90-queued-bytes-plain" FP8_A16 Bf16 {
        fp8_bf16_queued: Precise 128 = Scaling<Rounded<Bf16>, Widened<Bf16>>;
    }
    "sm90-queued-bytes-plain" W8A8 Int8 {
        w8a8_queued: Native 128 = Scaling<W8A8, W8A8>;
    }
    "sm90-queued-bytes-plain" W4A8 E4m3 {
        w4a8_queued: Summed 64 = Summing<W4A8, false>;
    }
    "sm90-queued-bytes-plain" PLAIN_F16 F16 {
        f16_queued: Native 128 = Scaling<Plain<F16, F16>, Plain<F16, F16>>;
    }
    "sm90-queued-bytes-plain" PLAIN_BF16 Bf16 {
        bf16_queued: Native 128 = Scaling<Plain<Bf16, Bf16>, Plain<Bf16, Bf16>>;
    }
    "sm90-k-quant-experts" Q4_K F16 {
        q4k_f16_queued: Precise 128 = Scaling<KWeights<F16, 4>, KWeights<F16, 4>>;
    }
    "sm90-k-quant-experts" Q4_K Bf16 {
        q4k_bf16_queued: Precise 128 = Scaling<KWeights<Bf16, 4>, KWeights<Bf16, 4>>;
    }
    "sm90-k-quant-experts" Q5_K F16 {
        q5k_f16_queued: Precise 128 = Scaling<KWeights<F16, 5>, KWeights<F16, 5>>;
    }
    "sm90-k-quant-experts" Q5_K Bf16 {
        q5k_bf16_queued: Precise 128 = Scaling<KWeights<Bf16, 5>, KWeights<Bf16, 5>>;
    }
    "sm90-k-quant-experts" Q6_K F16 {
        q6k_f16_queued: Precise 128 = Scaling<KWeights<F16, 6>, KWeights<F16, 6>>;
    }
    "sm90-k-quant-experts" Q6_K Bf16 {
        q6k_bf16_queued: Precise 128 = Scaling<KWeights<Bf16, 6>, KWeights<Bf16, 6>>;
    }
  }
  others {
    "sm90-prologue" Sm90a prologue_copy: Prologue(None) = prologue::<Sm90a>(PrologueParams, None);
    "sm90-prologue" Sm90a prologue_int8 [(minctasm(8))]: Prologue(Some(Int8)) = prologue::<Sm90a>(PrologueParams, Some(Int8));
    "sm90-prologue" Sm90a prologue_e4m3: Prologue(Some(E4m3)) = prologue::<Sm90a>(PrologueParams, Some(E4m3));
    "sm90-prologue" Sm90a few_rows_int8: FewRows(Int8) = few_rows::prologue::<Sm90a>(PrologueParams, Int8);
    "sm90-prologue" Sm90a few_rows_e4m3: FewRows(E4m3) = few_rows::prologue::<Sm90a>(PrologueParams, E4m3);
    "sm90-prologue" Sm90a gather_rows: StagedGather = staged_gather::prologue::<Sm90a>(PrologueParams);
    "sm90-prologue" Sm90a tensor_scale: TensorScale = rows::tensor_scale::<Sm90a>(PrologueParams);
    "sm80-prologue" Sm80 prologue_copy_sm80: Prologue(None) = prologue::<Sm80>(PrologueParams, None);
    "sm80-prologue" Sm80 prologue_int8_sm80: Prologue(Some(Int8)) = prologue::<Sm80>(PrologueParams, Some(Int8));
    "sm90-prologue" Sm90a normed_copy [(minctasm(3))]: NormedPrologue(None) = normed_rows::prologue::<Sm90a>(NormedParams, None);
    "sm90-prologue" Sm90a normed_int8 [(minctasm(3))]: NormedPrologue(Some(Int8)) = normed_rows::prologue::<Sm90a>(NormedParams, Some(Int8));
    "sm90-prologue" Sm90a normed_e4m3 [(minctasm(3))]: NormedPrologue(Some(E4m3)) = normed_rows::prologue::<Sm90a>(NormedParams, Some(E4m3));
    "sm90-prologue" Sm90a normed_tensor_scale [(minctasm(3))]: NormedTensorScale = normed_rows::tensor_scale::<Sm90a>(NormedParams);
    "sm80-prologue" Sm80 normed_copy_sm80 [(minctasm(3))]: NormedPrologue(None) = normed_rows::prologue::<Sm80>(NormedParams, None);
    "sm80-prologue" Sm80 normed_int8_sm80 [(minctasm(3))]: NormedPrologue(Some(Int8)) = normed_rows::prologue::<Sm80>(NormedParams, Some(Int8));
    "sm90-a8" Sm90a prologue_affine [(minctasm(8))]: Prologue(Some(AffineInt8)) = prologue::<Sm90a>(PrologueParams, Some(AffineInt8));
    "sm90-a8" Sm90a few_rows_affine: FewRows(AffineInt8) = few_rows::prologue::<Sm90a>(PrologueParams, AffineInt8);
    "sm90-a8" Sm90a normed_affine [(minctasm(3))]: NormedPrologue(Some(AffineInt8)) = normed_rows::prologue::<Sm90a>(NormedParams, Some(AffineInt8));
    "sm90-a8" Sm90a moe_ready_affine [(minctasm(4))]: ReadyAffine = ready::<Sm90a>(ReadyParams, Some(AffineInt8));
    "sm80-bytes-plain" Sm80 prologue_affine_sm80: Prologue(Some(AffineInt8)) = prologue::<Sm80>(PrologueParams, Some(AffineInt8));
    "sm80-bytes-plain" Sm80 normed_affine_sm80 [(minctasm(3))]: NormedPrologue(Some(AffineInt8)) = normed_rows::prologue::<Sm80>(NormedParams, Some(AffineInt8));
    "sm80-bytes-plain" Sm80 moe_ready_affine_sm80 [(minctasm(4))]: ReadyAffine = ready::<Sm80>(ReadyParams, Some(AffineInt8));
    "sm80-prologue" Sm80 prologue_e4m3_sm80: Prologue(Some(E4m3)) = prologue::<Sm80>(PrologueParams, Some(E4m3));
    "sm80-prologue" Sm80 few_rows_int8_sm80: FewRows(Int8) = few_rows::prologue::<Sm80>(PrologueParams, Int8);
    "sm80-prologue" Sm80 few_rows_e4m3_sm80: FewRows(E4m3) = few_rows::prologue::<Sm80>(PrologueParams, E4m3);
    "sm80-prologue" Sm80 gather_rows_sm80: StagedGather = staged_gather::prologue::<Sm80>(PrologueParams);
    "sm80-prologue" Sm80 tensor_scale_sm80: TensorScale = rows::tensor_scale::<Sm80>(PrologueParams);
    "sm80-prologue" Sm80 normed_e4m3_sm80 [(minctasm(3))]: NormedPrologue(Some(E4m3)) = normed_rows::prologue::<Sm80>(NormedParams, Some(E4m3));
    "sm80-prologue" Sm80 normed_tensor_scale_sm80 [(minctasm(3))]: NormedTensorScale = normed_rows::tensor_scale::<Sm80>(NormedParams);
    "sm80-prologue" Sm80 few_rows_affine_sm80: FewRows(AffineInt8) = few_rows::prologue::<Sm80>(PrologueParams, AffineInt8);
    "sm90-prologue" Sm90a lookup: Lookup = crate::lookup::rows::<Sm90a>(LookupParams);
    "sm80-prologue" Sm80 lookup_sm80: Lookup = crate::lookup::rows::<Sm80>(LookupParams);
    "sm90-prologue" Sm90a read_limit: ReadLimit = crate::read_limit::read::<Sm90a>(ReadParams);
    "sm80-prologue" Sm80 read_limit_sm80: ReadLimit = crate::read_limit::read::<Sm80>(ReadParams);
    "sm90-bitnet" Sm90a bitnet: Bitnet = crate::bitnet::kernel::product::<Sm90a>(BitnetParams);
    "sm80-bitnet" Sm80 bitnet_sm80: Bitnet = crate::bitnet::kernel::product::<Sm80>(BitnetParams);
    "sm90-moe" Sm90a moe_logits_narrow: Logits(RouterTile::NARROW) = logits::<Sm90a>(LogitsParams, RouterTile::NARROW);
    "sm90-moe" Sm90a moe_logits_wide: Logits(RouterTile::WIDE) = logits::<Sm90a>(LogitsParams, RouterTile::WIDE);
    "sm90-moe" Sm90a moe_choose: Choose = choose::<Sm90a>(ChooseParams);
    "sm90-moe" Sm90a moe_sort: Sort = sort::<Sm90a>(SortParams);
    "sm90-moe" Sm90a moe_ready [(minctasm(4))]: Ready = ready::<Sm90a>(ReadyParams, None);
    "sm90-moe" Sm90a moe_combine: Combine = combine::<Sm90a>(CombineParams, false);
    "sm90-moe" Sm90a moe_combine_slices: CombineSlices = combine::<Sm90a>(CombineParams, true);
    "sm80-moe" Sm80 moe_logits_narrow_sm80: Logits(RouterTile::NARROW) = logits::<Sm80>(LogitsParams, RouterTile::NARROW);
    "sm80-moe" Sm80 moe_logits_wide_sm80: Logits(RouterTile::WIDE) = logits::<Sm80>(LogitsParams, RouterTile::WIDE);
    "sm80-moe" Sm80 moe_choose_sm80: Choose = choose::<Sm80>(ChooseParams);
    "sm80-moe" Sm80 moe_sort_sm80: Sort = sort::<Sm80>(SortParams);
    "sm80-moe" Sm80 moe_ready_sm80 [(minctasm(4))]: Ready = ready::<Sm80>(ReadyParams, None);
    "sm80-moe" Sm80 moe_combine_sm80: Combine = combine::<Sm80>(CombineParams, false);
    "sm90-conformance" Sm90a probe_math: Probe = threads::math(ProbeParams);
    "sm90-conformance" Sm90a probe_warp: Probe = threads::warp(ProbeParams);
    "sm90-conformance" Sm90a probe_registers [(minctasm(8))]: Probe = threads::registers(ProbeParams);
    "sm90-conformance" Sm90a probe_memory: Probe = threads::memory(ProbeParams);
    "sm90-conformance" Sm90a probe_counter: Probe = threads::counter(ProbeParams);
    "sm90-conformance" Sm90a probe_relay: Probe = threads::relay(ProbeParams);
    "sm90-conformance" Sm90a probe_chain: Probe = threads::chain(ProbeParams);
    "sm90-conformance" Sm90a probe_matrices: Probe = threads::matrices(ProbeParams);
    "sm90-conformance" Sm90a probe_tile_loads: Probe = copies::tile_loads(ProbeParams);
    "sm90-conformance" Sm90a probe_tile_stores: Probe = copies::tile_stores(ProbeParams);
    "sm90-conformance" Sm90a probe_copies: Probe = copies::copies(ProbeParams);
    "sm90-conformance" Sm90a probe_mma: Probe = products::mma(ProbeParams);
    "sm90-conformance" Sm90a probe_wgmma_f16: Probe = products::f16(ProbeParams);
    "sm90-conformance" Sm90a probe_wgmma_bf16: Probe = products::bf16(ProbeParams);
    "sm90-conformance" Sm90a probe_wgmma_i8: Probe = products::s8(ProbeParams);
    "sm90-conformance" Sm90a probe_wgmma_f16_shared: Probe = products::f16_shared(ProbeParams);
    "sm90-conformance" Sm90a probe_wgmma_bf16_shared: Probe = products::bf16_shared(ProbeParams);
    "sm90-conformance" Sm90a probe_wgmma_i8_shared: Probe = products::s8_shared(ProbeParams);
    "sm90-conformance" Sm90a probe_wgmma_e4m3: Probe = products::e4m3(ProbeParams);
    "sm90-conformance" Sm90a probe_wgmma_e4m3_fragment: Probe = products::e4m3_fragment(ProbeParams);
    "sm90-conformance" Sm90a probe_wgmma_sparse: Probe = products::sparse(ProbeParams);
  }
}
