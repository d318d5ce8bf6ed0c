//! A warpgroup's asynchronous matrix product.
//!
//! Generic functions compile in the kernels' crate, with less optimisation, so each only passes a slice on.

use std::panic::Location;

use bytemuck::cast_slice_mut as words;

use crate::error::require;
use crate::machine::product::Element;
use crate::machine::wgmma::{Instruction, Registers};
use crate::machine::{step, until};

enum OperandA {
    Registers([u32; 4]),
    Shared(u64),
    Sparse(u64, u32),
}

#[track_caller]
#[inline(never)]
fn issue(element: Element, d: &mut [u32], a: OperandA, b: u64, accumulate: bool) {
    let (a, sparse, own) = match a {
        OperandA::Registers(a) => (None, false, Registers { a, metadata: 0 }),
        OperandA::Shared(a) => (Some(a), false, Registers::default()),
        OperandA::Sparse(a, metadata) => (Some(a), true, Registers { a: [0; 4], metadata }),
    };
    step(Location::caller(), |cluster| {
        let sums = d.len();
        require!(
            matches!(sums, 4 | 8 | 16 | 24 | 32 | 40 | 48 | 56 | 64 | 72 | 80 | 88 | 96 | 104 | 112 | 128)
                || element == Element::E4m3 && matches!(sums, 36 | 44 | 52 | 60 | 68 | 76 | 84)
                || matches!(element, Element::F16 | Element::Bf16) && a.is_some() && sums == 52,
            InvalidInstruction,
            "arch has no wgmma with {sums} sums a thread"
        );
        cluster.issue_wgmma(Instruction { element, a, b, sparse, accumulate }, own, d)
    });
}

#[track_caller]
#[inline(never)]
fn wait(d: &mut [u32], pending: usize) {
    let site = Location::caller();
    until(site, |cluster| cluster.wait_wgmma(pending));
    step(site, |cluster| cluster.take_sums(d));
}

/// `wgmma.m64nNk16` on f16, with A in registers.
#[track_caller]
pub unsafe fn wgmma_f16<const R: usize>(d: &mut [f32; R], a: [u32; 4], b: u64, add: bool) {
    issue(Element::F16, words(d), OperandA::Registers(a), b, add);
}

/// `wgmma.m64nNk16` on bf16, with A in registers.
#[track_caller]
pub unsafe fn wgmma_bf16<const R: usize>(d: &mut [f32; R], a: [u32; 4], b: u64, add: bool) {
    issue(Element::Bf16, words(d), OperandA::Registers(a), b, add);
}

/// `wgmma.m64nNk32` on s8, with A in registers.
#[track_caller]
pub unsafe fn wgmma_i8<const R: usize>(d: &mut [i32; R], a: [u32; 4], b: u64, add: bool) {
    issue(Element::S8, words(d), OperandA::Registers(a), b, add);
}

/// `wgmma.m64nNk32` on e4m3, with A in registers.
#[track_caller]
pub unsafe fn wgmma_e4m3_fragment<const R: usize>(d: &mut [f32; R], a: [u32; 4], b: u64, add: bool) {
    issue(Element::E4m3, words(d), OperandA::Registers(a), b, add);
}

/// `wgmma.m64nNk16` on f16, with A in shared memory.
#[track_caller]
pub unsafe fn wgmma_f16_shared<const R: usize>(d: &mut [f32; R], a: u64, b: u64, add: bool) {
    issue(Element::F16, words(d), OperandA::Shared(a), b, add);
}

/// `wgmma.m64nNk16` on bf16, with A in shared memory.
#[track_caller]
pub unsafe fn wgmma_bf16_shared<const R: usize>(d: &mut [f32; R], a: u64, b: u64, add: bool) {
    issue(Element::Bf16, words(d), OperandA::Shared(a), b, add);
}

/// `wgmma.m64nNk32` on s8, with A in shared memory.
#[track_caller]
pub unsafe fn wgmma_i8_shared<const R: usize>(d: &mut [i32; R], a: u64, b: u64, add: bool) {
    issue(Element::S8, words(d), OperandA::Shared(a), b, add);
}

/// `wgmma.m64nNk32` on e4m3, with A in shared memory.
#[track_caller]
pub unsafe fn wgmma_e4m3<const R: usize>(d: &mut [f32; R], a: u64, b: u64, add: bool) {
    issue(Element::E4m3, words(d), OperandA::Shared(a), b, add);
}

/// `wgmma.sp.m64nNk64` on e4m3, with A in shared memory.
#[track_caller]
pub unsafe fn wgmma_sparse_e4m3<const R: usize>(d: &mut [f32; R], a: u64, b: u64, metadata: u32, add: bool) {
    issue(Element::E4m3, words(d), OperandA::Sparse(a, metadata), b, add);
}

/// `wgmma.fence`.
#[track_caller]
pub unsafe fn wgmma_fence() {
    step(Location::caller(), |cluster| cluster.fence_wgmma());
}

/// `wgmma.commit_group`.
#[track_caller]
pub unsafe fn wgmma_commit() {
    step(Location::caller(), |cluster| cluster.commit_wgmma());
}

/// `wgmma.wait_group 0`, which delivers the sums.
#[track_caller]
pub unsafe fn wgmma_wait_f32<const R: usize>(d: &mut [f32; R]) {
    wait(words(d), 0);
}

/// `wgmma.wait_group 0`, which delivers the sums.
#[track_caller]
pub unsafe fn wgmma_wait_i32<const R: usize>(d: &mut [i32; R]) {
    wait(words(d), 0);
}

/// `wgmma.wait_group 1`, which delivers those of the earlier groups.
#[track_caller]
pub unsafe fn wgmma_wait_earlier_f32<const R: usize>(d: &mut [f32; R]) {
    wait(words(d), 1);
}

/// `wgmma.wait_group 1`, which delivers no sums.
#[track_caller]
pub unsafe fn wgmma_wait_for_earlier_reads() {
    wait(&mut [], 1);
}
