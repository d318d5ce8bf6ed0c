//! The warp that draws a block's jobs, and waits until their x exists.

use super::job::{Item, Job, Mailbox};
use crate::arch;
use crate::layout::Format;
use crate::moe::tiles::Tile;
use crate::params::{Phase, QueuedParams, MOST_FEW_TOKENS, MOST_QUEUED_TOKENS, TOKEN_UNIT};
use crate::tile::{divide, rejoin, unroll, zeros};

#[cfg_attr(target_os = "cuda", inline(always))]
pub unsafe fn jobs(params: &QueuedParams, format: Format) {
    let mut mailbox = Mailbox::new(params);
    let tiles = params.sorted.tiles_of(params.slots);
    loop {
        arch::keep_rolled();
        mailbox.wait_until_wanted();
        let mut number = 0;
        if arch::thread_index() % 32 == 0 {
            number = arch::add_global_u32(params.next_job, 1);
        }
        let number = arch::shuffle(number, 0);
        let count = arch::shuffle(tiles.end - tiles.start, 0);
        let first_of_down = count * params.gate_up.tile_jobs;
        let job = if number < first_of_down {
            find(params, format, (&params.gate_up, false), tiles.start, number, &mailbox)
        } else if number - first_of_down < count * params.down.tile_jobs {
            find(params, format, (&params.down, true), tiles.start, number - first_of_down, &mailbox)
        } else {
            return mailbox.post(Job { item: Item::END, items: 0, first_round: 0, is_streaming: false });
        };
        mailbox.post(job);
    }
}

/// Works a job out from its number within its phase, and leaves its rows of x in the mailbox.
#[cfg_attr(target_os = "cuda", inline(always))]
unsafe fn find(
    params: &QueuedParams,
    format: Format,
    (phase, is_down): (&Phase, bool),
    first_tile: u32,
    number: u32,
    mailbox: &Mailbox,
) -> Job {
    let (index, within) = divide(number, phase.tile_jobs);
    let Tile { slot, first_row, rows, place } = params.sorted.tile(first_tile + index);
    let tiles = params.sorted.tiles_for(rows);
    // An expert's tiles take turns, so that those which read the same weights run at the same time.
    let (part, tile) = divide(place * phase.tile_jobs + within, tiles);
    let (run, slice) = divide(part, phase.slices);

    // Its tiles are about equal, so that none pays for all the weights with a few tokens.
    let units = (rows + TOKEN_UNIT - 1) / TOKEN_UNIT;
    let boundary = |tile: u32| (TOKEN_UNIT * divide(tile * units, tiles).0).min(rows);
    let (row, tokens) = (first_row + boundary(tile), boundary(tile + 1) - boundary(tile));
    // Which tile a token falls in is left to chance, so they must all have the same arithmetic.
    let widest = TOKEN_UNIT * divide(units + tiles - 1, tiles).0;
    let width = if rows <= 8 {
        8
    } else if widest <= MOST_FEW_TOKENS + TOKEN_UNIT {
        widest
    } else {
        (tokens + TOKEN_UNIT - 1) / TOKEN_UNIT * TOKEN_UNIT
    };
    leave_x_rows(params, phase, row, tokens, mailbox);
    if is_down && params.gate_up.tile_jobs != 0 {
        arch::wait_for_count(params.sorted.finished_items(slot), tiles * params.gate_up.row_sets);
        rejoin();
    }

    let round = |slice: u32| divide(slice * phase.rounds(format), phase.slices).0;
    let (rounds, row_set) = (round(slice + 1) - round(slice), run * phase.run);
    Job {
        item: Item { tokens, width, rounds, row_tiles: 0, is_down, row, row_set, slot, slice },
        items: phase.run.min(phase.row_sets - row_set),
        first_round: round(slice),
        is_streaming: tiles == 1,
    }
}

/// Tokens past the tile's end repeat its last.
#[inline(always)]
unsafe fn leave_x_rows(params: &QueuedParams, phase: &Phase, row: u32, tokens: u32, mailbox: &Mailbox) {
    const EACH: usize = MOST_QUEUED_TOKENS as usize / 32;
    let token = |i: usize| 32 * i as u32 + arch::thread_index() % 32;
    let mut rows: [u32; EACH] = zeros();
    unroll!(for i in EACH => { rows[i] = row + token(i).min(tokens - 1) });
    if phase.x_is_by_token != 0 {
        unroll!(for i in EACH => { rows[i] = params.sorted.token(rows[i]) });
    }
    unroll!(for i in EACH => { mailbox.x_row(token(i)).store_u32(rows[i]) });
}
