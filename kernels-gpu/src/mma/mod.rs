//! The products on `mma` and `cp.async`, for cards that have no wgmma or TMA.
//!
//! They read the same packed weights as the Hopper product, and share its expansion, its schedule and its epilogue.
//! Every warp loads, and multiplies two strips of 16 rows by the whole token tile.
//!
//! A function here is `unsafe` under one rule: the host has built the parameters for this launch, so that
//! every address they lead to is valid, and whole warps call it together.

mod finish;
mod load;
mod multiply;
mod ring;
mod tiles;

use core::marker::PhantomData;

use self::ring::Ring;
use self::tiles::Tiles;
use crate::arch;
use crate::params::{
    mma_burst_steps, mma_step_x_bytes, mma_widens, MmaParams, MMA_THREADS, MMA_WARPS, MMA_WARP_STRIPS,
};
use crate::target::Card;
use crate::tile::expand::Expand;
use crate::tile::fragment::Seat;
use crate::tile::inner_loop::Kind;
use crate::tile::schedule::Tile;
use crate::tile::zeros;

const STRIPS: usize = MMA_WARP_STRIPS as usize;

/// The steps of a turn. They do not depend on the width of the tile, so neither does the order of the sums.
const TURN_STEPS: u32 = 2;

/// A thread's sums for each of its strips.
type Sums<S, const R: usize> = [[S; R]; STRIPS];

/// A kernel for the card `C` and the weights `E`, whose threads have `R` sums for each strip.
pub struct Kernel<C, E, const R: usize>(PhantomData<(C, E)>);

impl<C: Card, E: Expand, const R: usize> Kernel<C, E, R> {
    const TOKENS: u32 = 2 * R as u32;
    const KIND: Kind = Kind { format: E::FORMAT, method: E::METHOD, tokens: Self::TOKENS, is_hopper: false };
    const BURST_STEPS: u32 = mma_burst_steps(E::FORMAT, Self::TOKENS);
    const WIDENS: bool = mma_widens(C::TARGET, E::FORMAT);
    /// The bytes of a step of x. Widened, its even columns take as many, and its odd ones as many again.
    const X_BYTES: u32 = mma_step_x_bytes(E::FORMAT, Self::TOKENS);
    /// Whether the next tile's first stages are on their way during each epilogue. Wider tiles have no registers for that.
    const STORES_LATE: bool = Self::TOKENS <= 80;

    /// A block's whole work.
    #[cfg_attr(target_os = "cuda", inline(always))]
    pub unsafe fn gemm(all: &MmaParams) {
        // A copy tells the compiler that no instruction changes these.
        let params = &{ *all };
        let mut tiles = Tiles::new::<C>(params, Self::KIND);
        let share = Share::new(params);
        // SAFETY: every field is made of `u32`. It has no rows, so nothing of it is stored.
        let mut tile: Tile = core::mem::zeroed();
        let mut sums: Sums<E::Sum, R> = [zeros(), zeros()];
        loop {
            arch::keep_rolled();
            let ahead = tiles.next_or_none();
            let mut ring = Ring::<C, E, R>::start(params, share, &ahead);
            if Self::STORES_LATE {
                Self::store(params, share, &mut sums, &tile, ring.last_stage());
            }
            if ahead.part.steps == 0 {
                return;
            }
            tile = ahead;
            sums = tiles.parked(
                &mut tile,
                #[inline(always)]
                || Self::multiply(params, share, &mut ring, ahead.part.steps),
            );
            ring.drain();
            Self::add_turns(params, share, &mut sums);
            if !Self::STORES_LATE {
                Self::store(params, share, &mut sums, &tile, ring.last_stage());
            }
        }
    }
}

/// One thread's place in its block.
#[derive(Clone, Copy)]
struct Share {
    warp: u32,
    lane: u32,
    /// Its turn along K.
    turn: u32,
    /// Which of the block's row tiles it has.
    member: u32,
}

impl Share {
    #[inline(always)]
    unsafe fn new(params: &MmaParams) -> Self {
        // The shuffle tells ptxas that the whole warp takes the same branches.
        let warp = arch::shuffle(arch::thread_index() / 32, 0);
        let turn = (warp << params.gemm.split.k_shift) / MMA_WARPS;
        Share { warp, lane: arch::thread_index() % 32, turn, member: (warp - turn * MMA_WARPS / 2) / 2 }
    }

    /// Its place in one of its strips. The second turn takes them in the other order, so that each finishes its first.
    #[inline(always)]
    fn seat(self, strip: usize) -> Seat {
        Seat { warp: self.warp % 2 * MMA_WARP_STRIPS + (strip as u32 ^ self.turn), lane: self.lane }
    }

    /// Where the codes of its pair of warps lie in a stage.
    #[inline(always)]
    fn codes(self, params: &MmaParams, kind: Kind) -> u32 {
        params.gemm.shared.codes
            + self.warp / 2 * mma_burst_steps(kind.format, kind.tokens) * kind.format.step_bytes()
    }

    /// The same for their records.
    #[inline(always)]
    fn records(self, params: &MmaParams) -> u32 {
        params.gemm.shared.records + self.warp / 2 * params.gemm.shared.record_room
    }
}

#[inline(always)]
unsafe fn sync_block() {
    arch::sync_threads(0, MMA_THREADS);
}
