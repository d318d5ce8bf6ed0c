//! Where a stage keeps a round's codes, and the copies that bring them there.
//!
//! A stage has slots as a row tile has them in the packed weights: each turn's span, as two planes of four pieces. So one
//! bulk copy brings a whole row tile. That matters, because an SM finishes only one bulk copy from memory in about 30 ns,
//! however small. The strips that are left of the block's first and last row tiles share a slot if they fit it.
//!
//! ```text
//! row tiles   . . 0 1 | 2 3 4 5 | 6 7 . .        slots   6 7 0 1 | 2 3 4 5
//! ```

use super::ring::Ring;
use super::share::Share;
use crate::arch;
use crate::params::{
    DecodeParams, DECODE_LOADERS, DECODE_WARPS, PIECE_BYTES, PLANE_BYTES, SPAN_BYTES, TILE_STRIPS,
    WARP_STRIPS,
};
use crate::tile::shared::Shared;
use crate::tile::{pin_address, rejoin, unroll};

/// Where one of the block's strips has its first piece for a turn, in the first stage.
#[inline(always)]
pub fn piece(params: &DecodeParams, share: Share, strip: u32, turn: u32) -> Shared {
    let room = (share.block_strips + TILE_STRIPS - 1) / TILE_STRIPS * TILE_STRIPS;
    let place = share.block_strip % TILE_STRIPS + strip;
    let place = if place < room { place } else { place - room };
    Shared::at(
        (((place / TILE_STRIPS) << params.split.k_shift) + turn) * SPAN_BYTES
            + place % TILE_STRIPS * PIECE_BYTES,
    )
}

/// Where that piece lies in the packed weights, for the first round.
#[inline(always)]
fn source(params: &DecodeParams, share: Share, strip: u32, turn: u32) -> u64 {
    let strip = share.block_strip + strip;
    let (packed, within) =
        (&params.problem.packed, (share.block_span + turn) * SPAN_BYTES + strip % TILE_STRIPS * PIECE_BYTES);
    packed.codes + (strip / TILE_STRIPS) as u64 * packed.tile_bytes as u64 + within as u64
}

/// A loading thread's copies of codes.
pub trait Codes {
    /// Asks for the next round, into the current stage.
    unsafe fn copy(&mut self, params: &DecodeParams, ring: &Ring);
}

/// One lane's bulk copy: a whole row tile, or one plane of a turn of a part of one.
///
/// A single warp gets through few instructions in a round, so the lanes work out their addresses side by side.
pub struct BulkCodes {
    from: u64,
    to: Shared,
    /// The bytes for each span, and the most spans that it takes in a round.
    span_bytes: u32,
    most_spans: u32,
    /// The block's spans from this copy's next on.
    spans_left: i32,
}

impl BulkCodes {
    #[inline(always)]
    pub fn new(params: &DecodeParams, share: Share, loader: u32) -> Self {
        const MOST_PLANES: u32 = 2 * DECODE_WARPS;
        let turns = 1 << params.split.k_shift;
        let head = share.block_strips.min(share.block_strip.wrapping_neg() % TILE_STRIPS);
        let (tiles, tail) =
            ((share.block_strips - head) / TILE_STRIPS, (share.block_strips - head) % TILE_STRIPS);
        // The copies are dealt out to the warps in turn: the head's planes, the tail's, and then the whole tiles.
        let copy = share.lane * DECODE_LOADERS + loader;
        let (turn, plane) = (copy % MOST_PLANES / 2, copy % 2);
        let is_whole = copy >= 2 * MOST_PLANES;
        let tile = copy.wrapping_sub(2 * MOST_PLANES);
        let (strip, span_bytes) = if is_whole {
            (head + tile * TILE_STRIPS, if tile < tiles { SPAN_BYTES } else { 0 })
        } else if copy < MOST_PLANES {
            (0, head * PIECE_BYTES)
        } else {
            (share.block_strips - tail, tail * PIECE_BYTES)
        };
        let (turn, plane) = if is_whole { (0, 0) } else { (turn, plane) };
        BulkCodes {
            from: source(params, share, strip, turn) + (plane * PLANE_BYTES) as u64,
            to: (piece(params, share, strip, turn) + plane * PLANE_BYTES).pinned(),
            span_bytes: arch::pin(if turn < turns { span_bytes } else { 0 }),
            most_spans: arch::pin(if is_whole { turns } else { 1 }),
            spans_left: share.block_spans as i32 - turn as i32,
        }
    }
}

impl Codes for BulkCodes {
    #[inline(always)]
    unsafe fn copy(&mut self, params: &DecodeParams, ring: &Ring) {
        let bytes = self.span_bytes * self.most_spans.min(self.spans_left.max(0) as u32);
        ring.full().arrive_expecting(bytes);
        if bytes != 0 {
            arch::bulk_load(ring.at(self.to).raw(), self.from, bytes, ring.full().raw(), true);
        }
        rejoin();
        self.from += (SPAN_BYTES << params.split.k_shift) as u64;
        self.spans_left -= 1 << params.split.k_shift;
    }
}

/// One lane's 16 bytes of each piece of two multiplying warps' codes, for cards with no bulk copies.
pub struct SmallCodes {
    shares: [Share; 2],
    round: u32,
}

impl SmallCodes {
    #[inline(always)]
    pub fn new(params: &DecodeParams, loader: u32) -> Self {
        let share = |warp: u32| Share::of(&params.split, warp);
        SmallCodes { shares: [share(loader), share(loader + DECODE_LOADERS)], round: 0 }
    }
}

impl Codes for SmallCodes {
    #[cfg_attr(target_os = "cuda", inline(always))]
    unsafe fn copy(&mut self, params: &DecodeParams, ring: &Ring) {
        let skipped = ((self.round << params.split.k_shift) * SPAN_BYTES) as u64;
        unroll!(for served in 2 => {
            let share = self.shares[served];
            unroll!(for own in { WARP_STRIPS as usize } => {
                let strip = share.strip + own as u32;
                let from = pin_address(source(params, share, strip, share.turn) + 16 * share.lane as u64) + skipped;
                let to = ring.at((piece(params, share, strip, share.turn) + 16 * share.lane).pinned());
                if (self.round < share.rounds) & ((own as u32) < share.strips) {
                    arch::async_copy_16(to.raw(), from, 16);
                    arch::async_copy_16((to + PLANE_BYTES).raw(), from + PLANE_BYTES as u64, 16);
                }
            });
        });
        self.round += 1;
    }
}
