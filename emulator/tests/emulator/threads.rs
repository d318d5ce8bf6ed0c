//! Barriers, warps and the scheduler.

use std::collections::BTreeSet;

use lowbit_emulator::FaultKind::*;
use lowbit_emulator::Profile;
use lowbit_emulator::isa::*;

use crate::rig::*;

#[test]
fn a_deadlock_says_what_everyone_waits_for() {
    let entry = kernel!(|p| {
        let [barrier] = mbarriers([1 + p.planted]);
        if thread_index() == 0 {
            mbarrier_arrive(barrier);
        }
        if thread_index() < 32 {
            mbarrier_wait(barrier, 0);
        }
        sync_threads(5, 64);
    });
    let report = TWO_WARPS.always(Deadlock, "no thread can run", entry).to_string();
    let line = |threads| report.lines().find(|line| line.contains(threads)).unwrap();
    assert!(line("threads 0 to 31").contains("offset 8184, whose phase 0 lacks 1 of 2 arrivals"), "{report}");
    assert!(line("threads 32 to 63").contains("barrier 5, for 64 threads, which warps 0b10"), "{report}");
}

#[test]
fn a_barrier_that_counts_a_warp_that_left() {
    let entry = kernel!(|p| if thread_index() < 32 {
        sync_threads(1, 32 + 32 * p.planted);
    });
    TWO_WARPS.always(Deadlock, "barrier 1", entry);
}

#[test]
fn a_missing_barrier_between_warps() {
    let entry = kernel!(|p| {
        if thread_index() == 0 {
            store_shared_u32(shared_base(), 0);
        }
        sync_warp();
        if !p.wrong() {
            sync_threads(0, 64);
        }
        load_shared_u32(shared_base());
    });
    TWO_WARPS.often(Unwritten, "offset 0", entry);
}

#[test]
fn lanes_do_not_run_in_lockstep() {
    let entry = kernel!(|p| {
        store_shared_u32(shared_base() + 4 * thread_index(), 0);
        if !p.wrong() {
            sync_warp();
        }
        load_shared_u32(shared_base() + 4 * (thread_index() ^ 1));
    });
    WARP.always(Unwritten, "nothing wrote", entry);
}

#[test]
fn divergence() {
    let split = kernel!(|p| _ = if p.wrong() && thread_index() < 7 { shuffle(0, 0) } else { warp_max(0) });
    WARP.always(Divergence, "of its warp wait at", split);
    let left = kernel!(|p| if thread_index() >= p.planted {
        mma_i8(&mut [0; 4], [0; 4], [0; 2]);
    });
    WARP.always(Divergence, "lanes 0x00000001 have exited", left);
    WARP.always(Divergence, "different barriers", kernel!(|p| sync_threads(thread_index() & p.planted, 32)));
}

#[test]
fn a_panic_or_a_trap() {
    let fault =
        TWO_WARPS.always(Panic, "oh no", kernel!(|p| assert!(!p.wrong() || thread_index() != 40, "oh no")));
    assert_eq!(fault.thread, Some(40));
    WARP.always(Panic, "trapped", kernel!(|p| _ = p.wrong().then(trap)));
}

#[test]
fn hoppers_instructions_on_an_older_card() {
    let entry = kernel!(|p| _ = if p.wrong() { elect_one() } else { shuffle(0, 0) == 0 });
    Rig { profile: Profile::RTX_3090, ..WARP }.always(InvalidInstruction, "needs sm_90", entry);
}

#[test]
fn claiming_more_registers_than_were_released() {
    let entry = kernel!(|p| match (thread_index() / 128, p.wrong()) {
        (0, _) => release_registers::<40>(),
        (_, false) => claim_registers::<232>(),
        (_, true) => claim_registers::<240>(),
    });
    Rig { threads: 384, ..WARP }.always(Deadlock, "setmaxnreg", entry);
}

#[test]
fn a_seed_replays_its_order_and_other_seeds_differ() {
    // Each thread takes a ticket, so the buffer records the order.
    let entry = kernel!(|p| {
        sync_cluster();
        let ticket = load_global_u32(p.buffer) + 1;
        store_global_u32(p.buffer, ticket);
        store_global_u32(p.buffer + 4 * u64::from(ticket), block_index() * 64 + thread_index());
    });
    let order = |seed| Rig { blocks: 6, cluster: 2, ..TWO_WARPS }.run(entry, false, seed).unwrap();
    assert_eq!(order(7), order(7));
    assert_eq!(order(7)[1..=384].iter().copied().collect::<BTreeSet<_>>(), (0..384).collect());
    assert_eq!((0..SEEDS).map(order).collect::<BTreeSet<_>>().len() as u64, SEEDS);
}

#[test]
fn the_largest_cluster_runs() {
    let entry = kernel!(|p| {
        let [barrier] = mbarriers([1024]);
        mbarrier_arrive_at(barrier, (block_index() + 1) % 8);
        mbarrier_wait(barrier, 0);
        raise_global_u32(p.buffer + 4 * u64::from(block_index()), thread_index());
    });
    let words = Rig { threads: 1024, blocks: 16, cluster: 8, ..WARP }.run(entry, false, 0).unwrap();
    assert_eq!(words[..16], [1023; 16]);
}

#[test]
fn a_count_that_no_running_thread_will_reach() {
    let entry = kernel!(|p| if thread_index() < 32 {
        wait_for_count(p.buffer, 32 + p.planted);
    } else {
        count_up(p.buffer);
    });
    TWO_WARPS.always(Deadlock, "a count of 33", entry);
}
