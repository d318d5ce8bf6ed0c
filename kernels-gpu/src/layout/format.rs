//! What a format is, as data. The formats themselves are in [`crate::catalog::formats`].
//!
//! Each field answers one question, and nothing else may stand in for it. Code that depends on a field matches
//! every variant, so that a new variant stops the build wherever it has to be handled.

use super::{KQuant, STEP_X_BYTES, TILE_ROWS};

/// One kind of product: how its weights are coded, what x is, and where the scales apply.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Format {
    /// What tuning files and timings call it. It never changes.
    pub name: &'static str,
    /// The weights.
    pub coding: Coding,
    /// x, as the tensor cores take it.
    pub x: Input,
    /// The types that y may have.
    pub y: Outputs,
    /// Where the weights' scales apply.
    pub scaling: Scaling,
    /// What the tensor cores add in.
    pub accumulator: Accumulator,
}

/// How weights are stored, whatever x is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Coding {
    /// The bits of one stored weight.
    pub bits: u32,
    /// Where each lies within a step.
    pub order: Order,
}

/// The order of the weights within a step.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Order {
    /// Each thread's A fragments, which expand in its registers.
    Fragments,
    /// Four fragments of weights as wide as x, each in matrices of 8 rows by 16 bytes. wgmma reads them from shared memory,
    /// and `ldmatrix` loads them from where a thread would find its `Fragments`.
    Matrices,
    /// Swizzled rows, which the tensor cores read from shared memory.
    Rows,
    /// The same for the two kept values of every four, and then their places.
    SparseRows,
}

/// The type of x in a product.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Input {
    /// f16 or bf16, as the caller gives it.
    Half,
    /// Bytes with scales. 16-bit x is quantised first.
    Quantized(Quantizer),
}

/// What quantised activations are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Quantizer {
    /// BitNet's int8: `x * scale`, rounded, with a scale for each token.
    Int8,
    /// e4m3: `x / scale`, rounded.
    E4m3,
    /// W8A8's int8: `x / scale + zero point`, rounded. Only a fixed scale has a zero point.
    AffineInt8,
}

/// The types that a format's y may have.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Outputs {
    /// The type of x.
    LikeX,
    /// That, or f32.
    LikeXOrF32,
    /// f16 or bf16.
    Halves,
    /// Those, or e4m3.
    HalvesOrE4m3,
}

/// Where the weights' scales apply. The epilogue always has one more for each row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Scaling {
    /// Only in the epilogue. There are no records.
    Channels,
    /// A record for each group of columns.
    Groups,
    /// A record for each two blocks of e2m1 codes, in which a row has a byte for each block. The codes' bits are
    /// [spread](super::spread_e2m1).
    BlockPairs,
    /// A record for each step, with its sub-blocks' scales and any bits of its codes beyond four.
    SubBlocks(KQuant),
    /// As `Channels`, unless the weights or x have a scale for each block. There is then a record for each step.
    ChannelsOrBlocks,
}

/// What the tensor cores add in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Accumulator {
    /// f32.
    F32,
    /// An exact i32, which overflows if one warpgroup adds up more than this much of K.
    I32 {
        /// The most columns.
        most_k: u32,
    },
    /// FP8's, which keeps fewer bits than f32, so the caller chooses whether sums are promoted.
    Short,
}

impl Quantizer {
    /// Whether a product's sums are divided by the scales, and not multiplied.
    #[inline(always)]
    pub const fn scales_divide(self) -> bool {
        match self {
            Quantizer::Int8 => true,
            Quantizer::E4m3 | Quantizer::AffineInt8 => false,
        }
    }
}

impl Input {
    /// The bytes of one element.
    #[inline(always)]
    pub const fn bytes(self) -> u32 {
        match self {
            Input::Half => 2,
            Input::Quantized(Quantizer::Int8 | Quantizer::E4m3 | Quantizer::AffineInt8) => 1,
        }
    }

    /// What makes it from 16-bit x, if it is not that already.
    #[inline(always)]
    pub const fn quantizer(self) -> Option<Quantizer> {
        match self {
            Input::Half => None,
            Input::Quantized(quantizer) => Some(quantizer),
        }
    }
}

impl Outputs {
    /// Whether y may be e4m3.
    #[inline(always)]
    pub const fn include_e4m3(self) -> bool {
        match self {
            Outputs::LikeX | Outputs::LikeXOrF32 | Outputs::Halves => false,
            Outputs::HalvesOrE4m3 => true,
        }
    }

    /// Whether y may be f32.
    #[inline(always)]
    pub const fn include_f32(self) -> bool {
        match self {
            Outputs::LikeX | Outputs::Halves | Outputs::HalvesOrE4m3 => false,
            Outputs::LikeXOrF32 => true,
        }
    }
}

impl Format {
    /// How much of K one step covers.
    #[inline(always)]
    pub const fn step_k(self) -> u32 {
        STEP_X_BYTES / self.x.bytes()
    }

    /// The steps that hold `k` columns. The count is even, because kernels take steps in pairs.
    pub const fn steps(self, k: u32) -> u32 {
        (k + 2 * self.step_k() - 1) / (2 * self.step_k()) * 2
    }

    /// The bytes of one step of one row tile.
    #[inline(always)]
    pub const fn step_bytes(self) -> u32 {
        let weights = TILE_ROWS * self.step_k();
        match self.coding.order {
            Order::Fragments | Order::Matrices | Order::Rows => weights * self.coding.bits / 8,
            // Half of the values, and a nibble of places for every four.
            Order::SparseRows => weights / 2 * self.coding.bits / 8 + weights / 8,
        }
    }

    /// The bytes from one row tile's codes to the next one's. Blocks go through K in step, so a pitch that is a multiple of
    /// the stripe across memory's channels would send them all to the same few. A long tile's is an odd multiple of the gap.
    /// A K-quant's records are larger than in its file, so it has one only where that keeps it within 1.1 times the file's bytes.
    pub const fn tile_bytes(self, steps: u32) -> u32 {
        const GAP: u32 = 2048;
        let used = steps * self.step_bytes();
        let least_gaps = if matches!(self.scaling, Scaling::SubBlocks(_)) { 80 } else { 64 };
        used + if used >= least_gaps * GAP && used % (2 * GAP) == 0 { GAP } else { 0 }
    }

    /// Whether a thread can expand two steps between waits. Whole weights would take too much of the ring, and a short
    /// accumulator has to be emptied after each step.
    #[inline(always)]
    pub const fn expands_step_pairs(self) -> bool {
        match (self.coding.order, self.accumulator) {
            (Order::Fragments, Accumulator::F32 | Accumulator::I32 { .. }) => true,
            (Order::Fragments, Accumulator::Short)
            | (Order::Matrices | Order::Rows | Order::SparseRows, _) => false,
        }
    }

    /// Whether a stored weight has as many bits as an element of x, and so needs no expanding.
    #[inline(always)]
    pub const fn is_as_wide_as_x(self) -> bool {
        self.coding.bits == 8 * self.x.bytes()
    }

    /// Whether x may have a zero point. Each row tile then has one record of i32, which the epilogue adds to its sums.
    #[inline(always)]
    pub const fn may_offset_sums(self) -> bool {
        match self.x {
            Input::Quantized(Quantizer::AffineInt8) => true,
            Input::Half | Input::Quantized(Quantizer::Int8 | Quantizer::E4m3) => false,
        }
    }

    /// The lowest bit of a weight within its step, counting from the lowest bit of the first byte.
    /// For sparse weights `column` counts kept values, so it is below 64.
    #[inline(always)]
    pub const fn bit(self, row: u32, column: u32) -> u32 {
        let byte = column * self.coding.bits / 8;
        match self.coding.order {
            Order::Fragments => self.fragment_bit(row, column),
            Order::Matrices => 8 * super::matrix_byte(row, byte),
            Order::Rows => 8 * super::swizzle(row * STEP_X_BYTES + byte, STEP_X_BYTES),
            Order::SparseRows => 8 * super::swizzle(row * STEP_X_BYTES / 2 + byte, STEP_X_BYTES / 2),
        }
    }

    /// A step is 16 registers in each of 128 threads: four A fragments, which `mma` and wgmma lay out alike.
    /// A thread loads 16 bytes at a time, and one mask picks a register's codes out of a word.
    #[inline(always)]
    const fn fragment_bit(self, row: u32, column: u32) -> u32 {
        let byte = column * self.x.bytes();
        let thread = row / 16 * 32 + row % 8 * 4 + byte % 16 / 4;
        let register = byte / 16 * 2 + row % 16 / 8;
        let registers_in_word = 8 * self.x.bytes() / self.coding.bits;
        let word = register / registers_in_word;
        let load = word / 4 * 128 + thread;
        load * 128 + word % 4 * 32 + byte % 4 * 8 + register % registers_in_word * self.coding.bits
    }
}

#[cfg(test)]
mod tests {
    extern crate std;
    use super::*;
    use crate::catalog::PRODUCTS;
    use crate::layout::sparse_metadata_bit;

    #[test]
    fn every_bit_of_a_step_belongs_to_one_weight() {
        for format in PRODUCTS.iter().map(|product| product.format).collect::<std::collections::HashSet<_>>()
        {
            let sparse = format.coding.order == Order::SparseRows;
            let mut owners = std::vec![0; 8 * format.step_bytes() as usize];
            let mut claim =
                |first: u32, bits: u32| (first..first + bits).for_each(|bit| owners[bit as usize] += 1);
            for row in 0..TILE_ROWS {
                for column in 0..format.step_k() >> sparse as u32 {
                    claim(format.bit(row, column), format.coding.bits);
                    if sparse && column % 2 == 0 {
                        claim(sparse_metadata_bit(row, 2 * column), 4);
                    }
                }
            }
            assert!(owners.iter().all(|&count| count == 1), "{}", format.name);
        }
    }
}
