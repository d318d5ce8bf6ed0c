//! The loading warps: one for the weights, which may start before the previous kernel ends, and one for x.

use super::items::{self, Item, Work};
use crate::arch;
use crate::layout::Format;
use crate::moe::ring::Ring;
use crate::params::{
    expert_span_steps, ExpertParams, EXPERT_LOADERS, EXPERT_WARPS, SCALE_BLOCK, TILE_CHANNEL_BYTES,
};
use crate::prologue::wait_for_previous_kernel;
use crate::target::Card;
use crate::tile::{rejoin, rolled, unroll};

/// The arrays of weights. Each has a lane for each row tile of an item.
const CODES: u32 = 0;
const RECORDS: u32 = 1;
const CHANNELS: u32 = 2;

/// The copies of x that a lane works out side by side.
const DEPTH: usize = 4;

/// Those that fill a stage. Every loading lane arrives once, and one that copies weights by `cp.async` arrives again.
#[inline(always)]
pub const fn arrivals<C: Card>() -> u32 {
    32 * (EXPERT_LOADERS + !C::TARGET.bulk_copies as u32)
}

/// Which weights are wanted depends on the ids, so nothing can be asked for before those are certain.
#[inline(always)]
fn wait_for_ids<C: Card>(params: &ExpertParams) {
    if params.ids_are_settled != 0 {
        arch::trust_earlier_kernels();
    } else {
        wait_for_previous_kernel::<C>();
    }
}

#[cfg_attr(target_os = "cuda", inline(always))]
pub unsafe fn weights<C: Card>(params: &ExpertParams, format: Format) {
    let mut ring = Ring::new(&params.shared.ring);
    wait_for_ids::<C>(params);
    items::for_each(
        params,
        #[inline(always)]
        |work| {
            rolled(
                params.rounds,
                #[inline(always)]
                |round| {
                    ring.wait_until_empty::<C>();
                    if round == 0 {
                        work.item.announce(params, ring.stage());
                    }
                    Piece::of(params, format, work, round).start::<C>(params, &ring, work.is_streaming);
                    ring.advance();
                },
            )
        },
    );
    ring.wait_until_empty::<C>();
    Item { row: 0, tokens: 0, row_tile: 0 }.announce(params, ring.stage());
    ring.full().arrive();
    if !C::TARGET.bulk_copies {
        ring.end_copies();
    }
}

#[cfg_attr(target_os = "cuda", inline(always))]
pub unsafe fn activations<C: Card>(params: &ExpertParams, format: Format) {
    let mut ring = Ring::new(&params.shared.ring);
    wait_for_ids::<C>(params);
    items::for_each(
        params,
        #[inline(always)]
        |Work { item, .. }| {
            let rows = Rows { count: item.tokens, own: item.x_row(params) };
            wait_for_previous_kernel::<C>();
            rolled(
                params.rounds,
                #[inline(always)]
                |round| {
                    ring.wait_until_empty::<C>();
                    copy_x(params, format, &ring, rows, round);
                    ring.full().arrive_after_async_copies();
                    ring.advance();
                },
            )
        },
    );
    ring.wait_until_empty::<C>();
    ring.end_copies();
}

/// An item's rows of x, of which each lane knows one.
#[derive(Clone, Copy)]
pub struct Rows {
    pub count: u32,
    pub own: u32,
}

/// One lane's piece of a round's weights.
pub struct Piece {
    from: u64,
    /// Within the stage.
    to: u32,
    bytes: u32,
}

impl Piece {
    #[inline(always)]
    pub fn of(params: &ExpertParams, format: Format, work: Work, round: u32) -> Self {
        let ExpertParams { packed, shared, .. } = params;
        let lane = arch::thread_index() % 32;
        let (array, own) = (lane / EXPERT_WARPS, lane % EXPERT_WARPS);
        let round_steps = expert_span_steps(format) << params.k_shift;
        let steps = round * round_steps..packed.steps.min((round + 1) * round_steps);
        let group_of = |column: u32| column >> packed.record.group_shift;
        let groups = group_of(steps.start * format.step_k())..group_of(steps.end * format.step_k() - 1) + 1;
        // Each array has some bytes for each row tile, and a range of their units is wanted.
        let (address, tile_bytes, unit_bytes, wanted, to) = match array {
            CODES => (
                packed.codes,
                packed.tile_bytes,
                format.step_bytes(),
                steps,
                own * round_steps * format.step_bytes(),
            ),
            RECORDS => (
                packed.records,
                packed.groups * packed.record.bytes,
                packed.record.bytes,
                groups,
                shared.records + own * shared.record_room,
            ),
            _ => {
                let is_wanted = array == CHANNELS && round + 1 == params.rounds;
                (
                    packed.channels,
                    TILE_CHANNEL_BYTES,
                    TILE_CHANNEL_BYTES,
                    0..is_wanted as u32,
                    shared.channels + own * TILE_CHANNEL_BYTES,
                )
            }
        };
        let row_tile = work.item.row_tile + own;
        let exists = own < 1 << params.row_shift && row_tile < packed.row_tiles;
        let tile = (work.member * packed.row_tiles + row_tile) as u64 * tile_bytes as u64;
        let bytes = if exists { (wanted.end - wanted.start) * unit_bytes } else { 0 };
        Piece { from: address + tile + (wanted.start * unit_bytes) as u64, to, bytes }
    }

    /// Also makes each lane's arrivals.
    #[cfg_attr(target_os = "cuda", inline(always))]
    pub unsafe fn start<C: Card>(self, params: &ExpertParams, ring: &Ring, is_streaming: bool) {
        if C::TARGET.bulk_copies {
            ring.full().arrive_expecting(self.bytes);
            if self.bytes != 0 {
                arch::bulk_load(
                    (ring.stage() + self.to).raw(),
                    self.from,
                    self.bytes,
                    ring.full().raw(),
                    is_streaming,
                );
            }
            return rejoin();
        }
        ring.full().arrive();
        // The whole warp makes each lane's copy in turn.
        rolled(
            (CHANNELS + 1) << params.row_shift,
            #[inline(always)]
            |index| {
                let owner =
                    (index >> params.row_shift) * EXPERT_WARPS + (index & ((1 << params.row_shift) - 1));
                let theirs = |word: u32| arch::shuffle(word, owner);
                let from = (theirs((self.from >> 32) as u32) as u64) << 32 | theirs(self.from as u32) as u64;
                let (to, bytes) = (ring.stage() + theirs(self.to), theirs(self.bytes));
                let mut offset = 16 * (arch::thread_index() % 32);
                while offset < bytes {
                    arch::async_copy_16((to + offset).raw(), from + offset as u64, 16);
                    offset += 16 * 32;
                }
                rejoin();
            },
        );
        ring.full().arrive_after_async_copies();
    }
}

/// Copies the round's x, with zeros past K, and any scales of it.
#[cfg_attr(target_os = "cuda", inline(always))]
pub unsafe fn copy_x(params: &ExpertParams, format: Format, ring: &Ring, rows: Rows, round: u32) {
    let ExpertParams { x, shared, k_shift, .. } = params;
    let span_bytes = (expert_span_steps(format) * format.step_k()) << x.number.size_shift();
    let row_bytes = x.columns << x.number.size_shift();
    let first_span = round << k_shift;
    for_each_part(
        rows,
        (span_bytes / 16).trailing_zeros() + k_shift,
        #[inline(always)]
        |token, row, vector| {
            let byte = first_span * span_bytes + 16 * vector;
            let bytes = row_bytes.saturating_sub(byte).min(16);
            let to = ring.stage() + shared.x + token * shared.token_pitch + 16 * vector;
            arch::async_copy_16(to.raw(), x.at(row, 0) + if bytes != 0 { byte as u64 } else { 0 }, bytes);
        },
    );
    if format.x.quantizer().is_some() && params.x_scales.address != 0 {
        for_each_part(
            rows,
            *k_shift,
            #[inline(always)]
            |token, row, turn| {
                // Padding repeats a real scale. Its sums are zero.
                let column = ((first_span + turn) * span_bytes).min(x.columns - 1);
                let to = ring.stage() + shared.x_scales + 4 * ((token << k_shift) + turn);
                arch::async_copy_4(to.raw(), params.x_scales.at(row, column / SCALE_BLOCK));
            },
        );
    }
}

/// Deals `2^shift` parts of each token out to the lanes. `copy` gets the token, its row of x, and the part.
#[cfg_attr(target_os = "cuda", inline(always))]
unsafe fn for_each_part(rows: Rows, shift: u32, copy: impl Fn(u32, u32, u32)) {
    let parts = rows.count << shift;
    rolled(
        (parts + 32 * DEPTH as u32 - 1) / (32 * DEPTH as u32),
        #[inline(always)]
        |batch| {
            unroll!(for i in DEPTH => {
                let part = 32 * (batch * DEPTH as u32 + i as u32) + arch::thread_index() % 32;
                let row = arch::shuffle(rows.own, (part >> shift) % 32);
                if part < parts {
                    copy(part >> shift, row, part & ((1 << shift) - 1));
                }
            });
            rejoin();
        },
    );
}
