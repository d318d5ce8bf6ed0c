//! Scales the sums of four slabs of 32 columns. Their scales would cost more instructions than their codes, if every lane
//! worked them all out.
//!
//! Four lanes have the same two rows. So each works out the scales of one slab, and hands them to the other three. A minimum
//! multiplies the sum of its slab's x, and the four of those are one small product.

use crate::arch;
use crate::layout::KQuant;
use crate::params::{Number, RecordForm};
use crate::tile::expand::Expand;
use crate::tile::fragment::{each_cell, Seat};
use crate::tile::number::{Bf16, Half, F16};
use crate::tile::shared::Shared;
use crate::tile::{accumulate, unroll, zeros};

pub const SLABS: usize = 4;

/// The bits of an f32 that tf32 has.
const TF32: u32 = !0x1fff;

/// Two tf32 that add up to the first 22 bits of a value.
#[inline(always)]
fn in_two(value: f32) -> [u32; 2] {
    let high = value.to_bits() & TF32;
    [high, (value - f32::from_bits(high)).to_bits()]
}

/// For each eight tokens, the sum of x over this lane's slab, for the token that it has in a B fragment.
#[derive(Clone, Copy)]
pub struct XSums([f32; 2]);

impl XSums {
    #[inline(always)]
    pub fn new() -> Self {
        XSums(zeros())
    }

    /// Takes what one `ldmatrix` brings of a slab, for each eight of `2 R` tokens. Give it every slab.
    #[inline(always)]
    pub unsafe fn take<E: Expand<Sum = f32>, const R: usize>(
        &mut self,
        lane: u32,
        slab: u32,
        x: [[u32; 4]; 2],
    ) {
        let ones = if E::X == Number::Bf16 { Bf16::ONES } else { F16::ONES };
        unroll!(for eight in R / 4 => {
            // As an A fragment, a token's x is two rows.
            let mut rows: [f32; 4] = zeros();
            E::mma(&mut rows, x[eight], [ones, ones]);
            if lane % 4 == slab {
                self.0[eight] = rows[0] + rows[2];
            }
        });
    }
}

/// Both rows' scales for each half of this lane's slab, and their addends.
#[derive(Clone, Copy)]
pub struct OwnSlab {
    scales: [[f32; 2]; 2],
    addends: [f32; 2],
}

impl OwnSlab {
    /// From the first of two steps' records.
    #[inline(always)]
    pub unsafe fn load<E: Expand>(kind: KQuant, first: Shared, record: &RecordForm, seat: Seat) -> Self {
        let step = first + seat.lane / 2 % 2 * record.bytes;
        let own = E::from_half(E::group(step, record, seat), seat.lane % 2);
        let [scales, addends] = E::sub_block(&own, 0);
        OwnSlab { scales: [scales, E::sub_block(&own, 32 / kind.sub_block() as usize - 1)[0]], addends }
    }

    /// Adds the sums of the sub-block that ends with one of the eight fragments, times its scales.
    #[inline(always)]
    pub unsafe fn scale<const R: usize, const P: usize>(
        &self,
        sums: &mut [f32; R],
        unscaled: &[f32; P],
        fragment: usize,
    ) {
        let of_row = |row: usize| {
            f32::from_bits(arch::shuffle_in_quad(
                self.scales[fragment % 2][row].to_bits(),
                fragment as u32 / 2,
            ))
        };
        let scales = [of_row(0), of_row(1)];
        each_cell!(for cell in P => { accumulate(&mut sums[cell.index()], unscaled[cell.index()], scales[cell.row]) });
    }

    /// Adds each slab's addends times its sums of x. An addend has 17 bits, so its two parts are exact.
    #[inline(always)]
    pub unsafe fn add_minimums<const R: usize>(&self, sums: &mut [f32; R], x_sums: XSums) {
        let (first, second) = (in_two(self.addends[0]), in_two(self.addends[1]));
        unroll!(for eight in R / 4 => {
            // Adding straight to the sums would tie them to aligned registers.
            let mut terms: [f32; 4] = zeros();
            unroll!(for part in 2 => {
                arch::mma_tf32(&mut terms, [first[part], second[part], first[part], second[part]], in_two(x_sums.0[eight]));
            });
            unroll!(for i in 4 => { sums[4 * eight + i] += terms[i] });
        });
    }
}
