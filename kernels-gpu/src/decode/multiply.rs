//! The inner loop: a warp's strips by one span of x. Each load of x serves them all.

use core::marker::PhantomData;

use super::codes::piece;
use super::finish::leave_sums;
use super::records::first_record;
use super::ring::{sync_block, Ring};
use super::share::Share;
use crate::arch;
use crate::k_quant::slabs::{OwnSlab, XSums, SLABS};
use crate::layout::{KQuant, Scaling};
use crate::method::Method;
use crate::params::{
    span_columns, span_vector_shift, DecodeParams, Number, RecordForm, PLANE_BYTES, WARP_STRIPS,
};
use crate::target::Card;
use crate::tile::expand::{load_words, Expand, Words, FRAGMENTS};
use crate::tile::fragment::{each_cell, Seat};
use crate::tile::shared::Shared;
use crate::tile::{accumulate, rolled, unroll, zeros};
use crate::weight_only::load_floats;

const STRIPS: usize = WARP_STRIPS as usize;

/// The columns that one `ldmatrix` brings for eight tokens, which are two fragments and the shortest group.
const SLAB: u32 = 32;
const STEP_SLABS: usize = FRAGMENTS / 2;

/// A thread's sums for each of its warp's strips.
type Sums<const R: usize> = [[f32; R]; STRIPS];

/// Whether there are registers to work on all of a warp's strips at once.
#[inline(always)]
fn goes_side_by_side<E: Expand, const R: usize>() -> bool {
    R == 4 && E::METHOD != Method::Precise && !matches!(E::FORMAT.scaling, Scaling::SubBlocks(_))
}

/// Whether a layer with no zero points has loops of its own, which save five instructions for each group. A decode block
/// gains nothing by them where a group is a whole span, and f16's spill unless it is a slab.
#[inline(always)]
pub fn may_skip_zero_points<E: Expand, const R: usize, const RUN: u32>() -> bool {
    let is_short = RUN == SLAB || E::X == Number::Bf16 && RUN < span_columns(E::FORMAT);
    goes_side_by_side::<E, R>() && E::TAKES_ZERO_POINTS && is_short
}

/// Multiplies all of a warp's spans, and leaves their sums in shared memory.
#[cfg_attr(target_os = "cuda", inline(always))]
pub unsafe fn spans<C: Card, E: Expand<Sum = f32>, const R: usize, const RUN: u32>(
    params: &DecodeParams,
    share: Share,
    record: RecordForm,
) {
    // With two such warps to a scheduler every instruction of a round counts, so each count of strips has its own loop.
    match if goes_side_by_side::<E, R>() { share.strips } else { WARP_STRIPS } {
        1 => rounds::<C, E, R, RUN, 1>(params, share, record),
        2 => rounds::<C, E, R, RUN, 2>(params, share, record),
        3 => rounds::<C, E, R, RUN, 3>(params, share, record),
        _ => rounds::<C, E, R, RUN, 4>(params, share, record),
    }
}

/// The same for `S` strips if they go side by side, and otherwise for at most so many.
#[cfg_attr(target_os = "cuda", inline(always))]
unsafe fn rounds<C: Card, E: Expand<Sum = f32>, const R: usize, const RUN: u32, const S: usize>(
    params: &DecodeParams,
    share: Share,
    record: RecordForm,
) {
    let DecodeParams { problem, shared, .. } = params;
    let lane = share.lane;
    let strips = if goes_side_by_side::<E, R>() { S as u32 } else { arch::pin(share.strips) };
    let records = first_record::<E, RUN>(params, share).pinned();
    let codes =
        |own: u32| (piece(params, share, share.strip + own.min(strips - 1), share.turn) + 16 * lane).pinned();
    let codes = [codes(0), codes(1), codes(2), codes(3)];
    // Tokens past M repeat the last one. Their sums are never stored.
    let row = |first: u32| {
        let token = (first + lane % 8).min(problem.m - 1);
        let vector = (share.turn << span_vector_shift(E::FORMAT)) + lane / 8;
        (Shared::at(shared.x) + token * shared.token_pitch + 16 * vector).pinned()
    };
    let rows = [row(0), row(8)];
    let mut ring = Ring::new(params);
    let mut sums: Sums<R> = [zeros(), zeros(), zeros(), zeros()];
    rolled(
        arch::pin(share.rounds),
        #[inline(always)]
        |_| {
            ring.wait_until_full::<C>();
            let span = Span::<E, RUN> {
                strips,
                codes: [ring.at(codes[0]), ring.at(codes[1]), ring.at(codes[2]), ring.at(codes[3])],
                records: ring.at(records),
                record,
                seat: Seat { warp: 0, lane },
                x: [ring.at(rows[0]), ring.at(rows[1])],
                weights: PhantomData,
            };
            if let Scaling::SubBlocks(kind) = E::FORMAT.scaling {
                span.by_sub_blocks(kind, &mut sums);
            } else if goes_side_by_side::<E, R>() {
                span.side_by_side::<R, S>(&mut sums);
            } else {
                span.one_by_one(&mut sums);
            }
            ring.release();
            ring.advance();
        },
    );
    // The sums take the place of the ring, and the barrier also hands over the channels.
    arch::wait_for_async_copies::<0>();
    sync_block();
    unroll!(for strip in S => {
        if (strip as u32) < strips {
            if matches!(E::FORMAT.scaling, Scaling::SubBlocks(_)) {
                // Otherwise ptxas keeps a second copy in the loop, in the registers that a store needs.
                unroll!(for i in R => { sums[strip][i] += 0.0 });
            }
            leave_sums(params, share, strip as u32, &sums[strip]);
        }
    });
}

/// A thread's view of its warp's part of a stage.
struct Span<E, const RUN: u32> {
    /// Its codes in each strip's first piece.
    codes: [Shared; STRIPS],
    records: Shared,
    strips: u32,
    record: RecordForm,
    seat: Seat,
    /// Its `ldmatrix` row of each eight tokens.
    x: [Shared; 2],
    weights: PhantomData<E>,
}

impl<E: Expand<Sum = f32>, const RUN: u32> Span<E, RUN> {
    const SLABS: usize = (span_columns(E::FORMAT) / SLAB) as usize;
    const RUN_SLABS: usize = (RUN / SLAB) as usize;

    /// No `mma` waits for the one before it.
    #[cfg_attr(target_os = "cuda", inline(always))]
    unsafe fn side_by_side<const R: usize, const S: usize>(&self, sums: &mut Sums<R>) {
        let mut words: [Words; STRIPS] = [zeros(), zeros(), zeros(), zeros()];
        unroll!(for first in 4 => {
            if first >= Self::SLABS || first % Self::RUN_SLABS != 0 {
                return;
            }
            let first_group = self.group(0, first);
            let other = |strip: usize| if strip < S { self.group(strip, first) } else { first_group };
            let groups = [first_group, other(1), other(2), other(3)];
            let mut unscaled: Sums<R> = [zeros(), zeros(), zeros(), zeros()];
            unroll!(for slab in 4 => {
                if slab < first || slab >= first + Self::RUN_SLABS {
                    return;
                }
                if slab % STEP_SLABS == 0 {
                    unroll!(for strip in S => { words[strip] = self.words(strip, slab / STEP_SLABS) });
                }
                let b = self.slab::<R>(slab);
                unroll!(for half in 2 => {
                    unroll!(for strip in S => {
                        let to = if E::SCALES_SUMS { &mut unscaled[strip] } else { &mut sums[strip] };
                        fragment::<E, R>(to, &groups[strip], &words[strip], 2 * slab + half, &b);
                    });
                });
            });
            unroll!(for strip in S => { self.scale(&mut sums[strip], &unscaled[strip], strip, first) });
        });
    }

    /// There are registers for only one step of x, and one strip's unscaled sums. The branch on each
    /// strip also keeps ptxas from overlapping them all, which spills. So each loads for the next.
    #[cfg_attr(target_os = "cuda", inline(always))]
    unsafe fn one_by_one<const R: usize>(&self, sums: &mut Sums<R>) {
        unroll!(for step in 2 => {
            let first = step * STEP_SLABS;
            if first >= Self::SLABS {
                return;
            }
            // Past the last strip, that one is read again.
            let load = |strip: usize| (self.words(strip, step), self.group(strip.min(self.strips as usize - 1), first));
            let mut next = load(0);
            let slab_of_x = |within: usize| self.slab::<R>(first + within);
            let kept = if E::SCALES_SUMS { Some([slab_of_x(0), slab_of_x(1)]) } else { None };
            unroll!(for strip in STRIPS => {
                if strip != 0 && strip as u32 >= arch::pin(self.strips) {
                    return;
                }
                // Scaling the weights themselves leaves no registers for that, nor to keep x.
                let (words, mut group) = if E::SCALES_SUMS || strip == 0 { next } else { load(strip) };
                if E::SCALES_SUMS && strip + 1 < STRIPS {
                    next = load(strip + 1);
                }
                let mut unscaled: [f32; R] = zeros();
                unroll!(for within in STEP_SLABS => {
                    let slab = first + within;
                    if within != 0 && Self::RUN_SLABS == 1 {
                        self.scale(&mut sums[strip], &unscaled, strip, slab - 1);
                        unscaled = zeros();
                        group = self.group(strip, slab);
                    }
                    let b = match &kept {
                        Some(slabs) => slabs[within],
                        None => slab_of_x(within),
                    };
                    let to = if E::SCALES_SUMS { &mut unscaled } else { &mut sums[strip] };
                    unroll!(for half in 2 => { fragment::<E, R>(to, &group, &words, 2 * slab + half, &b) });
                });
                self.scale(&mut sums[strip], &unscaled, strip, first + STEP_SLABS - 1);
            });
        });
    }

    /// K-quants' [slabs](crate::k_quant::slabs). A loop for each count of strips would be no faster.
    #[cfg_attr(target_os = "cuda", inline(always))]
    unsafe fn by_sub_blocks<const R: usize>(&self, kind: KQuant, sums: &mut Sums<R>) {
        // There are registers to keep the x of only eight tokens.
        let keeps_x = R == 4;
        let x = [self.slab::<R>(0), self.slab::<R>(1), self.slab::<R>(2), self.slab::<R>(3)];
        let mut x_sums = XSums::new();
        if kind.has_minimums() {
            unroll!(for slab in SLABS => { x_sums.take::<E, R>(self.seat.lane, slab as u32, x[slab]) });
        }
        unroll!(for strip in STRIPS => {
            if (strip != 0 || !keeps_x) && strip as u32 >= arch::pin(self.strips) {
                return;
            }
            let own = OwnSlab::load::<E>(kind, self.record_of(strip, 0), &self.record, self.seat);
            if kind.has_minimums() {
                own.add_minimums(&mut sums[strip], x_sums);
            }
            let mut words: Words = zeros();
            unroll!(for slab in SLABS => {
                if slab % STEP_SLABS == 0 {
                    words = self.words(strip, slab / STEP_SLABS);
                }
                let (group, b) = (self.group(strip, slab), if keeps_x { x[slab] } else { self.slab::<R>(slab) });
                let mut unscaled: [f32; R] = zeros();
                unroll!(for half in 2 => {
                    fragment::<E, R>(&mut unscaled, &group, &words, 2 * slab + half, &b);
                    if 16 * (half as u32 + 1) % kind.sub_block() == 0 {
                        own.scale(&mut sums[strip], &unscaled, 2 * slab + half);
                        unscaled = zeros();
                    }
                });
            });
        });
    }

    #[inline(always)]
    unsafe fn group(&self, strip: usize, slab: usize) -> E::Group {
        E::group(self.record_of(strip, slab), &self.record, self.seat)
    }

    #[inline(always)]
    fn record_of(&self, strip: usize, slab: usize) -> Shared {
        let index = strip * (Self::SLABS / Self::RUN_SLABS) + slab / Self::RUN_SLABS;
        self.records + index as u32 * self.record.bytes
    }

    /// A strip's codes for one step, which has one piece or both of the span's.
    #[inline(always)]
    unsafe fn words(&self, strip: usize, step: usize) -> Words {
        load_words(E::FORMAT, self.codes[strip] + step as u32 * PLANE_BYTES, PLANE_BYTES / 16)
    }

    #[inline(always)]
    unsafe fn slab<const R: usize>(&self, slab: usize) -> [[u32; 4]; 2] {
        let mut b: [[u32; 4]; 2] = [zeros(), zeros()];
        unroll!(for eight in R / 4 => { b[eight] = (self.x[eight] + 2 * SLAB * slab as u32).load_matrices() });
        b
    }

    /// Adds sums that were made with no scale, times that of the slab's group.
    #[inline(always)]
    unsafe fn scale<const R: usize>(
        &self,
        sums: &mut [f32; R],
        unscaled: &[f32; R],
        strip: usize,
        slab: usize,
    ) {
        if E::SCALES_SUMS {
            let scales = load_floats(self.record_of(strip, slab), self.record.float_bytes, self.seat);
            each_cell!(for cell in R => { accumulate(&mut sums[cell.index()], unscaled[cell.index()], scales[cell.row]) });
        }
    }
}

/// Expands the span's fragment `index`, and multiplies it by each eight tokens' slab.
#[inline(always)]
unsafe fn fragment<E: Expand<Sum = f32>, const R: usize>(
    sums: &mut [f32; R],
    group: &E::Group,
    words: &Words,
    index: usize,
    b: &[[u32; 4]; 2],
) {
    let mut a: [u32; 4] = zeros();
    unroll!(for register in 4 => { a[register] = E::register(group, words, index % FRAGMENTS * 4 + register) });
    multiply::<E, R>(sums, a, index, b);
}

/// Multiplies a fragment by each eight tokens' half of a slab.
#[inline(always)]
unsafe fn multiply<E: Expand<Sum = f32>, const R: usize>(
    sums: &mut [f32; R],
    a: [u32; 4],
    index: usize,
    b: &[[u32; 4]; 2],
) {
    unroll!(for eight in R / 4 => {
        let mut d: [f32; 4] = zeros();
        unroll!(for i in 4 => { d[i] = sums[4 * eight + i] });
        E::mma(&mut d, a, [b[eight][index % 2 * 2], b[eight][index % 2 * 2 + 1]]);
        unroll!(for i in 4 => { sums[4 * eight + i] = d[i] });
    });
}
