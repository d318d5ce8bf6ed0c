//! Copies x to where a product can read it: aligned, in the weights' column order, and times `act_scale`.

use super::yield_then_wait;
use crate::arch;
use crate::params::{GatherParams, Number, GATHER_COLUMNS, PREPARE_THREADS, ZERO_COLUMN};
use crate::tile::number::{unpack, Bf16, Half, F16};
use crate::tile::{divide, unroll, zeros};

const DEPTH: usize = (GATHER_COLUMNS / PREPARE_THREADS) as usize;

/// Blocks along one stretch of columns take its rows in turn.
#[cfg_attr(target_os = "cuda", inline(always))]
pub unsafe fn gather<const HOPPER: bool>(params: &GatherParams) {
    let (from, to) = (&params.from, &params.to);
    let stretches = (to.columns + GATHER_COLUMNS - 1) / GATHER_COLUMNS;
    let (mut row, stretch) = divide(arch::block_index(), stretches);
    let first = stretch * GATHER_COLUMNS + arch::thread_index();

    // The tables never change, so they load while the previous kernel ends.
    let (mut sources, mut factors): ([u32; DEPTH], [u32; DEPTH]) = (zeros(), zeros());
    unroll!(for i in DEPTH => {
        let column = (first + i as u32 * PREPARE_THREADS).min(to.columns - 1);
        sources[i] = if params.columns == 0 { column } else { arch::load_global_u32(params.columns + 4 * column as u64) };
        if params.factors != 0 {
            factors[i] = arch::load_global_u32(params.factors + 4 * column as u64);
        }
    });
    yield_then_wait::<HOPPER>();

    while (row as u64) < params.m {
        let mut elements: [u32; DEPTH] = zeros();
        unroll!(for i in DEPTH => {
            let address = from.at(row, sources[i].min(from.columns - 1));
            elements[i] = if from.number == Number::Byte { arch::load_global_u8(address) } else { arch::load_global_u16(address) };
        });
        unroll!(for i in DEPTH => {
            let mut element = if sources[i] == ZERO_COLUMN { 0 } else { elements[i] };
            if params.factors != 0 {
                let product = unpack(from.number, element)[0] * f32::from_bits(factors[i]);
                element = if from.number == Number::Bf16 { Bf16::pack(product, 0.0) } else { F16::pack(product, 0.0) };
            }
            let column = first + i as u32 * PREPARE_THREADS;
            if column < to.columns && from.number == Number::Byte {
                arch::store_global_u8(to.at(row, column), element);
            } else if column < to.columns {
                arch::store_global_u16(to.at(row, column), element);
            }
        });
        row += divide(arch::block_count(), stretches).0;
    }
}
