//! Scales bf16 weights by an f16, without going through f32.
//!
//! The scale's first eight bits are one bf16, and its last three another. A code times the second is exact for int4, and for
//! int8 right to 2^-16 of the weight. One `fma` adds the code times the first, and rounds once.

use super::center::ZeroPoints;
use super::{format, in_units, load_floats};
use crate::arch::{high_twice, low_twice};
use crate::layout::Format;
use crate::method::Method;
use crate::params::{Number, RecordForm};
use crate::tile::expand::{half_products, Expand, Words};
use crate::tile::fragment::Seat;
use crate::tile::number::{Bf16, Half};
use crate::tile::shared::Shared;

/// Adding -0 keeps every product as it is.
const NEGATIVE_ZEROS: u32 = 0x8000_8000;

type T = Bf16;

pub struct Split<const BITS: u32>;

/// A group's zero points, and the two parts of both rows' scales.
#[derive(Clone, Copy)]
pub struct SplitGroup {
    zero_points: ZeroPoints,
    high: u32,
    low: u32,
}

impl<const BITS: u32> Expand for Split<BITS> {
    half_products!(format(BITS), Split);
    type Group = SplitGroup;

    #[inline(always)]
    unsafe fn group(address: Shared, record: &RecordForm, seat: Seat) -> SplitGroup {
        let [first, second] = in_units::<T, BITS>(load_floats(address, 2, seat));
        let high = T::pack(first, second);
        let rounded = T::unpack(high);
        let low = T::pack(first - rounded[0], second - rounded[1]);
        SplitGroup { zero_points: ZeroPoints::load::<T, BITS>(address, record, seat), high, low }
    }

    #[inline(always)]
    fn register(group: &SplitGroup, words: &Words, index: usize) -> u32 {
        let own = |pair: u32| if index % 2 == 0 { low_twice(pair) } else { high_twice(pair) };
        let codes = group.zero_points.center::<T, BITS>(words, index);
        T::fma(codes, own(group.high), T::fma(codes, own(group.low), NEGATIVE_ZEROS))
    }
}
