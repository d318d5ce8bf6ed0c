//! Probes of asynchronous copies and mbarriers. Each block has 128 threads.

use super::ProbeParams;
use crate::arch::*;

const THREADS: u32 = 128;

/// Fills the start of shared memory, for wgmma or TMA to read.
#[inline(always)]
pub(super) unsafe fn fill_shared(from: u64, bytes: u32) {
    let mut offset = 16 * thread_index();
    while offset < bytes {
        store_shared_u32x4(shared_base() + offset, load_global_u32x4(from + u64::from(offset)));
        offset += 16 * THREADS;
    }
    fence_async_proxy();
    sync_threads(0, THREADS);
}

/// Writes the start of shared memory to this block's part of the output.
#[inline(always)]
unsafe fn dump_shared(params: &ProbeParams) {
    let to = params.output + u64::from(block_index() * params.bytes);
    let mut offset = 16 * thread_index();
    while offset < params.bytes {
        keep_rolled();
        store_global_u32x4(to + u64::from(offset), load_shared_u32x4(shared_base() + offset));
        offset += 16 * THREADS;
    }
}

/// Each block of a pair loads a box for itself, or with variant 1 the second loads it for both.
#[inline(always)]
pub unsafe fn tile_loads(params: &ProbeParams) {
    let (base, [column, row]) = (shared_base(), params.corner);
    let barrier = base + params.bytes;
    if thread_index() == 0 {
        abandon_shared(base, params.bytes);
        prefetch_map(&params.map);
        mbarrier_init(barrier, 1);
        fence_mbarrier_init();
    }
    sync_cluster();
    if thread_index() == 0 {
        mbarrier_arrive_expecting(barrier, params.bytes);
        if params.variant == 0 {
            tile_load(base, &params.map, column, row, barrier);
        } else if block_index() == 1 {
            tile_multicast(base, &params.map, column, row, barrier, 0b11);
        }
    }
    mbarrier_wait(barrier, 0);
    dump_shared(params);
    sync_cluster();
}

/// Stores the input as one box of the output.
#[inline(always)]
pub unsafe fn tile_stores(params: &ProbeParams) {
    fill_shared(params.input, params.bytes);
    if thread_index() == 0 {
        tile_store(&params.map, params.corner[0], params.corner[1], shared_base());
        wait_for_tile_stores::<0>();
    }
}

/// Each block of a pair fills 7168 bytes of shared memory: 2048 by bulk copies, 2048 by 16-byte copies that are
/// cut short, 2048 from the other block, and twice 512 by 4-byte copies.
#[inline(always)]
pub unsafe fn copies(params: &ProbeParams) {
    let (thread, base, other) = (thread_index(), shared_base(), 1 - block_index());
    let barriers = base + params.bytes;
    let (bulk, sent, copied, greeted) = (barriers, barriers + 8, barriers + 16, barriers + 24);
    let from = |offset: u32| params.input + u64::from(block_index() * params.bytes + offset);
    if thread == 0 {
        mbarrier_init(bulk, 1);
        mbarrier_init(sent, 1);
        mbarrier_init(copied, THREADS);
        mbarrier_init(greeted, 2);
        fence_mbarrier_init();
    }
    sync_cluster();
    mbarrier_wait(bulk, 1);
    sync_threads(0, THREADS);
    if thread == 0 {
        bulk_prefetch(from(0), 2048);
        mbarrier_arrive_expecting(bulk, 2048);
        bulk_load(base, from(0), 48, bulk, true);
        bulk_load(base + 48, from(48), 2000, bulk, false);
        mbarrier_arrive_expecting(sent, 2048);
        mbarrier_arrive(greeted);
        mbarrier_arrive_at(greeted, other);
    }
    let (wide, narrow) = (16 * thread, 4 * thread);
    async_copy_16(base + 2048 + wide, from(2048 + wide), thread % 17);
    commit_async_copies();
    async_copy_4(base + 6144 + narrow, from(6144 + narrow));
    commit_async_copies();
    wait_for_async_copies::<0>();
    async_copy_4(base + 6656 + narrow, from(6656 + narrow));
    arrive_after_async_copies(copied);
    send_u32x4(other, base + 4096 + wide, load_global_u32x4(from(4096 + wide)), sent);

    mbarrier_wait(bulk, 0);
    mbarrier_wait_for_sends(sent, 0);
    mbarrier_poll(copied, 0);
    mbarrier_wait(greeted, 0);
    sync_threads(0, THREADS);
    dump_shared(params);
}
