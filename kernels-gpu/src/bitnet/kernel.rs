//! A block takes one strip, and its warps take pairs of tiles in turn.
//!
//! A sum does not mind the order of K or of the rows, so the words go to `mma` just as they lie. Lane (g, t) loads
//! rows 2g and 2g + 1 of the pair's t-th 16 columns, and those 16 bytes of token g.

use super::{BitnetParams, MAX_PARTS, THREADS, TILE_COLUMNS, TILE_ROWS, TOKENS};
use crate::arch;
use crate::prologue::{allow_next_kernel, wait_for_previous_kernel};
use crate::target::Card;
use crate::tile::shared::Shared;
use crate::tile::{divide, rejoin, unroll, zeros};

const WARPS: usize = THREADS as usize / 32;
const TILE_BYTES: u32 = TILE_ROWS * TILE_COLUMNS / 4;
/// The pairs of tiles that a warp loads before it uses any.
const DEPTH: usize = 6;
const PASS_TILES: u32 = 2 * WARPS as u32;
const ROUND_TILES: u32 = PASS_TILES * DEPTH as u32;
/// How far L2 runs ahead. More would let a waiting launch push out the running one's weights.
const PREFETCH_TILES: u32 = 2 * ROUND_TILES;
const OUTPUTS: u32 = TOKENS * TILE_ROWS;

/// The word's four weights from column `4 * field`, each times 64. In a byte's top two bits, flipping the
/// first turns the code into the signed weight.
#[inline(always)]
fn weights_times_64(word: u32, field: usize) -> u32 {
    arch::and_xor(word << (6 - 2 * field), 0xC0C0_C0C0, 0x8080_8080)
}

#[inline(always)]
unsafe fn load_bf16(address: u64, index: u32) -> f32 {
    f32::from_bits(arch::load_global_u16(address + 2 * index as u64) << 16)
}

/// A lane's weights and x for one round, with zeros past the strip's end.
#[inline(always)]
unsafe fn load_round(words: u64, x: u64, first_tile: u32, tiles: u32) -> [([u32; 2], [u32; 4]); DEPTH] {
    let mut loaded: [([u32; 2], [u32; 4]); DEPTH] = core::mem::zeroed();
    unroll!(for i in DEPTH => {
        let tile = first_tile + i as u32 * PASS_TILES;
        if tile < tiles {
            loaded[i].0 = arch::load_global_u32x2(words + (tile * TILE_BYTES) as u64);
            loaded[i].1 = arch::load_global_u32x4(x + (tile * TILE_COLUMNS) as u64);
        }
    });
    loaded
}

/// # Safety
/// The parameters are as their fields say, and the grid is as [`BitnetParams`] says.
#[cfg_attr(target_os = "cuda", inline(always))]
pub unsafe fn product<C: Card>(params: &BitnetParams) {
    let thread = arch::thread_index();
    let (strip, token_tile) = divide(arch::block_index(), params.token_tiles);
    let first_token = token_tile * TOKENS;
    let tiles = params.k / TILE_COLUMNS;
    let weights = params.weights + strip as u64 * (tiles * TILE_BYTES) as u64;
    let prefetch = |first: u32, count: u32| {
        if C::TARGET.bulk_copies && thread == 0 && first_token == 0 && first < tiles {
            arch::bulk_prefetch(weights + (first * TILE_BYTES) as u64, count.min(tiles - first) * TILE_BYTES);
        }
        rejoin();
    };

    // The weights are the caller's, so the previous kernel may be writing them. A prefetch is safe even then.
    prefetch(0, PREFETCH_TILES);
    allow_next_kernel::<C>();
    wait_for_previous_kernel::<C>();

    // The output that this thread finishes. Its scales load now, beside the first weights.
    let token = first_token + thread / TILE_ROWS;
    let row = strip * TILE_ROWS + thread % TILE_ROWS;
    let mut part = 0;
    unroll!(for i in MAX_PARTS => {
        part += (params.part_ends[i] <= row) as u32;
    });
    let x_scale = load_bf16(params.x_scales, token.min(params.m - 1));
    let weight_scale = load_bf16(params.weight_scales, part);

    let (warp, g, t) = (thread / 32, thread % 32 / 4, thread % 4);
    let words = weights + (g / 4 * 64 + t % 2 * 32 + g % 4 * 8) as u64;
    // Lanes past the last token repeat it, and nothing reads their sums.
    let x = params.x + (first_token + g).min(params.m - 1) as u64 * params.k as u64 + (t % 2 * 16) as u64;
    let first_tile = 2 * warp + t / 2;
    let mut round = 0;
    let mut sums: [i32; 4] = zeros();
    // A round's loads come before its turn of the loop. Within the turn, ptxas would save registers by waiting
    // for each load before it issued the next.
    let mut loaded = load_round(words, x, first_tile, tiles);
    while round < tiles {
        prefetch(round + PREFETCH_TILES, ROUND_TILES);
        unroll!(for i in DEPTH => {
            let ([even, odd], [x0, x1, x2, x3]) = loaded[i];
            let w = weights_times_64;
            arch::mma_i8(&mut sums, [w(even, 0), w(odd, 0), w(even, 1), w(odd, 1)], [x0, x1]);
            arch::mma_i8(&mut sums, [w(even, 2), w(odd, 2), w(even, 3), w(odd, 3)], [x2, x3]);
        });
        round += ROUND_TILES;
        loaded = load_round(words, x, round + first_tile, tiles);
    }

    // Shared memory is `[warp][token][row]`.
    unroll!(for i in 2 => {
        let at = warp * OUTPUTS + (2 * t + i as u32) * TILE_ROWS + 2 * g;
        Shared::at(4 * at).store_u32x2([(sums[i] >> 6) as u32, (sums[i + 2] >> 6) as u32]);
    });
    arch::sync_threads(0, THREADS);
    if thread < OUTPUTS && token < params.m {
        let mut sum = 0;
        unroll!(for i in WARPS => {
            sum += Shared::at(4 * (i as u32 * OUTPUTS + thread)).load_u32() as i32;
        });
        let y = arch::pack_bf16x2(sum as f32 / x_scale * weight_scale, 0.0);
        arch::store_global_u16(params.y + 2 * (token as u64 * params.n as u64 + row as u64), y);
    }
}
