//! A warp's matrix product.

use std::panic::Location;

use bytemuck::cast;

use crate::error::Site;
use crate::machine::product::{Element, Product, ROW_WORDS, a_place, sum_place};
use crate::machine::warp::collective;

fn mma(site: Site, element: Element, d: [u32; 4], a: [u32; 4], b: [u32; 2]) -> [u32; 4] {
    let input = [a[0], a[1], a[2], a[3], d[0], d[1], d[2], d[3], b[0], b[1]];
    collective(site, "mma", input, |cluster, inputs, outputs| {
        cluster.require_whole_warp()?;
        if element == Element::E4m3 {
            cluster.require_e4m3()?;
        }
        let (mut a, mut b, mut sums) = ([[0; ROW_WORDS]; 16], [[0; ROW_WORDS]; 8], [[0; 16]; 8]);
        for (lane, input) in inputs.iter().enumerate() {
            for register in 0..4 {
                let (row, word) = a_place(lane, register);
                a[row][word] = input[register];
                let (column, row) = sum_place(lane, register);
                sums[column][row] = input[4 + register];
            }
            b[lane / 4][lane % 4] = input[8];
            b[lane / 4][lane % 4 + 4] = input[9];
        }
        Product { element, a: &a, metadata: None, b: b.as_flattened() }
            .add_to(&mut sums, &mut cluster.scratch);
        for (lane, output) in outputs.iter_mut().enumerate() {
            *output =
                [0, 1, 2, 3].map(|register| sum_place(lane, register)).map(|(column, row)| sums[column][row]);
        }
        Ok(())
    })
}

/// `mma.m16n8k16` on f16.
#[track_caller]
pub unsafe fn mma_f16(d: &mut [f32; 4], a: [u32; 4], b: [u32; 2]) {
    *d = cast(mma(Location::caller(), Element::F16, cast(*d), a, b));
}

/// `mma.m16n8k16` on bf16.
#[track_caller]
pub unsafe fn mma_bf16(d: &mut [f32; 4], a: [u32; 4], b: [u32; 2]) {
    *d = cast(mma(Location::caller(), Element::Bf16, cast(*d), a, b));
}

/// `mma.m16n8k32` on s8.
#[track_caller]
pub unsafe fn mma_i8(d: &mut [i32; 4], a: [u32; 4], b: [u32; 2]) {
    *d = cast(mma(Location::caller(), Element::S8, cast(*d), a, b));
}

/// `mma.m16n8k8` on tf32.
#[track_caller]
pub unsafe fn mma_tf32(d: &mut [f32; 4], a: [u32; 4], b: [u32; 2]) {
    *d = cast(mma(Location::caller(), Element::Tf32, cast(*d), a, b));
}

/// `mma.m16n8k32` on e4m3.
#[track_caller]
pub unsafe fn mma_e4m3(d: &mut [f32; 4], a: [u32; 4], b: [u32; 2]) {
    *d = cast(mma(Location::caller(), Element::E4m3, cast(*d), a, b));
}
