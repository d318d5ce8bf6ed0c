//! What the property tests draw.

use lowbit::harness::Placement;
use proptest::prelude::*;

use super::ALIGNED;

/// Sizes up to `most`: tiny ones, ones at or beside a multiple of 16 or 64, and any.
pub fn size(most: usize) -> impl Strategy<Value = usize> {
    let beside =
        |unit: usize| (1..=most / unit, 0..3usize).prop_map(move |(count, step)| count * unit + step - 1);
    prop_oneof![1 => 1..=9usize, 2 => (1..=most / 16).prop_map(|count| count * 16), 1 => beside(16), 2 => beside(64), 2 => 1..=most]
}

pub fn placement() -> impl Strategy<Value = Placement> {
    let strided =
        (0..3usize, 1..4usize).prop_map(|(offset, gap)| Placement { offset: 16 * offset, gap: 16 * gap });
    let misaligned = (0..16usize, 0..16usize).prop_map(|(offset, gap)| Placement { offset, gap });
    prop_oneof![Just(ALIGNED), strided, misaligned]
}
