//! e4m3 weights as A fragments of `mma`. They are stored as rows, so it is in loading them that they are put in order.

use crate::a8::W4A8;
use crate::arch;
use crate::catalog::formats::{FP8, SPARSE_FP8};
use crate::layout::{sparse_metadata_bit, swizzle, Format, STEP_X_BYTES};
use crate::method::Method;
use crate::params::{Number, RecordForm};
use crate::tile::expand::{Expand, Words, FRAGMENTS};
use crate::tile::fragment::Seat;
use crate::tile::shared::{Shared, XTile};
use crate::tile::{unroll, zeros};

/// Dense or sparse weights, with scales for each block or without.
pub struct Stored<const SPARSE: bool, const BLOCKS: bool>;

impl<const SPARSE: bool, const BLOCKS: bool> Expand for Stored<SPARSE, BLOCKS> {
    type Sum = f32;
    type Group = ();
    const FORMAT: Format = if SPARSE { SPARSE_FP8 } else { FP8 };
    const METHOD: Method = if BLOCKS { Method::BlockScaled } else { Method::Promoted };
    const X: Number = Number::E4m3;
    const SHORT_GROUPS: bool = false;
    const SCALES_SUMS: bool = BLOCKS;

    #[inline(always)]
    unsafe fn group(_: Shared, _: &RecordForm, _: Seat) {}

    #[inline(always)]
    fn register(_: &(), words: &Words, index: usize) -> u32 {
        words[index]
    }

    #[inline(always)]
    unsafe fn wgmma<const R: usize>(sums: &mut [f32; R], a: [u32; 4], b: u64, add: bool) {
        W4A8::wgmma(sums, a, b, add);
    }

    #[inline(always)]
    unsafe fn mma(sums: &mut [f32; 4], a: [u32; 4], b: [u32; 2]) {
        arch::mma_e4m3(sums, a, b);
    }
}

/// A strip's fragments, from a row tile's step of dense weights.
#[inline(always)]
pub unsafe fn dense_words(step: Shared, seat: Seat) -> Words {
    let mut words: Words = zeros();
    unroll!(for index in FRAGMENTS => {
        let row = XTile::new(step).byte(seat.lane % 16, 32 * index as u32 + seat.lane / 16 * 16);
        let fragment = (row + 16 * seat.warp * STEP_X_BYTES).load_matrices();
        unroll!(for i in 4 => { words[4 * index + i] = fragment[i] });
    });
    words
}

/// The same from sparse ones, with the zeros put back. The sums are then those of `mma.sp`.
#[inline(always)]
pub unsafe fn sparse_words(step: Shared, seat: Seat) -> Words {
    let row_bytes = STEP_X_BYTES / 2;
    let mut words: Words = zeros();
    unroll!(for index in FRAGMENTS => {
        unroll!(for half in 2 => {
            let (row, first) = (seat.row() + 8 * half as u32, 32 * index as u32);
            let nibbles = (step + sparse_metadata_bit(row, first) / 8).load_u32() >> (seat.lane % 4 * 4);
            unroll!(for sixteen in 2 => {
                let column = first + 16 * sixteen as u32 + seat.lane % 4 * 4;
                let kept = (step + swizzle(row * row_bytes + column / 2, row_bytes)).load_u16();
                let places = nibbles >> (16 * sixteen);
                words[4 * index + 2 * sixteen + half] = (kept & 0xff) << (8 * (places & 3)) | kept >> 8 << (2 * (places & 12));
            });
        });
    });
    words
}
