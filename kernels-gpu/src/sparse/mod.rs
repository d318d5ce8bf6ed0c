//! 2:4 sparse e4m3 weights. The sums accumulate as in `fp8`.

use crate::arch;
use crate::catalog::formats::SPARSE_FP8;
use crate::fp8::Step;
use crate::layout::{Format, SPARSE_KEPT_BYTES, STEP_X_BYTES};
use crate::method::Method;
use crate::params::{Number, RecordForm};
use crate::tile::fragment::Seat;
use crate::tile::inner_loop::{Burst, InnerLoop};
use crate::tile::shared::Swizzled;
use crate::tile::unroll;

pub struct Sparse;

impl Step for Sparse {
    const FORMAT: Format = SPARSE_FP8;

    #[inline(always)]
    unsafe fn start<const R: usize>(sums: &mut [f32; R], burst: Burst, first_token: u32, add: bool) {
        let kept = Swizzled::<{ STEP_X_BYTES / 2 }>::new(burst.codes);
        let metadata = (burst.codes + SPARSE_KEPT_BYTES + 8 * burst.seat.thread()).load_u32x2();
        arch::wgmma_fence();
        unroll!(for i in 2 => {
            let b = burst.x.operand(first_token, 64 * i as u32);
            arch::wgmma_sparse_e4m3(sums, kept.operand(0, 32 * i as u32), b, metadata[i], add || i != 0);
        });
        arch::wgmma_commit();
    }
}

/// Leaves the whole sum in the accumulator. It waits at each step, since the products hold on to their metadata's registers.
pub struct FastSparse;

impl InnerLoop for FastSparse {
    type Sum = f32;
    const FORMAT: Format = SPARSE_FP8;
    const METHOD: Method = Method::Fast;
    const X: Number = Number::E4m3;
    const WAITS_AHEAD: bool = true;

    #[inline(always)]
    fn new(_: Seat) -> Self {
        FastSparse
    }

    #[inline(always)]
    unsafe fn multiply<const R: usize>(&mut self, sums: &mut [f32; R], burst: Burst, _: &RecordForm) {
        Sparse::multiply::<R, R>(sums, burst, 0, true);
    }
}
