//! Every kernel that ships, listed once. The list gives the GPU its entry points, the emulator its table,
//! and the host its choices.

// Each GPU build selects one family, and leaves the others' imports unused.
#[cfg(any(target_os = "cuda", feature = "emulator"))]
#[allow(unused_imports)]
use crate::{
    conformance::{copies, products, threads, ProbeParams},
    fp8::{BlockScaled, Dense, Fast, Promoted, Swapped},
    params::{AmpereParams, GatherParams, HopperParams, QuantizeParams},
    quantize::{gather, rows, Quantizer},
    sparse::Sparse,
    ternary::Ternary,
    tile::expand::Expanded,
    tile::number::{Bf16, F16},
    weight_only::{Native, Summed, Wide},
};
use crate::{layout::Codes, params::Number};

/// Every format, described once.
pub mod formats {
    use crate::layout::{Accumulator, Coding, Format, Input, Order, Outputs, Quantizer, Scaling};

    /// Codes of `bits` bits that expand to x's own 16-bit type, with scales in groups.
    const fn weight_only(name: &'static str, bits: u32) -> Format {
        Format {
            name,
            coding: Coding { bits, order: Order::Fragments },
            x: Input::Half,
            y: Outputs::LikeX,
            scaling: Scaling::Groups,
            accumulator: Accumulator::F32,
        }
    }

    /// Unsigned 4-bit codes, from which the zero point is subtracted.
    pub const INT4: Format = weight_only("Int4", 4);

    /// Unsigned 8-bit codes, from which the zero point is subtracted.
    pub const INT8: Format = weight_only("Int8", 8);

    /// Two's complement codes from -2 to 1. A sum is 64 times too large until the epilogue.
    pub const TERNARY: Format = Format {
        name: "Ternary",
        coding: Coding { bits: 2, order: Order::Fragments },
        x: Input::Quantized(Quantizer::Int8),
        y: Outputs::Halves,
        scaling: Scaling::Channels,
        accumulator: Accumulator::I32 { most_k: (1 << 17) - 1 },
    };

    /// e4m3.
    pub const FP8: Format = Format {
        name: "Fp8",
        coding: Coding { bits: 8, order: Order::Rows },
        x: Input::Quantized(Quantizer::E4m3),
        y: Outputs::HalvesOrE4m3,
        scaling: Scaling::ChannelsOrBlocks,
        accumulator: Accumulator::Short,
    };

    /// e4m3 with 2:4 sparsity.
    pub const SPARSE_FP8: Format = Format {
        name: "SparseFp8",
        coding: Coding { bits: 8, order: Order::SparseRows },
        scaling: Scaling::Channels,
        ..FP8
    };

    /// Weights that are not quantised. No kernel takes them, so only the CPU runs them.
    pub const PLAIN: Format = Format {
        name: "Plain",
        coding: Coding { bits: 16, order: Order::Rows },
        x: Input::Half,
        y: Outputs::LikeX,
        scaling: Scaling::Channels,
        accumulator: Accumulator::F32,
    };
}

/// What a product's inner loop does about scales and rounding.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Method {
    /// Weight-only: scales each group of 128's sum. It takes no addends.
    Summed,
    /// Integer weights whose scales, if any, are exact in x's type.
    Native,
    /// Weight-only with any scales, applied in f32.
    Wide,
    /// FP8 that sums in the tensor cores' accumulator.
    Fast,
    /// FP8 that moves its sums to f32 every 128 of K.
    Promoted,
    /// Promoted FP8 with a scale for each row and token every 128 of K.
    BlockScaled,
    /// The same with x as the A operand. It takes whole pairs of row tiles whose scales are uniform.
    Swapped,
}

/// One matrix-product kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Product {
    /// Its entry point.
    pub name: &'static str,
    /// Whether it is the wgmma kernel, or the `mma` one.
    pub hopper: bool,
    /// The weights that it takes.
    pub codes: Codes,
    /// The x that it takes.
    pub x: Number,
    /// Its inner loop.
    pub method: Method,
    /// The tokens of its tile.
    pub tokens: u32,
}

/// Defines an entry point. Without launch bounds, ptxas ignores `setmaxnreg`.
macro_rules! entry {
    ($family:literal, $name:ident($params:ident: $type:ty) [$($bound:tt)*] = $body:expr) => {
        #[cfg(all(target_os = "cuda", feature = "nvptx", feature = $family))]
        crate::arch::nvptx::entry!($name($params: $type) [$($bound)*] = $body);

        #[cfg(all(target_os = "cuda", not(feature = "nvptx"), feature = $family))]
        #[cuda_std::kernel]
        $(#[nvvm_internal $bound])*
        #[nvvm_internal(grid_constant)]
        pub unsafe fn $name(params: $type) {
            let $params = &params;
            $body
        }

        #[cfg(all(not(target_os = "cuda"), feature = "emulator"))]
        unsafe fn $name(params: *const u8) {
            let $params = &*params.cast::<$type>();
            $body
        }
    };
}

/// The bounds are those of `params::Budget`.
macro_rules! product {
    (hopper $family:literal $name:ident 256 $format:ty) => {
        product!(@hopper $family $name 256 $format, [(maxntid(384)) (minctasm(1))]);
    };
    (hopper $family:literal $name:ident 192 $format:ty) => {
        product!(@hopper $family $name 192 $format, [(maxntid(384)) (minctasm(1))]);
    };
    (hopper $family:literal $name:ident 160 $format:ty) => {
        product!(@hopper $family $name 160 $format, [(maxntid(384)) (minctasm(1))]);
    };
    (hopper $family:literal $name:ident 128 $format:ty) => {
        product!(@hopper $family $name 128 $format, [(maxntid(512)) (minctasm(1))]);
    };
    (hopper $family:literal $name:ident 96 $format:ty) => {
        product!(@hopper $family $name 96 $format, [(maxntid(512)) (minctasm(1))]);
    };
    (hopper $family:literal $name:ident 64 $format:ty) => {
        product!(@hopper $family $name 64 $format, [(maxntid(640)) (minctasm(1))]);
    };
    (hopper $family:literal $name:ident $tokens:tt $format:ty) => {
        product!(@hopper $family $name $tokens $format, [(maxntid(576)) (minctasm(1))]);
    };
    (@hopper $family:literal $name:ident $tokens:tt $format:ty, $bounds:tt) => {
        entry!($family, $name(params: HopperParams) $bounds =
            crate::tile::gemm::gemm::<$format, { $tokens / 2 }>(params));
    };
    (ampere $family:literal $name:ident $tokens:tt $format:ty) => {
        entry!($family, $name(params: AmpereParams) [(maxntid(256)) (minctasm(1))] =
            crate::ampere::gemm::<$format, { $tokens / 2 }>(params));
    };
    (@is_hopper hopper) => { true };
    (@is_hopper ampere) => { false };
}

macro_rules! catalog {
    (
        products { $($family:literal $card:ident $codes:ident $x:ident {
            $($name:ident: $method:ident $tokens:tt = $format:ty;)*
        })* }
        others { $($other_family:literal $other:ident($params:ident: $type:ty) $([$bound:tt])? = $body:expr;)* }
    ) => {
        $($(product!($card $family $name $tokens $format);)*)*
        $(entry!($other_family, $other($params: $type) [(maxntid(256)) $($bound)?] = $body);)*

        /// Every matrix product.
        pub const PRODUCTS: &[Product] = &[$($(Product {
            name: stringify!($name),
            hopper: product!(@is_hopper $card),
            codes: Codes::$codes,
            x: Number::$x,
            method: Method::$method,
            tokens: $tokens,
        },)*)*];

        /// The names of the other kernels.
        pub const OTHERS: &[&str] = &[$(stringify!($other),)*];

        /// The kernel with this name, as the emulator calls it: with the address of its parameter struct.
        #[cfg(all(not(target_os = "cuda"), feature = "emulator"))]
        pub fn entry(name: &str) -> Option<unsafe fn(*const u8)> {
            match name {
                $($(stringify!($name) => Some($name),)*)*
                $(stringify!($other) => Some($other),)*
                _ => None,
            }
        }
    };
}

catalog! {
  products {
    "sm90-int4-f16" hopper Int4 F16 {
        int4_f16_summed_8: Summed 8 = Summed<F16, 4, 4>;
        int4_f16_summed_16: Summed 16 = Summed<F16, 4, 8>;
        int4_f16_summed_32: Summed 32 = Summed<F16, 4, 16>;
        int4_f16_native_16: Native 16 = Expanded<Native<F16, 4>>;
        int4_f16_native_32: Native 32 = Expanded<Native<F16, 4>>;
        int4_f16_native_64: Native 64 = Expanded<Native<F16, 4>>;
        int4_f16_native_96: Native 96 = Expanded<Native<F16, 4>>;
        int4_f16_native_128: Native 128 = Expanded<Native<F16, 4>>;
        int4_f16_native_160: Native 160 = Expanded<Native<F16, 4>>;
        int4_f16_native_192: Native 192 = Expanded<Native<F16, 4>>;
        int4_f16_native_256: Native 256 = Expanded<Native<F16, 4>>;
        int4_f16_wide_16: Wide 16 = Expanded<Wide<F16, 4>>;
        int4_f16_wide_64: Wide 64 = Expanded<Wide<F16, 4>>;
        int4_f16_wide_128: Wide 128 = Expanded<Wide<F16, 4>>;
        int4_f16_wide_256: Wide 256 = Expanded<Wide<F16, 4>>;
    }
    "sm90-int4-bf16" hopper Int4 Bf16 {
        int4_bf16_summed_8: Summed 8 = Summed<Bf16, 4, 4>;
        int4_bf16_summed_16: Summed 16 = Summed<Bf16, 4, 8>;
        int4_bf16_summed_32: Summed 32 = Summed<Bf16, 4, 16>;
        int4_bf16_native_16: Native 16 = Expanded<Native<Bf16, 4>>;
        int4_bf16_native_32: Native 32 = Expanded<Native<Bf16, 4>>;
        int4_bf16_native_64: Native 64 = Expanded<Native<Bf16, 4>>;
        int4_bf16_native_96: Native 96 = Expanded<Native<Bf16, 4>>;
        int4_bf16_native_128: Native 128 = Expanded<Native<Bf16, 4>>;
        int4_bf16_native_160: Native 160 = Expanded<Native<Bf16, 4>>;
        int4_bf16_native_192: Native 192 = Expanded<Native<Bf16, 4>>;
        int4_bf16_native_256: Native 256 = Expanded<Native<Bf16, 4>>;
        int4_bf16_wide_16: Wide 16 = Expanded<Wide<Bf16, 4>>;
        int4_bf16_wide_64: Wide 64 = Expanded<Wide<Bf16, 4>>;
        int4_bf16_wide_128: Wide 128 = Expanded<Wide<Bf16, 4>>;
        int4_bf16_wide_256: Wide 256 = Expanded<Wide<Bf16, 4>>;
    }
    "sm90-int8-f16" hopper Int8 F16 {
        int8_f16_summed_8: Summed 8 = Summed<F16, 8, 4>;
        int8_f16_summed_16: Summed 16 = Summed<F16, 8, 8>;
        int8_f16_summed_32: Summed 32 = Summed<F16, 8, 16>;
        int8_f16_native_16: Native 16 = Expanded<Native<F16, 8>>;
        int8_f16_native_32: Native 32 = Expanded<Native<F16, 8>>;
        int8_f16_native_64: Native 64 = Expanded<Native<F16, 8>>;
        int8_f16_native_96: Native 96 = Expanded<Native<F16, 8>>;
        int8_f16_native_128: Native 128 = Expanded<Native<F16, 8>>;
        int8_f16_native_192: Native 192 = Expanded<Native<F16, 8>>;
        int8_f16_native_256: Native 256 = Expanded<Native<F16, 8>>;
        int8_f16_wide_16: Wide 16 = Expanded<Wide<F16, 8>>;
        int8_f16_wide_64: Wide 64 = Expanded<Wide<F16, 8>>;
        int8_f16_wide_128: Wide 128 = Expanded<Wide<F16, 8>>;
        int8_f16_wide_256: Wide 256 = Expanded<Wide<F16, 8>>;
    }
    "sm90-int8-bf16" hopper Int8 Bf16 {
        int8_bf16_summed_8: Summed 8 = Summed<Bf16, 8, 4>;
        int8_bf16_summed_16: Summed 16 = Summed<Bf16, 8, 8>;
        int8_bf16_summed_32: Summed 32 = Summed<Bf16, 8, 16>;
        int8_bf16_native_16: Native 16 = Expanded<Native<Bf16, 8>>;
        int8_bf16_native_32: Native 32 = Expanded<Native<Bf16, 8>>;
        int8_bf16_native_64: Native 64 = Expanded<Native<Bf16, 8>>;
        int8_bf16_native_96: Native 96 = Expanded<Native<Bf16, 8>>;
        int8_bf16_native_128: Native 128 = Expanded<Native<Bf16, 8>>;
        int8_bf16_native_192: Native 192 = Expanded<Native<Bf16, 8>>;
        int8_bf16_native_256: Native 256 = Expanded<Native<Bf16, 8>>;
        int8_bf16_wide_16: Wide 16 = Expanded<Wide<Bf16, 8>>;
        int8_bf16_wide_64: Wide 64 = Expanded<Wide<Bf16, 8>>;
        int8_bf16_wide_128: Wide 128 = Expanded<Wide<Bf16, 8>>;
        int8_bf16_wide_256: Wide 256 = Expanded<Wide<Bf16, 8>>;
    }
    "sm90-ternary" hopper Ternary Byte {
        ternary_8: Native 8 = Expanded<Ternary>;
        ternary_16: Native 16 = Expanded<Ternary>;
        ternary_32: Native 32 = Expanded<Ternary>;
        ternary_64: Native 64 = Expanded<Ternary>;
        ternary_96: Native 96 = Expanded<Ternary>;
        ternary_128: Native 128 = Expanded<Ternary>;
        ternary_192: Native 192 = Expanded<Ternary>;
        ternary_256: Native 256 = Expanded<Ternary>;
    }
    "sm90-fp8" hopper Fp8 Byte {
        fp8_fast_64: Fast 64 = Fast<Dense>;
        fp8_fast_128: Fast 128 = Fast<Dense>;
        fp8_fast_160: Fast 160 = Fast<Dense>;
        fp8_fast_192: Fast 192 = Fast<Dense>;
        fp8_fast_256: Fast 256 = Fast<Dense>;
        fp8_promoted_8: Promoted 8 = Promoted<Dense, 4>;
        fp8_promoted_16: Promoted 16 = Promoted<Dense, 8>;
        fp8_promoted_32: Promoted 32 = Promoted<Dense, 16>;
        fp8_promoted_64: Promoted 64 = Promoted<Dense, 32>;
        fp8_promoted_128: Promoted 128 = Promoted<Dense, 64>;
        fp8_promoted_160: Promoted 160 = Promoted<Dense, 80>;
        fp8_promoted_192: Promoted 192 = Promoted<Dense, 96>;
        fp8_promoted_256: Promoted 256 = Promoted<Dense, 64>;
        fp8_block_8: BlockScaled 8 = BlockScaled<4>;
        fp8_block_16: BlockScaled 16 = BlockScaled<8>;
        fp8_block_32: BlockScaled 32 = BlockScaled<16>;
        fp8_block_128: BlockScaled 128 = BlockScaled<32>;
        fp8_swapped_256: Swapped 256 = Swapped;
    }
    "sm90-sparse" hopper SparseFp8 Byte {
        sparse_fast_64: Fast 64 = Fast<Sparse>;
        sparse_fast_128: Fast 128 = Fast<Sparse>;
        sparse_fast_192: Fast 192 = Fast<Sparse>;
        sparse_fast_256: Fast 256 = Fast<Sparse>;
        sparse_promoted_8: Promoted 8 = Promoted<Sparse, 4>;
        sparse_promoted_16: Promoted 16 = Promoted<Sparse, 8>;
        sparse_promoted_32: Promoted 32 = Promoted<Sparse, 16>;
        sparse_promoted_64: Promoted 64 = Promoted<Sparse, 32>;
        sparse_promoted_128: Promoted 128 = Promoted<Sparse, 64>;
        sparse_promoted_192: Promoted 192 = Promoted<Sparse, 96>;
        sparse_promoted_256: Promoted 256 = Promoted<Sparse, 64>;
    }
    "sm80-int4" ampere Int4 F16 {
        int4_f16_native_16_sm80: Native 16 = Native<F16, 4>;
        int4_f16_native_64_sm80: Native 64 = Native<F16, 4>;
        int4_f16_wide_16_sm80: Wide 16 = Wide<F16, 4>;
        int4_f16_wide_64_sm80: Wide 64 = Wide<F16, 4>;
    }
    "sm80-int4" ampere Int4 Bf16 {
        int4_bf16_native_16_sm80: Native 16 = Native<Bf16, 4>;
        int4_bf16_native_64_sm80: Native 64 = Native<Bf16, 4>;
        int4_bf16_wide_16_sm80: Wide 16 = Wide<Bf16, 4>;
        int4_bf16_wide_64_sm80: Wide 64 = Wide<Bf16, 4>;
    }
    "sm80-int8" ampere Int8 F16 {
        int8_f16_native_16_sm80: Native 16 = Native<F16, 8>;
        int8_f16_native_64_sm80: Native 64 = Native<F16, 8>;
        int8_f16_wide_16_sm80: Wide 16 = Wide<F16, 8>;
        int8_f16_wide_64_sm80: Wide 64 = Wide<F16, 8>;
    }
    "sm80-int8" ampere Int8 Bf16 {
        int8_bf16_native_16_sm80: Native 16 = Native<Bf16, 8>;
        int8_bf16_native_64_sm80: Native 64 = Native<Bf16, 8>;
        int8_bf16_wide_16_sm80: Wide 16 = Wide<Bf16, 8>;
        int8_bf16_wide_64_sm80: Wide 64 = Wide<Bf16, 8>;
    }
    "sm80-ternary" ampere Ternary Byte {
        ternary_16_sm80: Native 16 = Ternary;
        ternary_64_sm80: Native 64 = Ternary;
    }
  }
  others {
    "sm90-prepare" gather_x(params: GatherParams) = gather::gather::<true>(params);
    "sm90-prepare" quantize_int8(params: QuantizeParams) = rows::quantize::<true>(params, Quantizer::Int8);
    "sm90-prepare" quantize_e4m3(params: QuantizeParams) = rows::quantize::<true>(params, Quantizer::E4m3);
    "sm90-prepare" tensor_scale(params: QuantizeParams) = rows::tensor_scale(params);
    "sm80-prepare" gather_x_sm80(params: GatherParams) = gather::gather::<false>(params);
    "sm80-prepare" quantize_int8_sm80(params: QuantizeParams) = rows::quantize::<false>(params, Quantizer::Int8);
    "sm90-conformance" probe_math(params: ProbeParams) = threads::math(params);
    "sm90-conformance" probe_warp(params: ProbeParams) = threads::warp(params);
    "sm90-conformance" probe_registers(params: ProbeParams) [(minctasm(8))] = threads::registers(params);
    "sm90-conformance" probe_memory(params: ProbeParams) = threads::memory(params);
    "sm90-conformance" probe_matrices(params: ProbeParams) = threads::matrices(params);
    "sm90-conformance" probe_tile_loads(params: ProbeParams) = copies::tile_loads(params);
    "sm90-conformance" probe_tile_stores(params: ProbeParams) = copies::tile_stores(params);
    "sm90-conformance" probe_copies(params: ProbeParams) = copies::copies(params);
    "sm90-conformance" probe_mma(params: ProbeParams) = products::mma(params);
    "sm90-conformance" probe_wgmma_f16(params: ProbeParams) = products::f16(params);
    "sm90-conformance" probe_wgmma_bf16(params: ProbeParams) = products::bf16(params);
    "sm90-conformance" probe_wgmma_i8(params: ProbeParams) = products::s8(params);
    "sm90-conformance" probe_wgmma_e4m3(params: ProbeParams) = products::e4m3(params);
    "sm90-conformance" probe_wgmma_sparse(params: ProbeParams) = products::sparse(params);
    "sm90-prepare" read_limit(params: crate::read_limit::ReadParams) = crate::read_limit::read::<true>(params);
    "sm80-prepare" read_limit_sm80(params: crate::read_limit::ReadParams) = crate::read_limit::read::<false>(params);
    "sm90-bitnet" bitnet(params: crate::bitnet::BitnetParams) = crate::bitnet::kernel::product::<true>(params);
    "sm80-bitnet" bitnet_sm80(params: crate::bitnet::BitnetParams) = crate::bitnet::kernel::product::<false>(params);
  }
}
