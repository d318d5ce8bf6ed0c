//! One thread's part of a record, and what its codes and scales are.

use crate::arch::{self, and_or, permute_bytes};
use crate::layout::KQuant;
use crate::tile::expand::Words;
use crate::tile::fragment::Seat;
use crate::tile::number::{Half, F16};
use crate::tile::shared::Shared;
use crate::tile::zeros;

/// A small integer in its mantissa reads as that much more than it is.
const F16_1024: u32 = 0x6400_6400;

/// Where a thread's rows have their three fields, from the start of some record.
#[derive(Clone, Copy)]
pub struct Fields([u32; 3]);

impl Fields {
    /// Those of the record that comes `skipped` bytes later, kept in registers so that a loop does not work them out again.
    #[inline(always)]
    pub fn pinned(kind: KQuant, skipped: u32, seat: Seat) -> Self {
        let field =
            |index| arch::pin(skipped + seat.warp * kind.strip_bytes() + kind.field(index, seat.lane / 4));
        Fields([field(0), field(1), field(2)])
    }
}

/// Each word but `extra`'s holds something of both of the thread's rows. Every method takes the type, as a constant.
#[derive(Clone, Copy)]
pub struct StepRecord {
    extra: [u32; 2],
    /// d and m.
    units: [u32; 2],
    multiples: [u32; 2],
    /// 1 where a type with minimums counts its sub-blocks from the second.
    first: u32,
}

impl StepRecord {
    #[cfg_attr(target_os = "cuda", inline(always))]
    pub unsafe fn load(kind: KQuant, record: Shared, seat: Seat) -> Self {
        let strip = record + seat.warp * kind.strip_bytes();
        let extra = match kind {
            KQuant::Q4 => zeros(),
            KQuant::Q5 => [(strip + 4 * seat.lane).load_u32(), 0],
            KQuant::Q6 => (strip + 8 * seat.lane).load_u32x2(),
        };
        Self::with_fields(
            kind,
            extra,
            #[inline(always)]
            |index| strip + kind.field(index, seat.lane / 4),
        )
    }

    /// All but the codes' extra bits.
    #[inline(always)]
    pub unsafe fn load_scales(kind: KQuant, record: Shared, fields: Fields) -> Self {
        Self::with_fields(
            kind,
            zeros(),
            #[inline(always)]
            |index| record + fields.0[index as usize],
        )
    }

    #[cfg_attr(target_os = "cuda", inline(always))]
    unsafe fn with_fields(kind: KQuant, extra: [u32; 2], field: impl Fn(u32) -> Shared) -> Self {
        let (wide, narrow) = (field(0).load_u32x2(), field(1).load_u32());
        if kind.has_minimums() {
            let low_bits = permute_bytes(field(2).load_u16(), 0, 0x4140);
            StepRecord { extra, units: wide, multiples: [narrow, low_bits], first: 0 }
        } else {
            StepRecord { extra, units: [narrow, 0], multiples: wide, first: 0 }
        }
    }

    /// The record of one half of the step, as if that were its first.
    #[inline(always)]
    pub fn half(self, kind: KQuant, half: u32) -> Self {
        let own = |[first, second]: [u32; 2]| [if half == 0 { first } else { second }, 0];
        // Left free, all that follows from d and m is kept for the other half, and spills.
        let d = arch::pin(self.units[0]);
        if kind.has_minimums() {
            let units = [d, arch::pin(self.units[1])];
            StepRecord { extra: [self.extra[0].rotate_right(4 * half), 0], units, first: half, ..self }
        } else {
            StepRecord { extra: own(self.extra), units: [d, 0], multiples: own(self.multiples), first: 0 }
        }
    }

    /// Register `index` of a step, as two whole numbers. Those of the second row are [shifted](second_shift).
    #[inline(always)]
    pub fn codes(&self, kind: KQuant, words: &Words, index: usize) -> u32 {
        let (word, row, byte) = (words[index / 4], index as u32 % 2, index as u32 / 2 % 2);
        if kind == KQuant::Q4 {
            return word >> (8 * byte) & 0x000f_000f << (4 * row);
        }
        let (bits, before) = (kind.extra_bits(), index as u32 / 4 * 2 * kind.extra_bits());
        let extra = self.extra[before as usize / 8].rotate_right(before % 8);
        let mask = (((1 << bits) - 1) * 0x0101_0101) << (4 - row * bits);
        permute_bytes(and_or(extra, mask, word & 0x0f0f_0f0f << (4 * row)), 0, 0x4240 + 0x0101 * byte)
    }

    /// Each row's `d s` for a sub-block, times a power of two. It is exact.
    #[inline(always)]
    pub fn scales(&self, kind: KQuant, sub_block: usize, powers: [f32; 2]) -> [f32; 2] {
        let [first, second] = F16::unpack(self.units[0]);
        let units = [first * powers[0], second * powers[1]];
        if kind.has_minimums() {
            let shifted = self.multiples[0] >> (6 * (self.first + sub_block as u32));
            times(and_or(shifted, 0x003f_003f, F16_1024), 1024.0, units)
        } else {
            let selector = 0x5250 + 0x0101 * (sub_block as u32 % 2);
            times(permute_bytes(self.multiples[sub_block / 2], F16_1024, selector), 1024.0 + 128.0, units)
        }
    }

    /// Each row's `-m t` for a sub-block. It is exact.
    #[inline(always)]
    pub fn addends(&self, kind: KQuant, sub_block: usize) -> [f32; 2] {
        if !kind.has_minimums() {
            return zeros();
        }
        let at = self.first + sub_block as u32;
        let low = and_or(self.multiples[1] >> (4 * at), 0x000f_000f, F16_1024);
        let [first, second] = F16::unpack(self.units[1]);
        times(and_or(self.multiples[0] >> (8 + 2 * at), 0x0030_0030, low), 1024.0, [-first, -second])
    }
}

/// Two multiples, which are f16 that are `bias` too large, times their rows' units.
#[inline(always)]
fn times(biased: u32, bias: f32, units: [f32; 2]) -> [f32; 2] {
    let [first, second] = F16::unpack(biased);
    [arch::fma(first, units[0], -bias * units[0]), arch::fma(second, units[1], -bias * units[1])]
}

/// The bits by which the codes of a thread's second row lie higher than those of its first.
#[inline(always)]
pub const fn second_shift(kind: KQuant) -> u32 {
    4 - kind.extra_bits()
}
