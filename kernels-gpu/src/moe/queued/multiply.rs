//! The multiplying warps.

use super::job::Item;
use super::rounds::{Round, RoundProduct, LARGEST_PARTIAL};
use super::store::{store, store_slice, Outputs};
use crate::arch;
use crate::layout::Channel;
use crate::moe::gating::join;
use crate::moe::ring::Ring;
use crate::params::{
    queued_round_steps, Number, QueuedParams, MOST_FEW_TOKENS, TILE_CHANNEL_BYTES, TOKEN_UNIT,
};
use crate::prologue::quantize::sum_factor;
use crate::target::Sm90a;
use crate::tile::fragment::{each_cell, Seat};
use crate::tile::number::{Bf16, Half, F16};
use crate::tile::shared::Shared;
use crate::tile::{rejoin, rolled, token_scale_place, unroll, zeros};

#[cfg_attr(target_os = "cuda", inline(always))]
pub unsafe fn items<P: RoundProduct, const TOKENS: u32>(params: &QueuedParams, warp: u32) {
    let mut ring = Ring::new(&params.shared.ring);
    loop {
        arch::keep_rolled();
        ring.wait_until_full::<Sm90a>();
        let item = Item::read(params, ring.stage());
        if item.tokens == 0 {
            return;
        }
        let mut outputs: Outputs = zeros();
        macro_rules! at_its_width {
            ($inner:ty, $most:expr, $width:literal $($wider:literal)*) => {
                if item.width == $width || $width >= $most {
                    compute::<$inner, { $width / 2 }>(params, warp, item, &mut ring, &mut outputs)
                } else {
                    at_its_width!($inner, $most, $($wider)*)
                }
            };
            ($inner:ty, $most:expr,) => { () };
        }
        if warp / 4 >= item.row_tiles {
            sit_out(params, item, &mut ring);
        } else if P::has_narrow_loops(&params.record) && item.width <= TOKEN_UNIT {
            at_its_width!(P::ForOneUnit, TOKEN_UNIT, 8 16);
        } else if P::has_narrow_loops(&params.record) && item.width <= MOST_FEW_TOKENS {
            at_its_width!(P::ForFew, MOST_FEW_TOKENS, 32 48 64);
        } else {
            at_its_width!(P, TOKENS, 8 16 32 48 64 80 96 112 128);
        }
        // Reading it again keeps it out of the inner loop's registers.
        let item = Item::read(params, ring.stage());
        release(params, &mut ring);
        store::<TOKENS>(params, P::FORMAT, arch::pin(warp), item, &outputs);
    }
}

#[inline(always)]
unsafe fn release(params: &QueuedParams, ring: &mut Ring) {
    arch::sync_warp();
    if arch::thread_index() % 32 < params.arriving_lanes {
        ring.empty().arrive();
    }
    rejoin();
    ring.advance();
}

/// Keeps the ring turning through an item in which the warpgroup has no rows.
#[inline(always)]
unsafe fn sit_out(params: &QueuedParams, item: Item, ring: &mut Ring) {
    rolled(
        item.rounds - 1,
        #[inline(always)]
        |_| {
            release(params, ring);
            ring.wait_until_full::<Sm90a>();
        },
    );
}

/// Goes from an item's first stage, which is full, to its last, which it keeps. Each width has sums of its own, since ptxas
/// spills where a wgmma takes only a part of them.
#[cfg_attr(target_os = "cuda", inline(always))]
unsafe fn compute<P: RoundProduct, const R: usize>(
    params: &QueuedParams,
    warp: u32,
    item: Item,
    ring: &mut Ring,
    outputs: &mut Outputs,
) {
    let shared = &params.shared;
    let (member, seat) = (warp / 4, Seat { warp: warp % 4, lane: arch::pin(arch::thread_index() % 32) });
    let codes = shared.codes + member * queued_round_steps(P::FORMAT) * P::FORMAT.step_bytes();
    let records = shared.records + member * shared.record_room;
    let mut sums: [P::Sum; R] = zeros();
    let mut partial: [f32; LARGEST_PARTIAL] = zeros();
    let mut left = item.rounds;
    loop {
        arch::keep_rolled();
        // x came by `cp.async`, which is not the tensor cores' proxy.
        if P::IS_ASYNC {
            arch::fence_async_proxy();
        }
        let stage = ring.stage();
        let round = Round {
            x: stage,
            codes: stage + codes,
            record: stage + records,
            x_scales: stage + shared.x_scales,
            seat,
        };
        P::multiply(&mut sums, &mut partial, round, &params.record);
        left -= 1;
        if left == 0 {
            break;
        }
        release(params, ring);
        ring.wait_until_full::<Sm90a>();
    }
    finish::<P, R>(params, ring.stage(), arch::pin(member), seat.pinned(), &sums, outputs);
}

/// Scales the sums, joins up and gate, and rounds. `stage` is the item's last.
#[cfg_attr(target_os = "cuda", inline(always))]
unsafe fn finish<P: RoundProduct, const R: usize>(
    params: &QueuedParams,
    stage: Shared,
    member: u32,
    seat: Seat,
    sums: &[P::Sum; R],
    outputs: &mut Outputs,
) {
    let item = Item::read(params, stage);
    let alpha = if item.is_down { params.down.alpha } else { params.gate_up.alpha };
    let channels = stage + params.shared.channels + member * TILE_CHANNEL_BYTES;
    let mut values: [f32; R] = zeros();
    each_cell!(for cell in R => { values[cell.index()] = P::settle(sums[cell.index()], cell.row) });
    // x's scales apply here, after the whole sum, unless the inner loop has applied them.
    if let (Some(quantizer), false) = (P::FORMAT.x.quantizer(), P::METHOD.has_block_scales()) {
        unroll!(for eight in R / 4 => {
            let place = token_scale_place(8 * eight as u32 + seat.token());
            let scales = (stage + params.shared.x_scales + 4 * place).load_u32x2();
            unroll!(for i in 4 => { values[4 * eight + i] *= sum_factor(quantizer, f32::from_bits(scales[i % 2])) });
        });
    }
    unroll!(for row in 2 => {
        let channel = channels + (seat.row() + 8 * row as u32) * core::mem::size_of::<Channel>() as u32;
        let [scale, bias] = channel.load_u32x2();
        let (scale, bias) = (f32::from_bits(scale) * alpha, f32::from_bits(if item.slice == 0 { bias } else { 0 }));
        each_cell!(for cell in R, row row => { values[cell.index()] = arch::fma(values[cell.index()], scale, bias) });
    });
    let is_bf16 = if P::FORMAT.x.quantizer().is_some() { params.halves } else { P::X } == Number::Bf16;
    if item.is_down && params.down.slices > 1 {
        store_slice(params, item, member, seat, &values);
    } else if item.is_down {
        round::<R, 2>(is_bf16, &values, outputs);
    } else {
        join(&params.gating, &mut values);
        round::<R, 4>(is_bf16, &values, outputs);
    }
}

/// Packs the first two of every `STRIDE` values.
#[inline(always)]
fn round<const R: usize, const STRIDE: usize>(is_bf16: bool, values: &[f32; R], outputs: &mut Outputs) {
    if is_bf16 {
        unroll!(for i in R / STRIDE => { outputs[i] = arch::pin(Bf16::pack(values[STRIDE * i], values[STRIDE * i + 1])) });
    } else {
        unroll!(for i in R / STRIDE => { outputs[i] = arch::pin(F16::pack(values[STRIDE * i], values[STRIDE * i + 1])) });
    }
}
