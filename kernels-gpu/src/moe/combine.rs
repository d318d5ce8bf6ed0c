//! Adds up each token's weighted outputs, always in the same order.

use super::visits::BAD_ID;
use super::{load_f32, take_turn};
use crate::arch;
use crate::params::{CombineParams, Reals, COMBINE_THREADS, NOWHERE, VECTOR};
use crate::prologue::norm::{widened, Floats};
use crate::prologue::read;
use crate::target::Card;
use crate::tile::number::pack;
use crate::tile::{divide, rejoin, unroll, zeros};

const ELEMENTS: usize = VECTOR as usize;

/// The outputs that a thread asks for at once.
const DEPTH: usize = 8;

#[cfg_attr(target_os = "cuda", inline(always))]
pub unsafe fn combine<C: Card>(all: &CombineParams) {
    // A copy tells the compiler that no instruction changes these.
    let params = &{ *all };
    let CombineParams { visits, outputs, y, c, .. } = params;
    let (token, stretch) = divide(arch::block_index(), params.stretches);
    let own_column = VECTOR * (stretch * COMBINE_THREADS + arch::thread_index());
    // A thread past the row's end still takes part in its warp's exchanges.
    let column = own_column.min((outputs.columns - 1) / VECTOR * VECTOR);
    take_turn::<C>();

    let has_c = c.matrix.address != 0 && column == own_column;
    let addend = if has_c { load(c, token, column) } else { zeros() };
    let mut sums: Floats = zeros();
    let mut place = 0;
    while place < visits.per_token() {
        arch::keep_rolled();
        let (own_row, own_weight) = look_up(params, token, place + arch::thread_index() % 32);
        let mut lane = 0;
        while lane < 32 && place < visits.per_token() {
            arch::keep_rolled();
            add_outputs(params, &mut sums, column, (own_row, own_weight), lane);
            lane += DEPTH as u32;
            place += DEPTH as u32;
        }
    }
    unroll!(for i in ELEMENTS => { sums[i] = arch::fma(addend[i], params.beta, sums[i]) });
    if column == own_column {
        store(y, token, column, sums);
    }
}

/// The row and the weight of one of a token's places. The row is [`NOWHERE`] if it adds nothing.
#[inline(always)]
unsafe fn look_up(params: &CombineParams, token: u32, place: u32) -> (u32, f32) {
    let visits = &params.visits;
    let visit = visits.of(token, place.min(visits.per_token() - 1));
    let (id, row) = (visits.id(visit), visits.row(visit));
    let weight = if visit >= visits.shared {
        load_f32(params.weights + 4 * (visit - visits.shared) as u64)
    } else if params.shared_weights != 0 {
        load_f32(params.shared_weights + 4 * token as u64)
    } else {
        1.0
    };
    if id == BAD_ID {
        arch::store_global_u32(params.status, 1);
    }
    let counts = place < visits.per_token() && visits.slot_of(visit, id) != NOWHERE;
    rejoin();
    (if counts { row } else { NOWHERE }, weight)
}

/// Adds those that [`DEPTH`] lanes from `first_lane` have looked up.
#[inline(always)]
unsafe fn add_outputs(
    params: &CombineParams,
    sums: &mut Floats,
    column: u32,
    own: (u32, f32),
    first_lane: u32,
) {
    let outputs = &params.outputs;
    let mut rows: [u32; DEPTH] = zeros();
    // SAFETY: zero bits are a value of an array of `u32`.
    let mut vectors: [[u32; 4]; DEPTH] = core::mem::zeroed();
    unroll!(for i in DEPTH => { rows[i] = arch::shuffle(own.0, first_lane + i as u32) });
    unroll!(for i in DEPTH => {
        if rows[i] != NOWHERE {
            vectors[i] = arch::load_global_u32x4(outputs.at(rows[i], column));
        }
    });
    unroll!(for i in DEPTH => {
        let weight = f32::from_bits(arch::shuffle(own.1.to_bits(), first_lane + i as u32));
        let weight = if rows[i] != NOWHERE { weight } else { 0.0 };
        let values = widened(outputs.number, vectors[i]);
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

#[inline(always)]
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
