//! Asynchronous copies. The `bulk` and `tile` ones are Hopper's TMA.
//!
//! A `map` is the driver's 128-byte description of a matrix and a box. It lies in the kernel's parameters.

use core::arch::asm;

/// The policies that `createpolicy.fractional` makes for sm_90a. As an instruction it adds a chain of five to each copy.
const EVICT_FIRST: u64 = 0x12f0 << 48;
const EVICT_NORMAL: u64 = 0x1000 << 48;

/// Copies `bytes` to shared memory and counts them on `barrier`. With `evict_first`, L2 drops them early.
///
/// # Safety
/// Addresses and size are multiples of 16 and in bounds, and nothing uses `to` until the barrier's phase ends.
#[inline(always)]
pub unsafe fn bulk_load(to: u32, from: u64, bytes: u32, barrier: u32, evict_first: bool) {
    asm!(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [{}], [{}], {}, [{}], {};",
        in(reg32) to, in(reg64) from, in(reg32) bytes, in(reg32) barrier,
        in(reg64) if evict_first { EVICT_FIRST } else { EVICT_NORMAL },
    );
}

/// Starts to bring `bytes` into L2.
///
/// # Safety
/// Address and size are multiples of 16 and in bounds.
#[inline(always)]
pub unsafe fn bulk_prefetch(from: u64, bytes: u32) {
    asm!("cp.async.bulk.prefetch.L2.global [{}], {};", in(reg64) from, in(reg32) bytes);
}

/// Starts to fetch a tensor map, so that its first use does not wait for it.
///
/// # Safety
/// `map` is in the kernel's parameters.
#[inline(always)]
pub unsafe fn prefetch_map(map: &[u64; 16]) {
    asm!("prefetch.tensormap [{}];", in(reg64) map.as_ptr());
}

/// Copies the box at element `column` of `row` to shared memory, with zeros where it passes the matrix's
/// edge, and counts the whole box on `barrier`.
///
/// # Safety
/// `to` is aligned to 128 bytes and to the swizzle's period, and nothing uses it until the phase ends.
#[inline(always)]
pub unsafe fn tile_load(to: u32, map: &[u64; 16], column: u32, row: u32, barrier: u32) {
    asm!(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [{}], [{}, {{{}, {}}}], [{}];",
        in(reg32) to, in(reg64) map.as_ptr(), in(reg32) column, in(reg32) row, in(reg32) barrier,
    );
}

/// [`tile_load`] into each block of the cluster whose bit is set in `ranks`, counted on each one's `barrier`.
///
/// # Safety
/// As for [`tile_load`], in each of those blocks.
#[inline(always)]
pub unsafe fn tile_multicast(to: u32, map: &[u64; 16], column: u32, row: u32, barrier: u32, ranks: u16) {
    asm!(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [{}], [{}, {{{}, {}}}], [{}], {};",
        in(reg32) to, in(reg64) map.as_ptr(), in(reg32) column, in(reg32) row, in(reg32) barrier, in(reg16) ranks,
    );
}

/// Copies a box from shared memory to the matrix, as a group of its own. It stops at the last row, and at the
/// first multiple of 16 bytes at or after the end of a row.
///
/// # Safety
/// `from` is aligned as for [`tile_load`], its writers have called `fence_async_proxy`, and it stays
/// unchanged until [`wait_for_tile_stores`].
#[inline(always)]
pub unsafe fn tile_store(map: &[u64; 16], column: u32, row: u32, from: u32) {
    asm!(
        "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [{}, {{{}, {}}}], [{}]; cp.async.bulk.commit_group;",
        in(reg64) map.as_ptr(), in(reg32) column, in(reg32) row, in(reg32) from,
    );
}

/// Waits until all but this thread's latest `PENDING` tile stores have read their shared memory.
#[inline(always)]
pub fn wait_for_tile_stores<const PENDING: u32>() {
    // SAFETY: only waits.
    unsafe { asm!("cp.async.bulk.wait_group.read {};", const PENDING) };
}

/// Starts to copy 4 bytes to shared memory.
///
/// # Safety
/// Both addresses are aligned and in bounds, and nothing uses `to` until the copy is waited for.
#[inline(always)]
pub unsafe fn async_copy_4(to: u32, from: u64) {
    asm!("cp.async.ca.shared.global [{}], [{}], 4;", in(reg32) to, in(reg64) from);
}

/// Starts to fill 16 bytes of shared memory with `bytes` bytes from `from`, then zeros.
///
/// # Safety
/// As for [`async_copy_4`], with 16-byte alignment; `bytes` is at most 16.
#[inline(always)]
pub unsafe fn async_copy_16(to: u32, from: u64, bytes: u32) {
    asm!("cp.async.cg.shared.global [{}], [{}], 16, {};", in(reg32) to, in(reg64) from, in(reg32) bytes);
}

/// Arrives once on `barrier` when this thread's earlier `async_copy` calls have landed.
///
/// # Safety
/// `barrier` is an mbarrier of this block whose count includes this arrival.
#[inline(always)]
pub unsafe fn arrive_after_async_copies(barrier: u32) {
    asm!("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [{}];", in(reg32) barrier);
}

/// Closes a group of this thread's `async_copy` calls.
#[inline(always)]
pub fn commit_async_copies() {
    // SAFETY: only marks a place in the thread's queue.
    unsafe { asm!("cp.async.commit_group;") };
}

/// Waits until all but this thread's latest `PENDING` groups of `async_copy` calls have landed.
#[inline(always)]
pub fn wait_for_async_copies<const PENDING: u32>() {
    // SAFETY: only waits.
    unsafe { asm!("cp.async.wait_group {};", const PENDING) };
}
