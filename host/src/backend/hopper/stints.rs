//! Which Hopper products can be balanced.

use lowbit_kernels::params::{RESIDENT_TOKENS, Split};

use crate::backend::balance::{self, most_blocks};
use crate::backend::machine::Machine;
use crate::backend::task::{Shape, Task};

fn most_sums_bytes(m: u32) -> u32 {
    if m > RESIDENT_TOKENS { balance::most_sums_bytes(m) } else { 0 }
}

/// The workspace that is enough for any balanced launch of up to `max_m` tokens.
pub fn workspace_bytes(machine: &Machine, shape: &Shape, max_m: u32) -> u64 {
    balance::room(most_blocks(machine.sm_count(), shape), most_sums_bytes(max_m))
}

/// Whether clusters of this many blocks, each with this many bytes of sums, can take stints.
pub fn are_possible(task: &Task, sums_bytes: u32, cluster: u32) -> bool {
    !task.request.routed
        && sums_bytes <= most_sums_bytes(task.request.m)
        && most_blocks(task.machine.sm_count(), &task.shape) >= 2 * cluster
}

/// Sets the split's clusters and stints.
pub fn deal(Task { machine, shape, .. }: &Task, tiles: u32, split: &mut Split) {
    let clusters =
        machine.clusters(split.cluster()).min(most_blocks(machine.sm_count(), shape) / split.cluster());
    balance::deal(split, shape, [tiles, clusters, 1]);
}
