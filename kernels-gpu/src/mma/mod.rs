//! The products on `mma` and `cp.async`, for cards that have no wgmma or TMA.
//!
//! It reads the same packed weights as the Hopper product, and shares its expansion and its epilogue.
//! A warp multiplies two strips of 16 rows by the whole token tile.

mod load;

use self::load::Loader;
use crate::arch;
use crate::layout::{Format, STEP_X_BYTES, TILE_ROWS};
use crate::params::{mma_code_bytes, mma_stages, MmaParams, Problem, MMA_WARPS, MMA_WARP_ROWS};
use crate::tile::epilogue::{Epilogue, Place};
use crate::tile::expand::{load_words, Expand, Groups, FRAGMENTS};
use crate::tile::fragment::Seat;
use crate::tile::number::Sum;
use crate::tile::shared::{Shared, XTile};
use crate::tile::{divide, rolled, store, unroll, zeros};

const STRIPS: usize = MMA_WARP_ROWS as usize / 16;
const THREADS: u32 = 32 * MMA_WARPS;

/// What one warp computes.
#[derive(Clone, Copy)]
pub struct Share {
    warp: u32,
    /// Which of every `2^k_shift` steps it takes.
    turn: u32,
    row_tile: u32,
    /// The thread's place in its first strip.
    seat: Seat,
    /// False where its rows pass the layer's end. It then only helps to load x.
    has_rows: bool,
    place: Place,
}

impl Share {
    #[inline(always)]
    fn new(params: &MmaParams, tokens: u32) -> Self {
        let warp = arch::thread_index() / 32;
        let lane = arch::thread_index() % 32;
        let (row_set, token_tile) = divide(arch::block_index(), params.token_tiles);
        let token = token_tile * tokens;
        let row = (row_set * MMA_WARPS + warp) >> params.k_shift;
        let row_tile = row * MMA_WARP_ROWS / TILE_ROWS;
        let strip = row * MMA_WARP_ROWS % TILE_ROWS / 16;
        Share {
            warp,
            turn: warp & ((1 << params.k_shift) - 1),
            row_tile,
            seat: Seat { warp: strip, lane },
            has_rows: row_tile < params.problem.packed.row_tiles,
            place: Place { token, tokens: tokens.min(params.problem.m - token) },
        }
    }

    #[inline(always)]
    fn seat(&self, strip: u32) -> Seat {
        Seat { warp: self.seat.warp + strip, lane: self.seat.lane }
    }
}

/// A block's whole work. Each thread has `R` sums for each strip.
#[cfg_attr(target_os = "cuda", inline(always))]
pub unsafe fn gemm<E: Expand, const R: usize>(params: &MmaParams) {
    let share = Share::new(params, 2 * R as u32);
    let loader = Loader::<E, R>::new(params, share);
    let mut sums: [[E::Sum; R]; STRIPS] = [zeros(), zeros()];

    let stages = mma_stages(E::FORMAT);
    let steps = params.problem.packed.steps;
    let rounds = ((steps - 1) >> params.k_shift) + 1;
    let step_of = |round: u32| (round << params.k_shift) + share.turn;
    for round in 0..rounds + stages - 1 {
        if stages == 3 {
            arch::wait_for_async_copies::<1>()
        } else {
            arch::wait_for_async_copies::<0>()
        }
        arch::sync_threads(0, THREADS);
        if step_of(round) < steps {
            loader.load(round % stages, step_of(round));
        }
        arch::commit_async_copies();
        let ready = round.wrapping_sub(stages - 1);
        if ready < rounds && step_of(ready) < steps && share.has_rows {
            multiply::<E, R>(&mut sums, params, share, loader.stage(ready % stages));
        }
    }
    unroll!(for strip in STRIPS => {
        unroll!(for i in R => { sums[strip][i] = E::settle(sums[strip][i]) });
    });
    add_turns(&mut sums, params.k_shift, share);
    if share.turn == 0 && share.has_rows {
        finish(&mut sums, &params.problem, E::FORMAT, share);
    }
}

#[cfg_attr(target_os = "cuda", inline(always))]
unsafe fn multiply<E: Expand, const R: usize>(
    sums: &mut [[E::Sum; R]; STRIPS],
    params: &MmaParams,
    share: Share,
    (x, codes): (XTile, Shared),
) {
    let record = &params.problem.packed.record;
    let lane = share.seat.lane;
    let code_bytes = mma_code_bytes(E::FORMAT);
    let words_at = |offset: u32| load_words(E::FORMAT, codes + offset + 16 * lane, 32);
    let words = [words_at(0), words_at(code_bytes / 2)];
    let mut groups = [
        Groups::<E>::new(codes + code_bytes, record, share.seat(0)),
        Groups::<E>::new(codes + code_bytes, record, share.seat(1)),
    ];
    unroll!(for index in FRAGMENTS => {
        let mut a: [[u32; 4]; STRIPS] = [zeros(), zeros()];
        unroll!(for strip in STRIPS => {
            a[strip] = groups[strip].fragment(&words[strip], index, record, share.seat(strip as u32));
        });
        let row = x.byte(lane / 16 * 8 + lane % 8, lane / 8 % 2 * 16 + 32 * index as u32);
        unroll!(for sixteen in R / 8 => {
            let b = (row + sixteen as u32 * 16 * STEP_X_BYTES).load_matrices();
            unroll!(for product in { 2 * STRIPS } => {
                let strip = product % STRIPS;
                let eight = product / STRIPS;
                let first = 8 * sixteen + 4 * eight;
                let mut d = zeros();
                unroll!(for i in 4 => { d[i] = sums[strip][first + i] });
                E::mma(&mut d, a[strip], [b[2 * eight], b[2 * eight + 1]]);
                unroll!(for i in 4 => { sums[strip][first + i] = d[i] });
            });
        });
    });
}

/// Leaves the whole sums with the warp that has the first turn.
#[cfg_attr(target_os = "cuda", inline(always))]
unsafe fn add_turns<S: Sum, const R: usize>(sums: &mut [[S; R]; STRIPS], k_shift: u32, share: Share) {
    if k_shift == 0 {
        return;
    }
    let address = |warp: u32, strip: usize, i: usize| {
        Shared::at(4 * (32 * ((warp * STRIPS as u32 + strip as u32) * R as u32 + i as u32) + share.seat.lane))
    };
    arch::sync_threads(0, THREADS);
    unroll!(for strip in STRIPS => {
        unroll!(for i in R => { address(share.warp, strip, i).store_u32(sums[strip][i].to_word()) });
    });
    arch::sync_threads(0, THREADS);
    if share.turn == 0 {
        for warp in share.warp + 1..share.warp + (1 << k_shift) {
            unroll!(for strip in STRIPS => {
                unroll!(for i in R => {
                    sums[strip][i] = sums[strip][i].plus_word(address(warp, strip, i).load_u32());
                });
            });
        }
    }
}

#[cfg_attr(target_os = "cuda", inline(always))]
unsafe fn finish<S: Sum, const R: usize>(
    sums: &mut [[S; R]; STRIPS],
    problem: &Problem,
    format: Format,
    share: Share,
) {
    // The host gives these kernels no experts, and their parameters have no room for a routing table.
    let only_expert = 0;
    // One copy of the epilogue serves both strips: the second moves into the first one's registers.
    rolled(
        STRIPS as u32,
        #[inline(always)]
        |strip| {
            let seat = share.seat(strip);
            let mut epilogue =
                Epilogue::<R>::new(problem, format, only_expert, share.row_tile, share.place, seat);
            epilogue.load_token_scales(seat.lane);
            store::directly(&epilogue, &epilogue.finish(&sums[0], seat), seat);
            unroll!(for i in R => { sums[0][i] = sums[1][i] });
        },
    );
}
