//! The row kernel, and the one that finds a whole tensor's scale before it.

use super::quantize::{self, largest_magnitude, widen_magnitude, Rounding};
use super::read::Stretch;
use super::{allow_next_kernel, wait_for_previous_kernel};
use crate::arch;
use crate::layout::Quantizer;
use crate::params::{
    Matrix, Number, PrologueParams, ScaleSource, COPY_THREADS, QUANTIZE_THREADS, SCALE_BLOCK, VECTOR,
};
use crate::target::Card;
use crate::tile::number::unpack;
use crate::tile::shared::Shared;
use crate::tile::unroll;

/// Reads each row as the product wants it, and writes it: quantised, or else in its own type.
#[cfg_attr(target_os = "cuda", inline(always))]
pub unsafe fn prologue<C: Card>(params: &PrologueParams, quantizer: Option<Quantizer>) {
    allow_next_kernel::<C>();
    Stretch::new(params, quantizer.is_none()).specialized(
        #[inline(always)]
        |stretch| ready_rows::<C>(params, &stretch, quantizer),
    );
}

#[cfg_attr(target_os = "cuda", inline(always))]
unsafe fn ready_rows<C: Card>(params: &PrologueParams, stretch: &Stretch, quantizer: Option<Quantizer>) {
    let mut row = stretch.first_row;
    while row < params.m {
        // Inside the loop, so that all that the compiler hoists out of it runs while the previous kernel does.
        wait_for_previous_kernel::<C>();
        let row_scale = match quantizer {
            Some(quantizer) => row_scale(
                params,
                row,
                stretch.starts_the_row(),
                quantizer,
                #[inline(always)]
                || row_largest(params, stretch, row),
            ),
            None => 1.0,
        };
        stretch.for_each_vector(
            row,
            #[inline(always)]
            |column, vector| match quantizer {
                Some(quantizer) => {
                    let by_block = params.source == ScaleSource::Block;
                    let scale = if by_block {
                        let widen = |largest| widen_magnitude(params.from.number, largest);
                        block_scale(params, row, column, quantizer, largest_magnitude(vector), widen)
                    } else {
                        row_scale
                    };
                    let (is_within, interleaves) =
                        (column < params.to.columns, quantize::interleaves(params, quantizer));
                    if is_within || interleaves {
                        let rounding =
                            Rounding { quantizer, zero_point: params.zero_point, target: C::TARGET };
                        let is_bounded =
                            !quantizer.scales_divide() && stretch.is_plain && finds_own_scales(params);
                        let codes = if is_bounded && quantize::is_ordinary(scale) {
                            quantize::bounded_codes(C::TARGET, quantizer, vector, scale)
                        } else {
                            quantize::codes(rounding, params.from.number, vector, scale)
                        };
                        let codes = if interleaves { quantize::interleaved(codes) } else { codes };
                        if is_within {
                            store_bytes(&params.to, row, column, codes, stretch.is_plain);
                        }
                    }
                }
                None => store_copy(&params.to, row, column, vector),
            },
        );
        row += stretch.row_step;
    }
}

/// Whether x is bf16, and each scale comes from the largest magnitude of the values that it divides.
#[inline(always)]
fn finds_own_scales(params: &PrologueParams) -> bool {
    let is_found = matches!(params.source, ScaleSource::Token | ScaleSource::Block);
    is_found & (params.cap == f32::INFINITY) & (params.from.number == Number::Bf16)
}

#[inline(always)]
unsafe fn row_largest(params: &PrologueParams, stretch: &Stretch, row: u32) -> f32 {
    let mut largest = 0;
    stretch.for_each_vector(
        row,
        #[inline(always)]
        |_, vector| largest = largest.max(largest_magnitude(vector)),
    );
    widen_magnitude(params.from.number, block_max(largest))
}

/// The scale of a whole row, which is also stored if it is new. `largest` finds the row's largest magnitude.
#[cfg_attr(target_os = "cuda", inline(always))]
pub unsafe fn row_scale(
    params: &PrologueParams,
    row: u32,
    starts_the_row: bool,
    quantizer: Quantizer,
    largest: impl FnOnce() -> f32,
) -> f32 {
    let (scale, is_new) = match params.source {
        ScaleSource::Token => {
            let largest = largest();
            (quantize::scale(quantizer, if largest > params.cap { params.cap } else { largest }), true)
        }
        ScaleSource::Stored => (f32::from_bits(arch::load_global_u32(params.scales.address)), false),
        ScaleSource::Fixed => (params.fixed_scale, row == 0 && starts_the_row),
        ScaleSource::Block => (0.0, false),
    };
    if is_new && arch::thread_index() == 0 {
        arch::store_global_u32(params.scales.at(row, 0), scale.to_bits());
    }
    scale
}

/// Finds and stores the scale of a vector's block. Each half of a warp holds one block.
///
/// `largest` is a word that orders as the vector's largest magnitude does, and `widen` gives such a word's value.
#[cfg_attr(target_os = "cuda", inline(always))]
pub unsafe fn block_scale(
    params: &PrologueParams,
    row: u32,
    column: u32,
    quantizer: Quantizer,
    largest: u32,
    widen: impl FnOnce(u32) -> f32,
) -> f32 {
    let in_first = arch::thread_index() % 32 < 16;
    let first = arch::warp_max(if in_first { largest } else { 0 });
    let second = arch::warp_max(if in_first { 0 } else { largest });
    let scale = quantize::scale(quantizer, widen(if in_first { first } else { second }));
    if column % SCALE_BLOCK == 0 && column < params.to.columns {
        arch::store_global_u32(params.scales.at(row, column / SCALE_BLOCK), scale.to_bits());
    }
    scale
}

#[inline(always)]
pub(super) unsafe fn block_max(value: u32) -> u32 {
    let thread = arch::thread_index();
    let largest = arch::warp_max(value);
    // The first barrier lets the previous row's readers finish.
    arch::sync_threads(0, QUANTIZE_THREADS);
    if thread % 32 == 0 {
        Shared::at(thread / 32 * 4).store_u32(largest);
    }
    arch::sync_threads(0, QUANTIZE_THREADS);
    arch::warp_max(Shared::at(thread % (QUANTIZE_THREADS / 32) * 4).load_u32())
}

#[inline(always)]
unsafe fn store_bytes(to: &Matrix, row: u32, column: u32, bytes: [u32; 2], is_plain: bool) {
    let address = to.address + row as u64 * to.pitch + column as u64;
    if is_plain || address % 8 == 0 && column + VECTOR <= to.columns {
        return arch::store_global_u32x2(address, bytes);
    }
    unroll!(for i in { VECTOR as usize } => {
        if column + (i as u32) < to.columns {
            arch::store_global_u8(address + i as u64, bytes[i / 4] >> (i % 4 * 8));
        }
    });
}

#[inline(always)]
unsafe fn store_copy(to: &Matrix, row: u32, column: u32, vector: [u32; 4]) {
    // With the size decided once, each store is one predicated instruction.
    if to.number.size_shift() == 1 {
        store_spread::<2>(to, row, column, vector);
    } else {
        store_spread::<1>(to, row, column, vector);
    }
}

#[inline(always)]
unsafe fn store_spread<const BYTES: u32>(to: &Matrix, row: u32, column: u32, vector: [u32; 4]) {
    let start = to.address + row as u64 * to.pitch + (BYTES * column) as u64;
    unroll!(for i in { VECTOR as usize } => {
        let offset = i as u32 * COPY_THREADS;
        let address = start + (BYTES * offset) as u64;
        let element = vector[i / 2] >> (i % 2 * 16);
        if column + offset < to.columns {
            if BYTES == 2 { arch::store_global_u16(address, element) } else { arch::store_global_u8(address, element) }
        }
    });
}

/// Raises the tensor's e4m3 scale to suit this block's rows. Positive floats order as their bits do.
#[cfg_attr(target_os = "cuda", inline(always))]
pub unsafe fn tensor_scale<C: Card>(params: &PrologueParams) {
    allow_next_kernel::<C>();
    if params.m == 0 {
        wait_for_previous_kernel::<C>();
        if arch::thread_index() == 0 {
            arch::store_global_u32(params.scales.address, quantize::scale(Quantizer::E4m3, 0.0).to_bits());
        }
        return;
    }
    Stretch::new(params, false).specialized(
        #[inline(always)]
        |stretch| raise_scale::<C>(params, &stretch),
    );
}

#[cfg_attr(target_os = "cuda", inline(always))]
unsafe fn raise_scale<C: Card>(params: &PrologueParams, stretch: &Stretch) {
    let mut largest = 0f32;
    let mut row = stretch.first_row;
    while row < params.m {
        wait_for_previous_kernel::<C>();
        stretch.for_each_vector(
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
        row += stretch.row_step;
    }
    let scale = quantize::scale(Quantizer::E4m3, f32::from_bits(block_max(largest.to_bits()))).to_bits();
    if arch::thread_index() == 0 {
        arch::raise_global_u32(params.scales.address, scale);
    }
}
