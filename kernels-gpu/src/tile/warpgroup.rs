//! The phases of a multiplying warpgroup's work on a tile. `gemm` puts them in order.

use core::marker::PhantomData;
use core::ops::Range;

use super::backlog::Staging;
use super::epilogue::{Epilogue, Place};
use super::fragment::{each_cell, Seat};
use super::inner_loop::{Burst, InnerLoop, Kind};
use super::number::Sum;
use super::reduce::{cross, Exchange};
use super::ring::{Held, Releaser, Ring};
use super::schedule::{self, Tile};
use super::shared::{Shared, XTile};
use super::{handover, resident, take_turn};
use crate::arch;
use crate::layout::Order;
use crate::method::Method;
use crate::params::{box_tokens, burst_steps, defers_stores, GemmParams, TileClass};

/// One thread's view of its warpgroup, which has `R` sums in each thread.
pub struct Warpgroup<'a, L, const R: usize> {
    pub params: &'a GemmParams,
    y_map: &'a [u64; 16],
    /// Its number within the block.
    pub index: u32,
    seat: Seat,
    /// Which of the block's row tiles it has.
    member: u32,
    inner_loop: PhantomData<L>,
}

impl<'a, L: InnerLoop, const R: usize> Warpgroup<'a, L, R> {
    const TOKENS: u32 = 2 * R as u32;
    pub const IS_NARROW: bool = TileClass::of(Self::TOKENS).is_narrow();
    pub const IS_WIDE: bool = TileClass::of(Self::TOKENS).is_wide();
    /// Whether it moves on in the ring before a stage's products. ptxas would otherwise put that arithmetic between the last two, where
    /// another warpgroup's cut in, and both then pause together. It does not in the loops that defer their stores.
    const MOVES_ON_EARLY: bool = Self::IS_WIDE
        && matches!(L::FORMAT.coding.order, Order::Fragments)
        && L::METHOD.has_spare_registers()
        && !defers_stores(L::FORMAT, L::METHOD, Self::TOKENS);
    const HAS_TOKEN_SCALES: bool = L::FORMAT.x.quantizer().is_some() && !L::METHOD.has_block_scales();

    #[inline(always)]
    pub fn new(params: &'a GemmParams, y_map: &'a [u64; 16], index: u32, seat: Seat) -> Self {
        Warpgroup {
            params,
            y_map,
            index,
            seat,
            member: index >> params.split.k_shift,
            inner_loop: PhantomData,
        }
    }

    #[inline(always)]
    pub fn has_rows(&self, tile: &Tile) -> bool {
        self.member < tile.row_tiles
    }

    /// A block that divides K takes no second tile. Looking for one would be slow too: waiting for the inbox empties
    /// L1, which held the routing table.
    #[inline(always)]
    pub fn has_one_tile(&self) -> bool {
        self.params.split.slots() > 1
    }

    /// Keeps the ring turning, and the other slots from waiting, through a tile in which it has no rows.
    #[inline(always)]
    pub unsafe fn sit_out(&self, ring: &mut Ring, tile: &Tile) {
        ring.pass(tile.part.steps, Self::TOKENS, self.seat.lane);
        Exchange::<R>::new(self.params, schedule::slice_index(self.params), self.index, self.seat).stay_out();
    }

    /// Asks for what the epilogue reads of the weights, so that it has come when the sums are ready.
    #[inline(always)]
    pub unsafe fn epilogue(&self, tile: &Tile) -> Epilogue<'a, R> {
        let place = Place { token: tile.token, tokens: tile.tokens };
        let row_tile = tile.row_tile + self.member;
        Epilogue::new(&self.params.problem, L::FORMAT, tile.expert, row_tile, place, self.seat)
    }

    /// Waits for the previous kernel, and asks for the token scales, which it may have written.
    #[inline(always)]
    pub unsafe fn take_turn(&self, epilogue: &mut Epilogue<R>) {
        take_turn();
        if Self::HAS_TOKEN_SCALES {
            epilogue.load_token_scales(arch::pin(self.seat.lane));
        }
    }

    /// Adds its share of some steps of one tile to its sums, and calls `between` after each stage.
    /// There is at least one step.
    #[cfg_attr(target_os = "cuda", inline(always))]
    pub unsafe fn multiply(
        &self,
        ring: &mut Ring,
        sums: &mut [L::Sum; R],
        steps: Range<u32>,
        mut between: impl FnMut(),
    ) {
        let GemmParams { problem, split, shared, .. } = self.params;
        let record = &problem.packed.record;
        let k_shift = if Self::IS_WIDE { 0 } else { split.k_shift };
        let stage_steps = Kind::of::<L, R>().stage_steps(split);
        let member = self.index >> k_shift;
        let turn = self.index & ((1 << k_shift) - 1);
        let first_step = turn * burst_steps(L::FORMAT, Self::TOKENS);
        let group = (first_step * L::FORMAT.step_k()) >> record.group_shift;
        let codes = arch::pin(shared.codes + (member * stage_steps + first_step) * L::FORMAT.step_bytes());
        let records = arch::pin(shared.records + member * shared.record_room + group * record.bytes);
        let resident = resident::is_used::<L, R>(self.params);

        // Other tiles are bound by memory, and must not hold a stage while they wait for the next.
        let waits_ahead = L::WAITS_AHEAD && Self::IS_WIDE;
        if waits_ahead {
            ring.wait_until_full();
        }
        // The tensor cores then have the next step before they end this one, so a stage is released after the next has begun.
        let overlaps = L::ONLY_STARTS && Self::IS_WIDE;
        let releaser = Releaser::new(self.params, Self::TOKENS, self.seat.lane);
        let releaser = if Self::MOVES_ON_EARLY { releaser.pinned() } else { releaser };
        let mut held = Held::NONE;
        let mut inner_loop = L::new(self.seat);
        let mut step = steps.start;
        loop {
            arch::keep_rolled();
            let stage = ring.stage();
            let x = if resident {
                XTile::new(Shared::at(shared.resident)).skip_rows(step * Self::TOKENS)
            } else {
                XTile::new(stage)
            };
            if !waits_ahead {
                ring.wait_until_full();
            }
            if Self::MOVES_ON_EARLY {
                held = ring.hold().pinned();
                ring.advance();
            }
            let is_last = step + stage_steps >= steps.end;
            if Self::IS_WIDE || step + first_step < steps.end {
                let burst = Burst {
                    x: x.skip_rows(first_step * Self::TOKENS),
                    codes: stage + codes,
                    record: stage + records,
                    token_scales: ring.token_scales(first_step, Self::TOKENS),
                    seat: self.seat,
                    next: if waits_ahead { Some(ring.next_arrival(!is_last)) } else { None },
                };
                inner_loop.multiply(sums, burst, record);
                if L::ONLY_STARTS && !overlaps {
                    Sum::wait(sums);
                }
            }
            if overlaps {
                arch::wgmma_wait_for_earlier_reads();
                held.release(releaser);
                held = ring.hold();
            } else if Self::MOVES_ON_EARLY {
                held.release(releaser);
            } else {
                ring.release(Self::TOKENS, self.seat.lane);
            }
            if !Self::MOVES_ON_EARLY {
                ring.advance();
            }
            between();
            step += stage_steps;
            if is_last {
                break;
            }
        }
        if overlaps {
            Sum::wait(sums);
            held.release(releaser);
        }
    }

    /// Turns the inner loop's sums into whole ones, and gives a bit for each chunk that this warp then has. Only a
    /// divided K leaves it none. The epilogue must use the seat that comes with it, which keeps its addresses out of the
    /// inner loop's registers.
    #[inline(always)]
    pub unsafe fn complete(&self, sums: &mut [L::Sum; R], tile: &Tile) -> (u32, Seat) {
        each_cell!(for cell in R => { sums[cell.index()] = L::settle(sums[cell.index()], cell.row) });
        let index = arch::pin(self.index);
        let seat = self.seat.pinned();
        let promotes = matches!(L::METHOD, Method::Promoted | Method::BlockScaled);
        if promotes {
            cross(sums);
        }
        if !handover::settle::<_, R, { handover::TAKEN_AT_ONCE }>(
            self.params,
            Kind::of::<L, R>(),
            tile,
            sums,
            4 * index + seat.warp,
            seat.lane,
        ) {
            return (0, seat);
        }
        let exchange = Exchange::<R>::new(self.params, schedule::slice_index(self.params), index, seat);
        let owned = exchange.reduce(sums, tile.tokens);
        if promotes {
            cross(sums);
        }
        (owned, seat)
    }

    /// Its buffers for stores.
    #[inline(always)]
    pub fn staging(&self) -> Staging<'a> {
        Staging {
            params: self.params,
            map: self.y_map,
            warpgroup: arch::pin(self.index),
            seat: self.seat.pinned(),
            box_tokens: box_tokens(L::METHOD, Self::TOKENS),
            may_be_e4m3: L::FORMAT.y.include_e4m3(),
        }
    }
}
