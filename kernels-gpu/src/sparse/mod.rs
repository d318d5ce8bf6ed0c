//! 2:4 sparse e4m3 weights. The sums accumulate as in `fp8`.

use crate::arch;
use crate::fp8::Step;
use crate::layout::{Codes, SPARSE_KEPT_BYTES, STEP_X_BYTES};
use crate::tile::format::{Burst, Descriptor};
use crate::tile::unroll;

pub struct Sparse;

impl Step for Sparse {
    const CODES: Codes = Codes::SparseFp8;

    #[inline(always)]
    unsafe fn start<const R: usize>(sums: &mut [f32; R], burst: Burst, first_token: u32, add: bool) {
        let (kept, x) =
            (Descriptor::new(burst.codes, STEP_X_BYTES / 2), Descriptor::new(burst.x, STEP_X_BYTES));
        let metadata = arch::load_shared_u32x2(burst.codes + SPARSE_KEPT_BYTES + 8 * burst.seat.thread());
        arch::wgmma_fence();
        unroll!(for i in 2 => {
            let b = x.at(first_token * STEP_X_BYTES + 64 * i as u32);
            arch::wgmma_sparse_e4m3(sums, kept.at(32 * i as u32), b, metadata[i], add || i != 0);
        });
        arch::wgmma_commit();
    }
}
