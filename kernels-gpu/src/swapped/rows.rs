//! Moves a swapped product's values between its registers and rows in global memory.
//!
//! Four lanes hold two neighbouring channels each of every eight. They exchange those of four eights, so that each has one
//! whole, and the four together fill two sectors.

use crate::arch;
use crate::params::Matrix;
use crate::tile::{unroll, zeros};

/// The channels that a lane loads or stores at once.
pub const RUN: u32 = 8;

/// Word `j` of lane `i` becomes word `i` of lane `j`, among each four lanes. The whole warp calls it together.
#[inline(always)]
pub unsafe fn transposed(mut words: [u32; 4], lane: u32) -> [u32; 4] {
    unroll!(for round in 2 => {
        let bit = 1 << round;
        let is_upper = lane & bit as u32 != 0;
        unroll!(for i in 4 => {
            if i & bit == 0 {
                let (lower, upper) = (words[i], words[i | bit]);
                let theirs = arch::shuffle(if is_upper { lower } else { upper }, lane ^ bit as u32);
                words[i] = if is_upper { theirs } else { lower };
                words[i | bit] = if is_upper { upper } else { theirs };
            }
        });
    });
    words
}

/// A run of 16-bit elements. Those past the row's end repeat others.
#[inline(always)]
pub unsafe fn load_run(matrix: &Matrix, is_aligned: bool, row: u32, column: u32) -> [u32; 4] {
    if is_aligned {
        return arch::load_global_u32x4(matrix.at(row, column.min(matrix.columns - RUN)));
    }
    let start = matrix.at(row, 0);
    let element = |offset: usize| {
        arch::load_global_u16(start + 2 * (column + offset as u32).min(matrix.columns - 1) as u64)
    };
    let mut words = zeros();
    unroll!(for i in 4 => { words[i] = element(2 * i) | element(2 * i + 1) << 16 });
    words
}

/// Stores the first `count` elements of a run one by one. Each word has two, in its low bits if they are bytes.
#[inline(always)]
pub unsafe fn store_elements(address: u64, words: [u32; 4], count: i32, are_bytes: bool) {
    unroll!(for i in { RUN as usize } => {
        if (i as i32) < count {
            if are_bytes {
                arch::store_global_u8(address + i as u64, words[i / 2] >> (i % 2 * 8));
            } else {
                arch::store_global_u16(address + 2 * i as u64, words[i / 2] >> (i % 2 * 16));
            }
        }
    });
}
