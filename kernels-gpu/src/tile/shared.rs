//! Addresses in shared memory, as types that say what lies there. Each is one register.
//!
//! A method is `unsafe` under the rule of the `arch` function that it calls.

use core::ops::{Add, Sub};

use super::unroll;
use crate::arch;
use crate::layout::{matrix_byte, swizzle, STEP_X_BYTES};
use crate::target::Card;

/// An address in this block's shared memory. An offset is a plain `u32`, so the two cannot be mixed up.
#[derive(Clone, Copy)]
pub struct Shared(u32);

/// Defines methods that pass the address first to a function of `arch`. The emulator blames their callers.
macro_rules! forward {
    ($($method:ident($($argument:ident: $type:ty),*) $(-> $result:ty)? = $function:ident;)*) => {$(
        #[inline(always)]
        #[cfg_attr(not(target_os = "cuda"), track_caller)]
        pub unsafe fn $method(self, $($argument: $type),*) $(-> $result)? {
            arch::$function(self.0, $($argument),*)
        }
    )*};
}

impl Shared {
    /// This far into dynamic shared memory.
    #[inline(always)]
    pub fn at(offset: u32) -> Self {
        Shared(arch::shared_base() + offset)
    }

    /// The same, but kept in a register: the compiler cannot work it out again in a loop.
    #[inline(always)]
    pub fn pinned(self) -> Self {
        Shared(arch::pin(self.0))
    }

    /// For the copies, which take it as their destination or source.
    #[inline(always)]
    pub fn raw(self) -> u32 {
        self.0
    }

    /// As a descriptor has it. In a cluster, the bits above these hold the block's rank.
    #[inline(always)]
    fn for_wgmma(self) -> u32 {
        (self.0 & 0x3ffff) >> 4
    }

    forward! {
        load_u8() -> u32 = load_shared_u8;
        load_u16() -> u32 = load_shared_u16;
        load_u32() -> u32 = load_shared_u32;
        load_u32x2() -> [u32; 2] = load_shared_u32x2;
        load_u32x4() -> [u32; 4] = load_shared_u32x4;
        load_matrices() -> [u32; 4] = load_matrices;
        load_matrices_transposed() -> [u32; 4] = load_matrices_transposed;
        store_u8(value: u32) = store_shared_u8;
        store_u32(value: u32) = store_shared_u32;
        store_u32x2(words: [u32; 2]) = store_shared_u32x2;
        store_u32x4(words: [u32; 4]) = store_shared_u32x4;
        store_matrices(words: [u32; 4]) = store_matrices;
        store_matrices_transposed(words: [u32; 4]) = store_matrices_transposed;
    }

    /// Leaves four sums for another warp.
    #[inline(always)]
    #[cfg_attr(not(target_os = "cuda"), track_caller)]
    pub unsafe fn store_f32x4(self, [a, b, c, d]: [f32; 4]) {
        self.store_u32x4([a.to_bits(), b.to_bits(), c.to_bits(), d.to_bits()]);
    }

    /// Adds four such sums to these.
    #[inline(always)]
    #[cfg_attr(not(target_os = "cuda"), track_caller)]
    pub unsafe fn add_f32x4_to(self, sums: &mut [f32; 4]) {
        let words = self.load_u32x4();
        unroll!(for i in 4 => { sums[i] += f32::from_bits(words[i]) });
    }
}

impl Add<u32> for Shared {
    type Output = Shared;

    #[inline(always)]
    fn add(self, offset: u32) -> Shared {
        Shared(self.0 + offset)
    }
}

impl Sub<u32> for Shared {
    type Output = Shared;

    #[inline(always)]
    fn sub(self, offset: u32) -> Shared {
        Shared(self.0 - offset)
    }
}

/// An mbarrier of this block.
#[derive(Clone, Copy)]
pub struct Barrier(u32);

impl Barrier {
    #[inline(always)]
    pub fn new(address: Shared) -> Self {
        Barrier(address.0)
    }

    /// As [`Shared::pinned`].
    #[inline(always)]
    pub fn pinned(self) -> Self {
        Barrier(arch::pin(self.0))
    }

    /// For the copies that count their bytes on it.
    #[inline(always)]
    pub fn raw(self) -> u32 {
        self.0
    }

    forward! {
        init(arrivals: u32) = mbarrier_init;
        wait(parity: u32) = mbarrier_wait;
        poll(parity: u32) = mbarrier_poll;
        wait_for_sends(parity: u32) = mbarrier_wait_for_sends;
        arrive() = mbarrier_arrive;
        arrive_expecting(bytes: u32) = mbarrier_arrive_expecting;
        arrive_in_block(rank: u32) = mbarrier_arrive_at;
        arrive_after_async_copies() = arrive_after_async_copies;
    }

    /// Waits as well as the card can. The wait that sleeps came with the bulk copies.
    #[inline(always)]
    #[cfg_attr(not(target_os = "cuda"), track_caller)]
    pub unsafe fn wait_on<C: Card>(self, parity: u32) {
        if C::TARGET.bulk_copies {
            self.wait(parity);
        } else {
            self.poll(parity);
        }
    }
}

/// Rows of `ROW_BYTES`, which is 32, 64 or 128, swizzled as TMA and wgmma keep them.
#[derive(Clone, Copy)]
pub struct Swizzled<const ROW_BYTES: u32>(Shared);

/// Steps of x, one after another, with a row for each token.
pub type XTile = Swizzled<STEP_X_BYTES>;

impl<const ROW_BYTES: u32> Swizzled<ROW_BYTES> {
    /// `start` is at a multiple of eight rows.
    #[inline(always)]
    pub fn new(start: Shared) -> Self {
        Swizzled(start)
    }

    /// The rest of it, from a row that is a multiple of eight.
    #[inline(always)]
    pub fn skip_rows(self, rows: u32) -> Self {
        Swizzled(self.0 + rows * ROW_BYTES)
    }

    /// Where it starts.
    #[inline(always)]
    pub fn start(self) -> Shared {
        self.0
    }

    /// Where a byte of a row lies.
    #[inline(always)]
    pub fn byte(self, row: u32, byte: u32) -> Shared {
        self.0 + swizzle(row * ROW_BYTES + byte, ROW_BYTES)
    }

    /// Describes to wgmma the operand that starts at a byte of a row that is a multiple of eight.
    #[inline(always)]
    pub fn operand(self, row: u32, byte: u32) -> u64 {
        self.described().operand(row, byte)
    }

    #[inline(always)]
    pub fn described(self) -> Described<ROW_BYTES> {
        Described(self.0.for_wgmma())
    }
}

/// Where a [`Swizzled`] starts, as wgmma counts.
#[derive(Clone, Copy)]
pub struct Described<const ROW_BYTES: u32>(u32);

impl<const ROW_BYTES: u32> Described<ROW_BYTES> {
    /// The same, but worked out by this point.
    #[inline(always)]
    pub fn pinned(self) -> Self {
        Described(arch::pin(self.0))
    }

    /// As [`Swizzled::operand`].
    #[inline(always)]
    pub fn operand(self, row: u32, byte: u32) -> u64 {
        let mode = 8 - ROW_BYTES.trailing_zeros();
        let eight_rows = 8 * ROW_BYTES;
        ((mode << 30 | eight_rows >> 4) as u64) << 32 | (self.0 + ((row * ROW_BYTES + byte) >> 4)) as u64
    }
}

/// A step of weights in [`crate::layout::Order::Matrices`].
#[derive(Clone, Copy)]
pub struct Matrices(Shared);

impl Matrices {
    #[inline(always)]
    pub fn new(start: Shared) -> Self {
        Matrices(start)
    }

    /// Describes to wgmma the operand that starts at a byte of every row, which is a multiple of 32.
    #[inline(always)]
    pub fn operand(self, byte: u32) -> u64 {
        let (along_k, eight_rows) = (matrix_byte(0, 16) >> 4, matrix_byte(8, 0) >> 4);
        (eight_rows as u64) << 32 | (self.0.for_wgmma() + (along_k << 16 | matrix_byte(0, byte) >> 4)) as u64
    }
}
