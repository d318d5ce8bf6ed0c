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
const SIGNS: u32 = 0x80 * EACH_BYTE;

/// Codes less their zero point, with no scale.
pub struct W4A8;

impl Expand for W4A8 {
    type Sum = f32;
    /// For each of the thread's rows, its zero point in every byte.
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
        [arch::permute_bytes(points, 0, 0x0000), arch::permute_bytes(points, 0, 0x1111)]
    }

    /// `128 + z - q` has its top bit unless the difference is positive, and borrows from no other byte.
    #[inline(always)]
    fn register(points: &[u32; 2], words: &Words, index: usize) -> u32 {
        let (codes, point) = (words[index / 2] >> (4 * (index % 2)) & (0x0f * EACH_BYTE), points[index % 2]);
        arch::and_or((point | SIGNS) - codes, SIGNS, arch::byte_distances(codes, point))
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
/// If it `OVERLAPS`, it has two sets of those, and scales one part while the next is multiplied.
pub struct InParts<const P: usize, const OVERLAPS: bool> {
    partial: [[f32; P]; 2],
}

impl<const P: usize, const OVERLAPS: bool> InParts<P, OVERLAPS> {
    /// Waits for a part, which is the last that was begun or else the one before, and adds it times its scales.
    #[inline(always)]
    unsafe fn scale<const R: usize>(
        &mut self,
        sums: &mut [f32; R],
        part: usize,
        is_last: bool,
        scales: [f32; 2],
    ) {
        let partial = &mut self.partial[part % 2 * OVERLAPS as usize];
        if is_last {
            arch::wgmma_wait_f32(partial);
        } else {
            arch::wgmma_wait_earlier_f32(partial);
        }
        each_cell!(for cell in P => { accumulate(&mut sums[P * part + cell.index()], partial[cell.index()], scales[cell.row]) });
    }
}

impl<const P: usize, const OVERLAPS: bool> InnerLoop for InParts<P, OVERLAPS> {
    type Sum = f32;
    const FORMAT: Format = W4A8::FORMAT;
    const METHOD: Method = W4A8::METHOD;
    const X: Number = W4A8::X;
    const WAITS_AHEAD: bool = true;

    #[inline(always)]
    fn new(_: Seat) -> Self {
        InParts { partial: [zeros(), zeros()] }
    }

    #[cfg_attr(target_os = "cuda", inline(always))]
    unsafe fn multiply<const R: usize>(&mut self, sums: &mut [f32; R], burst: Burst, record: &RecordForm) {
        let words = load_words(Self::FORMAT, burst.codes + 16 * burst.seat.thread(), 128);
        let points = W4A8::group(burst.record, record, burst.seat);
        let scales = load_floats(burst.record, record.float_bytes, burst.seat);
        let mut fragments: [[u32; 4]; FRAGMENTS] = [zeros(), zeros(), zeros(), zeros()];
        // Left free, the compiler expands after the fence, and ptxas then serialises the products.
        unroll!(for at in { 4 * FRAGMENTS } => { fragments[at / 4][at % 4] = arch::pin(W4A8::register(&points, &words, at)) });
        unroll!(for part in R / P => {
            arch::wgmma_fence();
            unroll!(for i in FRAGMENTS => {
                let b = burst.x.operand((2 * P * part) as u32, 32 * i as u32);
                W4A8::wgmma(&mut self.partial[part % 2 * OVERLAPS as usize], fragments[i], b, i != 0);
            });
            arch::wgmma_commit();
            if OVERLAPS && part != 0 {
                self.scale(sums, part - 1, false, scales);
            }
            if part + 1 == R / P {
                burst.wait_ahead();
            }
            if !OVERLAPS || part + 1 == R / P {
                self.scale(sums, part, true, scales);
            }
        });
    }

    #[inline(always)]
    fn settle(sum: f32, row: usize) -> f32 {
        sum * W4A8::UNITS[row]
    }
}
