//! Writes a narrow tile's outputs to y. The sums are y's transpose, so a thread's neighbours hold its row's
//! next channels.

use super::epilogue::{Pairs, Place};
use super::{rejoin, unroll, Seat};
use crate::arch;
use crate::params::{Number, Output};

/// Stores element by element, which is quickest for a few tokens.
#[cfg_attr(target_os = "cuda", inline(always))]
pub unsafe fn directly<const R: usize>(
    output: &Output,
    pairs: &Pairs,
    channel: u32,
    place: Place,
    seat: Seat,
) {
    let y = &output.y;
    let rows = [channel < y.columns, output.gated == 0 && channel + 8 < y.columns];
    let mut address = y.at(place.token + seat.token(), channel);
    let tokens = place.tokens as i32 - seat.token() as i32;
    macro_rules! each_element {
        ($store:path, $bytes:literal) => {
            unroll!(for column in R / 2 => {
                let exists = ((column / 2 * 8 + column % 2) as i32) < tokens;
                unroll!(for row in 2 => {
                    if exists & rows[row] {
                        $store(address + row as u64 * 8 * $bytes, pairs[column / 2][row] >> (column % 2 * 8 * $bytes));
                    }
                });
                address += if column % 2 == 0 { y.pitch } else { 7 * y.pitch };
            })
        };
    }
    if y.number == Number::Byte && !cfg!(feature = "ampere") {
        each_element!(arch::store_global_u8, 1);
    } else {
        each_element!(arch::store_global_u16, 2);
    }
    rejoin();
}
