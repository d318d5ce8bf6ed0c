//! GGUF's Q4_K, Q5_K and Q6_K, with 16-bit x. A scale is an f16 times a small integer, which only f32 holds exactly.

mod record;

use core::marker::PhantomData;

use self::record::StepRecord;
use crate::arch;
use crate::catalog::formats::{Q4_K, Q5_K, Q6_K};
use crate::layout::{Format, KQuant};
use crate::method::Method;
use crate::params::{Number, RecordForm};
use crate::tile::expand::{half_products, Expand, Words};
use crate::tile::fragment::Seat;
use crate::tile::number::{Half, F16};
use crate::tile::shared::Shared;

const fn kind(bits: u32) -> KQuant {
    [KQuant::Q4, KQuant::Q5, KQuant::Q6][bits as usize - 4]
}

const fn format(bits: u32) -> Format {
    [Q4_K, Q5_K, Q6_K][bits as usize - 4]
}

/// Codes of `BITS` bits with no scale, for the decode product, which scales each sub-block's sums.
pub struct KCodes<T, const BITS: u32>(PhantomData<T>);

impl<T: Half, const BITS: u32> Expand for KCodes<T, BITS> {
    half_products!(format(BITS), Summed);
    type Group = StepRecord;

    #[inline(always)]
    unsafe fn group(address: Shared, _: &RecordForm, seat: Seat) -> StepRecord {
        StepRecord::load(Self::KIND, address, seat)
    }

    #[inline(always)]
    fn register(record: &StepRecord, words: &Words, index: usize) -> u32 {
        record.codes::<T>(Self::KIND, words, index)
    }

    #[inline(always)]
    fn sub_block(record: &StepRecord, index: usize) -> [[f32; 2]; 2] {
        [record.scales(Self::KIND, index), record.addends(Self::KIND, index)]
    }
}

impl<T, const BITS: u32> KCodes<T, BITS> {
    const KIND: KQuant = kind(BITS);
}

/// Forms each weight in f32, so that it is rounded to x's type only once.
pub struct KWeights<T, const BITS: u32>(PhantomData<T>);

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
        record.half(KCodes::<T, BITS>::KIND, half)
    }

    #[inline(always)]
    fn register(record: &StepRecord, words: &Words, index: usize) -> u32 {
        let [low, high] = F16::unpack(KCodes::<F16, BITS>::register(record, words, index));
        let sub_block = 4 * index / KCodes::<T, BITS>::KIND.sub_block() as usize;
        let [scales, addends] = KCodes::<T, BITS>::sub_block(record, sub_block);
        let (scale, addend) = (scales[index % 2], addends[index % 2]);
        T::pack(arch::fma(low, scale, addend), arch::fma(high, scale, addend))
    }
}
