//! Q6_K's Hopper product of 16 tokens, which multiplies codes unscaled and then scales each sub-block's sums.

use core::marker::PhantomData;

use super::slabs::OwnSlab;
use super::KCodes;
use crate::arch;
use crate::catalog::formats::Q6_K;
use crate::layout::{Format, KQuant};
use crate::method::Method;
use crate::params::{Number, RecordForm};
use crate::tile::expand::{load_words, Expand, FRAGMENTS};
use crate::tile::fragment::Seat;
use crate::tile::inner_loop::{Burst, InnerLoop};
use crate::tile::number::{Half, Sum};
use crate::tile::{unroll, zeros};

const TOKENS: u32 = 16;

pub struct Q6Summed<T> {
    /// A sub-block is one fragment.
    partial: [[f32; TOKENS as usize / 2]; FRAGMENTS],
    x: PhantomData<T>,
}

impl<T: Half> InnerLoop for Q6Summed<T> {
    type Sum = f32;
    const FORMAT: Format = Q6_K;
    const METHOD: Method = Method::Summed;
    const X: Number = T::NUMBER;

    #[inline(always)]
    fn new(_: Seat) -> Self {
        Q6Summed { partial: [zeros(), zeros(), zeros(), zeros()], x: PhantomData }
    }

    #[cfg_attr(target_os = "cuda", inline(always))]
    unsafe fn multiply<const R: usize>(&mut self, sums: &mut [f32; R], burst: Burst, record: &RecordForm) {
        let own = OwnSlab::load::<KCodes<T, 6>>(KQuant::Q6, burst.record, record, burst.seat);
        unroll!(for step in 2 => {
            let codes = burst.codes + step as u32 * Q6_K.step_bytes() + 16 * burst.seat.thread();
            let words = load_words(Q6_K, codes, 128);
            let group = KCodes::<T, 6>::group(burst.record + step as u32 * record.bytes, record, burst.seat);
            let mut fragments: [[u32; 4]; FRAGMENTS] = [zeros(), zeros(), zeros(), zeros()];
            // Left free, the compiler expands after the fence, and ptxas then serialises the products.
            unroll!(for at in { 4 * FRAGMENTS } => {
                fragments[at / 4][at % 4] = arch::pin(KCodes::<T, 6>::register(&group, &words, at));
            });
            arch::wgmma_fence();
            unroll!(for i in FRAGMENTS => {
                T::wgmma(&mut self.partial[i], fragments[i], burst.x.operand(step as u32 * TOKENS, 32 * i as u32), false);
            });
            arch::wgmma_commit();
            unroll!(for i in FRAGMENTS => { Sum::wait(&mut self.partial[i]) });
            unroll!(for i in FRAGMENTS => { own.scale(sums, &self.partial[i], step * FRAGMENTS + i) });
        });
    }
}
