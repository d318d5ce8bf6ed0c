//! The Hopper product of Q4_K and Q5_K, in tiles whose bursts are two steps.
//!
//! It forms the same weights as [`KWeights`]. But the four lanes that have the same rows each work out the scales of one of a burst's
//! four sub-blocks, and hand them to the other three.

use core::marker::PhantomData;

use super::record::{Fields, StepRecord};
use super::{kind, KWeights};
use crate::arch;
use crate::layout::{Format, KQuant, TILE_ROWS};
use crate::method::Method;
use crate::params::{Number, RecordForm};
use crate::tile::expand::{load_words, Expand, FRAGMENTS};
use crate::tile::fragment::Seat;
use crate::tile::inner_loop::{Burst, InnerLoop};
use crate::tile::number::{Half, Sum, F16};
use crate::tile::{unroll, zeros};

/// The registers that a sub-block expands to.
const SUB_BLOCK_REGISTERS: usize = 8;

pub struct InQuads<T, const BITS: u32> {
    /// Where this lane's sub-block has its numbers, from a burst's first record on.
    own: Fields,
    /// Which half of its step that sub-block is.
    half: u32,
    x: PhantomData<T>,
}

impl<T, const BITS: u32> InQuads<T, BITS> {
    const KIND: KQuant = kind(BITS);
    const RECORD_BYTES: u32 = TILE_ROWS * Self::KIND.row_bytes();
}

impl<T: Half, const BITS: u32> InnerLoop for InQuads<T, BITS> {
    type Sum = f32;
    const FORMAT: Format = KWeights::<T, BITS>::FORMAT;
    const METHOD: Method = KWeights::<T, BITS>::METHOD;
    const X: Number = T::NUMBER;

    #[inline(always)]
    fn new(seat: Seat) -> Self {
        let own = Fields::pinned(Self::KIND, seat.lane / 2 % 2 * Self::RECORD_BYTES, seat);
        InQuads { own, half: arch::pin(seat.lane % 2), x: PhantomData }
    }

    #[cfg_attr(target_os = "cuda", inline(always))]
    unsafe fn multiply<const R: usize>(&mut self, sums: &mut [f32; R], burst: Burst, _: &RecordForm) {
        let own = StepRecord::load_scales(Self::KIND, burst.record, self.own).half(Self::KIND, self.half);
        let scales = own.scales(Self::KIND, 0, KWeights::<T, BITS>::POWERS);
        let addends = own.addends(Self::KIND, 0);
        unroll!(for step in 2 => {
            let address = burst.codes + step as u32 * Self::FORMAT.step_bytes() + 16 * burst.seat.thread();
            let words = load_words(Self::FORMAT, address, 128);
            let record = StepRecord::load(Self::KIND, burst.record + step as u32 * Self::RECORD_BYTES, burst.seat);
            let mut fragments: [[u32; 4]; FRAGMENTS] = [zeros(), zeros(), zeros(), zeros()];
            unroll!(for half in 2 => {
                let from_owner = |own: f32| f32::from_bits(arch::shuffle_in_quad(own.to_bits(), (2 * step + half) as u32));
                let scales = [from_owner(scales[0]), from_owner(scales[1])];
                let addends = [from_owner(addends[0]), from_owner(addends[1])];
                unroll!(for register in SUB_BLOCK_REGISTERS => {
                    let (at, row) = (SUB_BLOCK_REGISTERS * half + register, register % 2);
                    let codes = F16::unpack(record.codes(Self::KIND, &words, at));
                    // Left free, the compiler expands after the fence, and ptxas then serialises the products.
                    fragments[at / 4][at % 4] = arch::pin(KWeights::<T, BITS>::form(codes, scales[row], addends[row]));
                });
            });
            arch::wgmma_fence();
            unroll!(for i in FRAGMENTS => {
                T::wgmma(sums, fragments[i], burst.x.operand((step * 2 * R) as u32, 32 * i as u32), true);
            });
        });
        arch::wgmma_commit();
        Sum::wait(sums);
    }

    /// Otherwise ptxas keeps a second copy of the sums in the loop, in the registers that their exchange needs.
    #[inline(always)]
    fn settle(sum: f32, _row: usize) -> f32 {
        sum + 0.0
    }
}
