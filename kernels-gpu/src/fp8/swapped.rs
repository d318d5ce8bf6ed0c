//! Block-scaled FP8 with the operands' roles swapped, for large M.
//!
//! With weights as A, a thread holds 64 tokens, and reading their scales in every step takes half as much
//! of shared memory's bandwidth as the operands do. With x as A it holds four. That needs weights whose
//! scale is the same across two row tiles, and one exchange at the end to give the epilogue the usual layout.
//!
//! The block has two row tiles and 256 tokens. Warpgroup w multiplies both row tiles by tokens `128 w`
//! onwards, 64 at a time.

use super::{Dense, Step};
use crate::arch;
use crate::catalog::formats::FP8;
use crate::layout::{Format, TILE_ROWS};
use crate::method::Method;
use crate::params::{Number, RecordForm, SWAP_BYTES};
use crate::tile::fragment::{each_cell, Seat};
use crate::tile::inner_loop::{Burst, InnerLoop};
use crate::tile::shared::{Shared, XTile};
use crate::tile::{accumulate, token_scale_place, unroll, zeros, MULTIPLIERS_BARRIER};

/// Sum `64 p + 4 e + 2 i + j` is token `64 p + seat.row() + 8 i` of the warpgroup's, and row
/// `8 e + seat.token() + j` of the block's.
pub struct Swapped {
    partial: [f32; 64],
}

impl InnerLoop for Swapped {
    type Sum = f32;
    const FORMAT: Format = FP8;
    const METHOD: Method = Method::Swapped;
    const X: Number = Number::E4m3;
    const WAITS_AHEAD: bool = true;

    #[inline(always)]
    fn new() -> Self {
        Swapped { partial: zeros() }
    }

    #[cfg_attr(target_os = "cuda", inline(always))]
    unsafe fn multiply<const R: usize>(&mut self, sums: &mut [f32; R], burst: Burst, _: &RecordForm) {
        let record = burst.record - burst.member * 4 * TILE_ROWS;
        let weights = burst.codes - burst.member * FP8.step_bytes();
        let mut rows = [0; 2];
        unroll!(for part in 2 => {
            let first_token = 128 * burst.member + 64 * part as u32;
            let swapped = Burst { codes: burst.x.skip_rows(first_token).start(), x: XTile::new(weights), ..burst };
            Dense::start(&mut self.partial, swapped, 0, false);
            // A warpgroup's own path is the limit, so whatever can be done while its products run is.
            if part == 0 {
                // The scales of rows 0 and 8, which differ in a gated layer.
                rows = record.load_u32x2();
            }
            let address = burst.token_scales + 4 * (first_token + token_scale_place(burst.seat.row()));
            let tokens = [address.load_u32(), (address + 4 * token_scale_place(8)).load_u32()];
            let mut scales: [u32; 4] = zeros();
            unroll!(for i in 4 => {
                scales[i] = arch::pin((f32::from_bits(rows[i / 2]) * f32::from_bits(tokens[i % 2])).to_bits());
            });
            if part == 1 {
                burst.wait_ahead();
            }
            arch::wgmma_wait_f32(&mut self.partial);
            // With the roles swapped, a cell's eight is a run of weights' rows, and its row is a token.
            each_cell!(for cell in 64 => {
                let scale = f32::from_bits(scales[cell.eight % 2 * 2 + cell.row]);
                accumulate(&mut sums[64 * part + cell.index()], self.partial[cell.index()], scale);
            });
        });
    }

    /// Each round moves 64 rows by 64 tokens, chosen so that every thread gives and takes 16 sums.
    #[cfg_attr(target_os = "cuda", inline(always))]
    unsafe fn rearrange<const R: usize>(sums: &mut [f32; R], buffer: Shared, member: u32, seat: Seat) {
        // The exclusive or keeps both sides free of bank conflicts.
        let address = |row: u32, eight: u32, token: u32| {
            buffer + row * (SWAP_BYTES / 64) + 4 * (8 * (eight ^ (row >> 1 & 3) ^ (row & 1) << 1) + token)
        };
        let warp = 4 * member + seat.warp;
        let given = *sums;
        let to = [address(seat.token(), warp, seat.lane / 4), address(seat.token() + 1, warp, seat.lane / 4)];
        arch::wait_for_tile_stores::<0>();
        arch::sync_threads(MULTIPLIERS_BARRIER, 256);
        unroll!(for round in 8 => {
            let (part, row_half, token_half) = (round / 4, round / 2 % 2, round % 2);
            unroll!(for i in 16 => {
                let sum = given[64 * part + 4 * (i / 2 * 2 + row_half) + 2 * token_half + i % 2];
                (to[i % 2] + i as u32 / 2 * (SWAP_BYTES / 8)).store_u32(sum.to_bits());
            });
            arch::sync_threads(MULTIPLIERS_BARRIER, 256);
            unroll!(for giver in 8 => {
                let pair = address(8 * warp + seat.lane / 4, giver as u32, seat.token()).load_u32x2();
                let eight = giver / 4 * 16 + 8 * part + giver % 4 * 2 + token_half;
                unroll!(for j in 2 => { sums[4 * eight + 2 * row_half + j] = f32::from_bits(pair[j]) });
            });
            arch::sync_threads(MULTIPLIERS_BARRIER, 256);
        });
    }
}
