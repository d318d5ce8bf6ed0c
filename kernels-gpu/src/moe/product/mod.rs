//! The experts' own product, on `mma`, for experts that have few tokens each and so are bound by memory.
//!
//! One warp finds the block's items, and fills a ring with all that they need: weights, x, scales and the item itself.
//! So it runs ahead into the next item while the others finish one, and they never wait for a load from memory.

mod bytes;
mod expanding;
mod finish;
mod items;
mod load;
mod ring;
mod span;

pub use self::bytes::{DenseBytes, SparseBytes, Widening};
pub use self::expanding::Expanding;
use self::ring::{Item, Ring};
pub use self::span::SpanProduct;
use self::span::{Share, Span, Sums};
use super::take_turn;
use crate::arch;
use crate::params::{expert_span_steps, ExpertParams, NARROW_EXPERT_TOKENS};
use crate::target::Card;
use crate::tile::{rolled, zeros};

/// A block's whole work, in tiles of up to `TOKENS`.
#[cfg_attr(target_os = "cuda", inline(always))]
pub unsafe fn product<C: Card, P: SpanProduct, const TOKENS: u32>(all: &ExpertParams) {
    // A copy tells the compiler that no instruction changes these.
    let params = &{ *all };
    // The shuffle tells ptxas that the roles divide by whole warps.
    let warp = arch::shuffle(arch::thread_index() / 32, 0);
    let threads = 32 * (params.warps() + 1);
    Ring::set_up::<C>(params);
    arch::sync_threads(0, threads);
    // Which weights are wanted depends on the ids, so nothing can be asked for before this.
    take_turn::<C>();
    if warp == params.warps() {
        load::fill_ring::<C, P>(params);
    } else {
        multiply_items::<C, P, TOKENS>(params, Share::of(params, warp));
    }
    // No copy may outlive the warp that asked for it.
    arch::sync_threads(0, threads);
}

#[inline(always)]
unsafe fn multiply_items<C: Card, P: SpanProduct, const TOKENS: u32>(params: &ExpertParams, share: Share) {
    let mut ring = Ring::new(params);
    loop {
        arch::keep_rolled();
        ring.wait_until_full::<C>();
        let item = ring.item();
        if item.tokens == 0 {
            return;
        }
        // Each token's arithmetic is the same in all three, so its bits do not depend on the rest of its tile.
        if TOKENS == NARROW_EXPERT_TOKENS || item.tokens <= 8 {
            compute::<C, P, 1>(params, share, item, &mut ring);
        } else if item.tokens <= 16 {
            compute::<C, P, 2>(params, share, item, &mut ring);
        } else {
            compute::<C, P, 4>(params, share, item, &mut ring);
        }
        ring.release();
    }
}

/// Goes from an item's first stage, which is full, to its last, which it keeps. Each width has its own epilogue, since
/// sums that reach one by several paths spill.
#[inline(always)]
unsafe fn compute<C: Card, P: SpanProduct, const EIGHTS: usize>(
    params: &ExpertParams,
    share: Share,
    item: Item,
    ring: &mut Ring,
) {
    let mut sums: Sums = [zeros(), zeros(), zeros(), zeros()];
    let spans =
        if share.has_rows(params, item) { params.packed.steps / expert_span_steps(P::FORMAT) } else { 0 };
    let span = Span::new(params, P::FORMAT, share.pinned(), item);
    rolled(
        params.rounds,
        #[inline(always)]
        |round| {
            if round != 0 {
                ring.release();
                ring.wait_until_full::<C>();
            }
            if (round << params.k_shift) + share.turn < spans {
                P::multiply::<EIGHTS>(&mut sums, &span, ring.stage());
            }
        },
    );
    if share.has_rows(params, item) {
        finish::finish::<P, EIGHTS>(params, share.pinned(), item, ring.stage(), sums);
    }
}
