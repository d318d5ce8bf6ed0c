//! The inner loop for e4m3 weights and a wide tile of x. Both widen exactly to f16, so that sums are f32 throughout.
//!
//! The four lanes of a row take 32 neighbouring columns of a step each. Any order of K will do if both operands share it.

use core::marker::PhantomData;

use super::items::Item;
use super::span::{OwnSpan, Share, Span, SpanProduct, Sums};
use crate::arch;
use crate::catalog::formats::{FP8, SPARSE_FP8};
use crate::fp8::convert;
use crate::layout::{sparse_metadata_bit, swizzle, Format, STEP_X_BYTES};
use crate::method::Method;
use crate::params::{ExpertParams, Number};
use crate::target::Card;
use crate::tile::fragment::each_cell;
use crate::tile::shared::Shared;
use crate::tile::{accumulate, rolled, unroll, zeros};
use crate::weight_only::load_floats;

const LANE_COLUMNS: u32 = STEP_X_BYTES / 4;
/// The columns of one load.
const PIECE: u32 = 16;

/// How a step keeps its weights.
pub trait ByteRows {
    const FORMAT: Format;

    /// [`PIECE`] weights from `column`, a byte each, of row `8 * eight + row`. The swizzle repeats every eight rows, so
    /// all of a thread's rows share one address register.
    unsafe fn piece(step: Shared, eight: u32, row: u32, column: u32) -> [u32; 4];
}

pub struct DenseBytes;

impl ByteRows for DenseBytes {
    const FORMAT: Format = FP8;

    #[inline(always)]
    unsafe fn piece(step: Shared, eight: u32, row: u32, column: u32) -> [u32; 4] {
        (step + swizzle(row * STEP_X_BYTES + column, STEP_X_BYTES) + 8 * eight * STEP_X_BYTES).load_u32x4()
    }
}

/// Puts the zeros back, since no 16-bit sparse instruction takes this metadata.
pub struct SparseBytes;

impl ByteRows for SparseBytes {
    const FORMAT: Format = SPARSE_FP8;

    #[inline(always)]
    unsafe fn piece(step: Shared, eight: u32, row: u32, column: u32) -> [u32; 4] {
        let row_bytes = STEP_X_BYTES / 2;
        let kept =
            (step + swizzle(row * row_bytes + column / 2, row_bytes) + 8 * eight * row_bytes).load_u32x2();
        let places = (step + sparse_metadata_bit(8 * eight + row, column) / 8).load_u16();
        let mut words: [u32; 4] = zeros();
        unroll!(for i in 4 => {
            let placed = |value: usize| (kept[value / 4] >> (value % 4 * 8) & 0xff) << (8 * (places >> (2 * value) & 3));
            words[i] = placed(2 * i) | placed(2 * i + 1);
        });
        words
    }
}

/// Scales each step's sums by its rows' and its tokens' scales, of whatever kind those are.
pub struct Widening<C, W>(PhantomData<(C, W)>);

impl<C: Card, W: ByteRows> SpanProduct for Widening<C, W> {
    const FORMAT: Format = W::FORMAT;
    const METHOD: Method = Method::BlockScaled;
    const X: Number = Number::E4m3;
    const UNITS: [f32; 2] = [if C::TARGET.e4m3 { 1.0 } else { convert::WIDENED_UNIT }; 2];

    #[inline(always)]
    unsafe fn add_round<const EIGHTS: usize>(
        params: &ExpertParams,
        work: (Share, Item),
        round: u32,
        stage: Shared,
        sums: &mut Sums,
    ) {
        Self::add_own_span::<EIGHTS>(params, work, round, stage, sums);
    }
}

impl<C: Card, W: ByteRows> OwnSpan for Widening<C, W> {
    const IS_CRAMPED: bool = !C::TARGET.e4m3;

    #[cfg_attr(target_os = "cuda", inline(always))]
    unsafe fn side_by_side<const EIGHTS: usize, const S: usize>(
        sums: &mut Sums,
        span: &Span,
        stage: Shared,
        first_strip: usize,
    ) {
        let seat = |strip: usize| span.seat(first_strip + strip);
        // SAFETY: zero bits are a value of an array of numbers.
        let mut parts: [[[f32; 4]; EIGHTS]; S] = core::mem::zeroed();
        // Unrolled, ptxas loads both at once, and spills.
        rolled(
            2,
            #[inline(always)]
            |piece| Self::add_piece(&mut parts, span, stage, first_strip, piece),
        );
        let mut x_scales: [[f32; 2]; 4] = [zeros(), zeros(), zeros(), zeros()];
        unroll!(for eight in EIGHTS => { x_scales[eight] = span.x_scales(stage, eight as u32) });
        unroll!(for strip in S => {
            let scales = if span.record().bytes != 0 { load_floats(stage + span.records, 4, seat(strip)) } else { [1.0, 1.0] };
            unroll!(for eight in EIGHTS => {
                each_cell!(for cell in 4 => {
                    let sum = &mut sums[eight][4 * (first_strip + strip) + cell.index()];
                    accumulate(sum, parts[strip][eight][cell.index()], scales[cell.row] * x_scales[eight][cell.token]);
                });
            });
        });
    }
}

impl<C: Card, W: ByteRows> Widening<C, W> {
    #[inline(always)]
    fn widened(word: u32, is_x: bool) -> [u32; 2] {
        match (C::TARGET.e4m3, is_x) {
            (true, _) => [arch::widen_low_e4m3x2(word), arch::widen_high_e4m3x2(word)],
            (false, true) => convert::widen_x(word),
            (false, false) => [convert::widen_weights(word, 0), convert::widen_weights(word, 1)],
        }
    }

    #[cfg_attr(target_os = "cuda", inline(always))]
    unsafe fn add_piece<const EIGHTS: usize, const S: usize>(
        parts: &mut [[[f32; 4]; EIGHTS]; S],
        span: &Span,
        stage: Shared,
        first_strip: usize,
        piece: u32,
    ) {
        let column = span.lane % 4 * LANE_COLUMNS + piece * PIECE;
        // SAFETY: zero bits are a value of an array of numbers.
        let (mut a, mut b): ([[[u32; 4]; 2]; S], [[u32; 4]; EIGHTS]) = core::mem::zeroed();
        unroll!(for eight in EIGHTS => {
            b[eight] = (stage + span.x(8 * eight as u32 + span.lane / 4) + column).load_u32x4();
        });
        unroll!(for strip in S => {
            unroll!(for half in 2 => {
                let eight = (2 * (first_strip + strip) + half) as u32;
                a[strip][half] = W::piece(stage + span.codes, eight, span.lane / 4, column);
            });
        });
        unroll!(for word in 4 => {
            unroll!(for strip in S => {
                let (upper, lower) = (Self::widened(a[strip][0][word], false), Self::widened(a[strip][1][word], false));
                let fragment = [upper[0], lower[0], upper[1], lower[1]];
                unroll!(for eight in EIGHTS => { arch::mma_f16(&mut parts[strip][eight], fragment, Self::widened(b[eight][word], true)) });
            });
        });
    }
}
