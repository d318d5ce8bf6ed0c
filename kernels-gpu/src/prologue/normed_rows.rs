//! The row kernel of a layer with a norm, and the one that finds a whole tensor's scale before it.
//!
//! A block takes whole rows, since every element needs its row's sum of squares.

use super::norm::{self, Floats, Totals};
use super::rows::{block_scale, row_scale};
use super::{allow_next_kernel, quantize, read, wait_for_previous_kernel};
use crate::arch;
use crate::layout::Quantizer;
use crate::params::{NormedParams, Number, ScaleSource, NORMED_SHARED_BYTES, QUANTIZE_THREADS, VECTOR};
use crate::target::Card;
use crate::tile::number::{Bf16, Half, F16};
use crate::tile::shared::Shared;
use crate::tile::{unroll, zeros};

const WARPS: usize = QUANTIZE_THREADS as usize / 32;

/// The columns that a block covers with one load from each thread.
const SWEEP: u32 = VECTOR * QUANTIZE_THREADS;

/// The most vectors of a row that a thread keeps in registers.
const HELD: usize = 4;

/// Normalises each row, and writes it: quantised, or else in its own type.
#[cfg_attr(target_os = "cuda", inline(always))]
pub unsafe fn prologue<C: Card>(params: &NormedParams, quantizer: Option<Quantizer>) {
    allow_next_kernel::<C>();
    Row::specialized(
        params,
        #[inline(always)]
        |mut row| {
            row.for_each::<C>(
                quantizer.is_some(),
                #[inline(always)]
                |row, totals| match quantizer {
                    Some(quantizer) => write_codes::<C>(row, totals, quantizer),
                    None => write_halves(row, totals),
                },
            )
        },
    );
}

/// Raises the tensor's e4m3 scale, which has been reset, to suit this block's rows.
#[cfg_attr(target_os = "cuda", inline(always))]
pub unsafe fn tensor_scale<C: Card>(params: &NormedParams) {
    allow_next_kernel::<C>();
    Row::specialized(
        params,
        #[inline(always)]
        |mut row| {
            let mut largest = 0f32;
            row.for_each::<C>(
                true,
                #[inline(always)]
                |_, totals| {
                    let own =
                        f32::from_bits(totals.largest) * norm::inverse_rms(&params.norm, totals.squares);
                    // NaN fails the comparison, so that one token's NaN leaves the others' scale alone.
                    largest = if own > largest { own } else { largest };
                },
            );
            if arch::thread_index() == 0 {
                let scale = quantize::scale(Quantizer::E4m3, largest);
                arch::raise_global_u32(params.rows.scales.address, scale.to_bits());
            }
        },
    );
}

#[cfg_attr(target_os = "cuda", inline(always))]
unsafe fn write_halves(row: &Row, totals: Totals) {
    let to = &row.params.rows.to;
    let inverse_rms = norm::inverse_rms(&row.params.norm, totals.squares);
    row.for_each_vector(
        #[inline(always)]
        |column, x, factors| {
            let values = norm::times(norm::weighted(x, factors), inverse_rms);
            let mut pairs: [u32; 4] = zeros();
            unroll!(for i in 4 => {
                let [low, high] = [values[2 * i], values[2 * i + 1]];
                pairs[i] = if row.number == Number::Bf16 { Bf16::pack(low, high) } else { F16::pack(low, high) };
            });
            if column < to.columns {
                arch::store_global_u32x4(to.address + row.index as u64 * to.pitch + 2 * column as u64, pairs);
            }
        },
    );
}

#[cfg_attr(target_os = "cuda", inline(always))]
unsafe fn write_codes<C: Card>(row: &Row, totals: Totals, quantizer: Quantizer) {
    let params = &row.params.rows;
    let inverse_rms = norm::inverse_rms(&row.params.norm, totals.squares);
    // Only e4m3 has block scales. A pass for each kind keeps the commoner one short and in one piece.
    if matches!(quantizer, Quantizer::E4m3) && params.source == ScaleSource::Block {
        write_scaled::<C>(
            row,
            inverse_rms,
            quantizer,
            #[inline(always)]
            |column, values| {
                block_scale(params, row.index, column, quantizer, norm::largest_bits(values), f32::from_bits)
            },
        );
    } else {
        let scale =
            row_scale(params, row.index, true, quantizer, || f32::from_bits(totals.largest) * inverse_rms);
        write_scaled::<C>(row, inverse_rms, quantizer, |_, _| scale);
    }
}

/// `scale` gives the scale of the normalised vector at a column.
#[cfg_attr(target_os = "cuda", inline(always))]
unsafe fn write_scaled<C: Card>(
    row: &Row,
    inverse_rms: f32,
    quantizer: Quantizer,
    scale: impl Fn(u32, &Floats) -> f32,
) {
    let to = &row.params.rows.to;
    row.for_each_vector(
        #[inline(always)]
        |column, x, factors| {
            let values = norm::times(norm::weighted(x, factors), inverse_rms);
            let rounding =
                quantize::Rounding { quantizer, zero_point: row.params.rows.zero_point, target: C::TARGET };
            let codes = norm::codes(rounding, values, scale(column, &values));
            let codes = if quantize::interleaves(&row.params.rows, quantizer) {
                quantize::interleaved(codes)
            } else {
                codes
            };
            if column < to.columns {
                arch::store_global_u32x2(to.address + row.index as u64 * to.pitch + column as u64, codes);
            }
        },
    );
}

/// A thread's part of the row that its block has come to.
struct Row<'a> {
    params: &'a NormedParams,
    number: Number,
    index: u32,
    /// Whether the row and its factors are in the two arrays. If not, each pass reads them.
    is_held: bool,
    vectors: [[u32; 4]; HELD],
    factors: [Floats; HELD],
}

impl<'a> Row<'a> {
    /// Compiles `work` for held rows of each type, and for all others, so that the first two are short code in one
    /// piece. It reads only what never changes.
    #[inline(always)]
    unsafe fn specialized(params: &'a NormedParams, work: impl Fn(Self)) {
        let from = &params.rows.from;
        let misalignment = (from.address | from.pitch | (2 * from.columns) as u64) % 16;
        if params.rows.columns | misalignment != 0 || from.columns > HELD as u32 * SWEEP {
            work(Row::new(params, from.number, false));
        } else if from.number == Number::Bf16 {
            work(Row::new(params, Number::Bf16, true));
        } else {
            work(Row::new(params, Number::F16, true));
        }
    }

    #[inline(always)]
    unsafe fn new(params: &'a NormedParams, number: Number, is_held: bool) -> Self {
        let mut factors: [Floats; HELD] = [zeros(), zeros(), zeros(), zeros()];
        if is_held {
            let columns = params.rows.to.columns;
            unroll!(for i in HELD => {
                factors[i] = norm::factors(&params.norm, within(own_column(i as u32 * SWEEP), columns));
            });
        }
        let vectors = [zeros(), zeros(), zeros(), zeros()];
        Row { params, number, index: arch::block_index(), is_held, vectors, factors }
    }

    /// Calls `visit` with each of the block's rows and its totals, which have a largest value if that is wanted.
    #[cfg_attr(target_os = "cuda", inline(always))]
    unsafe fn for_each<C: Card>(&mut self, wants_largest: bool, mut visit: impl FnMut(&Self, Totals)) {
        let params = &self.params.rows;
        // Rows take the two halves in turn, so that one barrier a row is enough.
        let mut half = 0;
        while self.index < params.m {
            // Inside the loop, so that all that the compiler hoists out of it runs while the previous kernel does.
            wait_for_previous_kernel::<C>();
            if self.is_held {
                let x = params.from.address + self.index as u64 * params.from.pitch;
                unroll!(for i in HELD => {
                    let column = within(own_column(i as u32 * SWEEP), params.to.columns);
                    self.vectors[i] = arch::load_global_u32x4(x + 2 * column as u64);
                });
            }
            visit(self, across_block(self.own_totals(wants_largest), Shared::at(half)));
            half ^= NORMED_SHARED_BYTES / 2;
            self.index += arch::block_count();
        }
    }

    #[cfg_attr(target_os = "cuda", inline(always))]
    unsafe fn own_totals(&self, wants_largest: bool) -> Totals {
        let params = &self.params.rows;
        let mut totals = Totals::NONE;
        if self.is_held || wants_largest {
            self.for_each_vector(
                #[inline(always)]
                |column, x, factors| {
                    let squares = norm::squares(&x);
                    totals.squares += if column < params.to.columns { squares } else { 0.0 };
                    if wants_largest {
                        let largest = norm::largest_bits(&norm::weighted(x, factors));
                        totals.largest = totals.largest.max(largest);
                    }
                },
            );
        } else {
            // The sum is the same in any order of the columns, and gathering is slow.
            let mut start = 0;
            while start < params.from.columns {
                let vector = read::load(&params.from, self.index, own_column(start));
                totals.squares += norm::squares(&norm::widened(self.number, vector));
                start += SWEEP;
            }
        }
        totals
    }

    /// Calls `visit` with each of this thread's vectors, after its first column and before its factors. Whole warps
    /// stay together, so a column may be past the end. It then gets the last vector again.
    #[cfg_attr(target_os = "cuda", inline(always))]
    unsafe fn for_each_vector(&self, mut visit: impl FnMut(u32, Floats, &Floats)) {
        let columns = self.params.rows.to.columns;
        if self.is_held {
            // Otherwise each vector's addresses are hoisted out of the loop over rows, and spill.
            let own = arch::pin(own_column(0));
            unroll!(for i in HELD => {
                if i == 0 || i as u32 * SWEEP < columns {
                    visit(own + i as u32 * SWEEP, norm::widened(self.number, self.vectors[i]), &self.factors[i]);
                }
            });
        } else {
            let mut start = 0;
            while start < columns {
                let column = within(own_column(start), columns);
                let factors = norm::factors(&self.params.norm, column);
                let vector = read::unscaled(&self.params.rows, self.index, column);
                visit(own_column(start), norm::widened(self.number, vector), &factors);
                start += SWEEP;
            }
        }
    }
}

/// The first column of this thread's vector in the sweep from `start`.
#[inline(always)]
fn own_column(start: u32) -> u32 {
    start + VECTOR * arch::thread_index()
}

/// The column, or that of the row's last vector, so that no load waits behind a branch.
#[inline(always)]
fn within(column: u32, columns: u32) -> u32 {
    column.min((columns - 1) / VECTOR * VECTOR)
}

/// The whole block's totals. Every thread adds up all the warps', which is quicker than a second round of shuffles.
#[cfg_attr(target_os = "cuda", inline(always))]
unsafe fn across_block(own: Totals, scratch: Shared) -> Totals {
    let thread = arch::thread_index();
    let warps = own.across_warp(thread % 32);
    if thread % 32 == 0 {
        (scratch + thread / 32 * 8).store_u32x2(warps.words());
    }
    arch::sync_threads(0, QUANTIZE_THREADS);
    let mut totals = Totals::NONE;
    unroll!(for pair in WARPS / 2 => {
        let [a, b, c, d] = (scratch + 16 * pair as u32).load_u32x4();
        totals = totals.join(Totals::from_words([a, b]).join(Totals::from_words([c, d])));
    });
    totals
}
