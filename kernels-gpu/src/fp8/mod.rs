//! e4m3 weights and x, which the tensor cores read straight from shared memory.
//!
//! Their accumulator keeps fewer bits than f32. Fast products leave the whole sum in it; [`Promoted`] and
//! [`BlockScaled`] move it to f32 after each step.

pub mod convert;
pub mod stored;

use core::marker::PhantomData;

use crate::arch;
use crate::catalog::formats::FP8;
use crate::layout::Format;
use crate::method::Method;
use crate::params::{Number, RecordForm};
use crate::tile::direct::{self, Operand};
use crate::tile::fragment::{each_cell, Cell, Seat};
use crate::tile::inner_loop::{Burst, InnerLoop};
use crate::tile::{accumulate, unroll, zeros};

/// The instructions for one step of dense or sparse weights.
pub trait Step {
    const FORMAT: Format;

    /// Starts to multiply by `2 R` tokens from `first_token`. The caller waits for the result.
    unsafe fn start<const R: usize>(sums: &mut [f32; R], burst: Burst, first_token: u32, add: bool);

    /// Multiplies by the tokens of one part of a tile, which has `P` of its `R` sums, and waits for the result.
    #[inline(always)]
    unsafe fn multiply<const R: usize, const P: usize>(
        sums: &mut [f32; P],
        burst: Burst,
        part: usize,
        add: bool,
    ) {
        Self::start(sums, burst, (2 * P * part) as u32, add);
        if part + 1 == R / P {
            burst.wait_ahead();
        }
        arch::wgmma_wait_f32(sums);
    }
}

pub struct Dense;

impl Step for Dense {
    const FORMAT: Format = FP8;

    #[inline(always)]
    unsafe fn start<const R: usize>(sums: &mut [f32; R], burst: Burst, first_token: u32, add: bool) {
        direct::start::<Self, R>(sums, burst, first_token, add);
    }
}

impl Operand for Dense {
    type Sum = f32;
    const FORMAT: Format = FP8;
    const METHOD: Method = Method::Fast;
    const X: Number = Number::E4m3;

    #[inline(always)]
    unsafe fn wgmma<const R: usize>(sums: &mut [f32; R], a: u64, b: u64, add: bool) {
        arch::wgmma_e4m3(sums, a, b, add);
    }
}

/// Takes a tile `P` sums at a time, since the registers cannot hold a wide tile twice.
pub struct Promoted<S, const P: usize> {
    partial: [f32; P],
    step: PhantomData<S>,
}

impl<S: Step, const P: usize> InnerLoop for Promoted<S, P> {
    type Sum = f32;
    const FORMAT: Format = S::FORMAT;
    const METHOD: Method = Method::Promoted;
    const X: Number = Number::E4m3;
    const WAITS_AHEAD: bool = true;

    #[inline(always)]
    fn new(_: Seat) -> Self {
        Promoted { partial: zeros(), step: PhantomData }
    }

    #[inline(always)]
    unsafe fn multiply<const R: usize>(&mut self, sums: &mut [f32; R], burst: Burst, _: &RecordForm) {
        unroll!(for part in R / P => {
            S::multiply::<R, P>(&mut self.partial, burst, part, false);
            each_cell!(for cell in P => { sums[P * part + cell.index()] += self.partial[cell.index()] });
        });
    }
}

/// [`Promoted`], with a scale for each row and each token in each step.
pub struct BlockScaled<const P: usize> {
    partial: [f32; P],
}

impl<const P: usize> InnerLoop for BlockScaled<P> {
    type Sum = f32;
    const FORMAT: Format = FP8;
    const METHOD: Method = Method::BlockScaled;
    const X: Number = Number::E4m3;
    const WAITS_AHEAD: bool = true;

    #[inline(always)]
    fn new(_: Seat) -> Self {
        BlockScaled { partial: zeros() }
    }

    #[cfg_attr(target_os = "cuda", inline(always))]
    unsafe fn multiply<const R: usize>(&mut self, sums: &mut [f32; R], burst: Burst, _: &RecordForm) {
        let rows = (burst.record + 8 * burst.seat.row_pair()).load_u32x2();
        // A thread's scales for 16 tokens are neighbours, unless the tile has only 8.
        let count = P.min(8);
        let token_scales = |first: usize| {
            let address = burst.token_scales + 8 * first as u32 + count as u32 * burst.seat.token();
            if P == 4 {
                let [first, second] = address.load_u32x2();
                [first, second, 0, 0]
            } else {
                address.load_u32x4()
            }
        };
        unroll!(for part in R / P => {
            Dense::start(&mut self.partial, burst, (2 * P * part) as u32, false);
            // The scales come while the products run.
            // SAFETY: zero bits are a value of an array of `u32`.
            let mut early: [[u32; 4]; 6] = core::mem::zeroed();
            unroll!(for set in P / 8 => { early[set] = token_scales(P * part + count * set) });
            if part + 1 == R / P {
                burst.wait_ahead();
            }
            arch::wgmma_wait_f32(&mut self.partial);
            unroll!(for set in P / 8 => {
                let first = P * part + count * set;
                let tokens = early[set];
                unroll!(for i in 8 => {
                    if i < count {
                        let cell = Cell::of(i);
                        let scale = f32::from_bits(rows[cell.row]) * f32::from_bits(tokens[2 * cell.eight + cell.token]);
                        accumulate(&mut sums[first + i], self.partial[count * set + i], scale);
                    }
                });
            });
        });
    }
}
