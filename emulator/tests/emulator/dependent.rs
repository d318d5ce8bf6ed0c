//! Dependent launch.

use lowbit_emulator::FaultKind::MissingGridWait;
use lowbit_emulator::isa::*;

use crate::rig::*;

const DEPENDENT: Rig = Rig { dependent: true, ..TWO_WARPS };

#[test]
fn only_immutable_memory_may_be_touched_before_the_wait() {
    let read = kernel!(|p| {
        bulk_prefetch(p.buffer, 16);
        load_global_u32(if p.wrong() { p.buffer } else { p.constant });
        wait_for_previous_kernel();
        store_global_u32(p.buffer, 0);
    });
    DEPENDENT.always(MissingGridWait, "not immutable", read);
    assert!(TWO_WARPS.run(read, true, 0).is_ok(), "an ordinary launch needs no wait");
    let copy = kernel!(|p| {
        let [full] = mbarriers([1]);
        load(if p.wrong() { p.buffer } else { p.constant }, 16, full);
        wait_for_previous_kernel();
        mbarrier_wait(full, 0);
    });
    DEPENDENT.always(MissingGridWait, "not immutable", copy);
}

#[test]
fn another_warps_wait_counts_only_through_a_barrier() {
    let named = kernel!(|p| {
        if p.wrong() {
            sync_threads(0, 64);
        }
        if thread_index() < 32 {
            wait_for_previous_kernel();
        }
        if !p.wrong() {
            sync_threads(0, 64);
        }
        store_global_u32(p.buffer, 0);
    });
    assert!(DEPENDENT.always(MissingGridWait, "not immutable", named).thread >= Some(32));
    let mbarrier = kernel!(|p| {
        let [before, after] = mbarriers([1, 1]);
        if thread_index() == 0 {
            mbarrier_arrive(before);
            wait_for_previous_kernel();
            mbarrier_arrive(after);
        }
        mbarrier_wait(if p.wrong() { before } else { after }, 0);
        store_global_u32(p.buffer, 0);
    });
    DEPENDENT.always(MissingGridWait, "not immutable", mbarrier);
}

#[test]
fn a_block_with_no_work_must_still_wait() {
    let entry = kernel!(|p| if block_index() != 2 || !p.wrong() {
        wait_for_previous_kernel();
    });
    let fault = Rig { blocks: 3, ..DEPENDENT }.always(MissingGridWait, "the block exits", entry);
    assert_eq!(fault.block, Some([2, 0, 0]));
}

#[test]
fn an_early_read_needs_a_previous_kernel_that_waited_and_did_not_write_there() {
    let reader = kernel!(|p| {
        trust_earlier_kernels();
        load_global_u32(p.buffer);
        wait_for_previous_kernel();
    });
    let writer = kernel!(|p| {
        wait_for_previous_kernel();
        store_global_u32(p.buffer + if p.wrong() { 0 } else { 256 }, 0);
    });
    let releaser = kernel!(|p| {
        if p.wrong() {
            allow_next_kernel();
        }
        wait_for_previous_kernel();
        allow_next_kernel();
    });
    for (previous, says) in [(writer as fn(*const u8), "wrote within"), (releaser, "before its own wait")] {
        // Every card gives out the same addresses.
        let after =
            |planted| DEPENDENT.run(previous, planted, 0).and_then(|_| DEPENDENT.run(reader, false, 0));
        after(false).unwrap();
        let fault = after(true).unwrap_err();
        assert!(fault.kind == MissingGridWait && fault.to_string().contains(says), "{fault}");
    }
}

#[test]
fn trust_does_not_cover_a_write() {
    let entry = kernel!(|p| {
        trust_earlier_kernels();
        if p.wrong() {
            store_global_u32(p.buffer, 0);
        }
        wait_for_previous_kernel();
    });
    DEPENDENT.always(MissingGridWait, "not immutable", entry);
}
