//! The inner loop for e4m3 weights and a narrow tile. Widening them for `mma` takes longer than they do to arrive, so four
//! warps multiply each of their spans together, with wgmma, which reads them where they lie.
//!
//! A warp's sums are then one strip of each of four spans, in place of four strips of its own.

use core::marker::PhantomData;

use super::items::Item;
use super::span::{Share, SpanProduct, Sums, STRIPS};
use crate::arch;
use crate::fp8::Step;
use crate::layout::{Format, Quantizer, STEP_X_BYTES};
use crate::method::Method;
use crate::params::{ExpertParams, Number, EXPERT_SUMS_BYTES, NARROW_EXPERT_TOKENS, VECTOR};
use crate::prologue::quantize;
use crate::target::Target;
use crate::tile::fragment::{each_cell, Seat};
use crate::tile::inner_loop::Burst;
use crate::tile::shared::{Shared, XTile};
use crate::tile::{accumulate, rolled, unroll, zeros, MULTIPLIERS_BARRIER};
use crate::weight_only::load_floats;

const CODE_BYTES: u32 = NARROW_EXPERT_TOKENS * STEP_X_BYTES;
const SCALE_BYTES: u32 = 4 * NARROW_EXPERT_TOKENS;

pub struct Joint<S>(PhantomData<S>);

/// Where a warp leaves its span's x, and then their scales. Its sums go there only after the last round.
#[inline(always)]
fn own_x(params: &ExpertParams, warp: u32) -> Shared {
    Shared::at(params.shared.sums + warp * EXPERT_SUMS_BYTES)
}

impl<S: Step> SpanProduct for Joint<S> {
    const FORMAT: Format = S::FORMAT;
    const METHOD: Method = Method::BlockScaled;
    const X: Number = Number::E4m3;
    const IS_JOINT: bool = true;

    #[cfg_attr(target_os = "cuda", inline(always))]
    unsafe fn add_round<const EIGHTS: usize>(
        params: &ExpertParams,
        (share, item): (Share, Item),
        round: u32,
        stage: Shared,
        sums: &mut Sums,
    ) {
        // The others may still be reading the last round's x, or the last item's sums.
        arch::sync_threads(MULTIPLIERS_BARRIER, 32 * params.warps());
        if share.lane == 0 {
            arch::abandon_shared(own_x(params, share.warp).raw(), CODE_BYTES + SCALE_BYTES);
        }
        arch::sync_warp();
        leave_x(params, share, item, stage);
        arch::fence_async_proxy();
        arch::sync_threads(MULTIPLIERS_BARRIER, 32 * params.warps());

        let (shared, record) = (&params.shared, &params.packed.record);
        let seat = Seat { warp: share.warp % 4, lane: share.lane };
        let owner = |span: usize| Share::of(params, share.warp / 4 * 4 + span as u32);
        let exists = |span: usize| owner(span).has_span(params, S::FORMAT, item, round);
        if !exists(0) {
            return;
        }
        // A missing span repeats the first, since a branch between two wgmmas would make each wait for the last.
        let burst = |span: usize| {
            let owner = owner(if exists(span) { span } else { 0 });
            let (x, codes) = (own_x(params, owner.warp), stage + owner.warp * S::FORMAT.step_bytes());
            let group = (owner.turn * S::FORMAT.step_k()) >> record.group_shift;
            let record = stage + shared.records + owner.tile * shared.record_room + group * record.bytes;
            Burst { x: XTile::new(x), codes, record, token_scales: x + CODE_BYTES, seat, next: None }
        };
        let mut partials: [[f32; 4]; STRIPS] = [zeros(), zeros(), zeros(), zeros()];
        unroll!(for span in STRIPS => { S::start(&mut partials[span], burst(span), 0, false) });
        unroll!(for span in STRIPS => {
            let burst = burst(span);
            let rows = if record.bytes != 0 { load_floats(burst.record, 4, seat) } else { [1.0, 1.0] };
            let tokens = (burst.token_scales + 4 * seat.token()).load_u32x2();
            arch::wgmma_wait_f32(&mut partials[span]);
            if exists(span) {
                each_cell!(for cell in 4 => {
                    let scale = rows[cell.row] * f32::from_bits(tokens[cell.token]);
                    accumulate(&mut sums[0][4 * span + cell.index()], partials[span][cell.index()], scale);
                });
            }
        });
    }
}

/// Puts the warp's span of x as wgmma takes it. 16-bit x is quantised on the way, which saves a launch before the product.
#[cfg_attr(target_os = "cuda", inline(always))]
unsafe fn leave_x(params: &ExpertParams, share: Share, item: Item, stage: Shared) {
    let (shared, number, to) = (&params.shared, params.x.number, own_x(params, share.warp));
    let column = share.lane % 16 * VECTOR;
    let from = stage + shared.x + ((share.turn * STEP_X_BYTES + column) << number.size_shift());
    rolled(
        (item.tokens + 1) / 2,
        #[inline(always)]
        |pair| {
            let token = 2 * pair + share.lane / 16;
            let source = token.min(item.tokens - 1);
            let from = from + source * shared.token_pitch;
            let (codes, scale) = if number == Number::E4m3 {
                let scale = stage + shared.x_scales + 4 * ((source << params.k_shift) + share.turn);
                (from.load_u32x2(), scale.load_u32())
            } else {
                let vector = from.load_u32x4();
                let scale = quantize::half_warps_scale(number, vector);
                (
                    quantize::codes(
                        quantize::Rounding::symmetric(Target::SM_90A, Quantizer::E4m3),
                        number,
                        vector,
                        scale,
                    ),
                    scale.to_bits(),
                )
            };
            XTile::new(to).byte(token, column).store_u32x2(codes);
            if column == 0 {
                (to + CODE_BYTES + 4 * token).store_u32(scale);
            }
            arch::sync_warp();
        },
    );
}
