//! Every format, described once.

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

/// e2m1 codes, with a power of two for each 32.
pub const MXFP4: Format = Format { scaling: Scaling::BlockPairs, ..weight_only("Mxfp4", 4) };

/// e2m1 codes, with a scale of four significant bits for each 16.
pub const NVFP4: Format = Format { name: "Nvfp4", ..MXFP4 };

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
