//! Quantises x a row at a time.

use super::{largest_magnitude, widen_magnitude, yield_then_wait, Quantizer, VECTOR};
use crate::arch;
use crate::params::{Matrix, QuantizeParams, ScaleSource, PREPARE_THREADS, SCALE_BLOCK};
use crate::tile::number::unpack;
use crate::tile::{unroll, zeros};

/// The columns that a block covers with one load from each thread.
const SWEEP: u32 = VECTOR * PREPARE_THREADS;

/// Loads that each thread keeps in flight.
const DEPTH: usize = 2;

/// Eight elements of a row, with zeros past its end.
#[inline(always)]
unsafe fn load(from: &Matrix, row: u32, column: u32) -> [u32; 4] {
    let address = from.at(row, column);
    if address % 16 == 0 && column + VECTOR <= from.columns {
        return arch::load_global_u32x4(address);
    }
    let mut vector: [u32; 4] = zeros();
    unroll!(for i in { VECTOR as usize } => {
        if column + (i as u32) < from.columns {
            vector[i / 2] |= arch::load_global_u16(address + 2 * i as u64) << (i % 2 * 16);
        }
    });
    vector
}

#[inline(always)]
unsafe fn store(to: &Matrix, row: u32, column: u32, codes: [u32; 2]) {
    let address = to.at(row, column);
    if address % 8 == 0 && column + VECTOR <= to.columns {
        return arch::store_global_u32x2(address, codes);
    }
    unroll!(for i in { VECTOR as usize } => {
        if column + (i as u32) < to.columns {
            arch::store_global_u8(address + i as u64, codes[i / 4] >> (i % 4 * 8));
        }
    });
}

/// Calls `visit` with each of this thread's columns and vectors. Whole warps stay together.
#[inline(always)]
unsafe fn for_each_vector(from: &Matrix, row: u32, mut visit: impl FnMut(u32, [u32; 4])) {
    let mut start = 0;
    while start < from.columns {
        let column = start + VECTOR * arch::thread_index();
        let mut vectors: [[u32; 4]; DEPTH] = [zeros(), zeros()];
        unroll!(for i in DEPTH => { vectors[i] = load(from, row, column + i as u32 * SWEEP) });
        unroll!(for i in DEPTH => { visit(column + i as u32 * SWEEP, vectors[i]) });
        start += DEPTH as u32 * SWEEP;
    }
}

/// The largest magnitude in the threads' parts of a row.
#[inline(always)]
unsafe fn largest_in_row(from: &Matrix, row: u32) -> u32 {
    let mut largest = 0;
    for_each_vector(
        from,
        row,
        #[inline(always)]
        |_, vector| largest = largest.max(largest_magnitude(vector)),
    );
    largest
}

#[inline(always)]
unsafe fn block_max(value: u32) -> u32 {
    let (thread, largest) = (arch::thread_index(), arch::warp_max(value));
    // The first barrier lets the previous row's readers finish.
    arch::sync_threads(0, PREPARE_THREADS);
    if thread % 32 == 0 {
        arch::store_shared_u32(arch::shared_base() + thread / 32 * 4, largest);
    }
    arch::sync_threads(0, PREPARE_THREADS);
    arch::warp_max(arch::load_shared_u32(arch::shared_base() + thread % (PREPARE_THREADS / 32) * 4))
}

#[cfg_attr(target_os = "cuda", inline(always))]
pub unsafe fn quantize<const HOPPER: bool>(params: &QuantizeParams, quantizer: Quantizer) {
    yield_then_wait::<HOPPER>();
    let (from, thread) = (&params.from, arch::thread_index());
    let scale_for = |largest: u32| quantizer.scale(widen_magnitude(from.number, largest));
    let mut row = arch::block_index();
    while (row as u64) < params.m {
        let mut scale = params.fixed_scale;
        if params.source == ScaleSource::Token {
            scale = scale_for(block_max(largest_in_row(from, row)));
        } else if params.source == ScaleSource::Stored {
            scale = f32::from_bits(arch::load_global_u32(params.scales.address));
        }
        if thread == 0
            && (params.source == ScaleSource::Token || params.source == ScaleSource::Fixed && row == 0)
        {
            arch::store_global_u32(params.scales.at(row, 0), scale.to_bits());
        }
        for_each_vector(
            from,
            row,
            #[inline(always)]
            |column, vector| {
                if params.source == ScaleSource::Block {
                    // Each half of a warp holds one block.
                    let (largest, first_half) = (largest_magnitude(vector), thread % 32 < 16);
                    let first = arch::warp_max(if first_half { largest } else { 0 });
                    let second = arch::warp_max(if first_half { 0 } else { largest });
                    scale = scale_for(if first_half { first } else { second });
                    if column % SCALE_BLOCK == 0 && column < from.columns {
                        arch::store_global_u32(params.scales.at(row, column / SCALE_BLOCK), scale.to_bits());
                    }
                }
                if column < from.columns {
                    store(&params.to, row, column, quantizer.quantize(from.number, vector, scale));
                }
            },
        );
        row += arch::block_count();
    }
}

/// Raises the tensor's e4m3 scale to suit this block's rows. Positive floats order as their bits do.
#[cfg_attr(target_os = "cuda", inline(always))]
pub unsafe fn tensor_scale(params: &QuantizeParams) {
    yield_then_wait::<true>();
    let (mut largest, mut row) = (0f32, arch::block_index());
    while (row as u64) < params.m {
        for_each_vector(
            &params.from,
            row,
            #[inline(always)]
            |_, vector| {
                unroll!(for i in { VECTOR as usize } => {
                    // NaN fails the comparison, so that one token's NaN leaves the others' scale alone.
                    let magnitude = unpack(params.from.number, vector[i / 2] & 0x7fff_7fff)[i % 2];
                    largest = if magnitude > largest { magnitude } else { largest };
                });
            },
        );
        row += arch::block_count();
    }
    let scale = Quantizer::E4m3.scale(f32::from_bits(block_max(largest.to_bits()))).to_bits();
    if arch::thread_index() == 0 && params.m == 0 {
        arch::store_global_u32(params.scales.address, scale);
    } else if arch::thread_index() == 0 {
        arch::raise_global_u32(params.scales.address, scale);
    }
}
