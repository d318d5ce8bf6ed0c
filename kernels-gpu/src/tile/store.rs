//! Writes a narrow tile's outputs to y. The sums are y's transpose, so a thread's neighbours hold its row's
//! next channels.

use super::epilogue::{Epilogue, Pairs};
use super::fragment::{Cell, Seat};
use super::{rejoin, unroll};
use crate::arch;

/// Stores element by element, which is quickest for a few tokens.
#[cfg_attr(target_os = "cuda", inline(always))]
pub unsafe fn directly<const R: usize>(epilogue: &Epilogue<R>, pairs: &Pairs, seat: Seat) {
    if epilogue.writes_f32() {
        return;
    }
    let Epilogue { output, place, .. } = *epilogue;
    let y = &output.y;
    let channel = epilogue.channel(seat);
    let rows = [channel < y.columns, output.gated == 0 && channel + 8 < y.columns];
    let mut address = y.at(place.token + seat.token(), channel);
    let tokens = place.tokens as i32 - seat.token() as i32;
    macro_rules! each_element {
        ($store:path, $bytes:literal) => {
            unroll!(for column in R / 2 => {
                let cell = Cell { eight: column / 2, row: 0, token: column % 2 };
                let exists = (cell.token_offset() as i32) < tokens;
                unroll!(for row in 2 => {
                    if exists & rows[row] {
                        $store(address + row as u64 * 8 * $bytes, pairs[cell.eight][row] >> (cell.token * 8 * $bytes));
                    }
                });
                address += if cell.token == 0 { y.pitch } else { 7 * y.pitch };
            })
        };
    }
    if epilogue.writes_e4m3() {
        each_element!(arch::store_global_u8, 1);
    } else {
        each_element!(arch::store_global_u16, 2);
    }
    rejoin();
}
