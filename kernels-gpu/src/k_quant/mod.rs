//! GGUF's Q4_K, Q5_K and Q6_K, with 16-bit x. A scale is an f16 times a small integer, which only f32 holds exactly.
//!
//! A code alone in 16 bits reads as a subnormal, so it needs no conversion, only a power of two.

mod quads;
mod record;
pub mod slabs;
mod summed;

use core::marker::PhantomData;

pub use self::quads::InQuads;
use self::record::{second_shift, StepRecord};
pub use self::summed::Q6Summed;
use crate::arch;
use crate::catalog::formats::{Q4_K, Q5_K, Q6_K};
use crate::layout::{Format, KQuant};
use crate::method::Method;
use crate::params::{Number, RecordForm};
use crate::tile::expand::{half_products, Expand, Words};
use crate::tile::fragment::Seat;
use crate::tile::number::{Half, F16};
use crate::tile::shared::Shared;

/// How many of f16's least subnormal make 1.
const F16_SUBNORMALS: f32 = (1 << 24) as f32;

const fn kind(bits: u32) -> KQuant {
    [KQuant::Q4, KQuant::Q5, KQuant::Q6][bits as usize - 4]
}

const fn format(bits: u32) -> Format {
    [Q4_K, Q5_K, Q6_K][bits as usize - 4]
}

/// Codes of `BITS` bits with no scale but a power of two, for the products that scale each sub-block's sums.
pub struct KCodes<T, const BITS: u32>(PhantomData<T>);

impl<T: Half, const BITS: u32> Expand for KCodes<T, BITS> {
    half_products!(format(BITS), Summed);
    type Group = StepRecord;

    #[inline(always)]
    unsafe fn group(address: Shared, _: &RecordForm, seat: Seat) -> StepRecord {
        StepRecord::load(Self::KIND, address, seat)
    }

    #[inline(always)]
    fn from_half(record: StepRecord, half: u32) -> StepRecord {
        record.half(Self::KIND, half)
    }

    #[inline(always)]
    fn register(record: &StepRecord, words: &Words, index: usize) -> u32 {
        // The type's largest power of two, and the middle code of Q6_K once that has multiplied it.
        let (top, fraction_bits, middle) =
            if T::IS_BF16 { (0x7f00, 7, 0x3f00) } else { (0x7800, 10, 0x2c00) };
        let power = top - ((index as u32 % 2 * second_shift(Self::KIND)) << fraction_bits);
        let zero = 0x8000 | if Self::KIND.has_minimums() { 0 } else { middle };
        T::fma(record.codes(Self::KIND, words, index), power * 0x1_0001, zero * 0x1_0001)
    }

    #[inline(always)]
    fn sub_block(record: &StepRecord, index: usize) -> [[f32; 2]; 2] {
        let unit = if T::IS_BF16 { 64.0 } else { 512.0 };
        [record.scales(Self::KIND, index, [unit, unit]), record.addends(Self::KIND, index)]
    }
}

impl<T, const BITS: u32> KCodes<T, BITS> {
    const KIND: KQuant = kind(BITS);
}

/// Forms each weight in f32, so that it is rounded to x's type only once.
pub struct KWeights<T, const BITS: u32>(PhantomData<T>);

impl<T: Half, const BITS: u32> KWeights<T, BITS> {
    /// What makes whole numbers of each row's codes, once they are read as f16.
    const POWERS: [f32; 2] = [F16_SUBNORMALS, F16_SUBNORMALS / (1 << second_shift(kind(BITS))) as f32];

    /// Two weights, from their codes and a scale that includes their row's power.
    #[inline(always)]
    fn form([low, high]: [f32; 2], scale: f32, addend: f32) -> u32 {
        T::pack(arch::fma(low, scale, addend), arch::fma(high, scale, addend))
    }
}

impl<T: Half, const BITS: u32> Expand for KWeights<T, BITS> {
    half_products!(format(BITS), Precise);
    type Group = StepRecord;

    #[inline(always)]
    unsafe fn group(address: Shared, record: &RecordForm, seat: Seat) -> StepRecord {
        KCodes::<T, BITS>::group(address, record, seat)
    }

    #[inline(always)]
    fn group_shift(_: &RecordForm) -> u32 {
        KQuant::RECORD_COLUMNS.trailing_zeros()
    }

    #[inline(always)]
    fn from_half(record: StepRecord, half: u32) -> StepRecord {
        KCodes::<T, BITS>::from_half(record, half)
    }

    #[inline(always)]
    fn register(record: &StepRecord, words: &Words, index: usize) -> u32 {
        let (kind, row) = (KCodes::<T, BITS>::KIND, index % 2);
        let codes = F16::unpack(record.codes(kind, words, index));
        let sub_block = 4 * index / kind.sub_block() as usize;
        let scale = record.scales(kind, sub_block, Self::POWERS)[row];
        let addend = if kind.has_minimums() {
            record.addends(kind, sub_block)[row]
        } else {
            scale * (-32.0 / Self::POWERS[row])
        };
        Self::form(codes, scale, addend)
    }
}
