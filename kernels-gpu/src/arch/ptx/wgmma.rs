//! A warpgroup's asynchronous matrix product, for 64 rows and `2 R` columns. Hopper only.
//!
//! Warp w holds rows `16w` onwards. Each four of its `R` sums, and an A in registers, are laid out as in
//! `mma`. An operand in shared memory is K-major and given by a descriptor. With `add` false, the product
//! replaces the sums. `R` is 4, a multiple of 8 up to 112, or 128; with e4m3, any multiple of 4 from 32 to 88 too.
//!
//! The rule for all of them: the whole warpgroup calls it together, after [`wgmma_fence`], and nothing
//! reads the sums or changes the shared operands until [`wgmma_wait_f32`] or [`wgmma_wait_i32`] returns.
//! All the products before one wait use the same sums.

use core::arch::asm;

/// Calls `$emit!` with the column count and the register numbers for `R` sums.
macro_rules! for_width {
    ($r:ident, $emit:ident!($($rest:tt)*)) => {
        for_width!(@grow $r, $emit($($rest)*), [],
            4 8 [0 1 2 3]
            8 16 [4 5 6 7]
            16 32 [8 9 10 11 12 13 14 15]
            24 48 [16 17 18 19 20 21 22 23]
            32 64 [24 25 26 27 28 29 30 31]
            36 72 [32 33 34 35]
            40 80 [36 37 38 39]
            44 88 [40 41 42 43]
            48 96 [44 45 46 47]
            52 104 [48 49 50 51]
            56 112 [52 53 54 55]
            60 120 [56 57 58 59]
            64 128 [60 61 62 63]
            68 136 [64 65 66 67]
            72 144 [68 69 70 71]
            76 152 [72 73 74 75]
            80 160 [76 77 78 79]
            84 168 [80 81 82 83]
            88 176 [84 85 86 87]
            96 192 [88 89 90 91 92 93 94 95]
            104 208 [96 97 98 99 100 101 102 103]
            112 224 [104 105 106 107 108 109 110 111]
            128 256 [112 113 114 115 116 117 118 119 120 121 122 123 124 125 126 127]
        )
    };
    (@grow $r:ident, $emit:ident($($rest:tt)*), [$($old:tt)*], $sums:tt $columns:tt [$($new:tt)*] $($wider:tt)*) => {
        if $r == $sums {
            $emit!($columns [$($old)* $($new)*] $($rest)*)
        } else {
            for_width!(@grow $r, $emit($($rest)*), [$($old)* $($new)*], $($wider)*)
        }
    };
    (@grow $r:ident, $emit:ident $rest:tt, $old:tt,) => {
        super::trap()
    };
}

macro_rules! product {
    ($columns:tt [$first:tt $($i:tt)*] $d:ident, $add:ident, $kind:literal, $types:literal, $tail:literal, $($operands:tt)*) => {
        asm!(
            concat!(
                "{{ .reg .pred p; setp.ne.u32 p, {add}, 0; wgmma.mma_async", $kind, ".sync.aligned.m64n", $columns, $types,
                " {{{", $first, "}", $(",{", $i, "}",)* "}}, ", $tail, "; }}"
            ),
            inout(reg32) $d[$first], $(inout(reg32) $d[$i],)* add = in(reg32) $add as u32, $($operands)*
        )
    };
}

// Naming the sums keeps the compiler from moving their readers above the wait.
macro_rules! wait {
    ($columns:tt [$($i:tt)*] $d:ident, $pending:literal) => {
        asm!(concat!("wgmma.wait_group.sync.aligned ", $pending, "; // ", $("{", $i, "}",)*), $(inout(reg32) $d[$i],)*)
    };
}

macro_rules! with_a_in_registers {
    ($name:ident, $sum:ty, $types:literal, $tail:literal) => {
        #[doc = concat!("`wgmma.m64nN", $types, "`, with A in registers.\n\n# Safety\nThe module's rule.")]
        #[inline(always)]
        pub unsafe fn $name<const R: usize>(d: &mut [$sum; R], a: [u32; 4], b: u64, add: bool) {
            for_width!(R, product!(d, add, "", $types, $tail,
                a0 = in(reg32) a[0], a1 = in(reg32) a[1], a2 = in(reg32) a[2], a3 = in(reg32) a[3], b = in(reg64) b
            ))
        }
    };
}

with_a_in_registers!(wgmma_f16, f32, "k16.f32.f16.f16", "{{{a0}, {a1}, {a2}, {a3}}}, {b}, p, 1, 1, 0");
with_a_in_registers!(wgmma_bf16, f32, "k16.f32.bf16.bf16", "{{{a0}, {a1}, {a2}, {a3}}}, {b}, p, 1, 1, 0");
with_a_in_registers!(wgmma_i8, i32, "k32.s32.s8.s8", "{{{a0}, {a1}, {a2}, {a3}}}, {b}, p");
with_a_in_registers!(
    wgmma_e4m3_fragment,
    f32,
    "k32.f32.e4m3.e4m3",
    "{{{a0}, {a1}, {a2}, {a3}}}, {b}, p, 1, 1"
);

macro_rules! with_a_in_shared_memory {
    ($name:ident, $sum:ty, $types:literal, $tail:literal) => {
        #[doc = concat!("`wgmma.m64nN", $types, "`, with A in shared memory.\n\n# Safety\nThe module's rule.")]
        #[inline(always)]
        pub unsafe fn $name<const R: usize>(d: &mut [$sum; R], a: u64, b: u64, add: bool) {
            for_width!(R, product!(d, add, "", $types, $tail, a = in(reg64) a, b = in(reg64) b))
        }
    };
}

with_a_in_shared_memory!(wgmma_f16_shared, f32, "k16.f32.f16.f16", "{a}, {b}, p, 1, 1, 0, 0");
with_a_in_shared_memory!(wgmma_bf16_shared, f32, "k16.f32.bf16.bf16", "{a}, {b}, p, 1, 1, 0, 0");
with_a_in_shared_memory!(wgmma_i8_shared, i32, "k32.s32.s8.s8", "{a}, {b}, p");
with_a_in_shared_memory!(wgmma_e4m3, f32, "k32.f32.e4m3.e4m3", "{a}, {b}, p, 1, 1");

/// An e4m3 product over 64 of K. `a` holds the 32 kept values of each row, and `metadata` their places.
///
/// # Safety
/// The module's rule, and each nibble of `metadata` is 4, 8, 9, C, D or E.
#[inline(always)]
pub unsafe fn wgmma_sparse_e4m3<const R: usize>(d: &mut [f32; R], a: u64, b: u64, metadata: u32, add: bool) {
    for_width!(
        R,
        product!(d, add, ".sp", "k64.f32.e4m3.e4m3", "{a}, {b}, {e}, 0, p, 1, 1",
            a = in(reg64) a, b = in(reg64) b, e = in(reg32) metadata
        )
    )
}

/// Orders earlier writes to the sums, to A's registers and to metadata before the next products.
///
/// # Safety
/// The whole warpgroup calls it together.
#[inline(always)]
pub unsafe fn wgmma_fence() {
    asm!("wgmma.fence.sync.aligned;");
}

/// Closes the group of products that the next wait is for.
///
/// # Safety
/// The whole warpgroup calls it together.
#[inline(always)]
pub unsafe fn wgmma_commit() {
    asm!("wgmma.commit_group.sync.aligned;");
}

/// Waits for every committed product, which leaves their result in `d`.
///
/// # Safety
/// The whole warpgroup calls it together, with the sums that those products took.
#[inline(always)]
pub unsafe fn wgmma_wait_f32<const R: usize>(d: &mut [f32; R]) {
    for_width!(R, wait!(d, 0))
}

/// The same for all but the last group, which may go on into other sums.
///
/// # Safety
/// As for [`wgmma_wait_f32`].
#[inline(always)]
pub unsafe fn wgmma_wait_earlier_f32<const R: usize>(d: &mut [f32; R]) {
    for_width!(R, wait!(d, 1))
}

/// [`wgmma_wait_f32`] for integer sums.
///
/// # Safety
/// As for [`wgmma_wait_f32`].
#[inline(always)]
pub unsafe fn wgmma_wait_i32<const R: usize>(d: &mut [i32; R]) {
    for_width!(R, wait!(d, 0))
}

/// Waits for all but the last group, which then no longer read shared memory. Their sums stay with the tensor cores.
///
/// # Safety
/// The whole warpgroup calls it together.
#[inline(always)]
pub unsafe fn wgmma_wait_for_earlier_reads() {
    asm!("wgmma.wait_group.sync.aligned 1;");
}
