//! Reads one block of Q4_K, Q5_K or Q6_K: 256 codes, and the scales of their four spans.

use half::f16;

use super::blocks::{fields, joined};
use crate::KScales;

/// The weights of a block.
pub(super) const WEIGHTS: usize = 256;

pub(super) fn codes(bits: u32, bytes: &[u8]) -> [u8; WEIGHTS] {
    match bits {
        4 => fields(&bytes[16..], 4, 32),
        5 => joined(fields(&bytes[48..], 4, 32), 4, fields(&bytes[16..], 1, 32)),
        _ => joined(fields(bytes, 4, 64), 4, fields(&bytes[128..], 2, 32)),
    }
}

pub(super) fn scales(bits: u32, bytes: &[u8]) -> [KScales; 4] {
    let half_at = |at: usize| f16::from_le_bytes([bytes[at], bytes[at + 1]]);
    if bits == 6 {
        let multiples = |span: usize| std::array::from_fn(|at| bytes[192 + 4 * span + at] as i8);
        return std::array::from_fn(|span| KScales::new(half_at(208), f16::ZERO, multiples(span)));
    }
    // The first four of each kind have a byte to themselves, whose top two bits belong to the last four.
    let nibbles = fields::<8>(&bytes[12..], 4, 4);
    let multiples = |own: &[u8], nibbles: &[u8]| -> [i8; 8] {
        std::array::from_fn(
            |at| if at < 4 { own[at] & 63 } else { nibbles[at - 4] | own[at - 4] >> 6 << 4 } as i8,
        )
    };
    let (s, t) = (multiples(&bytes[4..], &nibbles), multiples(&bytes[8..], &nibbles[4..]));
    [0, 2, 4, 6].map(|at| KScales::new(half_at(0), half_at(2), [s[at], s[at + 1], t[at], t[at + 1]]))
}
