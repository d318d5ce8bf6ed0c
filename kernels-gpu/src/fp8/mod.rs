//! e4m3 weights and x, which the tensor cores read straight from shared memory.
//!
//! Their accumulator keeps fewer bits than f32. [`Fast`] leaves the whole sum in it; [`Promoted`] and
//! [`BlockScaled`] move it to f32 after each step.

mod swapped;

use core::marker::PhantomData;

pub use self::swapped::Swapped;
use crate::arch;
use crate::layout::{Codes, STEP_X_BYTES};
use crate::params::RecordForm;
use crate::tile::format::{Burst, Descriptor, Format};
use crate::tile::{accumulate, unroll, zeros};

/// The instructions for one step of dense or sparse weights.
pub trait Step {
    const CODES: Codes;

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
    const CODES: Codes = Codes::Fp8;

    #[inline(always)]
    unsafe fn start<const R: usize>(sums: &mut [f32; R], burst: Burst, first_token: u32, add: bool) {
        let (weights, x) =
            (Descriptor::new(burst.codes, STEP_X_BYTES), Descriptor::new(burst.x, STEP_X_BYTES));
        arch::wgmma_fence();
        unroll!(for i in 4 => {
            let column = 32 * i as u32;
            arch::wgmma_e4m3(sums, weights.at(column), x.at(first_token * STEP_X_BYTES + column), add || i != 0);
        });
        arch::wgmma_commit();
    }
}

pub struct Fast<S>(PhantomData<S>);

impl<S: Step> Format for Fast<S> {
    type Sum = f32;
    const CODES: Codes = S::CODES;
    const HAS_RECORDS: bool = false;
    const WAITS_AHEAD: bool = true;
    const HAS_SPARE_REGISTERS: bool = true;

    #[inline(always)]
    fn new() -> Self {
        Fast(PhantomData)
    }

    #[inline(always)]
    unsafe fn multiply<const R: usize>(&mut self, sums: &mut [f32; R], burst: Burst, _: &RecordForm) {
        S::multiply::<R, R>(sums, burst, 0, true);
    }
}

/// Takes a tile `P` sums at a time, since the registers cannot hold a wide tile twice.
pub struct Promoted<S, const P: usize> {
    partial: [f32; P],
    step: PhantomData<S>,
}

impl<S: Step, const P: usize> Format for Promoted<S, P> {
    type Sum = f32;
    const CODES: Codes = S::CODES;
    const HAS_RECORDS: bool = false;
    const WAITS_AHEAD: bool = true;

    #[inline(always)]
    fn new() -> Self {
        Promoted { partial: zeros(), step: PhantomData }
    }

    #[inline(always)]
    unsafe fn multiply<const R: usize>(&mut self, sums: &mut [f32; R], burst: Burst, _: &RecordForm) {
        unroll!(for part in R / P => {
            S::multiply::<R, P>(&mut self.partial, burst, part, false);
            unroll!(for quad in P / 4 => {
                unroll!(for i in 4 => { sums[P * part + 4 * quad + i] += self.partial[4 * quad + i] });
            });
        });
    }
}

/// [`Promoted`], with a scale for each row and each token in each step.
pub struct BlockScaled<const P: usize> {
    partial: [f32; P],
}

impl<const P: usize> Format for BlockScaled<P> {
    type Sum = f32;
    const CODES: Codes = Codes::Fp8;
    const HAS_RECORDS: bool = true;
    const HAS_BLOCK_SCALES: bool = true;
    const WAITS_AHEAD: bool = true;

    #[inline(always)]
    fn new() -> Self {
        BlockScaled { partial: zeros() }
    }

    #[inline(always)]
    unsafe fn multiply<const R: usize>(&mut self, sums: &mut [f32; R], burst: Burst, _: &RecordForm) {
        let rows = arch::load_shared_u32x2(burst.record + 8 * burst.seat.row_pair());
        unroll!(for part in R / P => {
            Dense::multiply::<R, P>(&mut self.partial, burst, part, false);
            // A thread's scales for 16 tokens are neighbours, unless the tile has only 8.
            let count = P.min(8);
            unroll!(for set in P / 8 => {
                let first = P * part + count * set;
                let address = burst.token_scales + 8 * first as u32 + count as u32 * burst.seat.token();
                let tokens = if P == 4 {
                    let [first, second] = arch::load_shared_u32x2(address);
                    [first, second, 0, 0]
                } else {
                    arch::load_shared_u32x4(address)
                };
                unroll!(for i in 8 => {
                    if i < count {
                        let scale = f32::from_bits(rows[i / 2 % 2]) * f32::from_bits(tokens[i / 4 * 2 + i % 2]);
                        accumulate(&mut sums[first + i], self.partial[count * set + i], scale);
                    }
                });
            });
        });
    }
}
