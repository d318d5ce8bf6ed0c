//! The ring of stages, for one tile. A stage holds one round, and one barrier of the whole block turns the ring.

use super::load::Loader;
use super::{sync_block, Kernel, Share};
use crate::arch;
use crate::params::{mma_most_stages, MmaParams};
use crate::target::Card;
use crate::tile::expand::Expand;
use crate::tile::rolled;
use crate::tile::schedule::Tile;
use crate::tile::shared::Shared;

pub struct Ring<'a, C, E, const R: usize> {
    params: &'a MmaParams,
    loader: Loader<'a, C, E, R>,
    /// Where the stage that is being read starts, and the one before it.
    offset: u32,
    free: u32,
}

impl<'a, C: Card, E: Expand, const R: usize> Ring<'a, C, E, R> {
    /// Asks for all stages but the last, if the tile has any steps. No warp may still be reading them.
    #[cfg_attr(target_os = "cuda", inline(always))]
    pub(super) unsafe fn start(params: &'a MmaParams, share: Share, tile: &Tile) -> Self {
        let (stages, stage_bytes) = (params.gemm.split.stages, params.gemm.shared.stage_bytes);
        let mut loader = Loader::new(params, share, tile);
        rolled(
            if tile.part.steps != 0 { stages - 1 } else { 0 },
            #[inline(always)]
            |stage| loader.copy(Shared::at(stage * stage_bytes)),
        );
        Ring { params, loader, offset: (stages - 1) * stage_bytes, free: 0 }
    }

    /// It is free for any use from one tile's [`Self::drain`] to the next one's first [`Self::turn`].
    #[inline(always)]
    pub fn last_stage(&self) -> Shared {
        Shared::at((self.params.gemm.split.stages - 1) * self.params.gemm.shared.stage_bytes)
    }

    /// The stage that is being read.
    #[inline(always)]
    pub fn stage(&self) -> Shared {
        Shared::at(self.offset)
    }

    #[inline(always)]
    fn next_offset(&self) -> u32 {
        let (stages, stage_bytes) = (self.params.gemm.split.stages, self.params.gemm.shared.stage_bytes);
        if self.offset == (stages - 1) * stage_bytes {
            0
        } else {
            self.offset + stage_bytes
        }
    }

    /// Waits for this thread's part of the next stage. Call it before each [`Self::turn`].
    #[cfg_attr(target_os = "cuda", inline(always))]
    pub unsafe fn receive(&self) {
        let (stages, most) =
            (self.params.gemm.split.stages, mma_most_stages(E::FORMAT, Kernel::<C, E, R>::TOKENS));
        // The count of rounds that may stay on their way is part of the instruction.
        if most == 4 {
            arch::wait_for_async_copies::<2>();
        }
        if most == 3 || stages <= 3 {
            arch::wait_for_async_copies::<1>();
        }
        if stages <= 2 {
            arch::wait_for_async_copies::<0>();
        }
        if Kernel::<C, E, R>::WIDENS {
            self.loader.widen(Shared::at(self.next_offset()));
        }
    }

    /// Goes on to the next stage, once every warp has read this one.
    #[inline(always)]
    pub unsafe fn turn(&mut self) {
        sync_block();
        self.free = self.offset;
        self.offset = self.next_offset();
    }

    /// Asks for another round, into the stage that the last turn has freed.
    #[inline(always)]
    pub unsafe fn refill(&mut self) {
        self.loader.copy(Shared::at(self.free));
    }

    /// Frees all the stages.
    #[inline(always)]
    pub unsafe fn drain(&self) {
        arch::wait_for_async_copies::<0>();
        sync_block();
    }
}
