//! Quantises plain rows by token, if they are few or long. A product waits for this, and its early loads of weights make every other load
//! slow. So a block asks for its whole row at once, and several blocks share out the arithmetic.

use super::quantize::{self, largest_magnitude, widen_magnitude, Rounding};
use super::rows::block_max;
use super::{allow_next_kernel, wait_for_previous_kernel};
use crate::arch;
use crate::layout::Quantizer;
use crate::params::{PrologueParams, FEW_ROWS_COLUMNS, QUANTIZE_COLUMNS, QUANTIZE_THREADS, VECTOR};
use crate::target::Card;
use crate::tile::{divide, unroll, zeros};

/// The columns that a block covers with one load from each thread.
const SWEEP: u32 = VECTOR * QUANTIZE_THREADS;
const ROW_SWEEPS: usize = (FEW_ROWS_COLUMNS / SWEEP) as usize;
const OWN_SWEEPS: usize = (QUANTIZE_COLUMNS / SWEEP) as usize;

/// The grid has `stretches` blocks for each row, which take its stretches in turn. There are no tables, and every vector is whole
/// and aligned.
#[cfg_attr(target_os = "cuda", inline(always))]
pub unsafe fn prologue<C: Card>(params: &PrologueParams, quantizer: Quantizer) {
    let (from, to) = (params.from, params.to);
    allow_next_kernel::<C>();
    let (row, stretch) = divide(arch::block_index(), params.stretches);
    let column = |start: u32, sweep: usize| start + sweep as u32 * SWEEP + VECTOR * arch::thread_index();
    let x = from.at(row, 0);
    let load = |column: u32| {
        if column < from.columns {
            arch::load_global_u32x4(x + 2 * column as u64)
        } else {
            zeros()
        }
    };
    // SAFETY: zero bits are a value of an array of `u32`.
    let (mut own, mut all): ([[u32; 4]; OWN_SWEEPS], [[u32; 4]; ROW_SWEEPS]) = core::mem::zeroed();
    wait_for_previous_kernel::<C>();
    let mut start = stretch * QUANTIZE_COLUMNS;
    unroll!(for sweep in OWN_SWEEPS => { own[sweep] = load(column(start, sweep)) });
    unroll!(for sweep in ROW_SWEEPS => { all[sweep] = load(column(0, sweep)) });

    let mut largest = 0;
    unroll!(for sweep in ROW_SWEEPS => { largest = largest.max(largest_magnitude(all[sweep])) });
    let largest = widen_magnitude(from.number, block_max(largest));
    let scale = quantize::scale(quantizer, if largest > params.cap { params.cap } else { largest });
    if stretch == 0 && arch::thread_index() == 0 {
        arch::store_global_u32(params.scales.at(row, 0), scale.to_bits());
    }
    while start < to.columns {
        arch::keep_rolled();
        let next = start + params.stretches * QUANTIZE_COLUMNS;
        unroll!(for sweep in OWN_SWEEPS => {
            let vector = core::mem::replace(&mut own[sweep], load(column(next, sweep)));
            let codes = quantize::codes(Rounding::symmetric(C::TARGET, quantizer), from.number, vector, scale);
            if column(start, sweep) < to.columns {
                arch::store_global_u32x2(to.at(row, column(start, sweep)), codes);
            }
        });
        start = next;
    }
}
