//! The product of a few tokens with weights that expand to 16 bits, on `mma`, for every card.
//!
//! It is built to keep memory busy from one launch to the next:
//!
//! - Blocks take strips of 16 rows, so that every SM has about as many whatever N is.
//! - Eight warps only multiply. Four more fill the ring, and apply any norm or gather to x on its way there.
//! - A block takes half of an SM and lets the next kernel start at once. So as one kernel ends, the one after the next
//!   takes its place and fills its ring, while the next waits for x.
//!
//! A function here is `unsafe` under one rule: the host has built the parameters for this launch, so that
//! every address they lead to is valid, and whole warps call it together.

mod codes;
mod finish;
mod load;
mod multiply;
mod records;
mod ring;
mod share;
mod tokens;

use self::ring::{sync_block, sync_pair, Ring};
use self::share::Share;
use crate::arch;
use crate::params::{
    DecodeParams, RecordForm, DECODE_LOADER_REGISTERS, DECODE_MULTIPLIER_REGISTERS, DECODE_WARPS,
};
use crate::prologue::{allow_next_kernel, wait_for_previous_kernel};
use crate::target::Card;
use crate::tile::expand::Expand;

/// A block's whole work. Each thread has `R` sums for each strip, and reads a record every `RUN` columns.
#[cfg_attr(target_os = "cuda", inline(always))]
pub unsafe fn gemm<C: Card, E: Expand<Sum = f32>, const R: usize, const RUN: u32>(all: &DecodeParams) {
    // A copy tells the compiler that no instruction changes these.
    let params = &{ *all };
    allow_next_kernel::<C>();
    // A block with no strips still holds its place until its turn, or two of the next kernel's would take it.
    if arch::block_index() >> params.split.pair_shift >= params.split.busy {
        return wait_for_previous_kernel::<C>();
    }
    // The shuffle tells ptxas that the roles divide by whole warps.
    let warp = arch::shuffle(arch::thread_index() / 32, 0);
    // Only where two kernels share an SM are registers short.
    let moves_registers = C::TARGET.dependent_launch;
    if warp >= DECODE_WARPS {
        if moves_registers {
            arch::release_registers::<DECODE_LOADER_REGISTERS>();
        }
        load::fill_ring::<C, E, RUN>(params, warp - DECODE_WARPS);
        return;
    }

    Ring::set_up::<C>(params, warp, load::arrivals::<C, E>(params));
    tokens::clear_squares(params);
    sync_block();
    let share = Share::of(&params.split, arch::pin(warp));
    finish::prepare::<C, R>(params, share);
    let skips_zero_points =
        multiply::may_skip_zero_points::<E, R, RUN>() && params.problem.packed.record.zero_points == 0;
    if !skips_zero_points {
        records::stand_in_for_zero_points::<E, RUN>(params, share);
    }
    sync_pair::<C>(params);
    if moves_registers {
        arch::claim_registers::<DECODE_MULTIPLIER_REGISTERS>();
    }
    wait_for_previous_kernel::<C>();
    let record = records::strip_record::<E, RUN>(&params.problem.packed.record);
    if skips_zero_points {
        multiply::spans::<C, E, R, RUN>(params, share, RecordForm { zero_points: 0, ..record });
    } else {
        multiply::spans::<C, E, R, RUN>(params, share, record);
    }
    finish::finish::<C, E, R>(params, Share::of(&params.split, arch::pin(warp)));
}
