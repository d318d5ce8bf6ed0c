//! Scales the sums of groups that are shorter than a burst.

use core::marker::PhantomData;

use super::center::units;
use super::{format, load_floats, Centered};
use crate::arch;
use crate::layout::Format;
use crate::method::Method;
use crate::params::{Number, RecordForm};
use crate::tile::expand::{load_words, Expand, FRAGMENTS};
use crate::tile::fragment::{each_cell, Seat};
use crate::tile::inner_loop::{Burst, InnerLoop};
use crate::tile::number::{Half, Sum};
use crate::tile::shared::Shared;
use crate::tile::{accumulate, unroll, zeros};

/// Multiplies each group of `RUN` columns unscaled, into `P` sums of its own, and then scales those in f32. The scales
/// are f16. There are registers for two groups' sums.
pub struct SummedShort<T, const BITS: u32, const P: usize, const RUN: u32> {
    partial: [[f32; P]; 2],
    x: PhantomData<T>,
}

impl<T: Half, const BITS: u32, const P: usize, const RUN: u32> SummedShort<T, BITS, P, RUN> {
    #[cfg_attr(target_os = "cuda", inline(always))]
    unsafe fn two_steps<const R: usize>(&mut self, sums: &mut [f32; R], burst: Burst, record: &RecordForm) {
        let run_fragments = FRAGMENTS * RUN as usize / Self::FORMAT.step_k() as usize;
        let fills_both = run_fragments < FRAGMENTS;
        let record_of = |run: usize| burst.record + run as u32 * record.bytes;
        unroll!(for step in 2 => {
            let codes = burst.codes + step as u32 * Self::FORMAT.step_bytes() + 16 * burst.seat.thread();
            let words = load_words(Self::FORMAT, codes, 128);
            let run_of = |index: usize| (step * FRAGMENTS + index) / run_fragments;
            let group = |index: usize| Centered::<T, BITS>::group(record_of(run_of(index)), record, burst.seat);
            let first = group(0);
            let groups = [first, if fills_both { group(FRAGMENTS / 2) } else { first }];
            let mut fragments: [[u32; 4]; FRAGMENTS] = [zeros(), zeros(), zeros(), zeros()];
            unroll!(for register in { 4 * FRAGMENTS } => {
                let value = Centered::<T, BITS>::register(&groups[register / 8], &words, register);
                // Left free, the compiler expands after the fence, and ptxas then serialises the products.
                fragments[register / 4][register % 4] = arch::pin(value);
            });
            if fills_both && step == 1 {
                self.scale(sums, [record_of(0), record_of(1)], burst.seat);
            }
            arch::wgmma_fence();
            unroll!(for index in FRAGMENTS => {
                let b = burst.x.operand(step as u32 * 2 * P as u32, 32 * index as u32);
                T::wgmma(&mut self.partial[run_of(index) % 2], fragments[index], b, index % run_fragments != 0);
            });
            if fills_both || step == 1 {
                arch::wgmma_commit();
            }
        });
        let first = if fills_both { 2 } else { 0 };
        self.scale(sums, [record_of(first), record_of(first + 1)], burst.seat);
    }

    /// Waits for both groups' sums, and adds them times their scales.
    #[inline(always)]
    unsafe fn scale<const R: usize>(&mut self, sums: &mut [f32; R], records: [Shared; 2], seat: Seat) {
        let scales = [load_floats(records[0], 2, seat), load_floats(records[1], 2, seat)];
        unroll!(for run in 2 => { Sum::wait(&mut self.partial[run]) });
        unroll!(for run in 2 => {
            each_cell!(for cell in R => {
                accumulate(&mut sums[cell.index()], self.partial[run][cell.index()], scales[run][cell.row]);
            });
        });
    }
}

impl<T: Half, const BITS: u32, const P: usize, const RUN: u32> InnerLoop for SummedShort<T, BITS, P, RUN> {
    type Sum = f32;
    const FORMAT: Format = format(BITS);
    const METHOD: Method = Method::Summed;
    const X: Number = T::NUMBER;

    #[inline(always)]
    fn new(_: Seat) -> Self {
        SummedShort { partial: [zeros(), zeros()], x: PhantomData }
    }

    #[cfg_attr(target_os = "cuda", inline(always))]
    unsafe fn multiply<const R: usize>(&mut self, sums: &mut [f32; R], burst: Burst, record: &RecordForm) {
        // With no zero points, what centres the codes is a constant.
        if record.zero_points == 0 {
            self.two_steps(sums, burst, &RecordForm { zero_points: 0, ..*record });
        } else {
            self.two_steps(sums, burst, record);
        }
    }

    #[inline(always)]
    fn settle(sum: f32, row: usize) -> f32 {
        sum * units::<T, BITS>()[row]
    }
}
