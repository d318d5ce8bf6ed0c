//! Adds up each token's weighted outputs, always in the same order.

use super::visits::BAD_ID;
use super::{load_f32, take_turn};
use crate::arch;
use crate::params::{CombineParams, Reals, COMBINE_THREADS, NOWHERE, SLICE_COMBINE_THREADS, VECTOR};
use crate::prologue::norm::{widened, Floats};
use crate::prologue::read;
use crate::target::Card;
use crate::tile::number::pack;
use crate::tile::shared::Shared;
use crate::tile::{divide, rejoin, unroll, zeros};

const ELEMENTS: usize = VECTOR as usize;

/// The outputs that a thread asks for at once.
const DEPTH: usize = 8;

/// Which of a token's rows of outputs a thread adds: every `turns`-th from `turn`.
#[derive(Clone, Copy)]
struct Share {
    token: u32,
    slices: u32,
    turn: u32,
    turns: u32,
}

#[cfg_attr(target_os = "cuda", inline(always))]
pub unsafe fn combine<C: Card>(all: &CombineParams, is_sliced: bool) {
    // A copy tells the compiler that no instruction changes these.
    let params = &{ *all };
    let CombineParams { visits, outputs, y, c, .. } = params;
    let (token, stretch) = divide(arch::block_index(), params.stretches);
    let (slices, turns, vectors) = if is_sliced {
        (params.slices, 1 << params.turn_shift, SLICE_COMBINE_THREADS >> params.turn_shift)
    } else {
        (1, 1, COMBINE_THREADS)
    };
    let (turn, vector) =
        if is_sliced { divide(arch::thread_index(), vectors) } else { (0, arch::thread_index()) };
    let share = Share { token, slices, turn, turns };
    let own_column = VECTOR * (stretch * vectors + vector);
    // A thread past the row's end still takes part in its warp's exchanges.
    let column = own_column.min((outputs.columns - 1) / VECTOR * VECTOR);
    // The previous kernel is a product, which writes none of the tables.
    arch::trust_earlier_kernels();
    let mut own = look_up(params, share, arch::thread_index() % 32);
    take_turn::<C>();

    let stores = column == own_column && turn == 0;
    let addend = if c.matrix.address != 0 && stores { load(c, token, column) } else { zeros() };
    let mut sums: Floats = zeros();
    let (mut added, rows) = (0, divide(visits.per_token() * slices + turns - 1, turns).0);
    loop {
        arch::keep_rolled();
        if own.0 == BAD_ID {
            arch::store_global_u32(params.status, 1);
        }
        rejoin();
        let mut lane = 0;
        while lane < 32 && added < rows {
            arch::keep_rolled();
            add_outputs(params, is_sliced, &mut sums, column, own, lane);
            lane += DEPTH as u32;
            added += DEPTH as u32;
        }
        if added >= rows {
            break;
        }
        own = look_up(params, share, added + arch::thread_index() % 32);
    }
    if is_sliced {
        add_turns(&mut sums, share, vectors);
    }
    unroll!(for i in ELEMENTS => { sums[i] = arch::fma(addend[i], params.beta, sums[i]) });
    if stores {
        store(y, token, column, sums);
    }
}

/// Gives the first turn the others' sums too.
#[cfg_attr(target_os = "cuda", inline(always))]
unsafe fn add_turns(sums: &mut Floats, share: Share, vectors: u32) {
    let place = |turn: u32, half: usize| {
        Shared::at(16 * (half as u32 * SLICE_COMBINE_THREADS + turn * vectors + arch::thread_index()))
    };
    let mut halves = [[sums[0], sums[1], sums[2], sums[3]], [sums[4], sums[5], sums[6], sums[7]]];
    unroll!(for half in 2 => { place(0, half).store_f32x4(halves[half]) });
    arch::sync_threads(0, SLICE_COMBINE_THREADS);
    unroll!(for later in { SLICE_COMBINE_THREADS as usize / 32 - 1 } => {
        if share.turn == 0 && later as u32 + 1 < share.turns {
            unroll!(for half in 2 => { place(later as u32 + 1, half).add_f32x4_to(&mut halves[half]) });
        }
    });
    unroll!(for i in ELEMENTS => { sums[i] = halves[i / 4][i % 4] });
}

/// One of a thread's rows, and its weight. If it adds nothing, the row is [`BAD_ID`] or [`NOWHERE`].
#[cfg_attr(target_os = "cuda", inline(always))]
unsafe fn look_up(params: &CombineParams, share: Share, index: u32) -> (u32, f32) {
    let (visits, token) = (&params.visits, share.token);
    let (place, slice) = divide(index * share.turns + share.turn, share.slices);
    let visit = visits.of(token, place.min(visits.per_token() - 1));
    let (id, row) = (visits.id(visit), visits.row(visit));
    let weight = if visit >= visits.shared {
        load_f32(params.weights + 4 * (visit - visits.shared) as u64)
    } else if params.shared_weights != 0 {
        load_f32(params.shared_weights + 4 * token as u64)
    } else {
        1.0
    };
    let counts = place < visits.per_token() && visits.slot_of(visit, id) != NOWHERE;
    rejoin();
    (
        if counts {
            row + slice * visits.count()
        } else if id == BAD_ID {
            id
        } else {
            NOWHERE
        },
        weight,
    )
}

/// Adds those that [`DEPTH`] lanes from `first_lane` have looked up.
#[cfg_attr(target_os = "cuda", inline(always))]
unsafe fn add_outputs(
    params: &CombineParams,
    is_sliced: bool,
    sums: &mut Floats,
    column: u32,
    own: (u32, f32),
    first_lane: u32,
) {
    let outputs = &params.outputs;
    let mut rows: [u32; DEPTH] = zeros();
    // SAFETY: zero bits are a value of an array of `u32`.
    let mut vectors: [[[u32; 4]; 2]; DEPTH] = core::mem::zeroed();
    unroll!(for i in DEPTH => { rows[i] = arch::shuffle(own.0, first_lane + i as u32) });
    unroll!(for i in DEPTH => {
        if rows[i] < BAD_ID && is_sliced {
            let address = outputs.at(rows[i], 0) + 4 * column as u64;
            vectors[i] = [arch::load_global_u32x4(address), arch::load_global_u32x4(address + 16)];
        } else if rows[i] < BAD_ID {
            vectors[i][0] = arch::load_global_u32x4(outputs.at(rows[i], column));
        }
    });
    unroll!(for i in DEPTH => {
        let weight = f32::from_bits(arch::shuffle(own.1.to_bits(), first_lane + i as u32));
        let weight = if rows[i] < BAD_ID { weight } else { 0.0 };
        let mut values = widened(outputs.number, vectors[i][0]);
        if is_sliced {
            unroll!(for j in ELEMENTS => { values[j] = f32::from_bits(vectors[i][j / 4][j % 4]) });
        }
        unroll!(for j in ELEMENTS => { sums[j] = arch::fma(values[j], weight, sums[j]) });
    });
}

#[inline(always)]
fn f32_address(reals: &Reals, row: u32, column: u32) -> u64 {
    reals.matrix.at(row, 0) + 4 * column as u64
}

#[inline(always)]
unsafe fn load(from: &Reals, row: u32, column: u32) -> Floats {
    if from.is_f32 == 0 {
        return widened(from.matrix.number, read::load(&from.matrix, row, column));
    }
    let mut values: Floats = zeros();
    unroll!(for i in ELEMENTS => {
        if column + (i as u32) < from.matrix.columns {
            values[i] = load_f32(f32_address(from, row, column + i as u32));
        }
    });
    values
}

#[cfg_attr(target_os = "cuda", inline(always))]
unsafe fn store(to: &Reals, row: u32, column: u32, values: Floats) {
    let matrix = &to.matrix;
    let mut pairs: [u32; 4] = zeros();
    unroll!(for i in 4 => { pairs[i] = pack(matrix.number, values[2 * i], values[2 * i + 1]) });
    if to.is_f32 == 0 && matrix.at(row, column) % 16 == 0 && column + VECTOR <= matrix.columns {
        return arch::store_global_u32x4(matrix.at(row, column), pairs);
    }
    unroll!(for i in ELEMENTS => {
        let column = column + i as u32;
        if column < matrix.columns && to.is_f32 != 0 {
            arch::store_global_u32(f32_address(to, row, column), values[i].to_bits());
        } else if column < matrix.columns {
            arch::store_global_u16(matrix.at(row, column), pairs[i / 2] >> (i % 2 * 16));
        }
    });
}
