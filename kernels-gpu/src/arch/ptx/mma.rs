//! A warp's matrix product, `d += a * b`, for 16 rows and 8 columns over 32 bytes of K.
//!
//! With g = lane / 4 and t = lane % 4: `a[r]` is 4 bytes of row `g + 8 (r % 2)` from byte `16 (r / 2) + 4t`;
//! `b[r]` is 4 bytes of column g from byte `16r + 4t`; `d[i]` is row `g + 8 (i / 2)`, column `2t + i % 2`.

use core::arch::asm;

macro_rules! mma {
    ($name:ident, $sum:ty, $shape:literal) => {
        #[doc = concat!("`mma.", $shape, "`.\n\n# Safety\nThe whole warp calls it together.")]
        #[inline(always)]
        pub unsafe fn $name(d: &mut [$sum; 4], a: [u32; 4], b: [u32; 2]) {
            asm!(
                concat!(
                    "mma.sync.aligned.", $shape,
                    " {{{0}, {1}, {2}, {3}}}, {{{4}, {5}, {6}, {7}}}, {{{8}, {9}}}, {{{0}, {1}, {2}, {3}}};"
                ),
                inout(reg32) d[0], inout(reg32) d[1], inout(reg32) d[2], inout(reg32) d[3],
                in(reg32) a[0], in(reg32) a[1], in(reg32) a[2], in(reg32) a[3], in(reg32) b[0], in(reg32) b[1],
            );
        }
    };
}

mma!(mma_f16, f32, "m16n8k16.row.col.f32.f16.f16.f32");
mma!(mma_bf16, f32, "m16n8k16.row.col.f32.bf16.bf16.f32");
mma!(mma_i8, i32, "m16n8k32.row.col.s32.s8.s8.s32");
mma!(mma_tf32, f32, "m16n8k8.row.col.f32.tf32.tf32.f32");
mma!(mma_e4m3, f32, "m16n8k32.row.col.f32.e4m3.e4m3.f32");
