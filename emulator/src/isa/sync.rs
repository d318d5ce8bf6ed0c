//! Barriers and fences.

use std::panic::Location;

use crate::machine::mbarrier::Scope;
use crate::machine::warp::collective;
use crate::machine::{barriers, mbarrier, step, until};

/// `bar.warp.sync`.
#[track_caller]
pub unsafe fn sync_warp() {
    collective(Location::caller(), "bar.warp.sync", [], |_, _, _| Ok(()));
}

/// `bar.sync`.
#[track_caller]
pub unsafe fn sync_threads(id: u32, threads: u32) {
    barriers::sync(Location::caller(), id, threads);
}

/// `barrier.cluster.arrive`, then `barrier.cluster.wait`.
#[track_caller]
pub unsafe fn sync_cluster() {
    let site = Location::caller();
    collective(site, "barrier.cluster", [], |_, _, _| Ok(()));
    step(site, |cluster| cluster.arrive_cluster());
    until(site, |cluster| cluster.wait_cluster());
}

/// `griddepcontrol.wait`. The previous kernel has always ended, so this only licenses what follows it.
#[track_caller]
pub fn wait_for_previous_kernel() {
    step(Location::caller(), |cluster| cluster.wait_for_grid());
}

/// `griddepcontrol.launch_dependents`. Launches never overlap here, so this only records whether the block has waited.
#[track_caller]
pub fn allow_next_kernel() {
    step(Location::caller(), |cluster| {
        cluster.release_next_grid();
        Ok(())
    });
}

/// Has the clusters run in the order of their numbers. On the GPU it is nothing.
#[track_caller]
pub fn rely_on_block_order() {
    step(Location::caller(), |cluster| cluster.rely_on_block_order());
}

/// Licenses reads of what the previous kernel did not write. On the GPU it is nothing.
#[track_caller]
pub fn trust_earlier_kernels() {
    step(Location::caller(), |cluster| {
        cluster.trust_earlier_kernels();
        Ok(())
    });
}

/// `fence.proxy.async`.
#[track_caller]
pub fn fence_async_proxy() {
    step(Location::caller(), |cluster| cluster.fence_proxy());
}

/// `fence.mbarrier_init`.
#[track_caller]
pub fn fence_mbarrier_init() {
    step(Location::caller(), |cluster| cluster.fence_mbarrier_init());
}

/// `mbarrier.init`.
#[track_caller]
pub unsafe fn mbarrier_init(barrier: u32, arrivals: u32) {
    step(Location::caller(), |cluster| cluster.init_mbarrier(barrier, arrivals));
}

/// `mbarrier.try_wait.parity`, until it succeeds.
#[track_caller]
pub unsafe fn mbarrier_wait(barrier: u32, parity: u32) {
    until(Location::caller(), |cluster| {
        cluster.require_hopper()?;
        cluster.wait_mbarrier(barrier, parity, Scope::Block)
    });
}

/// `mbarrier.test_wait.parity`, until it succeeds.
#[track_caller]
pub unsafe fn mbarrier_poll(barrier: u32, parity: u32) {
    until(Location::caller(), |cluster| cluster.wait_mbarrier(barrier, parity, Scope::Block));
}

/// `mbarrier.try_wait.parity.acquire.cluster`, until it succeeds.
#[track_caller]
pub unsafe fn mbarrier_wait_for_sends(barrier: u32, parity: u32) {
    until(Location::caller(), |cluster| cluster.wait_mbarrier(barrier, parity, Scope::Cluster));
}

/// `mbarrier.arrive`.
#[track_caller]
pub unsafe fn mbarrier_arrive(barrier: u32) {
    mbarrier::arrive(Location::caller(), |cluster| cluster.own(barrier), 0);
}

/// `mbarrier.arrive.expect_tx`.
#[track_caller]
pub unsafe fn mbarrier_arrive_expecting(barrier: u32, bytes: u32) {
    mbarrier::arrive(Location::caller(), |cluster| cluster.own(barrier), bytes);
}

/// `mapa`, then `mbarrier.arrive.shared::cluster`.
#[track_caller]
pub unsafe fn mbarrier_arrive_at(barrier: u32, rank: u32) {
    mbarrier::arrive(Location::caller(), |cluster| cluster.map_to_rank(barrier, rank), 0);
}
