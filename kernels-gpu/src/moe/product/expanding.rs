//! The inner loop for weights that are stored as fragments.

use core::marker::PhantomData;

use super::items::Item;
use super::span::{OwnSpan, Share, Span, SpanProduct, Sums, STRIPS};
use crate::layout::{Format, Scaling, STEP_X_BYTES};
use crate::method::Method;
use crate::params::{expert_span_steps, ExpertParams, Number};
use crate::tile::expand::{load_vectors, word_loads, Expand, Words};
use crate::tile::fragment::each_cell;
use crate::tile::number::Sum;
use crate::tile::shared::Shared;
use crate::tile::{accumulate, rolled, unroll, zeros};
use crate::weight_only::load_floats;

/// The bytes of each token's x that one `ldmatrix` brings, which are two fragments.
const SLAB_BYTES: u32 = 64;
const STEP_SLABS: usize = (STEP_X_BYTES / SLAB_BYTES) as usize;
/// The bytes from one of a thread's 16-byte vectors of codes to its next.
const VECTOR_PITCH: u32 = 16 * 32 * STRIPS as u32;

/// Adds up `RUN` columns on the tensor cores, with one record, before they join the sums.
pub struct Expanding<E, const RUN: u32>(PhantomData<E>);

impl<E: Expand, const RUN: u32> SpanProduct for Expanding<E, RUN> {
    const FORMAT: Format = E::FORMAT;
    const METHOD: Method = E::METHOD;
    const X: Number = E::X;
    const UNITS: [f32; 2] = E::UNITS;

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

impl<E: Expand, const RUN: u32> OwnSpan for Expanding<E, RUN> {
    #[cfg_attr(target_os = "cuda", inline(always))]
    unsafe fn side_by_side<const EIGHTS: usize, const S: usize>(
        sums: &mut Sums,
        span: &Span,
        stage: Shared,
        first_strip: usize,
    ) {
        if Self::RUN_SLABS == Self::SLABS {
            return Self::add_run::<EIGHTS, S>(sums, span, stage, first_strip, 0);
        }
        // Unrolled, ptxas starts them all at once, and spills.
        rolled(
            (Self::SLABS / Self::RUN_SLABS) as u32,
            #[inline(always)]
            |run| Self::add_run::<EIGHTS, S>(sums, span, stage, first_strip, run),
        );
    }
}

impl<E: Expand, const RUN: u32> Expanding<E, RUN> {
    const SLABS: usize = expert_span_steps(E::FORMAT) as usize * STEP_SLABS;
    const RUN_SLABS: usize = (RUN * E::FORMAT.x.bytes() / SLAB_BYTES) as usize;
    /// The slabs that one vector of codes serves, and the vectors that one slab needs. One of the two is 1.
    const VECTOR_SLABS: usize = (STEP_SLABS - 1) / word_loads(E::FORMAT) as usize + 1;
    const SLAB_VECTORS: u32 = (word_loads(E::FORMAT) - 1) / STEP_SLABS as u32 + 1;

    /// The slabs for which a thread loads its codes at once. Beside the sums of four eights, more than one would spill.
    #[inline(always)]
    const fn piece_slabs(eights: usize) -> usize {
        if eights == 4 || Self::RUN_SLABS == 1 {
            1
        } else {
            Self::VECTOR_SLABS
        }
    }

    #[cfg_attr(target_os = "cuda", inline(always))]
    unsafe fn add_run<const EIGHTS: usize, const S: usize>(
        sums: &mut Sums,
        span: &Span,
        stage: Shared,
        first_strip: usize,
        run: u32,
    ) {
        let seat = |strip: usize| span.seat(first_strip + strip);
        let form = span.record();
        let record = stage + span.records + ((run * RUN) >> form.group_shift) * form.bytes;
        let groups = Self::groups::<S>(span, record, first_strip);
        // SAFETY: zero bits are a value of every type of sum.
        let mut parts: [[[E::Sum; 4]; EIGHTS]; S] = core::mem::zeroed();
        let pieces = Self::RUN_SLABS / Self::piece_slabs(EIGHTS);
        let slab = |piece: u32| run * Self::RUN_SLABS as u32 + piece * Self::piece_slabs(EIGHTS) as u32;
        if EIGHTS == 4 && pieces > 1 {
            // Unrolled, ptxas loads them all at once, and spills.
            rolled(
                pieces as u32,
                #[inline(always)]
                |piece| {
                    // A K-quant's records are too large to keep from one piece to the next, as ptxas would if it knew that they
                    // are the same.
                    let reads_again = matches!(E::FORMAT.scaling, Scaling::SubBlocks(_));
                    let again = record + piece / pieces as u32 * form.bytes;
                    let groups =
                        if reads_again { Self::groups::<S>(span, again, first_strip) } else { groups };
                    Self::add_piece(&mut parts, &groups, span, stage, first_strip, slab(piece))
                },
            );
        } else {
            unroll!(for piece in 2 => {
                if piece < pieces {
                    Self::add_piece(&mut parts, &groups, span, stage, first_strip, slab(piece as u32));
                }
            });
        }
        unroll!(for strip in S => {
            let scales = if E::SCALES_SUMS { load_floats(record, form.float_bytes, seat(strip)) } else { [1.0, 1.0] };
            unroll!(for eight in EIGHTS => {
                each_cell!(for cell in 4 => {
                    let part = E::settle(parts[strip][eight][cell.index()]).to_f32();
                    accumulate(&mut sums[eight][4 * (first_strip + strip) + cell.index()], part, scales[cell.row]);
                });
            });
        });
    }

    /// What a thread needs of a record, for each of `S` strips.
    #[inline(always)]
    unsafe fn groups<const S: usize>(span: &Span, record: Shared, first_strip: usize) -> [E::Group; STRIPS] {
        let first = E::group(record, span.record(), span.seat(first_strip));
        let other = |strip: usize| {
            if strip < S {
                E::group(record, span.record(), span.seat(first_strip + strip))
            } else {
                first
            }
        };
        [first, other(1), other(2), other(3)]
    }

    #[cfg_attr(target_os = "cuda", inline(always))]
    unsafe fn add_piece<const EIGHTS: usize, const S: usize>(
        parts: &mut [[[E::Sum; 4]; EIGHTS]; S],
        groups: &[E::Group; STRIPS],
        span: &Span,
        stage: Shared,
        first_strip: usize,
        first_slab: u32,
    ) {
        let mut words: [Words; STRIPS] = [zeros(), zeros(), zeros(), zeros()];
        unroll!(for strip in S => {
            let own_codes = stage + span.codes + 16 * span.seat(first_strip + strip).thread();
            words[strip] = Self::words(own_codes, first_slab, Self::piece_slabs(EIGHTS));
        });
        let is_half = Self::piece_slabs(EIGHTS) < STEP_SLABS;
        let own = |strip: usize| {
            if is_half && strip < S {
                E::from_half(groups[strip], first_slab % 2)
            } else {
                groups[strip]
            }
        };
        let groups = [own(0), own(1), own(2), own(3)];
        unroll!(for slab in 2 => {
            if slab >= Self::piece_slabs(EIGHTS) {
                return;
            }
            let mut b: [[u32; 4]; 4] = [zeros(), zeros(), zeros(), zeros()];
            unroll!(for eight in EIGHTS => {
                let row = span.x(8 * eight as u32 + span.lane % 8) + span.lane / 8 * 16;
                b[eight] = (stage + row + (first_slab + slab as u32) * SLAB_BYTES).load_matrices();
            });
            unroll!(for half in 2 => {
                unroll!(for strip in S => {
                    let mut a: [u32; 4] = zeros();
                    unroll!(for i in 4 => { a[i] = E::register(&groups[strip], &words[strip], 8 * slab + 4 * half + i) });
                    unroll!(for eight in EIGHTS => {
                        E::mma(&mut parts[strip][eight], a, [b[eight][2 * half], b[eight][2 * half + 1]]);
                    });
                });
            });
        });
    }

    /// A thread's codes for some slabs from this one.
    #[inline(always)]
    unsafe fn words(own_codes: Shared, slab: u32, slabs: usize) -> Words {
        let vector = own_codes + slab / Self::VECTOR_SLABS as u32 * Self::SLAB_VECTORS * VECTOR_PITCH;
        if slabs == Self::VECTOR_SLABS {
            return load_vectors(E::FORMAT, vector, Self::SLAB_VECTORS, VECTOR_PITCH);
        }
        let mut words: Words = zeros();
        [words[0], words[1]] = (vector + slab % 2 * 8).load_u32x2();
        words
    }
}
