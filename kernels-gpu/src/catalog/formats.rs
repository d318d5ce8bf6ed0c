//! Every format, described once.

use crate::layout::{Accumulator, Coding, Format, Input, KQuant, Order, Outputs, Quantizer, Scaling};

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

/// e2m1 codes, with a power of two for each 32.
pub const MXFP4: Format = Format { scaling: Scaling::BlockPairs, ..weight_only("Mxfp4", 4) };

/// e2m1 codes, with a scale of four significant bits for each 16.
pub const NVFP4: Format = Format { name: "Nvfp4", ..MXFP4 };

/// GGUF's Q4_K. Each row's channel takes a power of two out of its d and m, which keeps every weight within f16.
pub const Q4_K: Format = Format { scaling: Scaling::SubBlocks(KQuant::Q4), ..weight_only("Q4K", 4) };

/// Its Q5_K, likewise.
pub const Q5_K: Format = Format { scaling: Scaling::SubBlocks(KQuant::Q5), ..weight_only("Q5K", 4) };

/// Its Q6_K, likewise.
pub const Q6_K: Format = Format { scaling: Scaling::SubBlocks(KQuant::Q6), ..weight_only("Q6K", 4) };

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

/// e4m3 that expands to x's 16-bit type.
pub const FP8_A16: Format = weight_only("Fp8A16", 8);

/// Two's complement bytes, with int8 x. K is so short that the whole sum fits too, with any zero point of x.
pub const W8A8: Format = Format {
    name: "W8A8",
    coding: Coding { bits: 8, order: Order::Matrices },
    x: Input::Quantized(Quantizer::AffineInt8),
    y: Outputs::LikeX,
    scaling: Scaling::Channels,
    accumulator: Accumulator::I32 { most_k: (1 << 17) - 1 },
};

/// Unsigned 4-bit codes that expand to e4m3, less their zero point. A group is at least a step.
pub const W4A8: Format = Format {
    name: "W4A8",
    coding: Coding { bits: 4, order: Order::Fragments },
    x: Input::Quantized(Quantizer::E4m3),
    y: Outputs::Halves,
    scaling: Scaling::Groups,
    accumulator: Accumulator::Short,
};

/// MXFP4's codes, which expand to e4m3 with their scales. Nothing is packed so: it is another way to read MXFP4's arrays.
pub const MXFP4_A8: Format = Format { name: "Mxfp4A8", scaling: Scaling::BlockPairs, ..W4A8 };

/// f16 weights.
pub const PLAIN_F16: Format = Format {
    name: "F16",
    coding: Coding { bits: 16, order: Order::Matrices },
    x: Input::Half,
    y: Outputs::LikeXOrF32,
    scaling: Scaling::Channels,
    accumulator: Accumulator::F32,
};

/// bf16 weights. Each row's channel takes a power of two out of it, which leaves it within f16's range.
pub const PLAIN_BF16: Format = Format { name: "Bf16", ..PLAIN_F16 };

/// f32 weights. No kernel takes them, so only the CPU runs them.
pub const PLAIN: Format = Format { name: "Plain", ..PLAIN_F16 };
