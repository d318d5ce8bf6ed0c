//! The experts' own product, on `mma`, for experts that have few tokens each and so are bound by memory.
//!
//! Two warps find the block's items, and fill a ring with all that they need: weights, x, scales and the item itself.
//! So they run ahead into the next item while the others finish one, and those never wait for a load from memory.

mod bytes;
mod expanding;
mod finish;
mod items;
mod joint;
mod load;
mod span;
pub mod whole;

pub use self::bytes::{DenseBytes, SparseBytes, Widening};
pub use self::expanding::Expanding;
use self::items::Item;
pub use self::joint::Joint;
pub use self::span::SpanProduct;
use self::span::{Share, Sums};
use super::ring::Ring;
use super::take_turn;
use crate::arch;
use crate::params::{ExpertParams, EXPERT_LOADERS, NARROW_EXPERT_TOKENS};
use crate::target::Card;
use crate::tile::{rolled, zeros};

/// A block's whole work, in tiles of up to `TOKENS`.
#[cfg_attr(target_os = "cuda", inline(always))]
pub unsafe fn product<C: Card, P: SpanProduct, const TOKENS: u32>(all: &ExpertParams) {
    // A copy tells the compiler that no instruction changes these.
    let params = &{ *all };
    // The shuffle tells ptxas that the roles divide by whole warps.
    let warp = arch::shuffle(arch::thread_index() / 32, 0);
    let threads = 32 * (params.warps() + EXPERT_LOADERS);
    Ring::set_up::<C>(&params.shared.ring, load::arrivals::<C>(), 32 * params.warps());
    arch::sync_threads(0, threads);
    if warp == params.warps() {
        load::weights::<C>(params, P::FORMAT);
    } else if warp > params.warps() {
        load::activations::<C>(params, P::FORMAT);
    } else {
        take_turn::<C>();
        multiply_items::<C, P, TOKENS>(params, Share::of(params, warp));
    }
    // No copy may outlive the warp that asked for it.
    arch::sync_threads(0, threads);
}

#[cfg_attr(target_os = "cuda", inline(always))]
unsafe fn multiply_items<C: Card, P: SpanProduct, const TOKENS: u32>(params: &ExpertParams, share: Share) {
    let mut ring = Ring::new(&params.shared.ring);
    loop {
        arch::keep_rolled();
        ring.wait_until_full::<C>();
        let item = Item::in_stage(params, ring.stage());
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
#[cfg_attr(target_os = "cuda", inline(always))]
unsafe fn compute<C: Card, P: SpanProduct, const EIGHTS: usize>(
    params: &ExpertParams,
    share: Share,
    item: Item,
    ring: &mut Ring,
) {
    let mut sums: Sums = [zeros(), zeros(), zeros(), zeros()];
    let looping = share.pinned();
    rolled(
        params.rounds,
        #[inline(always)]
        |round| {
            if round != 0 {
                ring.release();
                ring.wait_until_full::<C>();
            }
            P::add_round::<EIGHTS>(params, (looping, item), round, ring.stage(), &mut sums);
        },
    );
    if P::IS_JOINT || share.has_rows(params, item) {
        finish::finish::<P, EIGHTS>(params, share.pinned(), item, ring.stage(), sums);
    }
}
