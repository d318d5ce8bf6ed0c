//! Where a word keeps the bits of its eight e2m1 codes, and what a block's byte means.
//!
//! With its sign in bit 15 and its other bits in 8 to 6, a code reads as a bf16 that is 2^126 times too small. Three
//! rotations of that pattern fit a half word side by side, so each of those registers costs a rotation and a mask.
//! The fourth register has the bits that are left, which one multiplication spreads.

/// The bits of a pair of bf16 that two codes take.
const PAIR: u32 = 0x81c0_81c0;
/// The rotation from one register's bits to the next's.
const STRIDE: u32 = 3;
/// The fourth register's bits: the top one of the magnitude, the sign, and then the two lower ones.
const LEFT_OVER: u32 = 0x001b_001b;

/// The exponent field of a block's byte where its scale is the largest of its row: e8m0's for MXFP4.
pub const MX_TOP_EXPONENT: u8 = 254;
/// The same for NVFP4, whose byte is an f16 without its sign and its last seven bits.
pub const NV_TOP_EXPONENT: u8 = 30;

/// Moves the codes of a word from the nibbles that [`Format::bit`](super::Format::bit) gives them.
#[inline(always)]
pub const fn spread_e2m1(nibbles: u32) -> u32 {
    const fn pair(nibbles: u32) -> u32 {
        (nibbles & 0x0008_0008) << 12 | (nibbles & 0x0007_0007) << 6
    }
    let last = nibbles >> 12;
    pair(nibbles)
        | pair(nibbles >> 4).rotate_left(STRIDE)
        | pair(nibbles >> 8).rotate_left(2 * STRIDE)
        | (last & 0x0003_0003) << 3
        | (last >> 2) & 0x0003_0003
}

/// One of a spread word's four registers, as two bf16 that are 2^126 times too small.
#[inline(always)]
pub const fn e2m1_pair(word: u32, register: u32) -> u32 {
    if register < 3 {
        word.rotate_right(STRIDE * register) & PAIR
    } else {
        // No two of the copies overlap, so nothing carries.
        (word & LEFT_OVER).wrapping_mul(1 << 3 | 1 << 8 | 1 << 14) & PAIR
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_code_comes_back_beside_any_others() {
        let value = |code: u32| {
            let size = [0.0f32, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0][code as usize % 8] * f32::MIN_POSITIVE;
            (size.to_bits() >> 16) | (code / 8) << 15
        };
        for half in 0..=0xffff {
            for nibbles in [half, half << 16, half | 0xffff_0000, half << 16 | 0xffff, half << 16 | half] {
                for register in 0..4 {
                    let [low, high] = [0, 16].map(|shift| value(nibbles >> (shift + 4 * register) & 15));
                    assert_eq!(e2m1_pair(spread_e2m1(nibbles), register), low | high << 16, "{nibbles:08x}");
                }
            }
        }
    }
}
