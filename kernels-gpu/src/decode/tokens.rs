//! The three ways in which the loading warps bring each round's x into its stage.
//!
//! A thread has one vector of the round's columns, for one token or a few. Past the block's columns it writes zeros.
//!
//! A norm's root needs the whole row, so it multiplies the sums instead. Until then `x * weight` can have any size, and
//! so it is kept in bf16 whatever x is.

use core::marker::PhantomData;

use super::ring::Ring;
use super::share::Share;
use crate::arch;
use crate::params::{
    span_columns, span_vector_shift, DecodeParams, Number, DECODE_LOADERS, DECODE_TOKENS, VECTOR,
    WEIGHED_TOKENS, ZERO_COLUMN,
};
use crate::prologue::norm::{self, Floats};
use crate::target::Card;
use crate::tile::expand::Expand;
use crate::tile::number::{Bf16, Half};
use crate::tile::shared::Shared;
use crate::tile::{pin_address, rejoin, rolled, unroll, zeros, MULTIPLIERS_BARRIER};

const THREADS: u32 = 32 * DECODE_LOADERS;
const ELEMENTS: usize = VECTOR as usize;
const TOKENS: usize = WEIGHED_TOKENS as usize;

/// Whether the block applies a norm. Only the kernels for bf16 can.
#[inline(always)]
pub fn has_norm<E: Expand>(params: &DecodeParams) -> bool {
    E::X == Number::Bf16 && params.problem.norm.factors != 0
}

/// Clears each token's parts of its sum of squares, since a loading warp writes only those of its own tokens.
#[inline(always)]
pub unsafe fn clear_squares(params: &DecodeParams) {
    if arch::thread_index() < DECODE_TOKENS {
        Shared::at(params.shared.squares + 4 * DECODE_LOADERS * arch::thread_index()).store_u32x4(zeros());
    }
    rejoin();
}

/// A way to bring x. Making one reads only what never changes.
pub trait Feed {
    /// Comes once, after the wait for the previous kernel.
    #[inline(always)]
    unsafe fn start(&mut self) {}

    /// Puts the next round in the current stage, which is free.
    unsafe fn fill(&mut self, ring: &Ring);

    /// Comes after the last round.
    #[inline(always)]
    unsafe fn end(&self) {}
}

/// A thread's vectors.
pub struct Place<'a> {
    params: &'a DecodeParams,
    loader: u32,
    /// The base-2 logarithm of the vectors that a token has in a round.
    shift: u32,
    /// Its first token, and how many it has, at steps of [`Place::token_step`].
    token: u32,
    tokens: u32,
    /// The most that any lane of the warp has.
    warp_tokens: u32,
    /// Its first column in the next round to be read, and the end of the block's columns.
    column: u32,
    end: u32,
    /// Its first token's vector in the first stage.
    to: Shared,
}

impl<'a> Place<'a> {
    #[inline(always)]
    pub fn new<E: Expand>(params: &'a DecodeParams, share: Share, loader: u32) -> Self {
        let shift = params.split.k_shift + span_vector_shift(E::FORMAT);
        let thread = arch::thread_index() % THREADS;
        let vector = thread & ((1 << shift) - 1);
        let token = thread >> shift;
        let step_shift = THREADS.trailing_zeros() - shift;
        let tokens_from =
            |first: u32| arch::pin((params.problem.m + (1 << step_shift) - 1 - first) >> step_shift);
        Place {
            params,
            loader,
            shift,
            token,
            tokens: tokens_from(token),
            warp_tokens: tokens_from((32 * loader) >> shift),
            column: share.block_span * span_columns(E::FORMAT) + VECTOR * vector,
            end: arch::pin(
                params.packed_columns.min((share.block_span + share.block_spans) * span_columns(E::FORMAT)),
            ),
            to: (Shared::at(params.shared.x) + token * params.shared.token_pitch + 16 * vector).pinned(),
        }
    }

    #[inline(always)]
    fn token_step(&self) -> u32 {
        THREADS >> self.shift
    }

    /// Calls `visit` for each of the warp's first few tokens, with whether this lane has it, and its place in a stage.
    #[inline(always)]
    fn each_token(&self, ring: &Ring, mut visit: impl FnMut(usize, bool, Shared)) {
        let to = |index: u32| ring.at(self.to) + index * self.token_step() * self.params.shared.token_pitch;
        nested(
            self.warp_tokens,
            #[inline(always)]
            |i| visit(i, (i as u32) < self.tokens, to(i as u32)),
        );
    }

    /// Its first token's row of x, and the bytes to its next.
    #[inline(always)]
    fn rows(&self) -> (u64, u64) {
        let x = &self.params.problem.x;
        (
            pin_address(x.address + self.token as u64 * x.pitch),
            pin_address(x.pitch * self.token_step() as u64),
        )
    }

    #[inline(always)]
    fn advance(&mut self) {
        self.column += VECTOR << self.shift;
    }

    /// A column at which the tables of a norm or a gather have a whole vector. Past the end any will do.
    #[inline(always)]
    fn table_column(&self) -> u32 {
        self.column.min((self.end - 1) / VECTOR * VECTOR)
    }

    /// Later rounds' entries of a table would come from memory, behind the weights. One block fetches them for all.
    #[inline(always)]
    unsafe fn prefetch<C: Card>(&self, table: u64) {
        if C::TARGET.bulk_copies && arch::block_index() == 0 && self.loader == 0 && arch::elect_one() {
            arch::bulk_prefetch(table, (self.params.packed_columns + VECTOR - 1) / VECTOR * 4 * VECTOR);
        }
        rejoin();
    }

    /// Stores this warp's part of the sum of squares of each of its tokens.
    #[cfg_attr(target_os = "cuda", inline(always))]
    unsafe fn leave_squares(&self, mut squares: [f32; TOKENS]) {
        let lane = arch::thread_index() % 32;
        unroll!(for bit in 5 => {
            unroll!(for i in TOKENS => {
                let other = f32::from_bits(arch::shuffle(squares[i].to_bits(), lane ^ (1 << bit)));
                squares[i] += if (bit as u32) < self.shift { other } else { 0.0 };
            });
        });
        unroll!(for i in TOKENS => {
            let token = self.token + i as u32 * self.token_step();
            if (lane & ((1 << self.shift) - 1) == 0) & ((i as u32) < self.tokens) {
                let part = Shared::at(self.params.shared.squares + 4 * (DECODE_LOADERS * token + self.loader));
                part.store_u32(squares[i].to_bits());
            }
        });
        rejoin();
    }
}

/// A vector times a norm's factors, in bf16. Its squares join `squares`.
#[inline(always)]
fn weigh(number: Number, vector: [u32; 4], factors: &Floats, squares: &mut f32) -> [u32; 4] {
    let values = norm::widened(number, vector);
    *squares += norm::squares(&values);
    let values = norm::weighted(values, factors);
    let mut pairs: [u32; 4] = zeros();
    unroll!(for pair in 4 => { pairs[pair] = Bf16::pack(values[2 * pair], values[2 * pair + 1]) });
    pairs
}

/// An unrolled loop over up to four tokens, which leaves at the first that is missing.
#[inline(always)]
fn nested(count: u32, mut body: impl FnMut(usize)) {
    const _: () = assert!(TOKENS == 4);
    if count > 0 {
        body(0);
        if count > 1 {
            body(1);
            if count > 2 {
                body(2);
                if count > 3 {
                    body(3);
                }
            }
        }
    }
}

/// x as it is, by `cp.async`.
pub struct Copied<'a> {
    place: Place<'a>,
    rows: (u64, u64),
}

impl<'a> Copied<'a> {
    #[inline(always)]
    pub fn new(place: Place<'a>) -> Self {
        Copied { rows: place.rows(), place }
    }
}

impl Feed for Copied<'_> {
    #[cfg_attr(target_os = "cuda", inline(always))]
    unsafe fn fill(&mut self, ring: &Ring) {
        let place = &self.place;
        let (row, row_step) = self.rows;
        let mut from = row + 2 * place.table_column() as u64;
        let mut to = ring.at(place.to);
        let bytes = 2 * place.end.saturating_sub(place.column).min(VECTOR);
        rolled(
            place.warp_tokens,
            #[inline(always)]
            |token| {
                if token < place.tokens {
                    arch::async_copy_16(to.raw(), from, bytes);
                }
                rejoin();
                from += row_step;
                to = to + place.params.shared.token_pitch * place.token_step();
            },
        );
        self.place.advance();
    }
}

/// x times a norm's factors. Each round is read into registers while the one before it is in flight. K is whole vectors.
pub struct Weighed<'a> {
    place: Place<'a>,
    rows: (u64, u64),
    vectors: [[u32; 4]; TOKENS],
    factors: Floats,
    squares: [f32; TOKENS],
}

impl<'a> Weighed<'a> {
    #[inline(always)]
    pub unsafe fn new<C: Card>(place: Place<'a>) -> Self {
        let norm = &place.params.problem.norm;
        let factors = norm::factors(norm, place.table_column());
        place.prefetch::<C>(norm.factors);
        Weighed {
            rows: place.rows(),
            place,
            vectors: [zeros(), zeros(), zeros(), zeros()],
            factors,
            squares: zeros(),
        }
    }

    #[cfg_attr(target_os = "cuda", inline(always))]
    unsafe fn read(&mut self) {
        let Weighed { place, vectors, rows: (row, row_step), .. } = self;
        let from = *row + 2 * place.column as u64;
        nested(
            place.warp_tokens,
            #[inline(always)]
            |i| {
                vectors[i] = zeros();
                if ((i as u32) < place.tokens) & (place.column < place.end) {
                    vectors[i] = arch::load_global_u32x4(from + i as u64 * *row_step);
                }
            },
        );
    }
}

impl Feed for Weighed<'_> {
    #[inline(always)]
    unsafe fn start(&mut self) {
        self.read();
    }

    #[cfg_attr(target_os = "cuda", inline(always))]
    unsafe fn fill(&mut self, ring: &Ring) {
        let Weighed { place, vectors, factors, squares, .. } = self;
        let problem = &place.params.problem;
        place.each_token(
            ring,
            #[inline(always)]
            |i, exists, to| {
                let weighed = weigh(problem.x.number, vectors[i], factors, &mut squares[i]);
                if exists {
                    to.store_u32x4(weighed);
                }
            },
        );
        ring.full().arrive();
        place.advance();
        if place.warp_tokens != 0 {
            *factors = norm::factors(&problem.norm, place.table_column());
            self.read();
        }
        rejoin();
    }

    #[inline(always)]
    unsafe fn end(&self) {
        self.place.leave_squares(self.squares);
    }
}

/// x in the weights' order of columns, times any norm's factors. All of x is copied to shared memory first, where
/// scattered reads are cheap. K is whole vectors.
pub struct Gathered<'a, E> {
    place: Place<'a>,
    /// The next round's columns of x, and their factors.
    columns: [u32; ELEMENTS],
    factors: Floats,
    squares: [f32; TOKENS],
    weights: PhantomData<E>,
}

impl<'a, E: Expand> Gathered<'a, E> {
    #[inline(always)]
    pub unsafe fn new<C: Card>(place: Place<'a>) -> Self {
        let params = place.params;
        let mut feed =
            Gathered { place, columns: zeros(), factors: zeros(), squares: zeros(), weights: PhantomData };
        feed.read_tables();
        feed.place.prefetch::<C>(params.columns);
        if has_norm::<E>(params) {
            feed.place.prefetch::<C>(params.problem.norm.factors);
        }
        feed
    }

    #[inline(always)]
    unsafe fn read_tables(&mut self) {
        let (params, column) = (self.place.params, self.place.table_column());
        unroll!(for half in 2 => {
            let words = arch::load_global_u32x4(params.columns + 4 * column as u64 + 16 * half as u64);
            unroll!(for i in 4 => { self.columns[4 * half + i] = words[i] });
        });
        if has_norm::<E>(params) {
            self.factors = norm::factors(&params.problem.norm, column);
        }
    }

    /// A token's row of the copy. It ends with a vector of zeros, which stands for the columns that x lacks.
    #[inline(always)]
    fn row(params: &DecodeParams, token: u32) -> Shared {
        Shared::at(params.shared.whole_x) + token * 2 * (params.problem.x.columns + VECTOR)
    }
}

impl<E: Expand> Feed for Gathered<'_, E> {
    #[cfg_attr(target_os = "cuda", inline(always))]
    unsafe fn start(&mut self) {
        let params = self.place.params;
        let x = &params.problem.x;
        rolled(
            params.problem.m,
            #[inline(always)]
            |token| {
                let mut column = VECTOR * (arch::thread_index() % THREADS);
                while column < x.columns {
                    arch::async_copy_16(
                        (Self::row(params, token) + 2 * column).raw(),
                        x.at(token, column),
                        16,
                    );
                    column += VECTOR * THREADS;
                }
                if column == x.columns {
                    (Self::row(params, token) + 2 * column).store_u32x4(zeros());
                }
                rejoin();
            },
        );
        arch::commit_async_copies();
        arch::wait_for_async_copies::<0>();
        arch::sync_threads(MULTIPLIERS_BARRIER + 1, THREADS);
    }

    #[cfg_attr(target_os = "cuda", inline(always))]
    unsafe fn fill(&mut self, ring: &Ring) {
        let Gathered { place, columns, factors, squares, .. } = self;
        let params = place.params;
        let x = &params.problem.x;
        let past_the_end = if place.column < place.end { 0 } else { ZERO_COLUMN };
        place.each_token(
            ring,
            #[inline(always)]
            |i, exists, to| {
                let row = Self::row(
                    params,
                    (place.token + i as u32 * place.token_step()).min(params.problem.m - 1),
                );
                let element =
                    |index: usize| (row + 2 * (columns[index] | past_the_end).min(x.columns)).load_u16();
                let mut vector: [u32; 4] = zeros();
                unroll!(for pair in 4 => { vector[pair] = element(2 * pair) | element(2 * pair + 1) << 16 });
                if has_norm::<E>(params) {
                    vector = weigh(x.number, vector, factors, &mut squares[i]);
                }
                if exists {
                    to.store_u32x4(vector);
                }
            },
        );
        ring.full().arrive();
        place.advance();
        if place.warp_tokens != 0 {
            self.read_tables();
        }
        rejoin();
    }

    #[inline(always)]
    unsafe fn end(&self) {
        if has_norm::<E>(self.place.params) {
            self.place.leave_squares(self.squares);
        }
    }
}
