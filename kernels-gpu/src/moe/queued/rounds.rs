//! The inner loops: one row tile by one round of x, at any width.

use core::marker::PhantomData;

use crate::arch;
use crate::fp8::Step;
use crate::layout::Format;
use crate::method::Method;
use crate::params::{queued_round_steps, Number, RecordForm};
use crate::tile::expand::{load_words, multiply_steps, Expand};
use crate::tile::fragment::{each_cell, Cell, Seat};
use crate::tile::inner_loop::Burst;
use crate::tile::number::Sum;
use crate::tile::shared::{Shared, XTile};
use crate::tile::{accumulate, unroll, zeros};
use crate::weight_only::load_floats;

/// The most sums that are promoted at once. A wider tile goes in two parts.
pub const LARGEST_PARTIAL: usize = 40;

/// Beside more sums than this, the registers hold only one step's fragments.
const MOST_SUMS_BESIDE_TWO_STEPS: usize = 40;

/// Where a warpgroup finds one round's operands.
#[derive(Clone, Copy)]
pub struct Round {
    pub x: Shared,
    pub codes: Shared,
    pub record: Shared,
    pub x_scales: Shared,
    pub seat: Seat,
}

impl Round {
    #[inline(always)]
    fn burst(self) -> Burst {
        let Round { x, codes, record, x_scales, seat } = self;
        Burst { x: XTile::new(x), codes, record, token_scales: x_scales, seat, next: None }
    }
}

/// An inner loop. `R` is the sums in each thread, which is half the tile's tokens.
pub trait RoundProduct {
    type Sum: Sum;
    const FORMAT: Format;
    const METHOD: Method;
    /// The type of x.
    const X: Number;
    /// What takes its place for up to `MOST_FEW_TOKENS`, and for one unit of them, if [`Self::has_narrow_loops`].
    type ForFew: RoundProduct;
    type ForOneUnit: RoundProduct;
    /// Whether the tensor cores read shared memory themselves.
    const IS_ASYNC: bool = true;

    #[inline(always)]
    fn has_narrow_loops(_record: &RecordForm) -> bool {
        false
    }

    /// When it returns, the warp has finished reading the round. `partial` is its own from one round to the next.
    unsafe fn multiply<const R: usize>(
        sums: &mut [Self::Sum; R],
        partial: &mut [f32; LARGEST_PARTIAL],
        round: Round,
        record: &RecordForm,
    );

    /// The true value of a finished sum of one of the thread's two rows.
    fn settle(sum: Self::Sum, row: usize) -> f32;
}

/// For codes that expand, and are scaled if at all, in registers. `C` leaves the same codes unscaled.
pub struct Scaling<E, C>(PhantomData<(E, C)>);

impl<E: Expand, C: Expand> RoundProduct for Scaling<E, C> {
    type ForFew = Summing<C, false>;
    type ForOneUnit = Summing<C, true>;
    type Sum = E::Sum;
    const FORMAT: Format = E::FORMAT;
    const METHOD: Method = E::METHOD;
    const X: Number = E::X;

    /// They need one scale for a whole round, and no addends.
    #[inline(always)]
    fn has_narrow_loops(record: &RecordForm) -> bool {
        C::SCALES_SUMS && record.addends == 0 && (2 * C::FORMAT.step_k() - 1) >> record.group_shift == 0
    }

    #[cfg_attr(target_os = "cuda", inline(always))]
    unsafe fn multiply<const R: usize>(
        sums: &mut [E::Sum; R],
        _: &mut [f32; LARGEST_PARTIAL],
        round: Round,
        record: &RecordForm,
    ) {
        let first = round.burst();
        let steps = queued_round_steps(E::FORMAT) as usize;
        if R <= MOST_SUMS_BESIDE_TWO_STEPS || steps == 1 {
            return multiply_steps::<E, R>(sums, first, steps, record, true);
        }
        let second = Burst {
            x: first.x.skip_rows(2 * R as u32),
            codes: first.codes + E::FORMAT.step_bytes(),
            record: first.record + (E::FORMAT.step_k() >> record.group_shift) * record.bytes,
            ..first
        };
        multiply_steps::<E, R>(sums, first, 1, record, true);
        multiply_steps::<E, R>(sums, second, 1, record, true);
    }

    #[inline(always)]
    fn settle(sum: E::Sum, _: usize) -> f32 {
        E::settle(sum).to_f32()
    }
}

/// Multiplies a round's codes unscaled, and then scales its sums in f32, which halves the work of expanding them.
/// For a few tokens `mma` is the faster, since no warp waits for another.
pub struct Summing<C, const ON_MMA: bool>(PhantomData<C>);

impl<C: Expand, const ON_MMA: bool> RoundProduct for Summing<C, ON_MMA> {
    type ForFew = Self;
    type ForOneUnit = Self;
    type Sum = f32;
    const FORMAT: Format = C::FORMAT;
    const METHOD: Method = C::METHOD;
    const X: Number = C::X;
    const IS_ASYNC: bool = !ON_MMA;

    #[cfg_attr(target_os = "cuda", inline(always))]
    unsafe fn multiply<const R: usize>(
        sums: &mut [f32; R],
        partial: &mut [f32; LARGEST_PARTIAL],
        round: Round,
        record: &RecordForm,
    ) {
        if ON_MMA {
            return Self::on_mma(sums, round, record);
        }
        let (partial, first) = (&mut *partial.as_mut_ptr().cast::<[C::Sum; R]>(), round.burst());
        let steps = queued_round_steps(C::FORMAT) as usize;
        if 2 * R < MOST_SUMS_BESIDE_TWO_STEPS || steps == 1 {
            multiply_steps::<C, R>(partial, first, steps, record, false);
        } else {
            let second = Burst {
                x: first.x.skip_rows(2 * R as u32),
                codes: first.codes + C::FORMAT.step_bytes(),
                ..first
            };
            multiply_steps::<C, R>(partial, first, 1, record, false);
            multiply_steps::<C, R>(partial, second, 1, record, true);
        }
        let scales = load_floats(round.record, record.float_bytes, round.seat);
        each_cell!(for cell in R => { accumulate(&mut sums[cell.index()], partial[cell.index()].to_f32(), scales[cell.row]) });
    }

    #[inline(always)]
    fn settle(sum: f32, row: usize) -> f32 {
        sum * C::UNITS[row]
    }
}

impl<C: Expand, const ON_MMA: bool> Summing<C, ON_MMA> {
    #[cfg_attr(target_os = "cuda", inline(always))]
    unsafe fn on_mma<const R: usize>(sums: &mut [f32; R], round: Round, record: &RecordForm) {
        let (x, seat) = (XTile::new(round.x), round.seat);
        let group = C::group(round.record, record, seat);
        let scales = load_floats(round.record, record.float_bytes, seat);
        // SAFETY: zero bits are a value of every type of sum.
        let mut parts: [[C::Sum; 4]; 4] = core::mem::zeroed();
        unroll!(for step in 2 => {
            let words = load_words(C::FORMAT, round.codes + step as u32 * C::FORMAT.step_bytes() + 16 * seat.thread(), 128);
            unroll!(for slab in 2 => {
                let mut b: [[u32; 4]; 4] = [zeros(), zeros(), zeros(), zeros()];
                unroll!(for eight in R / 4 => {
                    let rows = x.skip_rows((2 * R * step + 8 * eight) as u32);
                    b[eight] = rows.byte(seat.lane % 8, 64 * slab as u32 + seat.lane / 8 * 16).load_matrices();
                });
                unroll!(for half in 2 => {
                    let mut a: [u32; 4] = zeros();
                    unroll!(for i in 4 => { a[i] = C::register(&group, &words, 8 * slab + 4 * half + i) });
                    unroll!(for eight in R / 4 => { C::mma(&mut parts[eight], a, [b[eight][2 * half], b[eight][2 * half + 1]]) });
                });
            });
        });
        each_cell!(for cell in R => {
            accumulate(&mut sums[cell.index()], parts[cell.eight][cell.index() % 4].to_f32(), scales[cell.row]);
        });
    }
}

/// For e4m3. Scales each step's sums in f32 by its rows' and its tokens' scales, of whatever kind those are.
pub struct Promoting<S>(PhantomData<S>);

impl<S: Step> RoundProduct for Promoting<S> {
    type ForFew = Self;
    type ForOneUnit = Self;
    type Sum = f32;
    const FORMAT: Format = S::FORMAT;
    const METHOD: Method = Method::BlockScaled;
    const X: Number = Number::E4m3;

    #[cfg_attr(target_os = "cuda", inline(always))]
    unsafe fn multiply<const R: usize>(
        sums: &mut [f32; R],
        partial: &mut [f32; LARGEST_PARTIAL],
        round: Round,
        record: &RecordForm,
    ) {
        let rows = if record.bytes != 0 { load_floats(round.record, 4, round.seat) } else { [1.0, 1.0] };
        match R {
            48 => {
                unroll!(for part in 2 => { Self::add_part::<R, 24>(sums, partial, round, rows, 24 * part) })
            }
            56 | 64 => {
                unroll!(for part in 4 => { Self::add_part::<R, 16>(sums, partial, round, rows, 16 * part) })
            }
            _ => Self::add_part::<R, R>(sums, partial, round, rows, 0),
        }
    }

    #[inline(always)]
    fn settle(sum: f32, _: usize) -> f32 {
        sum
    }
}

impl<S: Step> Promoting<S> {
    /// Adds to `P` sums from `first`.
    #[cfg_attr(target_os = "cuda", inline(always))]
    unsafe fn add_part<const R: usize, const P: usize>(
        sums: &mut [f32; R],
        partial: &mut [f32; LARGEST_PARTIAL],
        round: Round,
        rows: [f32; 2],
        first: usize,
    ) {
        let partial = &mut *partial.as_mut_ptr().cast::<[f32; P]>();
        // ptxas serialises parts of different sizes, so a short last one starts early, and drops what it repeats.
        let (first, repeated) = (first.min(R - P), first.saturating_sub(R - P));
        S::start(partial, round.burst(), 2 * first as u32, false);
        arch::wgmma_wait_f32(partial);
        // A thread's scales for 16 tokens are neighbours.
        unroll!(for set in P / 8 => {
            let tokens = (round.x_scales + 8 * (first + 8 * set) as u32 + 8 * round.seat.token()).load_u32x4();
            unroll!(for i in 8 => {
                if i < P && 8 * set >= repeated {
                    let cell = Cell::of(i);
                    let scale = rows[cell.row] * f32::from_bits(tokens[2 * cell.eight + cell.token]);
                    accumulate(&mut sums[first + 8 * set + i], partial[8 * set + i], scale);
                }
            });
        });
    }
}
