//! Writes a medium or wide tile's outputs to y, two chunks at a time, through shared memory and TMA.

use super::epilogue::{Epilogue, Pairs, Place};
use super::fragment::{Cell, Seat};
use super::shared::{Shared, Swizzled};
use super::{rejoin, rolled, unroll, MULTIPLIERS_BARRIER};
use crate::arch;
use crate::layout::{swizzle, TILE_ROWS};
use crate::params::{GemmParams, Number, CHUNK_TOKENS};

/// The outputs of `R` sums that a warpgroup has yet to store. They can wait here while the next tile begins.
pub struct Backlog<const R: usize> {
    /// The outputs, from `chunk` on.
    pairs: Pairs,
    row_tile: u32,
    place: Place,
    /// The next chunk, which is even.
    chunk: u32,
    /// From `chunk` on, a bit for each chunk that exists and is this warpgroup's to store.
    due: u32,
}

impl<const R: usize> Backlog<R> {
    /// `owned` has a bit for each chunk whose outputs this warpgroup has.
    #[inline(always)]
    pub fn new(epilogue: &Epilogue<R>, pairs: Pairs, owned: u32) -> Self {
        let Epilogue { row_tile, place, .. } = *epilogue;
        let chunks = (place.tokens + CHUNK_TOKENS - 1) / CHUNK_TOKENS;
        Backlog { pairs, row_tile, place, chunk: 0, due: owned & ((1 << chunks) - 1) }
    }

    #[inline(always)]
    pub fn empty() -> Self {
        // SAFETY: every field is made of `u32`.
        unsafe { core::mem::zeroed() }
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.due == 0
    }

    /// Stores the next two chunks. The whole warpgroup calls it.
    #[cfg_attr(target_os = "cuda", inline(always))]
    pub unsafe fn store_next(&mut self, staging: Staging) {
        if self.due & 3 != 0 {
            // Each buffer has its own warp, which sends it and knows when it is free again.
            let first_buffer = self.chunk & (staging.params.shared.staging_buffers - 1);
            let second = staging.seat.warp.wrapping_sub(first_buffer);
            if second < 2 {
                arch::wait_for_tile_stores::<0>();
            }
            staging.sync();
            staging.write(&self.pairs, staging.buffer(first_buffer));
            arch::fence_async_proxy();
            staging.sync();
            if second < 2 && self.due >> second & 1 != 0 {
                let skipped = (self.chunk + second) * CHUNK_TOKENS;
                let place = Place { token: self.place.token + skipped, tokens: self.place.tokens - skipped };
                staging.send(self.row_tile, place);
            }
            rejoin();
        }
        // Registers cannot be indexed, so the rest move up.
        unroll!(for eight in R / 4 => {
            if eight >= 8 {
                self.pairs[eight - 8] = self.pairs[eight];
            }
        });
        self.chunk += 2;
        self.due >>= 2;
    }

    /// Stores chunks until `later` calls of [`Self::store_next`] will do for the rest.
    #[inline(always)]
    pub unsafe fn store_all_but(&mut self, later: u32, staging: Staging) {
        while self.due >> (2 * later.min(4)) != 0 {
            arch::keep_rolled();
            self.store_next(staging);
        }
    }
}

/// One warpgroup's buffers, each for a chunk.
#[derive(Clone, Copy)]
pub struct Staging<'a> {
    pub params: &'a GemmParams,
    pub map: &'a [u64; 16],
    pub warpgroup: u32,
    pub seat: Seat,
    /// The tokens of a box of that map.
    pub box_tokens: u32,
    /// Whether the format's y may be e4m3.
    pub may_be_e4m3: bool,
}

impl Staging<'_> {
    #[inline(always)]
    unsafe fn sync(&self) {
        arch::sync_threads(MULTIPLIERS_BARRIER + 1 + self.warpgroup, 128);
    }

    /// The base-2 logarithm of the bytes that a token has in a buffer.
    #[inline(always)]
    fn row_shift(&self) -> u32 {
        let output = &self.params.problem.output;
        TILE_ROWS.trailing_zeros() - output.gated + output.y.number.size_shift()
    }

    #[inline(always)]
    fn buffer(&self, index: u32) -> Shared {
        let shared = &self.params.shared;
        let first = Shared::at(shared.staging) + self.warpgroup * shared.staging_pitch;
        first + ((index * CHUNK_TOKENS) << self.row_shift())
    }

    /// Fills two buffers with the first two chunks of `pairs`, as TMA would have.
    #[cfg_attr(target_os = "cuda", inline(always))]
    unsafe fn write(&self, pairs: &Pairs, buffer: Shared) {
        let output = &self.params.problem.output;
        let Seat { warp, lane } = self.seat;
        macro_rules! each_chunk {
            ($row_bytes:literal, $token:expr, $byte:expr, |$to:ident, $eights:ident| $body:block) => {
                unroll!(for chunk in 2 => {
                    let $to = Swizzled::<$row_bytes>::new(buffer).byte($token, $byte) + chunk as u32 * CHUNK_TOKENS * $row_bytes;
                    let $eights = [pairs[4 * chunk], pairs[4 * chunk + 1], pairs[4 * chunk + 2], pairs[4 * chunk + 3]];
                    $body
                })
            };
        }
        // Every byte of a thread has the same swizzle, so only the first needs it worked out.
        macro_rules! bytes {
            ($rows:literal, $row_bytes:literal) => {
                each_chunk!($row_bytes, self.seat.token(), warp * 8 * $rows + lane / 4, |to, eights| {
                    unroll!(for i in { 8 * $rows } => {
                        let cell = Cell { eight: i / 2 % 4, row: i / 8, token: i % 2 };
                        let offset = cell.token_offset() * $row_bytes + 8 * cell.row as u32;
                        (to + offset).store_u8(eights[cell.eight][cell.row] >> (8 * cell.token));
                    });
                })
            };
        }
        match (self.may_be_e4m3 && output.y.number == Number::E4m3, output.gated != 0) {
            (false, false) => {
                each_chunk!(128, lane / 16 * 8 + lane % 8, warp * 32 + lane / 8 % 2 * 16, |to, eights| {
                    to.store_matrices_transposed([eights[0][0], eights[0][1], eights[1][0], eights[1][1]]);
                    (to + 16 * 128).store_matrices_transposed([
                        eights[2][0],
                        eights[2][1],
                        eights[3][0],
                        eights[3][1],
                    ]);
                })
            }
            (false, true) => each_chunk!(64, lane, warp * 16, |to, eights| {
                to.store_matrices_transposed([eights[0][0], eights[1][0], eights[2][0], eights[3][0]]);
            }),
            (true, false) => bytes!(2, 64),
            (true, true) => bytes!(1, 32),
        }
    }

    /// Copies this warp's buffer to y. TMA stops at y's edges, but not at the end of an expert's rows.
    #[cfg_attr(target_os = "cuda", inline(always))]
    unsafe fn send(&self, row_tile: u32, place: Place) {
        let problem = &self.params.problem;
        let buffer = self.buffer(self.seat.warp);
        let column = row_tile * (TILE_ROWS >> problem.output.gated);
        let tokens = place.tokens.min(CHUNK_TOKENS);
        let clipped = (tokens % self.box_tokens == 0) | (place.token + tokens == problem.m);
        if (self.params.shared.has_y_map != 0) & clipped {
            if arch::elect_one() {
                unroll!(for index in 4 => {
                    let skipped = index as u32 * self.box_tokens;
                    if skipped == 0 || skipped < CHUNK_TOKENS && skipped < tokens {
                        let from = buffer + (skipped << self.row_shift());
                        arch::tile_store(self.map, column, place.token + skipped, from.raw());
                    }
                });
            }
            rejoin();
        } else {
            self.copy(buffer, column, Place { tokens, ..place });
        }
    }

    /// Copies a buffer with this warp's own stores, which take 16 bytes each if y is aligned.
    #[cfg_attr(target_os = "cuda", inline(always))]
    unsafe fn copy(&self, buffer: Shared, first_column: u32, place: Place) {
        let y = &self.params.problem.output.y;
        let row_shift = self.row_shift();
        let unit_shift = if self.params.shared.has_y_map != 0 { 4 } else { y.number.size_shift() };
        rolled(
            (((place.tokens << row_shift) >> unit_shift) + 31) / 32,
            #[inline(always)]
            |round| {
                let offset = (32 * round + self.seat.lane) << unit_shift;
                let token = offset >> row_shift;
                let column = first_column + ((offset - (token << row_shift)) >> y.number.size_shift());
                let from = buffer + swizzle(offset, 1 << row_shift);
                let to = y.at(place.token + token, column);
                if token < place.tokens && column < y.columns {
                    match unit_shift {
                        0 => arch::store_global_u8(to, from.load_u8()),
                        1 => arch::store_global_u16(to, from.load_u16()),
                        _ => arch::store_global_u32x4(to, from.load_u32x4()),
                    }
                }
                rejoin();
            },
        );
    }
}
