//! The warps that fill the ring: one with weights, and two with x.

use core::ops::Range;

use super::job::{Item, Job, Mailbox};
use crate::arch;
use crate::layout::{Format, STEP_X_BYTES};
use crate::moe::ring::Ring;
use crate::params::{
    queued_round_steps, Packed, Phase, QueuedParams, MOST_QUEUED_TOKENS, QUEUED_WARPGROUPS, SCALE_BLOCK,
    TILE_CHANNEL_BYTES,
};
use crate::target::Sm90a;
use crate::tile::shared::{Shared, XTile};
use crate::tile::{pin_address, rejoin, rolled, token_scale_place, unroll, zeros};

/// Together they copy one step of eight tokens.
const X_THREADS: u32 = 64;
const ROW_WORDS: usize = MOST_QUEUED_TOKENS as usize / 32;

/// Those that fill a stage: one for the bulk copies, and one for each loading thread's other copies.
pub const ARRIVALS: u32 = 1 + 32 + X_THREADS;

#[cfg_attr(target_os = "cuda", inline(always))]
pub unsafe fn weights(params: &QueuedParams, format: Format) {
    let (mut ring, mut mailbox) = (Ring::new(&params.shared.ring), Mailbox::new(params));
    loop {
        arch::keep_rolled();
        let job = mailbox.take();
        if job.item.tokens == 0 {
            ring.wait_until_empty::<Sm90a>();
            if arch::elect_one() {
                Item::END.write(params, ring.stage());
                ring.full().arrive();
            }
            return ring.end_copies();
        }
        // A block that drew its next job at once would keep it from blocks that are idle sooner.
        let mut until_asking = (job.items * job.item.rounds).saturating_sub(params.lead_rounds).max(1);
        let mut after_round = || {
            until_asking = until_asking.wrapping_sub(1);
            if until_asking == 0 {
                mailbox.ask_for_next();
            }
        };
        if job.item.is_down {
            copy_weights(params, format, &params.down.packed, job, &mut ring, &mut after_round);
        } else {
            copy_weights(params, format, &params.gate_up.packed, job, &mut ring, &mut after_round);
        }
    }
}

#[cfg_attr(target_os = "cuda", inline(always))]
unsafe fn copy_weights(
    params: &QueuedParams,
    format: Format,
    packed: &Packed,
    job: Job,
    ring: &mut Ring,
    after_round: &mut impl FnMut(),
) {
    let shared = &params.shared;
    let round_bytes = queued_round_steps(format) * format.step_bytes();
    let tile_bytes = packed.tile_bytes as u64;
    let mut row_set = job.item.row_set;
    while row_set < job.item.row_set + job.items {
        arch::keep_rolled();
        let row_tiles = (packed.row_tiles - row_set * QUEUED_WARPGROUPS).min(QUEUED_WARPGROUPS);
        let first_tile =
            (job.item.slot - params.slots.first) * packed.row_tiles + row_set * QUEUED_WARPGROUPS;
        let mut round = job.rounds().start;
        while round < job.rounds().end {
            arch::keep_rolled();
            let (stage, is_last) = (ring.stage(), round + 1 == job.rounds().end);
            let codes = packed.codes + first_tile as u64 * tile_bytes + round as u64 * round_bytes as u64;
            ring.wait_until_empty::<Sm90a>();
            if arch::elect_one() {
                Item { row_set, row_tiles, ..job.item }.write(params, stage);
                let channel_bytes = if is_last { row_tiles * TILE_CHANNEL_BYTES } else { 0 };
                ring.full().arrive_expecting(row_tiles * round_bytes + channel_bytes);
                unroll!(for member in { QUEUED_WARPGROUPS as usize } => {
                    if member == 0 || (member as u32) < row_tiles {
                        let (to, from) = (stage + shared.codes + member as u32 * round_bytes, codes + member as u64 * tile_bytes);
                        arch::bulk_load(to.raw(), from, round_bytes, ring.full().raw(), job.is_streaming);
                    }
                });
                if is_last {
                    let from = packed.channels + first_tile as u64 * TILE_CHANNEL_BYTES as u64;
                    arch::bulk_load(
                        (stage + shared.channels).raw(),
                        from,
                        channel_bytes,
                        ring.full().raw(),
                        job.is_streaming,
                    );
                }
            }
            rejoin();
            let column = round * queued_round_steps(format) * format.step_k();
            copy_records(params, packed, first_tile..first_tile + row_tiles, column, stage);
            ring.full().arrive_after_async_copies();
            ring.advance();
            after_round();
            round += 1;
        }
        row_set += 1;
    }
}

/// They are too small to be worth a bulk copy each. Eight lanes take each row tile's.
#[cfg_attr(target_os = "cuda", inline(always))]
unsafe fn copy_records(
    params: &QueuedParams,
    packed: &Packed,
    tiles: Range<u32>,
    column: u32,
    stage: Shared,
) {
    let (shared, record, lane) = (&params.shared, &params.record, arch::thread_index() % 32);
    let tile = tiles.start + lane / 8;
    let group = tile as u64 * packed.groups as u64 + (column >> record.group_shift) as u64;
    let (from, to) = (
        packed.records + group * record.bytes as u64,
        stage + shared.records + lane / 8 * shared.record_room,
    );
    rolled(
        (shared.record_room + 127) / 128,
        #[inline(always)]
        |line| {
            let offset = 128 * line + 16 * (lane % 8);
            if tile < tiles.end && offset < shared.record_room {
                arch::async_copy_16((to + offset).raw(), from + offset as u64, 16);
            }
            rejoin();
        },
    );
}

#[cfg_attr(target_os = "cuda", inline(always))]
pub unsafe fn activations(params: &QueuedParams, format: Format) {
    let (mut ring, mut mailbox) = (Ring::new(&params.shared.ring), Mailbox::new(params));
    loop {
        arch::keep_rolled();
        let job = mailbox.take();
        if job.item.tokens == 0 {
            ring.wait_until_empty::<Sm90a>();
            return ring.end_copies();
        }
        let mut rows: Rows = zeros();
        unroll!(for i in ROW_WORDS => { rows[i] = mailbox.x_row(32 * i as u32 + arch::thread_index() % 32).load_u32() });
        mailbox.ask_for_next();
        if job.item.is_down {
            copy_job(params, format, &params.down, job, &rows, &mut ring);
        } else {
            copy_job(params, format, &params.gate_up, job, &rows, &mut ring);
        }
    }
}

/// Each token's row of x, dealt to a warp's lanes in turn.
type Rows = [u32; ROW_WORDS];

#[cfg_attr(target_os = "cuda", inline(always))]
unsafe fn copy_job(
    params: &QueuedParams,
    format: Format,
    phase: &Phase,
    job: Job,
    rows: &Rows,
    ring: &mut Ring,
) {
    rolled(
        job.items,
        #[inline(always)]
        |_| {
            let mut round = job.rounds().start;
            while round < job.rounds().end {
                arch::keep_rolled();
                ring.wait_until_empty::<Sm90a>();
                copy_round(params, format, phase, (job.item, round), rows, ring);
                ring.full().arrive_after_async_copies();
                ring.advance();
                round += 1;
            }
        },
    );
}

/// Copies a round's x, with zeros past K, and any scales of it.
#[cfg_attr(target_os = "cuda", inline(always))]
unsafe fn copy_round(
    params: &QueuedParams,
    format: Format,
    phase: &Phase,
    (Item { tokens, width, .. }, round): (Item, u32),
    rows: &Rows,
    ring: &Ring,
) {
    // Kept from round to round, what follows from the thread's number would spill.
    let (x, thread) = (&phase.x, arch::pin(arch::thread_index()) % X_THREADS);
    let first_step = round * queued_round_steps(format);
    let row_bytes = x.columns * format.x.bytes();
    let byte = first_step * STEP_X_BYTES + thread % 8 * 16;
    let sizes =
        [row_bytes.saturating_sub(byte).min(16), row_bytes.saturating_sub(byte + STEP_X_BYTES).min(16)];
    // A copy of no bytes still needs an address within x.
    let from = pin_address(x.address + if sizes[0] != 0 { byte as u64 } else { 0 });
    let second = if sizes[1] != 0 { STEP_X_BYTES as u64 } else { 0 };
    let to = XTile::new(ring.stage()).byte(thread / 8, thread % 8 * 16);
    macro_rules! eights {
        ($eight:literal $($later:literal)*) => {
            let row = arch::shuffle(rows[$eight / 4], $eight % 4 * 8 + thread / 8);
            let (to, from) = (to + 8 * STEP_X_BYTES * $eight, from + row as u64 * x.pitch);
            arch::async_copy_16(to.raw(), from, sizes[0]);
            if queued_round_steps(format) == 2 {
                arch::async_copy_16((to + width * STEP_X_BYTES).raw(), from + second, sizes[1]);
            }
            if tokens > 8 * ($eight + 1) {
                eights!($($later)*);
            }
        };
        () => {};
    }
    eights!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15);
    if format.x.quantizer().is_some() {
        // Padding repeats a real scale. Its sums are zero.
        let block = (first_step * STEP_X_BYTES).min(x.columns - 1) / SCALE_BLOCK;
        unroll!(for i in 2 => {
            let token = X_THREADS * i as u32 + thread;
            let row = if thread < 32 { arch::pin(rows[2 * i]) } else { arch::pin(rows[2 * i + 1]) };
            if token < tokens {
                let to = ring.stage() + params.shared.x_scales + 4 * token_scale_place(token);
                arch::async_copy_4(to.raw(), phase.x_scales.at(row, block));
            }
        });
        rejoin();
    }
}
