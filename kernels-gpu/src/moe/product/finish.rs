//! Adds the parts of K in a fixed order, and turns the sums into outputs.

use super::items::Item;
use super::span::{Share, Span, SpanProduct, Sums, STRIPS};
use crate::arch;
use crate::layout::{Channel, GATE_RUN, TILE_ROWS};
use crate::moe::gating::join;
use crate::moe::load_f32;
use crate::params::{
    Ending, ExpertParams, EXPERT_SUMS_BYTES, PIECE_BYTES, STRIP_ROWS, TILE_CHANNEL_BYTES, TILE_STRIPS,
};
use crate::prologue::quantize::sum_factor;
use crate::tile::fragment::{each_cell, Seat};
use crate::tile::number::pack;
use crate::tile::shared::Shared;
use crate::tile::{rejoin, rolled, unroll, zeros, MULTIPLIERS_BARRIER};

/// `stage` is the item's last. The warps of a row tile take its strips in turn, eight tokens at a time.
#[cfg_attr(target_os = "cuda", inline(always))]
pub unsafe fn finish<P: SpanProduct, const EIGHTS: usize>(
    params: &ExpertParams,
    share: Share,
    item: Item,
    stage: Shared,
    mut sums: Sums,
) {
    let turns = 1 << params.k_shift;
    let (barrier, warps) = if P::IS_JOINT { (0, params.warps()) } else { (share.tile, turns) };
    let sync_turns = || arch::sync_threads(MULTIPLIERS_BARRIER + barrier, 32 * warps);
    let left_by = |warp: u32| Shared::at(params.shared.sums + warp * EXPERT_SUMS_BYTES + 16 * share.lane);
    // One copy of the epilogue serves every eight: the later ones move into the first one's registers.
    rolled(
        if EIGHTS > 1 { (item.tokens + 7) / 8 } else { 1 },
        #[inline(always)]
        |eight| {
            sync_turns();
            unroll!(for i in STRIPS => {
                let own = [sums[0][4 * i], sums[0][4 * i + 1], sums[0][4 * i + 2], sums[0][4 * i + 3]];
                let (warp, strip) = P::exchanged(share.warp, i as u32);
                (left_by(warp) + strip * PIECE_BYTES).store_f32x4(own);
            });
            sync_turns();
            let token_factors = token_factors::<P>(params, share, item, stage, eight);
            let mut strip = share.turn;
            while strip < TILE_STRIPS && (!P::IS_JOINT || share.has_rows(params, item)) {
                arch::keep_rolled();
                let mut values: [f32; 4] = zeros();
                let first_warp = share.warp - share.turn;
                rolled(
                    turns,
                    #[inline(always)]
                    |turn| (left_by(first_warp + turn) + strip * PIECE_BYTES).add_f32x4_to(&mut values),
                );
                let seat = Seat { warp: strip, lane: share.lane };
                let channels = stage + params.shared.channels + share.tile * TILE_CHANNEL_BYTES;
                each_cell!(for cell in 4 => {
                    let row = seat.row() + 8 * cell.row as u32;
                    let [scale, bias] = (channels + row * core::mem::size_of::<Channel>() as u32).load_u32x2();
                    let sum = values[cell.index()] * P::UNITS[cell.row] * token_factors[cell.token];
                    values[cell.index()] = arch::fma(sum, f32::from_bits(scale) * params.alpha, f32::from_bits(bias));
                });
                let first_row = (item.row_tile + share.tile) * TILE_ROWS + strip * STRIP_ROWS;
                store(params, item, first_row, 8 * eight + seat.token(), share.lane / 4, values);
                rejoin();
                strip += turns;
            }
            unroll!(for earlier in 3 => {
                if earlier + 1 < EIGHTS {
                    unroll!(for i in { 4 * STRIPS } => { sums[earlier][i] = sums[earlier + 1][i] });
                }
            });
        },
    );
}

/// x's scales apply here, after the whole sum, unless the inner loop has applied them.
#[cfg_attr(target_os = "cuda", inline(always))]
unsafe fn token_factors<P: SpanProduct>(
    params: &ExpertParams,
    share: Share,
    item: Item,
    stage: Shared,
    eight: u32,
) -> [f32; 2] {
    let quantizer = match P::FORMAT.x.quantizer() {
        Some(quantizer) if !P::METHOD.has_block_scales() => quantizer,
        Some(_) | None => return [1.0, 1.0],
    };
    let [first, second] = Span::new(params, P::FORMAT, share, item).x_scales(stage, eight);
    [sum_factor(quantizer, first), sum_factor(quantizer, second)]
}

/// Stores the values of two tokens from `token`, in two rows of the strip that starts at the packed row `first_row`.
#[cfg_attr(target_os = "cuda", inline(always))]
unsafe fn store(params: &ExpertParams, item: Item, first_row: u32, token: u32, row: u32, values: [f32; 4]) {
    let ExpertParams { y, ending, .. } = params;
    let is_gated = *ending == Ending::Gated;
    unroll!(for half in 2 => {
        if is_gated && half != 0 {
            return;
        }
        let column = (first_row >> is_gated as u32) + row + half as u32 * GATE_RUN;
        let exists = |i: usize| column < y.columns && token + (i as u32) < item.tokens;
        let address = |i: usize| y.at(item.row + token + i as u32, column);
        let gate_address = |i: usize| params.gate + 2 * (address(i) - y.address);
        let mut pair = [values[2 * half], values[2 * half + 1]];
        let mut gate = [values[2], values[3]];
        unroll!(for i in 2 => {
            if *ending == Ending::Gate && exists(i) {
                arch::store_global_u32(gate_address(i), pair[i].to_bits());
            } else if *ending == Ending::Up && exists(i) {
                gate[i] = load_f32(gate_address(i));
            }
        });
        if is_gated || *ending == Ending::Up {
            let mut both = [pair[0], pair[1], gate[0], gate[1]];
            join(&params.gating, &mut both);
            pair = [both[0], both[1]];
        }
        let halves = pack(y.number, pair[0], pair[1]);
        unroll!(for i in 2 => {
            if *ending != Ending::Gate && exists(i) {
                arch::store_global_u16(address(i), halves >> (16 * i));
            }
        });
    });
}
