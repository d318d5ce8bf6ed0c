//! Asynchronous copies, mbarriers and clusters.

use lowbit_emulator::FaultKind::*;
use lowbit_emulator::isa::*;

use crate::rig::*;

#[test]
fn a_read_before_the_copys_wait() {
    let bulk = kernel!(|p| {
        let [full] = mbarriers([1]);
        load(p.buffer, 64, full);
        sync_warp();
        mbarrier_wait(full, p.planted);
        load_shared_u32(shared_base() + 32);
    });
    WARP.always(AsyncRace, "offset 32 of shared memory while a copy to it is in flight", bulk);
    let small = kernel!(|p| {
        let to = shared_base() + 8 * thread_index();
        for offset in [0, 4] {
            async_copy_4(to + offset, p.buffer);
            commit_async_copies();
        }
        wait_for_async_copies::<1>();
        load_shared_u32(to + 4 * p.planted);
        wait_for_async_copies::<0>();
    });
    WARP.always(AsyncRace, "in flight", small);
    let tracked = kernel!(|p| {
        let ([full], to) = (mbarriers([32]), shared_base() + 16 * thread_index());
        async_copy_16(to, p.buffer, 5);
        arrive_after_async_copies(full);
        mbarrier_wait(full, p.planted);
        load_shared_u32(to);
    });
    WARP.always(AsyncRace, "in flight", tracked);
}

#[test]
fn a_stage_released_while_other_lanes_still_read_it() {
    let entry = kernel!(|p| {
        let [full, empty] = mbarriers([1, 1]);
        for turn in 0..4 {
            if thread_index() == 0 {
                mbarrier_wait(empty, (turn + 1) % 2);
                load(p.buffer, 16, full);
            } else if thread_index() >= 32 {
                mbarrier_wait(full, turn % 2);
                sync_warp();
                load_shared_u32(shared_base());
                if !p.wrong() {
                    sync_warp();
                }
                if thread_index() == 32 {
                    mbarrier_arrive(empty);
                }
            }
        }
    });
    TWO_WARPS.often(AsyncRace, "in flight", entry);
}

#[test]
fn a_wrong_count_of_bytes() {
    fn expecting(p: &Params, bytes: u32) {
        let [full] = mbarriers([1]);
        // SAFETY: a broken rule of an emulated instruction is only a fault.
        unsafe {
            if thread_index() == 0 {
                mbarrier_arrive_expecting(full, bytes);
                // Half of the box is outside the tensor, and still counts.
                tile_load(shared_base(), &p.map, 64, 0, full);
            }
            mbarrier_wait(full, 0);
        }
    }
    WARP.always(Deadlock, "and 16 bytes", kernel!(|p| expecting(p, 1024 + 16 * p.planted)));
    WARP.always(AsyncRace, "more than expected", kernel!(|p| expecting(p, 1024 - 512 * p.planted)));
}

#[test]
fn bad_operands_of_a_bulk_copy() {
    fn copy(from: u64, bytes: u32) {
        let [full] = mbarriers([1]);
        load(from, bytes, full);
        // SAFETY: a broken rule of an emulated instruction is only a fault.
        unsafe { mbarrier_wait(full, 0) };
    }
    WARP.always(Misaligned, "not 24", kernel!(|p| copy(p.buffer, 16 + 8 * p.planted)));
    WARP.always(Misaligned, "global address", kernel!(|p| copy(p.buffer + 8 * p.planted as u64, 16)));
    WARP.always(OutOfBounds, "4112 bytes", kernel!(|p| copy(p.buffer, 4096 + 16 * p.planted)));
    WARP.always(OutOfBounds, "4112 bytes", kernel!(|p| bulk_prefetch(p.buffer, 4096 + 16 * p.planted)));
    let copied_map = kernel!(|p| prefetch_map([&p.map, &{ p.map }][p.planted as usize]));
    WARP.always(OutOfBounds, "not in the kernel's parameters", copied_map);
}

/// Fills a box and stores it, with each step open to a fault.
fn store(p: &Params, fence: bool, column: u32, offset: u32, before_wait: fn(), wait: bool) {
    // SAFETY: a broken rule of an emulated instruction is only a fault.
    unsafe {
        for part in 0..3 {
            store_shared_u32x4(shared_base() + 512 * part + 16 * thread_index(), [1; 4]);
        }
        if fence {
            fence_async_proxy();
        }
        sync_warp();
        if thread_index() == 3 {
            tile_store(&p.map, column, 0, shared_base() + offset);
            before_wait();
            if wait {
                wait_for_tile_stores::<0>();
            }
        }
    }
}

#[test]
fn faults_of_a_tile_store() {
    WARP.always(MissingProxyFence, "thread 0 stored", kernel!(|p| store(p, !p.wrong(), 0, 0, || (), true)));
    WARP.always(Misaligned, "byte 8 of a row", kernel!(|p| store(p, true, 8 * p.planted, 0, || (), true)));
    WARP.always(Misaligned, "multiple of 128", kernel!(|p| store(p, true, 0, 64 * p.planted, || (), true)));
    let fault = WARP.always(EarlyExit, "this copy", kernel!(|p| store(p, true, 0, 0, || (), !p.wrong())));
    assert_eq!(fault.thread, Some(3));
    let reused = kernel!(|p| {
        let overwrite = || {
            wait_for_tile_stores::<1>();
            store_shared_u8(shared_base() + 100, 0);
        };
        store(p, true, 0, 0, if p.wrong() { overwrite } else { || () }, true);
    });
    WARP.always(AsyncRace, "offset 96 of shared memory was overwritten", reused);
}

#[test]
fn an_exit_with_a_load_in_flight() {
    let bulk = kernel!(|p| {
        let [full] = mbarriers([1]);
        load(p.buffer, 16, full);
        mbarrier_wait(full, p.planted);
    });
    WARP.always(EarlyExit, "without waiting for this copy", bulk);
    let uncommitted = kernel!(|p| {
        async_copy_4(shared_base() + 4 * thread_index(), p.buffer);
        if !p.wrong() {
            commit_async_copies();
        }
        wait_for_async_copies::<0>();
    });
    WARP.always(EarlyExit, "without committing", uncommitted);
}

#[test]
fn an_exit_while_another_block_addresses_this_one() {
    let arrival = kernel!(|p| {
        let [barrier] = mbarriers([32]);
        if block_index() == 0 {
            mbarrier_arrive_at(barrier, 1);
        }
        if !p.wrong() {
            sync_cluster();
        }
    });
    assert_eq!(PAIR.always(EarlyExit, "rank 1", arrival).block, Some([0; 3]));
    let send = kernel!(|p| {
        let [barrier] = mbarriers([32]);
        if block_index() == 0 {
            send_u32x4(1, shared_base() + 16 * thread_index(), [0; 4], barrier);
        } else if !p.wrong() {
            mbarrier_arrive_expecting(barrier, 16);
            mbarrier_wait_for_sends(barrier, 0);
        }
    });
    PAIR.always(EarlyExit, "rank 1", send);
}

#[test]
fn a_wait_for_another_blocks_bytes_at_this_blocks_scope() {
    let send = kernel!(|p| {
        let [barrier] = mbarriers([32]);
        if block_index() == 0 {
            return send_u32x4(1, shared_base() + 16 * thread_index(), [0; 4], barrier);
        }
        mbarrier_arrive_expecting(barrier, 16);
        if p.wrong() { mbarrier_wait(barrier, 0) } else { mbarrier_wait_for_sends(barrier, 0) }
    });
    PAIR.always(AsyncRace, "cluster's scope", send);
}

#[test]
fn an_mbarrier_that_is_not_ready() {
    fn greet(init: bool, fence: bool, sync: bool) {
        // SAFETY: a broken rule of an emulated instruction is only a fault.
        unsafe {
            if init && thread_index() == 0 {
                mbarrier_init(shared_base(), 32);
            }
            if fence {
                fence_mbarrier_init();
            }
            if sync {
                sync_cluster();
            }
            mbarrier_arrive_at(shared_base(), 1 - block_index());
            sync_cluster();
        }
    }
    PAIR.always(Unwritten, "holds no mbarrier", kernel!(|p| greet(!p.wrong(), true, true)));
    PAIR.always(MissingProxyFence, "fence.mbarrier_init", kernel!(|p| greet(true, !p.wrong(), true)));
    PAIR.always(InvalidInstruction, "before any cluster barrier", kernel!(|p| greet(true, true, !p.wrong())));
    let overwritten = kernel!(|p| {
        let [barrier] = mbarriers([32]);
        store_shared_u32(barrier - 4 + 8 * p.planted, 0);
        mbarrier_arrive(barrier);
    });
    WARP.always(Unwritten, "overwritten", overwritten);
}
