//! Gathers the columns of rows through shared memory. Scattered loads from there cost a fraction of those from L1.

use super::read::entries;
use super::{allow_next_kernel, wait_for_previous_kernel};
use crate::arch;
use crate::params::{PrologueParams, STAGED_THREADS, VECTOR};
use crate::target::Card;
use crate::tile::shared::Shared;
use crate::tile::{divide, unroll, zeros};

/// The columns that a block covers with one vector from each thread.
const SWEEP: u32 = VECTOR * STAGED_THREADS;

/// The grid has `stretches` blocks for each row, which take its sweeps in turn. There are no factors, both rows are aligned, and x's has whole vectors of 16-bit elements.
/// The result has room for whole vectors, and shared memory for x's row and one vector more.
#[cfg_attr(target_os = "cuda", inline(always))]
pub unsafe fn prologue<C: Card>(params: &PrologueParams) {
    let (from, to) = (params.from, params.to);
    allow_next_kernel::<C>();
    let ((row, stretch), own) =
        (divide(arch::block_index(), params.stretches), VECTOR * arch::thread_index());
    let (first, stride) = (stretch * SWEEP + own, params.stretches * SWEEP);
    let last = (to.columns - 1) / VECTOR * VECTOR;
    let mut sources = entries(params.columns, first.min(last));
    if own == 0 {
        // For the columns that are zero.
        Shared::at(2 * from.columns).store_u32x4(zeros());
    }
    wait_for_previous_kernel::<C>();
    let mut column = own;
    while column < from.columns {
        arch::async_copy_16(Shared::at(2 * column).raw(), from.at(row, column), 16);
        column += SWEEP;
    }
    arch::commit_async_copies();
    arch::wait_for_async_copies::<0>();
    arch::sync_threads(0, STAGED_THREADS);

    column = first;
    while column < to.columns {
        let next = entries(params.columns, (column + stride).min(last));
        let element = |i: usize| Shared::at(2 * sources[i].min(from.columns)).load_u16();
        let mut vector = zeros();
        unroll!(for pair in 4 => { vector[pair] = element(2 * pair) | element(2 * pair + 1) << 16 });
        arch::store_global_u32x4(to.at(row, column), vector);
        sources = next;
        column += stride;
    }
}
