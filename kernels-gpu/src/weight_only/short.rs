//! Scales the sums of groups that are shorter than a burst.

use core::marker::PhantomData;

use super::center::units;
use super::{format, load_floats, Centered};
use crate::arch;
use crate::layout::Format;
use crate::method::Method;
use crate::params::{Number, RecordForm};
use crate::tile::expand::{load_words, Expand, FRAGMENTS};
use crate::tile::fragment::each_cell;
use crate::tile::inner_loop::{Burst, InnerLoop};
use crate::tile::number::{Half, Sum};
use crate::tile::{accumulate, unroll, zeros};

/// Multiplies each group of `RUN` columns unscaled, into `P` sums of its own, and then scales those in f32. The scales
/// are f16.
pub struct SummedShort<T, const BITS: u32, const P: usize, const RUN: u32> {
    partial: [[f32; P]; 4],
    x: PhantomData<T>,
}

impl<T: Half, const BITS: u32, const P: usize, const RUN: u32> InnerLoop for SummedShort<T, BITS, P, RUN> {
    type Sum = f32;
    const FORMAT: Format = format(BITS);
    const METHOD: Method = Method::Summed;
    const X: Number = T::NUMBER;

    #[inline(always)]
    fn new() -> Self {
        SummedShort { partial: [zeros(), zeros(), zeros(), zeros()], x: PhantomData }
    }

    #[inline(always)]
    unsafe fn multiply<const R: usize>(&mut self, sums: &mut [f32; R], burst: Burst, record: &RecordForm) {
        let run_fragments = FRAGMENTS * RUN as usize / Self::FORMAT.step_k() as usize;
        let runs = 2 * FRAGMENTS / run_fragments;
        let record_of = |run: usize| burst.record + run as u32 * record.bytes;
        unroll!(for step in 2 => {
            let codes = burst.codes + step as u32 * Self::FORMAT.step_bytes() + 16 * burst.seat.thread();
            let words = load_words(Self::FORMAT, codes, 128);
            let run_of = |index: usize| (step * FRAGMENTS + index) / run_fragments;
            let group = |index: usize| Centered::<T, BITS>::group(record_of(run_of(index)), record, burst.seat);
            let first = group(0);
            let groups = [first, if run_fragments < FRAGMENTS { group(FRAGMENTS / 2) } else { first }];
            let mut fragments: [[u32; 4]; FRAGMENTS] = [zeros(), zeros(), zeros(), zeros()];
            unroll!(for register in { 4 * FRAGMENTS } => {
                let value = Centered::<T, BITS>::register(&groups[register / 8], &words, register);
                // Left free, the compiler expands after the fence, and ptxas then serialises the products.
                fragments[register / 4][register % 4] = arch::pin(value);
            });
            arch::wgmma_fence();
            unroll!(for index in FRAGMENTS => {
                let b = burst.x.operand(step as u32 * 2 * P as u32, 32 * index as u32);
                T::wgmma(&mut self.partial[run_of(index)], fragments[index], b, index % run_fragments != 0);
            });
        });
        arch::wgmma_commit();
        let load_scales = |run: usize| load_floats(record_of(run), 2, burst.seat);
        // Four runs' sums leave no registers to hold their scales meanwhile.
        let early_scales = if runs <= 2 { Some([load_scales(0), load_scales(runs - 1)]) } else { None };
        unroll!(for run in 4 => {
            if run < runs {
                Sum::wait(&mut self.partial[run]);
            }
        });
        unroll!(for run in 4 => {
            if run < runs {
                let scales = early_scales.map_or_else(|| load_scales(run), |scales| scales[run % 2]);
                each_cell!(for cell in R => {
                    accumulate(&mut sums[cell.index()], self.partial[run][cell.index()], scales[cell.row]);
                });
            }
        });
    }

    #[inline(always)]
    fn settle(sum: f32, row: usize) -> f32 {
        sum * units::<T, BITS>()[row]
    }
}
