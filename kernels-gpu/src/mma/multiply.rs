//! The inner loop. Each fragment expands while the one before it is multiplied, and a round's last products come after
//! the barrier, while the next round's first is fetched. So the tensor cores have work throughout.

use super::ring::Ring;
use super::{Kernel, Share, Sums, STRIPS, TURN_STEPS};
use crate::arch;
use crate::fp8::convert::{widen_weights, WIDENED_UNIT};
use crate::fp8::stored::{dense_words, sparse_words};
use crate::layout::{Order, Scaling, STEP_X_BYTES};
use crate::params::{mma_x_bytes, MmaParams, Number, RecordForm};
use crate::target::Card;
use crate::tile::expand::{load_words, Expand, Groups, Words, FRAGMENTS};
use crate::tile::fragment::{each_cell, Seat};
use crate::tile::number::Sum;
use crate::tile::shared::{Shared, XTile};
use crate::tile::{unroll, zeros};
use crate::weight_only::load_floats;

/// The eights of tokens in the widest tile.
const MOST_EIGHTS: usize = 16;
/// The most sixteens of tokens by which loads of x run ahead of their products.
const MOST_AHEAD: usize = 4;

/// A fragment of each strip.
type Fragments = [[u32; 4]; STRIPS];

/// Where a thread finds its operands in a stage.
#[derive(Clone, Copy)]
struct Places {
    codes: u32,
    records: u32,
    /// Its `ldmatrix` row of x, for each of a step's fragments.
    x: [u32; FRAGMENTS],
    token_scales: u32,
    seats: [Seat; STRIPS],
}

/// What a thread has read of a burst's weights.
struct Weights<E: Expand> {
    words: [Words; STRIPS],
    groups: [Groups<E>; STRIPS],
}

/// The scales of a burst's sums: of each strip's two rows, and of each eight's two tokens.
struct Scales {
    rows: [[f32; 2]; STRIPS],
    tokens: [[u32; 2]; MOST_EIGHTS],
}

impl Scales {
    /// For a method that has no tokens' scales.
    #[inline(always)]
    fn ones() -> Self {
        // SAFETY: zero bits are a value of an array of `u32`.
        Scales { rows: [[1.0, 1.0], [1.0, 1.0]], tokens: unsafe { core::mem::zeroed() } }
    }
}

impl<C: Card, E: Expand, const R: usize> Kernel<C, E, R> {
    /// The products of a burst. A fragment of e4m3 that is widened makes two.
    const PRODUCTS: usize = (Self::BURST_STEPS as usize * FRAGMENTS) << Self::WIDENS as usize;
    const SIXTEENS: usize = R / 8;
    /// Whether expanding leaves so few registers that loads of x run only half as far ahead. Otherwise some cards' loops spill.
    const IS_CROWDED: bool = match (E::FORMAT.scaling, E::X, E::FORMAT.coding.order) {
        (Scaling::SubBlocks(_), ..) | (Scaling::Groups, Number::F16, _) => 2 * Self::SIXTEENS == MOST_EIGHTS,
        (.., Order::SparseRows) => Self::HAS_PARTS,
        _ => false,
    };
    const AHEAD: usize =
        if Self::SIXTEENS < MOST_AHEAD { Self::SIXTEENS } else { MOST_AHEAD >> Self::IS_CROWDED as usize };
    /// Whether each burst has sums of its own. FP8's accumulator keeps too few bits for more.
    const HAS_PARTS: bool = E::SCALES_SUMS || matches!(E::X, Number::E4m3) && !Self::WIDENS;

    /// The sums of the warp's share of a tile's steps.
    #[cfg_attr(target_os = "cuda", inline(always))]
    pub(super) unsafe fn multiply(
        params: &MmaParams,
        share: Share,
        ring: &mut Ring<C, E, R>,
        steps: u32,
    ) -> Sums<E::Sum, R> {
        let (record, places) = (params.gemm.problem.packed.record, Self::places(params, share));
        let rounds =
            (((steps / TURN_STEPS - 1) >> params.gemm.split.k_shift) + 1) * (TURN_STEPS / Self::BURST_STEPS);
        let mut sums: Sums<E::Sum, R> = [zeros(), zeros()];
        // With no addends, and no group that ends within a burst, the loop is one block of code, which ptxas can schedule as a whole.
        let may_end = E::SHORT_GROUPS && matches!(E::FORMAT.scaling, Scaling::Groups);
        if may_end && record.addends == 0 && 1 << record.group_shift >= Self::BURST_STEPS * E::FORMAT.step_k()
        {
            let simple = RecordForm { group_shift: u32::BITS - 1, addends: 0, ..record };
            Self::rounds(&mut sums, ring, rounds, places, &simple);
        } else {
            Self::rounds(&mut sums, ring, rounds, places, &record);
        }
        unroll!(for strip in STRIPS => {
            each_cell!(for cell in R => {
                let unit = E::UNITS[cell.row] * if Self::WIDENS { WIDENED_UNIT } else { 1.0 };
                sums[strip][cell.index()] = E::settle(sums[strip][cell.index()]).times(unit);
            });
        });
        sums
    }

    #[inline(always)]
    fn places(params: &MmaParams, share: Share) -> Places {
        let lane = arch::pin(share.lane);
        let first = XTile::new(Shared::at(share.turn * mma_x_bytes(C::TARGET, E::FORMAT, Self::TOKENS)));
        let x = |fragment: u32| {
            let row = first.byte(lane / 16 * 8 + lane % 8, 32 * fragment + lane / 8 % 2 * 16);
            arch::pin(row.raw() - Shared::at(0).raw())
        };
        let share = Share { lane, ..share };
        Places {
            codes: share.codes(params, Self::KIND),
            records: share.records(params),
            x: [x(0), x(1), x(2), x(3)],
            token_scales: params.gemm.shared.token_scales
                + 4 * (share.turn * Self::TOKENS + share.seat(0).token()),
            seats: [share.seat(0), share.seat(1)],
        }
    }

    #[cfg_attr(target_os = "cuda", inline(always))]
    unsafe fn rounds(
        sums: &mut Sums<E::Sum, R>,
        ring: &mut Ring<C, E, R>,
        mut rounds: u32,
        places: Places,
        record: &RecordForm,
    ) {
        ring.receive();
        ring.turn();
        let mut weights = Self::weights(ring.stage(), &places, record);
        let mut b: [[u32; 4]; MOST_AHEAD] = [zeros(), zeros(), zeros(), zeros()];
        unroll!(for sixteen in MOST_AHEAD => {
            if sixteen < Self::AHEAD {
                b[sixteen] = Self::load_x(ring.stage(), &places, 0, sixteen);
            }
        });
        let mut next_a = Self::expand(&mut weights, ring.stage(), &places, record, 0);
        // With a way around the loop, ptxas keeps a second set of sums, and spills.
        loop {
            arch::keep_rolled();
            ring.refill();
            let mut parts: Sums<E::Sum, R> = [zeros(), zeros()];
            let mut scales = Scales::ones();
            unroll!(for product in 8 => {
                if product >= Self::PRODUCTS {
                    return;
                }
                let (a, next) = (next_a, (product + 1) % Self::PRODUCTS);
                unroll!(for sixteen in R / 8 => {
                    let ahead = sixteen + Self::AHEAD;
                    if ahead == Self::SIXTEENS {
                        // Widening takes a while, and needs only this thread's own copies.
                        if product + 1 + 2 * Self::WIDENS as usize == Self::PRODUCTS {
                            ring.receive();
                        }
                        if next == 0 {
                            scales = Self::scales(ring.stage(), &places, record);
                            ring.turn();
                            weights = Self::weights(ring.stage(), &places, record);
                        }
                        next_a = Self::expand(&mut weights, ring.stage(), &places, record, next);
                    }
                    let slot = &mut b[(product * Self::SIXTEENS + sixteen) % Self::AHEAD];
                    let owner = if ahead < Self::SIXTEENS { product } else { next };
                    let own = core::mem::replace(slot, Self::load_x(ring.stage(), &places, owner, ahead % Self::SIXTEENS));
                    Self::add(if Self::HAS_PARTS { &mut parts } else { &mut *sums }, sixteen, &a, own);
                });
            });
            Self::add_parts(sums, &parts, &scales);
            rounds = arch::pin(rounds - 1);
            if rounds == 0 {
                return;
            }
        }
    }

    #[inline(always)]
    unsafe fn weights(stage: Shared, places: &Places, record: &RecordForm) -> Weights<E> {
        let groups = |strip: usize| Groups::new(stage + places.records, record, places.seats[strip]);
        Weights { words: Self::words(stage, places, 0), groups: [groups(0), groups(1)] }
    }

    #[inline(always)]
    unsafe fn words(stage: Shared, places: &Places, step: u32) -> [Words; STRIPS] {
        let step = stage + places.codes + step * E::FORMAT.step_bytes();
        let mut words = [zeros(), zeros()];
        unroll!(for strip in STRIPS => {
            let seat = places.seats[strip];
            words[strip] = match E::FORMAT.coding.order {
                Order::Fragments | Order::Matrices => load_words(E::FORMAT, step + 16 * seat.thread(), 128),
                Order::Rows => dense_words(step, seat),
                Order::SparseRows => sparse_words(step, seat),
            };
        });
        words
    }

    /// The A operands of one of a burst's products. Take them in order.
    #[cfg_attr(target_os = "cuda", inline(always))]
    unsafe fn expand(
        weights: &mut Weights<E>,
        stage: Shared,
        places: &Places,
        record: &RecordForm,
        product: usize,
    ) -> Fragments {
        let index = product >> Self::WIDENS as usize;
        if index == FRAGMENTS {
            weights.words = Self::words(stage, places, 1);
        }
        let mut a: Fragments = [zeros(), zeros()];
        unroll!(for strip in STRIPS => {
            a[strip] = weights.groups[strip].fragment(&weights.words[strip], index, record, places.seats[strip]);
            if Self::WIDENS {
                unroll!(for i in 4 => { a[strip][i] = widen_weights(a[strip][i], product % 2) });
            }
        });
        a
    }

    /// The B operands of sixteen tokens in one of a burst's products.
    #[inline(always)]
    unsafe fn load_x(stage: Shared, places: &Places, product: usize, sixteen: usize) -> [u32; 4] {
        let (tile, fragment) = if Self::WIDENS {
            (product % 2, product / 2)
        } else {
            (product / FRAGMENTS, product % FRAGMENTS)
        };
        (stage + places.x[fragment] + (tile as u32 * Self::X_BYTES + sixteen as u32 * 16 * STEP_X_BYTES))
            .load_matrices()
    }

    #[inline(always)]
    unsafe fn add(sums: &mut Sums<E::Sum, R>, sixteen: usize, a: &Fragments, b: [u32; 4]) {
        unroll!(for half in 2 => {
            unroll!(for strip in STRIPS => {
                let (mut d, first) = (zeros(), 8 * sixteen + 4 * half);
                unroll!(for i in 4 => { d[i] = sums[strip][first + i] });
                Self::mma(&mut d, a[strip], [b[2 * half], b[2 * half + 1]]);
                unroll!(for i in 4 => { sums[strip][first + i] = d[i] });
            });
        });
    }

    #[inline(always)]
    unsafe fn mma(d: &mut [E::Sum; 4], a: [u32; 4], b: [u32; 2]) {
        if !matches!(E::X, Number::E4m3) {
            return E::mma(d, a, b);
        }
        let mut reals: [f32; 4] = zeros();
        unroll!(for i in 4 => { reals[i] = d[i].to_f32() });
        if Self::WIDENS {
            arch::mma_f16(&mut reals, a, b);
        } else {
            arch::mma_e4m3(&mut reals, a, b);
        }
        unroll!(for i in 4 => { d[i] = Sum::from_f32(reals[i]) });
    }

    #[inline(always)]
    unsafe fn scales(stage: Shared, places: &Places, record: &RecordForm) -> Scales {
        let mut scales = Scales::ones();
        if E::SCALES_SUMS {
            let float_bytes = if E::METHOD.has_block_scales() { 4 } else { record.float_bytes };
            unroll!(for strip in STRIPS => {
                scales.rows[strip] = load_floats(stage + places.records, float_bytes, places.seats[strip]);
            });
        }
        if E::METHOD.has_block_scales() {
            unroll!(for eight in R / 4 => {
                scales.tokens[eight] = (stage + places.token_scales + 32 * eight as u32).load_u32x2();
            });
        }
        scales
    }

    #[inline(always)]
    fn add_parts(sums: &mut Sums<E::Sum, R>, parts: &Sums<E::Sum, R>, scales: &Scales) {
        if !Self::HAS_PARTS {
            return;
        }
        unroll!(for strip in STRIPS => {
            each_cell!(for cell in R => {
                let mut scale = scales.rows[strip][cell.row];
                if E::METHOD.has_block_scales() {
                    scale *= f32::from_bits(scales.tokens[cell.eight][cell.token]);
                }
                let (part, sum) = (parts[strip][cell.index()], &mut sums[strip][cell.index()]);
                *sum = Sum::from_f32(arch::fma(part.to_f32(), scale, sum.to_f32()));
            });
        });
    }
}
