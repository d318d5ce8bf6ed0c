//! int4 weights with e4m3 x. No weight is rounded: a group's scale applies as its sum moves to f32.
//!
//! e4m3's subnormals and its least normal numbers are evenly spaced, so a byte of up to 15 reads as itself over 2^9. To
//! expand a code is then only to subtract its zero point, and to give the difference as a sign and a magnitude.

use crate::arch;
use crate::catalog::formats;
use crate::layout::Format;
use crate::method::Method;
use crate::params::{Number, RecordForm};
use crate::tile::expand::{load_words, Expand, Words, FRAGMENTS};
use crate::tile::fragment::{each_cell, Seat};
use crate::tile::inner_loop::{Burst, InnerLoop};
use crate::tile::shared::Shared;
use crate::tile::{accumulate, unroll, zeros};
use crate::weight_only::load_floats;

const EACH_BYTE: u32 = 0x0101_0101;

/// Codes less their zero point, with no scale.
pub struct W4A8;

impl Expand for W4A8 {
    type Sum = f32;
    /// For each of the thread's rows, 127 less its zero point, in every byte.
    type Group = [u32; 2];
    const FORMAT: Format = formats::W4A8;
    const METHOD: Method = Method::Summed;
    const X: Number = Number::E4m3;
    const SHORT_GROUPS: bool = false;
    const UNITS: [f32; 2] = [512.0; 2];

    #[inline(always)]
    unsafe fn group(address: Shared, record: &RecordForm, seat: Seat) -> [u32; 2] {
        let mut points = 0x0808;
        if record.zero_points != 0 {
            points = (address + record.zero_points + 2 * seat.row_pair()).load_u16();
        }
        [arch::permute_bytes(points ^ 0x7f7f, 0, 0x0000), arch::permute_bytes(points ^ 0x7f7f, 0, 0x1111)]
    }

    /// A difference d becomes `127 + d`. Up to 0 its complement is the answer, `128 - d`. Above, `128 + d` is, less its top bit.
    #[inline(always)]
    fn register(biases: &[u32; 2], words: &Words, index: usize) -> u32 {
        let biased = (words[index / 2] >> (4 * (index % 2)) & (0x0f * EACH_BYTE)) + biases[index % 2];
        let is_positive = biased >> 7 & EACH_BYTE;
        !((biased + is_positive) ^ (0x7f * is_positive))
    }

    #[inline(always)]
    unsafe fn wgmma<const R: usize>(sums: &mut [f32; R], a: [u32; 4], b: u64, add: bool) {
        arch::wgmma_e4m3_fragment(sums, a, b, add);
    }

    /// Hopper's `mma` has no e4m3 of its own, so both operands widen exactly to f16.
    #[inline(always)]
    unsafe fn mma(sums: &mut [f32; 4], a: [u32; 4], b: [u32; 2]) {
        let (low, high) = (arch::widen_low_e4m3x2, arch::widen_high_e4m3x2);
        unroll!(for half in 2 => {
            let (upper, lower) = (a[2 * half], a[2 * half + 1]);
            arch::mma_f16(sums, [low(upper), low(lower), high(upper), high(lower)], [low(b[half]), high(b[half])]);
        });
    }
}

/// Expands a step once, and multiplies it by `P` sums' tokens at a time, since the registers cannot hold a wide tile twice.
pub struct InParts<const P: usize> {
    partial: [f32; P],
}

impl<const P: usize> InnerLoop for InParts<P> {
    type Sum = f32;
    const FORMAT: Format = W4A8::FORMAT;
    const METHOD: Method = W4A8::METHOD;
    const X: Number = W4A8::X;

    #[inline(always)]
    fn new() -> Self {
        InParts { partial: zeros() }
    }

    #[cfg_attr(target_os = "cuda", inline(always))]
    unsafe fn multiply<const R: usize>(&mut self, sums: &mut [f32; R], burst: Burst, record: &RecordForm) {
        let words = load_words(Self::FORMAT, burst.codes + 16 * burst.seat.thread(), 128);
        let biases = W4A8::group(burst.record, record, burst.seat);
        let mut fragments: [[u32; 4]; FRAGMENTS] = [zeros(), zeros(), zeros(), zeros()];
        // Left free, the compiler expands after the fence, and ptxas then serialises the products.
        unroll!(for i in { 4 * FRAGMENTS } => { fragments[i / 4][i % 4] = arch::pin(W4A8::register(&biases, &words, i)) });
        let scales = load_floats(burst.record, record.float_bytes, burst.seat);
        unroll!(for part in R / P => {
            arch::wgmma_fence();
            unroll!(for i in FRAGMENTS => {
                let b = burst.x.operand((2 * P * part) as u32, 32 * i as u32);
                W4A8::wgmma(&mut self.partial, fragments[i], b, i != 0);
            });
            arch::wgmma_commit();
            arch::wgmma_wait_f32(&mut self.partial);
            each_cell!(for cell in P => {
                accumulate(&mut sums[P * part + cell.index()], self.partial[cell.index()], scales[cell.row]);
            });
        });
    }

    #[inline(always)]
    fn settle(sum: f32, row: usize) -> f32 {
        sum * W4A8::UNITS[row]
    }
}
