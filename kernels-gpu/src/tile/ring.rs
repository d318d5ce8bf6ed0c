//! The ring of shared-memory stages between the loaders and the multiplying warps.

use super::shared::{Barrier, Shared};
use super::{rejoin, schedule};
use crate::arch;
use crate::params::{can_share_x, scale_pitch, Budget, GemmParams};

/// One role's position in the ring.
#[derive(Clone, Copy)]
pub struct Ring<'a> {
    params: &'a GemmParams,
    index: u32,
    parity: u32,
    /// The stages passed so far.
    passed: u32,
}

/// A stage's barrier and the parity with which it will be full.
#[derive(Clone, Copy)]
pub struct Arrival {
    barrier: Barrier,
    parity: u32,
}

impl Arrival {
    #[inline(always)]
    pub unsafe fn wait(self) {
        self.barrier.wait(self.parity);
    }
}

/// Which blocks a lane tells that its warp has read a stage. Every block that shares x writes to it.
#[derive(Clone, Copy)]
pub struct Releaser {
    is_own: bool,
    other: u32,
}

impl Releaser {
    const NO_BLOCK: u32 = u32::MAX;

    #[inline(always)]
    pub fn new(params: &GemmParams, tokens: u32, lane: u32) -> Self {
        let is_other_sharer =
            (lane < 1 << params.split.share_shift) & (lane != schedule::sharing_rank(params));
        let other = if can_share_x(tokens) && is_other_sharer { lane } else { Self::NO_BLOCK };
        Releaser { is_own: lane < params.split.arriving_lanes, other }
    }

    /// The same, but kept in a register, so that a loop does not work it out again.
    #[inline(always)]
    pub fn pinned(self) -> Self {
        Releaser { other: arch::pin(self.other), ..self }
    }

    #[inline(always)]
    unsafe fn tell(self, empty: Barrier) {
        arch::sync_warp();
        if self.is_own {
            empty.arrive();
        }
        if self.other != Self::NO_BLOCK {
            empty.arrive_in_block(self.other);
        }
        rejoin();
    }
}

/// A stage that the tensor cores may still be reading, as the address of the barrier that frees it.
#[derive(Clone, Copy)]
pub struct Held(Option<Barrier>);

impl Held {
    pub const NONE: Held = Held(None);

    /// The same, but worked out here and now.
    #[inline(always)]
    pub fn pinned(self) -> Self {
        match self.0 {
            Some(empty) => Held(Some(empty.pinned())),
            None => self,
        }
    }

    /// Tells the loaders that this warp has read it.
    #[inline(always)]
    pub unsafe fn release(self, releaser: Releaser) {
        if let Some(empty) = self.0 {
            releaser.tell(empty);
        }
    }
}

/// The mbarrier that tells a block that its partial sums have come.
#[inline(always)]
pub fn inbox_barrier(params: &GemmParams) -> Barrier {
    Barrier::new(Shared::at(params.shared.barriers))
}

impl<'a> Ring<'a> {
    #[inline(always)]
    pub fn new(params: &'a GemmParams) -> Self {
        Ring { params, index: 0, parity: 0, passed: 0 }
    }

    /// Sets up the barriers, of which `fills` arrivals fill a stage. The multiplying warps call it.
    #[cfg_attr(target_os = "cuda", inline(always))]
    pub unsafe fn set_up(params: &GemmParams, warp: u32, fills: u32) {
        let warps = 4 * params.split.warpgroups;
        let lanes = params.split.arriving_lanes;
        // An initialisation is slow, so four warps share them.
        let mut index = warp;
        while warp < 4 && index < params.split.stages {
            arch::keep_rolled();
            let stage = Ring { params, index, parity: 0, passed: 0 };
            if arch::elect_one() {
                stage.full().init(fills);
                stage.empty().init(warps * (lanes + (1 << params.split.share_shift) - 1));
                if params.split.tail_rows != 0 {
                    arch::abandon_shared(stage.stage().raw(), params.shared.codes);
                }
            }
            index = arch::pin(index + 4);
        }
        if warp == warps - 1 && arch::elect_one() {
            inbox_barrier(params).init(warps * lanes);
        }
        arch::fence_mbarrier_init();
    }

    /// Waits until the cluster's barriers are set up. Every warp calls it once, as late as it can.
    #[inline(always)]
    pub unsafe fn wait_for_set_up(params: &GemmParams, budget: Budget) {
        arch::sync_threads(0, budget.threads(params.split.warpgroups));
        if params.split.cluster() > 1 {
            arch::sync_cluster();
        }
    }

    /// The address of the current stage.
    #[inline(always)]
    pub fn stage(&self) -> Shared {
        Shared::at(self.index * self.params.shared.stage_bytes)
    }

    /// The address of the token scales for the step that comes `step` steps after the current stage's first.
    #[inline(always)]
    pub fn token_scales(&self, step: u32, tokens: u32) -> Shared {
        let GemmParams { split, shared, .. } = self.params;
        let slot = self.passed.wrapping_mul(split.stage_steps).wrapping_add(step) & shared.scale_mask;
        Shared::at(shared.token_scales) + slot * scale_pitch(tokens)
    }

    /// The barrier that the current stage's copies count on.
    #[inline(always)]
    pub fn full(&self) -> Barrier {
        Barrier::new(self.barriers())
    }

    #[inline(always)]
    fn empty(&self) -> Barrier {
        Barrier::new(self.barriers() + 8)
    }

    /// Each stage's pair comes after the inbox's.
    #[inline(always)]
    fn barriers(&self) -> Shared {
        Shared::at(self.params.shared.barriers) + 8 + 16 * self.index
    }

    #[inline(always)]
    pub unsafe fn wait_until_full(&self) {
        self.full().wait(self.parity);
    }

    /// The next stage's arrival, or the current one's again if the caller will not take the next.
    #[inline(always)]
    pub fn next_arrival(&self, is_wanted: bool) -> Arrival {
        let mut next = *self;
        next.advance();
        let ring = if is_wanted { next } else { *self };
        Arrival { barrier: ring.full(), parity: ring.parity }
    }

    /// The current stage's arrival, or else one that has passed: the inbox's first phase cannot end before the caller has arrived.
    #[inline(always)]
    pub fn arrival_if(&self, is_wanted: bool) -> Arrival {
        let barrier = if is_wanted { self.full() } else { inbox_barrier(self.params) };
        Arrival { barrier, parity: if is_wanted { self.parity } else { 1 } }
    }

    #[inline(always)]
    pub unsafe fn wait_until_empty(&self) {
        self.empty().wait(self.parity ^ 1);
    }

    /// Tells the loaders that this warp has read the stage.
    #[inline(always)]
    pub unsafe fn release(&self, tokens: u32, lane: u32) {
        self.release_as(Releaser::new(self.params, tokens, lane));
    }

    #[inline(always)]
    pub unsafe fn release_as(&self, releaser: Releaser) {
        releaser.tell(self.empty());
    }

    /// The current stage, for a caller that releases it after moving on.
    #[inline(always)]
    pub fn hold(&self) -> Held {
        Held(Some(self.empty()))
    }

    /// Releases the stages of this many steps as they come, unread.
    #[inline(always)]
    pub unsafe fn pass(&mut self, mut steps: u32, tokens: u32, lane: u32) {
        while steps != 0 {
            arch::keep_rolled();
            self.wait_until_full();
            self.release(tokens, lane);
            self.advance();
            steps -= steps.min(self.params.split.stage_steps);
        }
    }

    #[inline(always)]
    pub fn advance(&mut self) {
        self.passed = self.passed.wrapping_add(1);
        self.index += 1;
        if self.index == self.params.split.stages {
            self.index = 0;
            self.parity ^= 1;
        }
    }
}
