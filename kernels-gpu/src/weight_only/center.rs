//! Turns codes into exact 16-bit floats, less their zero point, with no conversion instruction.
//!
//! A code placed in the mantissa of a power of two whose unit in the last place is 1 reads as that power
//! plus the code. Adding minus the power and the zero point is then exact.
//!
//! bf16's mantissa has only seven bits. But its subnormals and its least normal numbers are evenly spaced, so a whole
//! byte `b` reads as `b / 2^133`. One `fma` raises that by a power of two, and centres it.

use crate::arch::{and_or, permute_bytes};
use crate::params::RecordForm;
use crate::tile::expand::Words;
use crate::tile::fragment::Seat;
use crate::tile::number::Half;
use crate::tile::shared::Shared;

const F16_1024: u32 = 0x6400_6400;
/// Bit 4 of its mantissa is worth 1, which saves shifting every other nibble.
const F16_64: u32 = 0x5400_5400;
const BF16_TWO_TO_123: u32 = 0x7d00_7d00;
const BF16_TWO_TO_127: u32 = 0x7f00_7f00;
const SIGNS: u32 = 0x8000_8000;

/// What a centred code of each of the thread's two rows has to be multiplied by.
pub const fn units<T: Half, const BITS: u32>() -> [f32; 2] {
    match (T::IS_BF16, BITS) {
        (false, _) => [1.0, 1.0],
        (true, 4) => [1024.0, 64.0],
        (true, _) => [64.0, 64.0],
    }
}

/// For each of the thread's two rows, the pair that centres its biased codes when added.
#[derive(Clone, Copy)]
pub struct ZeroPoints([u32; 2]);

impl ZeroPoints {
    #[cfg_attr(target_os = "cuda", inline(always))]
    pub unsafe fn load<T: Half, const BITS: u32>(address: Shared, record: &RecordForm, seat: Seat) -> Self {
        let mut bytes = 0x0101 << (BITS - 1);
        if record.zero_points != 0 {
            bytes = (address + record.zero_points + 2 * seat.row_pair()).load_u16();
        }
        let first = |bytes: u32, power: u32| permute_bytes(bytes, power | SIGNS, 0x5050);
        let second = |bytes: u32, power: u32| permute_bytes(bytes, power | SIGNS, 0x5151);
        let raised =
            |selector: u32, power: u32| T::fma(permute_bytes(bytes, 0, selector), power | SIGNS, SIGNS);
        ZeroPoints(match (T::IS_BF16, BITS) {
            (false, 4) => [first(bytes, F16_1024), second(bytes << 4, F16_64)],
            (false, _) => [first(bytes, F16_1024), second(bytes, F16_1024)],
            (true, 4) => [raised(0x4040, BF16_TWO_TO_123), raised(0x4141, BF16_TWO_TO_127)],
            (true, _) => [raised(0x4040, BF16_TWO_TO_127), raised(0x4141, BF16_TWO_TO_127)],
        })
    }

    /// Register `index` of a step, in [`units`].
    #[inline(always)]
    pub fn center<T: Half, const BITS: u32>(&self, words: &Words, index: usize) -> u32 {
        let in_word = 16 / BITS as usize;
        let word = words[index / in_word];
        let field = (index % in_word) as u32;
        let (biased, factor) = match (T::IS_BF16, BITS) {
            (false, 4) if field % 2 == 0 => (and_or(word >> (4 * field), 0x000f_000f, F16_1024), T::ONES),
            (false, 4) => (and_or(word >> (4 * (field - 1)), 0x00f0_00f0, F16_64), T::ONES),
            (false, _) => (permute_bytes(word, F16_1024, 0x5250 + 0x0101 * field), T::ONES),
            (true, 4) => (word >> (field / 2 * 8) & 0x000f_000f << (field % 2 * 4), BF16_TWO_TO_123),
            (true, _) => (permute_bytes(word, 0, 0x4240 + 0x0101 * field), BF16_TWO_TO_127),
        };
        T::fma(biased, factor, self.0[index % 2])
    }
}
