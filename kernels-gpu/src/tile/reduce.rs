//! Adds up the partial sums of a divided K, in a fixed order.
//!
//! Each piece, which is one warp's sums for one chunk, has an owner among the row tile's slots. The others
//! push their copies into the owner's inbox, so that nobody waits for a remote load or a cluster barrier.

use super::fragment::{each_cell, Seat};
use super::number::Sum;
use super::ring::inbox_barrier;
use super::shared::Shared;
use super::{rejoin, rolled, unroll, zeros};
use crate::arch;
use crate::params::{GemmParams, TileClass, CHUNK_TOKENS};

/// Swaps each pair of sums, which costs nothing. A loop that adds a wgmma's results to other sums calls it on either side of their
/// exchange. Vectors fix which register bank a sum lies in, and this puts it in the other one from its result, so that both are read
/// in one cycle.
#[inline(always)]
pub fn cross<S: Sum, const R: usize>(sums: &mut [S; R]) {
    let before = *sums;
    each_cell!(for cell in R => { sums[cell.index()] = before[cell.index() ^ 1] });
}

pub struct Exchange<'a, const R: usize> {
    params: &'a GemmParams,
    seat: Seat,
    /// The first warpgroup of the block on this row tile.
    first_warpgroup: u32,
    /// This warpgroup's place among the row tile's slots.
    slot: u32,
}

impl<'a, const R: usize> Exchange<'a, R> {
    const CLASS: TileClass = TileClass::of(2 * R as u32);
    /// A thread's sums in one chunk. The last may have only half as many.
    const PIECE_SUMS: usize = if R < 16 { R } else { 16 };
    const PIECE_BYTES: u32 = 32 * 4 * Self::PIECE_SUMS as u32;

    #[inline(always)]
    pub fn new(params: &'a GemmParams, slice_index: u32, warpgroup: u32, seat: Seat) -> Self {
        let split = &params.split;
        let turn = warpgroup & ((1 << split.k_shift) - 1);
        let slot = (slice_index << split.k_shift) + turn;
        Exchange { params, seat, first_warpgroup: warpgroup - turn, slot }
    }

    /// The slot that owns this warp's piece of a chunk, and the address of this thread's part of the first
    /// copy in its inbox. Narrow tiles are dealt out by warps, and others in runs of chunks, which are stored
    /// together.
    #[inline(always)]
    fn owner(&self, chunk: u32) -> (u32, Shared) {
        let GemmParams { split, shared, .. } = self.params;
        let number = if Self::CLASS.is_narrow() { self.seat.warp } else { chunk };
        let owner = (number * shared.portion_reciprocal) >> 8;
        let warpgroup = self.first_warpgroup + (owner & ((1 << split.k_shift) - 1));
        let place = warpgroup * shared.portion + number - owner * shared.portion;
        let piece = if Self::CLASS.is_narrow() { place } else { 4 * place + self.seat.warp };
        let copies = piece * (split.slots() - 1) * Self::PIECE_BYTES;
        (owner, Shared::at(shared.inbox) + copies + 16 * self.seat.lane)
    }

    /// Completes the pieces that this warp owns, and gives a bit for each of their chunks. The tile has `tokens`.
    #[cfg_attr(target_os = "cuda", inline(always))]
    pub unsafe fn reduce<S: Sum>(&self, sums: &mut [S; R], tokens: u32) -> u32 {
        let split = &self.params.split;
        if split.slots() == 1 {
            return u32::MAX;
        }
        let mut owned_bytes = 0;
        let mut chunks = 0;
        unroll!(for chunk in R / 16 => {
            if chunk != 0 && chunk as u32 * CHUNK_TOKENS >= tokens {
                return;
            }
            let (owner, inbox) = self.owner(chunk as u32);
            if owner == self.slot {
                owned_bytes += 32 * 4 * (R - 16 * chunk).min(16) as u32;
                chunks |= 1 << chunk;
            } else {
                let to = inbox + (self.slot - (self.slot > owner) as u32) * Self::PIECE_BYTES;
                self.send(sums, chunk, owner >> split.k_shift, to);
            }
        });
        self.arrive(owned_bytes * (split.slots() - (1 << split.k_shift)));
        if chunks == 0 {
            return 0;
        }
        inbox_barrier(self.params).wait_for_sends(0);
        unroll!(for chunk in R / 16 => {
            let (_, inbox) = self.owner(chunk as u32);
            rolled(if chunks >> chunk & 1 != 0 { split.slots() - 1 } else { 0 }, #[inline(always)] |copy| {
                Self::each_quad(chunk, #[inline(always)] |first, offset| {
                    let words = (inbox + copy * Self::PIECE_BYTES + offset).load_u32x4();
                    unroll!(for i in 4 => { sums[first + i] = sums[first + i].plus_word(words[i]) });
                });
            });
        });
        chunks
    }

    /// Calls `body` with the first of each four sums in a chunk, and their offset in a copy.
    #[inline(always)]
    fn each_quad(chunk: usize, mut body: impl FnMut(usize, u32)) {
        unroll!(for quad in 4 => {
            if 16 * chunk + 4 * quad < R {
                body(16 * chunk + 4 * quad, 512 * quad as u32);
            }
        });
    }

    #[cfg_attr(target_os = "cuda", inline(always))]
    unsafe fn send<S: Sum>(&self, sums: &[S; R], chunk: usize, rank: u32, to: Shared) {
        // Wide tiles have no turns, and so no owners in the same block.
        let local = !Self::CLASS.is_wide() && rank == self.slot >> self.params.split.k_shift;
        Self::each_quad(
            chunk,
            #[inline(always)]
            |first, offset| {
                let mut words = zeros();
                unroll!(for i in 4 => { words[i] = sums[first + i].to_word() });
                if local {
                    (to + offset).store_u32x4(words);
                } else {
                    arch::send_u32x4(rank, (to + offset).raw(), words, inbox_barrier(self.params).raw());
                }
            },
        );
    }

    /// Stands in for [`Self::reduce`] in a warp that has no rows.
    #[inline(always)]
    pub unsafe fn stay_out(&self) {
        if self.params.split.slots() > 1 {
            self.arrive(0);
        }
    }

    #[inline(always)]
    unsafe fn arrive(&self, remote_bytes: u32) {
        arch::sync_warp();
        if self.seat.lane < self.params.split.arriving_lanes {
            let bytes = if self.seat.lane == 0 { remote_bytes } else { 0 };
            inbox_barrier(self.params).arrive_expecting(bytes);
        }
        rejoin();
    }
}
