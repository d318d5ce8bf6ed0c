//! e4m3 on a card that has no instructions for it.
//!
//! With its exponent and mantissa at the low end of f16's, a code reads as its value over 256, even if it is subnormal.

use core::marker::PhantomData;

use crate::arch::{self, and_or};
use crate::layout::Format;
use crate::method::Method;
use crate::params::{Number, RecordForm};
use crate::target::Target;
use crate::tile::expand::{Expand, Words};
use crate::tile::fragment::Seat;
use crate::tile::shared::Shared;
use crate::tile::unroll;

/// How many times too small the product of a widened weight and a widened x is.
pub const WIDENED_UNIT: f32 = 65536.0;

const SIGNS: u32 = 0x8000_8000;
const LARGEST: f32 = 448.0;
const LEAST_NORMAL: f32 = 1.0 / 64.0;
/// Its unit in the last place is e4m3's least subnormal.
const SUBNORMAL_GRID: f32 = 16384.0;
/// The bits of f32's mantissa that e4m3 lacks, and how much larger its exponent's bias is.
const DROPPED_BITS: u32 = 20;
const BIAS_GAP: u32 = 120;
const NAN: u32 = 0x7f;

/// As [`arch::pack_e4m3x2`], on any card.
#[inline(always)]
pub fn pack(target: Target, low: f32, high: f32) -> u32 {
    if target.e4m3 {
        arch::pack_e4m3x2(low, high)
    } else {
        round(low) | round(high) << 8
    }
}

#[inline(always)]
fn round(value: f32) -> u32 {
    let magnitude = f32::from_bits(value.to_bits() & !(1 << 31));
    let bits = if magnitude < LARGEST { magnitude } else { LARGEST }.to_bits();
    let to_even = (1 << (DROPPED_BITS - 1)) - 1 + (bits >> DROPPED_BITS & 1);
    let normal = (bits + to_even).wrapping_sub(BIAS_GAP << 23) >> DROPPED_BITS;
    let subnormal = (magnitude + SUBNORMAL_GRID).to_bits() & 0xf;
    let code = if magnitude < LEAST_NORMAL { subnormal } else { normal } | value.to_bits() >> 31 << 7;
    if value.is_nan() {
        NAN
    } else {
        code
    }
}

/// The even or the odd bytes of `magnitudes`, of which `mask` keeps seven bits or eight, with the signs of those of `word`.
#[inline(always)]
fn placed(word: u32, magnitudes: u32, mask: u32, parity: usize) -> u32 {
    let (magnitudes, signs) =
        if parity == 0 { (magnitudes << 7, word << 8) } else { (magnitudes >> 1, word) };
    and_or(magnitudes, mask << 7, signs & SIGNS)
}

/// A word's even or odd codes, as a pair of f16. None is NaN.
#[inline(always)]
pub fn widen_weights(word: u32, parity: usize) -> u32 {
    placed(word, word, 0x007f_007f, parity)
}

/// Both such pairs of a word of x. Only NaN carries into its eighth bit, and that fills f16's exponent.
#[inline(always)]
pub fn widen_x(word: u32) -> [u32; 2] {
    let magnitudes = word & 0x7f7f_7f7f;
    let marked = and_or(magnitudes + 0x0101_0101, 0x8080_8080, magnitudes);
    [placed(word, marked, 0x00ff_00ff, 0), placed(word, marked, 0x00ff_00ff, 1)]
}

/// Weights that expand to e4m3 as `E`'s do, and then widen, as x does.
pub struct InHalves<E>(PhantomData<E>);

impl<E: Expand<Sum = f32>> Expand for InHalves<E> {
    type Sum = f32;
    type Group = E::Group;
    const FORMAT: Format = E::FORMAT;
    const METHOD: Method = E::METHOD;
    const X: Number = E::X;
    const SHORT_GROUPS: bool = E::SHORT_GROUPS;
    const UNITS: [f32; 2] = [E::UNITS[0] * WIDENED_UNIT, E::UNITS[1] * WIDENED_UNIT];

    #[inline(always)]
    unsafe fn group(address: Shared, record: &RecordForm, seat: Seat) -> E::Group {
        E::group(address, record, seat)
    }

    #[inline(always)]
    fn register(group: &E::Group, words: &Words, index: usize) -> u32 {
        E::register(group, words, index)
    }

    #[inline(always)]
    unsafe fn wgmma<const R: usize>(sums: &mut [f32; R], a: [u32; 4], b: u64, add: bool) {
        E::wgmma(sums, a, b, add);
    }

    #[inline(always)]
    unsafe fn mma(sums: &mut [f32; 4], a: [u32; 4], b: [u32; 2]) {
        let b = [widen_x(b[0]), widen_x(b[1])];
        unroll!(for parity in 2 => {
            let widened = |register: usize| widen_weights(a[register], parity);
            arch::mma_f16(sums, [widened(0), widened(1), widened(2), widened(3)], [b[0][parity], b[1][parity]]);
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Every code's value and its neighbours in f32, every tie and its neighbours, and what lies beyond the range.
    #[test]
    fn rounding_is_the_instruction_s() {
        let bits = (0..=u32::MAX).step_by(1 << 16).flat_map(|bits| [bits, bits + 1, bits + 0xffff]);
        for value in bits.map(f32::from_bits) {
            let [ours, theirs] = [Target::SM_80, Target::SM_89].map(|target| pack(target, value, -value));
            assert_eq!(ours, theirs, "{value:e}");
        }
    }

    #[test]
    fn widening_is_exact_and_keeps_nan() {
        for (code, place) in (0..256).flat_map(|code| (0..4).map(move |place| (code, place))) {
            let word = (0xa5f3_7e81_u32 & !(0xff << (8 * place))) | code << (8 * place);
            let value = |pair: u32| 256.0 * arch::low_f16(pair >> (16 * (place / 2)));
            let exact = arch::low_f16(arch::widen_low_e4m3x2(code));
            let x = value(widen_x(word)[place % 2]);
            if exact.is_nan() {
                assert!(x.is_nan());
            } else {
                let weight = value(widen_weights(word, place % 2));
                assert_eq!([x.to_bits(), weight.to_bits()], [exact.to_bits(); 2], "{code:#x}");
            }
        }
    }
}
