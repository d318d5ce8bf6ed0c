//! Each kernel's one parameter struct. The host fills these same definitions.

mod decode;
mod hopper;
mod lookup;
mod mma;
mod moe;
mod output;
mod problem;
mod prologue;
mod tile;

pub use decode::*;
pub use hopper::*;
pub use lookup::*;
pub use mma::*;
pub use moe::*;
pub use output::*;
pub use problem::*;
pub use prologue::*;
pub use tile::*;

use crate::layout::Quantizer;

/// The type of the elements at an address.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[repr(u32)]
pub enum Number {
    /// IEEE half precision.
    #[default]
    F16,
    /// bfloat16.
    Bf16,
    /// FP8 with four bits of exponent.
    E4m3,
    /// A signed byte.
    Int8,
}

impl Number {
    /// The base-2 logarithm of an element's bytes.
    #[inline(always)]
    pub const fn size_shift(self) -> u32 {
        match self {
            Number::F16 | Number::Bf16 => 1,
            Number::E4m3 | Number::Int8 => 0,
        }
    }

    /// The type of a quantiser's codes.
    #[inline(always)]
    pub const fn quantized_by(quantizer: Quantizer) -> Number {
        match quantizer {
            Quantizer::Int8 | Quantizer::AffineInt8 => Number::Int8,
            Quantizer::E4m3 => Number::E4m3,
        }
    }
}

/// A row-major matrix in global memory.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Matrix {
    /// Where it starts, or 0 for none.
    pub address: u64,
    /// The bytes from one row to the next.
    pub pitch: u64,
    /// The elements in a row.
    pub columns: u32,
    /// Their type.
    pub number: Number,
}

impl Matrix {
    /// The address of an element.
    #[inline(always)]
    pub fn at(&self, row: u32, column: u32) -> u64 {
        self.address + row as u64 * self.pitch + (column << self.number.size_shift()) as u64
    }
}

/// The f32 scales of quantised activations. A pitch of 0 shares one scale along that axis.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Scales {
    /// Where they start, or 0 for none.
    pub address: u64,
    /// The bytes from one token's scale to the next token's.
    pub token_pitch: u64,
    /// The bytes from one block of 128 columns to the next.
    pub block_pitch: u64,
}

impl Scales {
    /// The address of a scale.
    #[inline(always)]
    pub fn at(&self, token: u32, block: u32) -> u64 {
        self.address + token as u64 * self.token_pitch + block as u64 * self.block_pitch
    }
}
