//! The parts that every product shares: the stage ring, the tile scheduler, the loaders and the epilogue.
//!
//! A function here is `unsafe` under one rule: the host has built the parameters for this launch, so that
//! every address they lead to is valid, and whole warps call it together.

mod backlog;
pub mod direct;
pub mod epilogue;
pub mod expand;
pub mod fragment;
pub mod gemm;
pub mod handover;
pub mod inner_loop;
pub mod load;
pub mod number;
pub mod reduce;
mod resident;
pub mod ring;
pub mod scale_ring;
pub mod schedule;
pub mod shared;
pub mod store;
mod warpgroup;

/// A loop that leaves none on the GPU, where one run-time index would move a register array to local
/// memory. The count is a constant or a quotient of two, rounded up, and at most 32.
macro_rules! unroll {
    (for $index:ident in $count:tt => $body:block) => {
        $crate::tile::unroll!(for $index in $count / 1 => $body)
    };
    (for $index:ident in $total:tt / $part:tt => $body:block) => {
        $crate::tile::unrolled::<$total, $part, _>(#[inline(always)] |$index: usize| $body)
    };
}

pub(crate) use unroll;

#[inline(always)]
pub fn unrolled<const TOTAL: usize, const PART: usize, F: FnMut(usize)>(mut body: F) {
    #[cfg(target_os = "cuda")]
    {
        macro_rules! each {
            ($($index:literal)*) => {$(
                if $index * PART < TOTAL {
                    body($index);
                }
            )*};
        }
        each!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23 24 25 26 27 28 29 30 31);
    }
    #[cfg(not(target_os = "cuda"))]
    {
        assert!(TOTAL <= 32 * PART, "on the GPU, this loop would stop short");
        (0..(TOTAL + PART - 1) / PART).for_each(&mut body);
    }
}

/// A loop that stays one, where unrolled copies would only crowd the instruction cache.
#[inline(always)]
pub fn rolled(count: u32, mut body: impl FnMut(u32)) {
    let mut index = 0;
    while index < count {
        crate::arch::keep_rolled();
        body(index);
        index = crate::arch::pin(index + 1);
    }
}

/// Waits for the previous kernel, then lets the next one start. An earlier start would let kernels pile up,
/// and crowd their blocks onto the same SMs.
#[inline(always)]
pub fn take_turn() {
    crate::arch::wait_for_previous_kernel();
    crate::arch::allow_next_kernel();
}

/// Ends a branch that only some lanes take. Without it the compiler merges the branch with the loop around
/// it, which ptxas then treats as divergent throughout. It costs nothing where the lanes are together.
#[inline(always)]
pub unsafe fn rejoin() {
    crate::arch::sync_warp();
}

/// The quotient and the remainder. It cannot panic: a path that traps hides from ptxas that warps stay
/// together, and then no address lives in a uniform register.
#[inline(always)]
pub fn divide(value: u32, divisor: u32) -> (u32, u32) {
    let quotient = value.checked_div(divisor).unwrap_or(0);
    (quotient, value - quotient * divisor)
}

/// [`crate::arch::pin`] for an address, which a loop then cannot work out again every time.
#[inline(always)]
pub fn pin_address(address: u64) -> u64 {
    (crate::arch::pin((address >> 32) as u32) as u64) << 32 | crate::arch::pin(address as u32) as u64
}

/// The named barrier of all the multiplying warps. Each warpgroup's own comes after it.
pub const MULTIPLIERS_BARRIER: u32 = 1;

/// Where a step keeps a token's block scale, so that a thread finds four of its own in 16 bytes.
#[inline(always)]
pub fn token_scale_place(token: u32) -> u32 {
    token & !0xe | (token & 6) << 1 | (token & 8) >> 2
}

/// `a * b + sum`, fixed where it stands. Left free in a loop of products, it costs a move as well.
#[inline(always)]
pub fn accumulate(sum: &mut f32, a: f32, b: f32) {
    *sum = f32::from_bits(crate::arch::pin(crate::arch::fma(a, b, *sum).to_bits()));
}

/// Numbers that are all zero. An array literal would become a loop, and so local memory.
#[inline(always)]
pub fn zeros<T: number::Word, const N: usize>() -> [T; N] {
    // SAFETY: zero bits are a value of every `Word`.
    unsafe { core::mem::zeroed() }
}
