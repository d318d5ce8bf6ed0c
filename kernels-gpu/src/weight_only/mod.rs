//! int4 and int8 weights with 16-bit x. These are the ways to apply a group's scale.
//!
//! | Way | Takes | Cost |
//! |---|---|---|
//! | [`Summed`] | Groups of 128 or whole rows, no addends, narrow tiles | Least: it scales each group's sum |
//! | [`SummedShort`] | The same for groups of 32 or 64, up to 16 tokens | As much again for each group more |
//! | [`Native`] | Scales and addends that are exact in x's type | One more instruction for two weights |
//! | [`Split`] | f16 scales with bf16 x, no addends | Two more |
//! | [`Precise`] | Anything | Goes through f32, at about twice the instructions |

mod center;
mod short;
mod split;

use core::marker::PhantomData;

use self::center::{units, ZeroPoints};
pub use self::short::SummedShort;
pub use self::split::Split;
use crate::arch;
use crate::catalog::formats::{INT4, INT8};
use crate::layout::Format;
use crate::method::Method;
use crate::params::{Number, RecordForm};
use crate::tile::expand::{self, half_products, Expand, Words};
use crate::tile::fragment::{each_cell, Seat};
use crate::tile::inner_loop::{Burst, InnerLoop};
use crate::tile::number::{Half, F16};
use crate::tile::shared::Shared;
use crate::tile::{accumulate, zeros};

const fn format(bits: u32) -> Format {
    match bits {
        4 => INT4,
        8 => INT8,
        _ => panic!("integer codes have 4 or 8 bits"),
    }
}

/// The thread's two values in the array of scales or addends.
#[inline(always)]
pub unsafe fn load_floats(array: Shared, float_bytes: u32, seat: Seat) -> [f32; 2] {
    if float_bytes == 2 {
        F16::unpack((array + 4 * seat.row_pair()).load_u32())
    } else {
        let [first, second] = (array + 8 * seat.row_pair()).load_u32x2();
        [f32::from_bits(first), f32::from_bits(second)]
    }
}

/// Two rows' scales, for codes as [`ZeroPoints::center`] leaves them.
#[inline(always)]
fn in_units<T: Half, const BITS: u32>([first, second]: [f32; 2]) -> [f32; 2] {
    [first * units::<T, BITS>()[0], second * units::<T, BITS>()[1]]
}

/// Codes less their zero point, with no scale.
pub struct Centered<T, const BITS: u32>(PhantomData<T>);

impl<T: Half, const BITS: u32> Expand for Centered<T, BITS> {
    half_products!(format(BITS), Summed);
    type Group = ZeroPoints;
    const SHORT_GROUPS: bool = false;
    const TAKES_ZERO_POINTS: bool = true;
    const UNITS: [f32; 2] = units::<T, BITS>();

    #[inline(always)]
    unsafe fn group(address: Shared, record: &RecordForm, seat: Seat) -> ZeroPoints {
        ZeroPoints::load::<T, BITS>(address, record, seat)
    }

    #[inline(always)]
    fn register(group: &ZeroPoints, words: &Words, index: usize) -> u32 {
        group.center::<T, BITS>(words, index)
    }
}

/// Multiplies a group of 128 as `C` leaves it, unscaled, then scales its `P` sums in f32.
pub struct Summed<C, const P: usize> {
    partial: [f32; P],
    codes: PhantomData<C>,
}

impl<C: Expand<Sum = f32>, const P: usize> InnerLoop for Summed<C, P> {
    type Sum = f32;
    const FORMAT: Format = C::FORMAT;
    const METHOD: Method = C::METHOD;
    const X: Number = C::X;

    #[inline(always)]
    fn new(_: Seat) -> Self {
        Summed { partial: zeros(), codes: PhantomData }
    }

    #[inline(always)]
    unsafe fn multiply<const R: usize>(&mut self, sums: &mut [f32; R], burst: Burst, record: &RecordForm) {
        let load_scales = || load_floats(burst.record, record.float_bytes, burst.seat);
        // The widest tile has no registers to hold them meanwhile.
        let early_scales = if P < 16 { Some(load_scales()) } else { None };
        // With no zero points, what centres the codes is a constant.
        if C::TAKES_ZERO_POINTS && P == 8 && record.zero_points == 0 {
            expand::multiply::<C, P>(
                &mut self.partial,
                burst,
                &RecordForm { zero_points: 0, ..*record },
                false,
            );
        } else {
            expand::multiply::<C, P>(&mut self.partial, burst, record, false);
        }
        let scales = early_scales.unwrap_or_else(load_scales);
        each_cell!(for cell in P => { accumulate(&mut sums[cell.index()], self.partial[cell.index()], scales[cell.row]) });
    }

    #[inline(always)]
    fn settle(sum: f32, row: usize) -> f32 {
        sum * C::UNITS[row]
    }
}

/// A group's zero points, and each row's scale and addend.
#[derive(Clone, Copy)]
pub struct Group<V> {
    zero_points: ZeroPoints,
    scales: [V; 2],
    addends: [V; 2],
}

/// Scales pairs of weights in x's type.
pub struct Native<T, const BITS: u32>(PhantomData<T>);

impl<T: Half, const BITS: u32> Expand for Native<T, BITS> {
    half_products!(format(BITS), Native);
    type Group = Group<u32>;

    #[cfg_attr(target_os = "cuda", inline(always))]
    unsafe fn group(address: Shared, record: &RecordForm, seat: Seat) -> Group<u32> {
        let doubled = |array: Shared, are_scales: bool| {
            let mut pair = (array + 4 * seat.row_pair()).load_u32();
            if T::IS_BF16 {
                let floats = F16::unpack(pair);
                let [first, second] = if are_scales { in_units::<T, BITS>(floats) } else { floats };
                pair = T::pack(first, second);
            }
            [arch::permute_bytes(pair, 0, 0x1010), arch::permute_bytes(pair, 0, 0x3232)]
        };
        Group {
            zero_points: ZeroPoints::load::<T, BITS>(address, record, seat),
            scales: doubled(address, true),
            addends: if record.addends != 0 { doubled(address + record.addends, false) } else { zeros() },
        }
    }

    #[inline(always)]
    fn register(group: &Group<u32>, words: &Words, index: usize) -> u32 {
        T::fma(
            group.zero_points.center::<T, BITS>(words, index),
            group.scales[index % 2],
            group.addends[index % 2],
        )
    }
}

/// Scales each weight in f32, so that it is rounded to x's type only once.
pub struct Precise<T, const BITS: u32>(PhantomData<T>);

impl<T: Half, const BITS: u32> Expand for Precise<T, BITS> {
    half_products!(format(BITS), Precise);
    type Group = Group<f32>;

    #[inline(always)]
    unsafe fn group(address: Shared, record: &RecordForm, seat: Seat) -> Group<f32> {
        let addends = address + record.addends;
        Group {
            zero_points: ZeroPoints::load::<F16, BITS>(address, record, seat),
            scales: load_floats(address, record.float_bytes, seat),
            addends: if record.addends != 0 {
                load_floats(addends, record.float_bytes, seat)
            } else {
                zeros()
            },
        }
    }

    #[inline(always)]
    fn register(group: &Group<f32>, words: &Words, index: usize) -> u32 {
        let [low, high] = F16::unpack(group.zero_points.center::<F16, BITS>(words, index));
        let scale = group.scales[index % 2];
        let addend = group.addends[index % 2];
        T::pack(arch::fma(low, scale, addend), arch::fma(high, scale, addend))
    }
}
