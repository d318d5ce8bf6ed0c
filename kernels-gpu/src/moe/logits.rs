//! The router's product, on bf16 tensor cores, with neither the weights nor x rounded to bf16.
//!
//! The weights are planes that add up to them. An x that is f16, or has a norm's gains, is cut into two terms likewise.
//! A lane loads eight neighbouring columns of both operands, since any order of K will do if they share it.

use super::take_turn;
use crate::arch;
use crate::params::{
    LogitsParams, Norm, Number, RouterTile, ROUTER_CHUNK, ROUTER_THREADS, STRIP_ROWS, VECTOR,
};
use crate::prologue::{norm, read};
use crate::target::Card;
use crate::tile::fragment::{each_cell, Seat};
use crate::tile::number::{Bf16, Half};
use crate::tile::shared::Shared;
use crate::tile::{divide, rejoin, unroll, zeros};

const WARPS: u32 = ROUTER_THREADS / 32;

/// No tile has more strips, eights or chunks in a turn.
const MOST: usize = 4;

/// Four registers for each strip and eight, or for each chunk and either of those.
type Table<T> = [[[T; 4]; MOST]; MOST];

/// What a block computes, and a thread's place in it.
#[derive(Clone, Copy)]
struct Share {
    tile: RouterTile,
    row: u32,
    token: u32,
    slice: u32,
    seat: Seat,
}

#[cfg_attr(target_os = "cuda", inline(always))]
pub unsafe fn logits<C: Card>(all: &LogitsParams, tile: RouterTile) {
    // A copy tells the compiler that no instruction changes these.
    let params = &{ *all };
    let (rest, row_set) = divide(arch::block_index(), params.row_sets);
    let (token_tile, slice) = divide(rest, params.logits.slices);
    let warp = arch::shuffle(arch::thread_index() / 32, 0);
    let seat = Seat { warp: 0, lane: arch::thread_index() % 32 };
    let share = Share {
        tile,
        row: row_set * tile.strips * STRIP_ROWS,
        token: token_tile * tile.eights * 8,
        slice,
        seat,
    };
    // SAFETY: zero bits are a value of an array of `f32`.
    let mut sums: Table<f32> = core::mem::zeroed();
    let columns =
        slice * params.slice_columns..params.weights.columns.min((slice + 1) * params.slice_columns);
    for plane in 0..params.planes {
        let mut column = columns.start + warp * tile.depth * ROUTER_CHUNK;
        while column < columns.end {
            arch::keep_rolled();
            add_turn::<C>(params, share, &mut sums, plane, column + seat.lane % 4 * VECTOR);
            column += tile.round_columns();
        }
    }
    take_turn::<C>();
    add_warps(params, share, &sums, warp);
}

/// `column` is the lane's first. Past the end, x is zero.
#[cfg_attr(target_os = "cuda", inline(always))]
unsafe fn add_turn<C: Card>(
    params: &LogitsParams,
    share: Share,
    sums: &mut Table<f32>,
    plane: u32,
    column: u32,
) {
    let LogitsParams { x, weights, logits, .. } = params;
    let Share { tile, seat, .. } = share;
    let column_of = |chunk: usize| column + chunk as u32 * ROUTER_CHUNK;
    let within = |chunk: usize| column_of(chunk).min(weights.columns - VECTOR);
    let is_in =
        |chunk: usize, other: usize, others: u32| (chunk as u32) < tile.depth && (other as u32) < others;
    // SAFETY: zero bits are a value of an array of `u32`.
    let (mut a, mut b): ([Table<u32>; 2], Table<u32>) = core::mem::zeroed();
    unroll!(for chunk in MOST => {
        unroll!(for strip in MOST => {
            unroll!(for half in 2 => {
                if is_in(chunk, strip, tile.strips) {
                    let row = share.row + strip as u32 * STRIP_ROWS + 8 * half as u32 + seat.row();
                    let address = weights.at(row.min(logits.rows - 1), within(chunk));
                    a[half][chunk][strip] = arch::load_global_u32x4(address + plane as u64 * params.plane_pitch);
                }
            });
        });
    });
    take_turn::<C>();
    unroll!(for chunk in MOST => {
        unroll!(for eight in MOST => {
            if is_in(chunk, eight, tile.eights) {
                let token = (share.token + 8 * eight as u32 + seat.row()).min(logits.m - 1);
                b[chunk][eight] = read::load(x, token, column_of(chunk));
            }
        });
    });
    rejoin();

    let is_cut = x.number != Number::Bf16 || params.gains != 0;
    unroll!(for chunk in MOST => {
        unroll!(for eight in MOST => {
            if !is_in(chunk, eight, tile.eights) {
                return;
            }
            let [high, low] = if is_cut { terms(params, b[chunk][eight], within(chunk)) } else { [b[chunk][eight], zeros()] };
            unroll!(for strip in MOST => {
                if is_in(chunk, strip, tile.strips) {
                    // The tensor cores truncate, so they add up only one chunk, and its small terms first.
                    let rows = [a[0][chunk][strip], a[1][chunk][strip]];
                    let mut part: [f32; 4] = zeros();
                    if is_cut {
                        multiply(&mut part, rows, low);
                    }
                    multiply(&mut part, rows, high);
                    unroll!(for i in 4 => { sums[strip][eight][i] += part[i] });
                }
            });
        });
    });
}

/// Two vectors of bf16 whose sum is this one of x, times any gains, to 16 bits.
#[cfg_attr(target_os = "cuda", inline(always))]
unsafe fn terms(params: &LogitsParams, vector: [u32; 4], column: u32) -> [[u32; 4]; 2] {
    let mut values = norm::widened(params.x.number, vector);
    if params.gains != 0 {
        let gains = Norm { factors: params.gains, epsilon: 0.0, inverse_k: 0.0 };
        values = norm::weighted(values, &norm::factors(&gains, column));
    }
    let mut terms: [[u32; 4]; 2] = [zeros(), zeros()];
    unroll!(for i in 4 => {
        terms[0][i] = Bf16::pack(values[2 * i], values[2 * i + 1]);
        let [first, second] = Bf16::unpack(terms[0][i]);
        terms[1][i] = Bf16::pack(values[2 * i] - first, values[2 * i + 1] - second);
    });
    terms
}

#[inline(always)]
unsafe fn multiply(sums: &mut [f32; 4], [upper, lower]: [[u32; 4]; 2], x: [u32; 4]) {
    unroll!(for half in 2 => {
        let (first, second) = (2 * half, 2 * half + 1);
        Bf16::mma(sums, [upper[first], lower[first], upper[second], lower[second]], [x[first], x[second]]);
    });
}

/// Adds the warps' sums in a fixed order, and stores them.
#[cfg_attr(target_os = "cuda", inline(always))]
unsafe fn add_warps(params: &LogitsParams, share: Share, sums: &Table<f32>, warp: u32) {
    let Share { tile, seat, .. } = share;
    let place = |fragment: u32, warp: u32| Shared::at(16 * ((fragment * WARPS + warp) * 32 + seat.lane));
    unroll!(for strip in MOST => {
        unroll!(for eight in MOST => {
            if (strip as u32) < tile.strips && (eight as u32) < tile.eights {
                place(strip as u32 * tile.eights + eight as u32, warp).store_f32x4(sums[strip][eight]);
            }
        });
    });
    arch::sync_threads(0, ROUTER_THREADS);
    let mut fragment = warp;
    while fragment < tile.strips * tile.eights {
        let mut total: [f32; 4] = zeros();
        unroll!(for other in { WARPS as usize } => { place(fragment, other as u32).add_f32x4_to(&mut total) });
        let (strip, eight) = divide(fragment, tile.eights);
        each_cell!(for cell in 4 => {
            let row = share.row + strip * STRIP_ROWS + seat.row() + 8 * cell.row as u32;
            let token = share.token + 8 * eight + seat.token() + cell.token_offset();
            if row < params.logits.rows && token < params.logits.m {
                arch::store_global_u32(params.logits.at(share.slice, token, row), total[cell.index()].to_bits());
            }
        });
        fragment += WARPS;
    }
}
