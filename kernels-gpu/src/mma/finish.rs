//! Adds the parts of K in a fixed order, and writes y.

use super::tiles::x_row;
use super::{sync_block, Kernel, Share, Sums, STRIPS};
use crate::arch;
use crate::layout::GATE_RUN;
use crate::params::{MmaParams, MMA_WARPS, PIECE_BYTES, TILE_STRIPS};
use crate::target::Card;
use crate::tile::epilogue::{Epilogue, Pairs, Place};
use crate::tile::expand::Expand;
use crate::tile::fragment::{each_cell, Seat};
use crate::tile::number::Sum;
use crate::tile::schedule::Tile;
use crate::tile::shared::Shared;
use crate::tile::{handover, rejoin, rolled, store, unroll, zeros};

/// The other strip's sums leave registers for only this many of a giver's.
const TAKEN_AT_ONCE: usize = 32;

impl<C: Card, E: Expand, const R: usize> Kernel<C, E, R> {
    /// Where two warps have taken turns, leaves each with the whole sums of its first strip. It uses the ring's room.
    #[cfg_attr(target_os = "cuda", inline(always))]
    pub(super) unsafe fn add_turns(params: &MmaParams, share: Share, sums: &mut Sums<E::Sum, R>) {
        // After a plain branch, ptxas copies all the sums for it, and spills.
        rolled(
            params.gemm.split.k_shift,
            #[inline(always)]
            |_| Self::exchange(share, sums),
        );
    }

    #[inline(always)]
    unsafe fn exchange(share: Share, sums: &mut Sums<E::Sum, R>) {
        let (warp, lane) = (share.warp, arch::pin(share.lane));
        let piece = |warp: u32, quad: usize| {
            Shared::at((warp * R as u32 / 4 + quad as u32) * PIECE_BYTES + 16 * lane)
        };
        unroll!(for quad in R / 4 => {
            let mut words = zeros();
            unroll!(for i in 4 => { words[i] = sums[1][4 * quad + i].to_word() });
            piece(warp ^ (MMA_WARPS / 2), quad).store_u32x4(words);
        });
        sync_block();
        unroll!(for quad in R / 4 => {
            let words = piece(warp, quad).load_u32x4();
            unroll!(for i in 4 => { sums[0][4 * quad + i] = sums[0][4 * quad + i].plus_word(words[i]) });
        });
        sync_block();
    }

    /// Hands over or finishes the strips whose sums this warp has. `spare` has a piece for each warp.
    #[cfg_attr(target_os = "cuda", inline(always))]
    pub(super) unsafe fn store(
        params: &MmaParams,
        share: Share,
        sums: &mut Sums<E::Sum, R>,
        tile: &Tile,
        spare: Shared,
    ) {
        let gemm = &params.gemm;
        let strips = if share.member < tile.row_tiles { STRIPS as u32 >> gemm.split.k_shift } else { 0 };
        // One copy of the epilogue serves both strips: the second moves into the first one's registers.
        rolled(
            strips,
            #[inline(always)]
            |strip| {
                let seat = share.seat(strip as usize).pinned();
                let epilogue = Self::epilogue(params, share, tile, seat);
                let own = share.member * TILE_STRIPS + seat.warp;
                if handover::settle::<_, R, TAKEN_AT_ONCE>(
                    gemm,
                    Self::KIND,
                    tile,
                    &mut sums[0],
                    own,
                    seat.lane,
                ) {
                    let pairs = epilogue.finish(&sums[0], seat);
                    if gemm.swapped.y_is_aligned == 0 || epilogue.writes_e4m3() || epilogue.writes_f32() {
                        store::directly(&epilogue, &pairs, seat);
                    } else {
                        by_vectors(&epilogue, &pairs, seat, spare + share.warp * PIECE_BYTES);
                    }
                }
                each_cell!(for cell in R => { sums[0][cell.index()] = sums[1][cell.index()] });
            },
        );
    }

    #[inline(always)]
    unsafe fn epilogue<'a>(params: &'a MmaParams, share: Share, tile: &Tile, seat: Seat) -> Epilogue<'a, R> {
        let place = Place { token: tile.token, tokens: tile.tokens };
        let row_tile = tile.row_tile + share.member;
        let mut epilogue = Epilogue::new(&params.gemm.problem, E::FORMAT, tile.expert, row_tile, place, seat);
        (epilogue.target, epilogue.gating) = (C::TARGET, Some(&params.experts.gating));
        if E::FORMAT.x.quantizer().is_some() && !E::METHOD.has_block_scales() {
            epilogue.gather_token_scales(seat.lane, |row| x_row(params, row));
        }
        epilogue
    }
}

/// Stores 16-bit outputs eight channels at a time. Four runs of eight channels by eight tokens go through `piece` together.
#[cfg_attr(target_os = "cuda", inline(always))]
unsafe fn by_vectors<const R: usize>(epilogue: &Epilogue<R>, pairs: &Pairs, seat: Seat, piece: Shared) {
    let Epilogue { output, place, .. } = *epilogue;
    let (lane, run) = (seat.lane, seat.lane % 4);
    // Each run's channels are in another order, which spreads both accesses over the banks.
    let channel_at = |run: u32, channel: u32| piece + 128 * run + 16 * (channel ^ (2 * run));
    let column = epilogue.channel(seat) - lane / 4 + run % 2 * GATE_RUN;
    let exists = column < output.y.columns && (output.gated == 0 || run % 2 == 0);
    let first = run / 2 * 8 + lane / 4;
    let mut address = output.y.at(place.token + first, column);
    unroll!(for sixteen in R / 8 => {
        unroll!(for run in 4 => {
            (channel_at(run as u32, lane / 4) + 4 * (lane % 4)).store_u32(pairs[2 * sixteen + run / 2][run % 2]);
        });
        arch::sync_warp();
        let vector = channel_at(lane % 8 / 2, lane / 8 * 2 + lane % 2).load_matrices_transposed();
        if exists & (first + 16 * (sixteen as u32) < place.tokens) {
            arch::store_global_u32x4(address, vector);
        }
        rejoin();
        address += 16 * output.y.pitch;
    });
}
