//! Which Hopper products can be balanced.

use lowbit_kernels::params::{RESIDENT_TOKENS, Split, WholeDivisor};

use crate::backend::balance::{self, most_blocks};
use crate::backend::machine::Machine;
use crate::backend::task::{Shape, Task};

/// Gangs may leave one in this many clusters idle.
const IDLE_SHARE: u32 = 32;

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
    let gang = gang(tiles, clusters, split);
    balance::deal(split, shape, [tiles / gang, clusters / gang, 1]);
    split.gang = WholeDivisor::new(gang);
    split.clusters *= gang;
    split.whole_tiles *= gang;
}

/// The largest gang whose tiles always have the same rows. It may leave a few clusters idle, unless some tiles are taken whole,
/// which it would not help.
fn gang(tiles: u32, clusters: u32, split: &Split) -> u32 {
    let token_tiles = tiles / split.row_sets;
    let most_idle = if tiles < 2 * clusters { clusters / IDLE_SHARE } else { 0 };
    let fits = |&gang: &u32| {
        token_tiles.is_multiple_of(gang)
            && (token_tiles <= split.band || split.band.is_multiple_of(gang))
            && clusters % gang <= most_idle
    };
    (1..=split.band.min(clusters)).rfind(fits).unwrap_or(1)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The gang for 66 clusters, with bands of 16 token tiles.
    fn gang_of([token_tiles, row_sets]: [u32; 2]) -> u32 {
        gang(token_tiles * row_sets, 66, &Split { row_sets, band: 16, ..Split::default() })
    }

    #[test]
    fn a_gang_leaves_few_clusters_idle_and_only_in_a_short_launch() {
        assert_eq!([[1, 5], [3, 5], [4, 5], [7, 5], [9, 5], [4, 33]].map(gang_of), [1, 3, 4, 1, 3, 2]);
    }

    #[test]
    fn a_gang_divides_every_band() {
        assert_eq!([[18, 5], [33, 3], [24, 5]].map(gang_of), [2, 1, 8]);
    }
}
