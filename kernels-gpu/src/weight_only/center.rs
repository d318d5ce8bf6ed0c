//! Turns codes into exact 16-bit floats, less their zero point, with no conversion instruction.
//!
//! A code placed in the mantissa of a power of two whose unit in the last place is 1 reads as that power
//! plus the code. Adding minus the power and the zero point is then exact.

use crate::arch::{and_or, and_xor, permute_bytes};
use crate::params::RecordForm;
use crate::tile::expand::Words;
use crate::tile::fragment::Seat;
use crate::tile::number::Half;
use crate::tile::shared::Shared;

const F16_1024: u32 = 0x6400_6400;
/// Bit 4 of its mantissa is worth 1, which saves shifting every other nibble.
const F16_64: u32 = 0x5400_5400;
const BF16_128: u32 = 0x4300_4300;
const BF16_256: u32 = 0x4380_4380;
const F32_TWO_TO_23: u32 = 0x4b00_0000;
const SIGNS: u32 = 0x8000_8000;

/// For each of the thread's two rows, the pair that centres its biased codes when added.
#[derive(Clone, Copy)]
pub struct ZeroPoints([u32; 2]);

impl ZeroPoints {
    #[inline(always)]
    pub unsafe fn load<T: Half, const BITS: u32>(address: Shared, record: &RecordForm, seat: Seat) -> Self {
        let mut bytes = 0x0101 << (BITS - 1);
        if record.zero_points != 0 {
            bytes = (address + record.zero_points + 2 * seat.row_pair()).load_u16();
        }
        let first = |bytes: u32, power: u32| permute_bytes(bytes, power | SIGNS, 0x5050);
        let second = |bytes: u32, power: u32| permute_bytes(bytes, power | SIGNS, 0x5151);
        ZeroPoints(match (T::IS_BF16, BITS) {
            (false, 4) => [first(bytes, F16_1024), second(bytes << 4, F16_64)],
            (false, _) => [first(bytes, F16_1024), second(bytes, F16_1024)],
            (true, 4) => [first(bytes, BF16_128), second(bytes, BF16_128)],
            (true, _) => {
                let from_128 = |selector: u32| {
                    let biased = f32::from_bits(permute_bytes(bytes, F32_TWO_TO_23, selector));
                    permute_bytes((f32::from_bits(F32_TWO_TO_23 + 128) - biased).to_bits(), 0, 0x3232)
                };
                [from_128(0x7440), from_128(0x7441)]
            }
        })
    }

    /// Register `index` of a step.
    #[inline(always)]
    pub fn center<T: Half, const BITS: u32>(&self, words: &Words, index: usize) -> u32 {
        let in_word = 16 / BITS as usize;
        let word = words[index / in_word];
        let field = (index % in_word) as u32;
        let biased = match (T::IS_BF16, BITS) {
            (false, 4) if field % 2 == 0 => and_or(word >> (4 * field), 0x000f_000f, F16_1024),
            (false, 4) => and_or(word >> (4 * (field - 1)), 0x00f0_00f0, F16_64),
            (false, _) => permute_bytes(word, F16_1024, 0x5250 + 0x0101 * field),
            (true, 4) => and_or(word >> (4 * field), 0x000f_000f, BF16_128),
            (true, _) => {
                // The mantissa holds only seven bits. The eighth chooses between taking away 128 and 256,
                // which leaves the code less 128.
                let codes = word >> (8 * field);
                T::fma(
                    and_xor(codes, 0x0080_0080, BF16_256),
                    T::MINUS_ONES,
                    and_or(codes, 0x007f_007f, BF16_128),
                )
            }
        };
        T::fma(biased, T::ONES, self.0[index % 2])
    }
}
