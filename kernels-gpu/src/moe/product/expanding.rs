//! The inner loop for codes that expand in registers: int4, int8 and ternary.

use core::marker::PhantomData;

use super::span::{Span, SpanProduct, Sums, STRIPS};
use crate::layout::{Format, STEP_X_BYTES};
use crate::method::Method;
use crate::params::{expert_span_steps, Number};
use crate::tile::expand::{load_words, Expand, Words, FRAGMENTS};
use crate::tile::fragment::each_cell;
use crate::tile::number::Sum;
use crate::tile::shared::Shared;
use crate::tile::{accumulate, unroll, zeros};
use crate::weight_only::load_floats;

/// The bytes of each token's x that one `ldmatrix` brings, which are two fragments.
const SLAB_BYTES: u32 = 64;
const STEP_SLABS: usize = (STEP_X_BYTES / SLAB_BYTES) as usize;

/// Adds up `RUN` columns on the tensor cores, with one record, before they join the sums.
pub struct Expanding<E, const RUN: u32>(PhantomData<E>);

impl<E: Expand, const RUN: u32> SpanProduct for Expanding<E, RUN> {
    const FORMAT: Format = E::FORMAT;
    const METHOD: Method = E::METHOD;
    const X: Number = E::X;
    const UNITS: [f32; 2] = E::UNITS;

    #[inline(always)]
    unsafe fn multiply<const EIGHTS: usize>(sums: &mut Sums, span: &Span, stage: Shared) {
        // Enough strips go side by side that no `mma` waits for the one before it. More would spill.
        if EIGHTS == 1 {
            Self::side_by_side::<EIGHTS, STRIPS>(sums, span, stage, 0);
        } else {
            unroll!(for pair in 2 => { Self::side_by_side::<EIGHTS, 2>(sums, span, stage, 2 * pair) });
        }
    }
}

impl<E: Expand, const RUN: u32> Expanding<E, RUN> {
    const SLABS: usize = expert_span_steps(E::FORMAT) as usize * STEP_SLABS;
    const RUN_SLABS: usize = (RUN * E::FORMAT.x.bytes() / SLAB_BYTES) as usize;

    /// Multiplies `S` strips from `first_strip`.
    #[inline(always)]
    unsafe fn side_by_side<const EIGHTS: usize, const S: usize>(
        sums: &mut Sums,
        span: &Span,
        stage: Shared,
        first_strip: usize,
    ) {
        let seat = |strip: usize| span.seat(first_strip + strip);
        let form = span.record();
        let mut words: [Words; STRIPS] = [zeros(), zeros(), zeros(), zeros()];
        unroll!(for run in 4 => {
            if run * Self::RUN_SLABS >= Self::SLABS {
                return;
            }
            let record = stage + span.records + ((run as u32 * RUN) >> form.group_shift) * form.bytes;
            let first_group = E::group(record, form, seat(0));
            let other = |strip: usize| if strip < S { E::group(record, form, seat(strip)) } else { first_group };
            let groups = [first_group, other(1), other(2), other(3)];
            // SAFETY: zero bits are a value of every type of sum.
            let mut parts: [[[E::Sum; 4]; EIGHTS]; S] = core::mem::zeroed();
            unroll!(for within in 4 => {
                if within >= Self::RUN_SLABS {
                    return;
                }
                let slab = run * Self::RUN_SLABS + within;
                if slab % STEP_SLABS == 0 {
                    let step = stage + span.codes + (slab / STEP_SLABS) as u32 * E::FORMAT.step_bytes();
                    unroll!(for strip in S => { words[strip] = load_words(E::FORMAT, step + 16 * seat(strip).thread(), 128) });
                }
                let mut b: [[u32; 4]; 4] = [zeros(), zeros(), zeros(), zeros()];
                unroll!(for eight in EIGHTS => {
                    let row = span.x(8 * eight as u32 + span.lane % 8) + span.lane / 8 * 16;
                    b[eight] = (stage + row + slab as u32 * SLAB_BYTES).load_matrices();
                });
                unroll!(for half in 2 => {
                    unroll!(for strip in S => {
                        let first = (2 * slab + half) % FRAGMENTS * 4;
                        let mut a: [u32; 4] = zeros();
                        unroll!(for i in 4 => { a[i] = E::register(&groups[strip], &words[strip], first + i) });
                        unroll!(for eight in EIGHTS => {
                            E::mma(&mut parts[strip][eight], a, [b[eight][2 * half], b[eight][2 * half + 1]]);
                        });
                    });
                });
            });
            unroll!(for strip in S => {
                let scales = if E::SCALES_SUMS { load_floats(record, form.float_bytes, seat(strip)) } else { [1.0, 1.0] };
                unroll!(for eight in EIGHTS => {
                    each_cell!(for cell in 4 => {
                        let part = E::settle(parts[strip][eight][cell.index()]).to_f32();
                        accumulate(&mut sums[eight][4 * (first_strip + strip) + cell.index()], part, scales[cell.row]);
                    });
                });
            });
        });
    }
}
