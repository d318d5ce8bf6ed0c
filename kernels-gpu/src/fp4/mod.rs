//! MXFP4 and NVFP4 weights with 16-bit x. A code times its block's scale is exact in x's type, so nothing is left to do to
//! the sums.
//!
//! The largest scale of a row is just under the top of x's type, which undoes how small a code reads: a code of 1 there
//! gives from 2 to 4.

use core::marker::PhantomData;

use crate::arch::{high_twice, low_twice, permute_bytes};
use crate::catalog::formats::{MXFP4, NVFP4};
use crate::layout::{e2m1_pair, Format};
use crate::method::Method;
use crate::params::{Number, RecordForm};
use crate::tile::expand::{half_products, Expand, Words};
use crate::tile::fragment::Seat;
use crate::tile::number::{Bf16, Half, F16};
use crate::tile::shared::Shared;

/// Adding -0 keeps every product as it is.
const NEGATIVE_ZEROS: u32 = 0x8000_8000;
/// From bf16's largest power of two to f16's, which is 2^-112.
const TO_F16: f32 = 1.0 / (1u128 << 112) as f32;

/// Codes in blocks of `BLOCK` columns: 32 for MXFP4, or 16 for NVFP4.
pub struct Fp4<T, const BLOCK: u32>(PhantomData<T>);

impl<T: Half, const BLOCK: u32> Fp4<T, BLOCK> {
    /// The scales of the thread's two rows, from their bytes.
    #[inline(always)]
    fn scales(bytes: u32) -> u32 {
        match (BLOCK, T::IS_BF16) {
            (32, true) => bytes << 7,
            (32, false) => {
                let [first, second] = Bf16::unpack(bytes << 7);
                F16::pack(first * TO_F16, second * TO_F16)
            }
            (_, true) => bytes * 16 + 0x7000_7000,
            (_, false) => bytes << 7,
        }
    }
}

impl<T: Half, const BLOCK: u32> Expand for Fp4<T, BLOCK> {
    half_products!(if BLOCK == 32 { MXFP4 } else { NVFP4 }, Native);
    /// Both blocks' bytes, for one row and then the other.
    type Group = u32;

    #[inline(always)]
    unsafe fn group(address: Shared, _: &RecordForm, seat: Seat) -> u32 {
        (address + 4 * seat.row_pair()).load_u32()
    }

    #[inline(always)]
    fn group_shift(_: &RecordForm) -> u32 {
        (2 * BLOCK).trailing_zeros()
    }

    #[inline(always)]
    fn from_half(bytes: u32, half: u32) -> u32 {
        if BLOCK == 32 {
            bytes >> (8 * half)
        } else {
            bytes
        }
    }

    #[inline(always)]
    fn register(bytes: &u32, words: &Words, index: usize) -> u32 {
        let block = 4 * index as u32 / BLOCK % 2;
        let scales = Self::scales(permute_bytes(*bytes, 0, 0x4240 + 0x0101 * block));
        let pair = e2m1_pair(words[index / 4], index as u32 % 4);
        // f16's exponent starts three bits higher.
        let pair = if T::IS_BF16 { pair } else { pair.wrapping_mul(9) & 0x8e00_8e00 };
        T::fma(pair, if index % 2 == 0 { low_twice(scales) } else { high_twice(scales) }, NEGATIVE_ZEROS)
    }
}
