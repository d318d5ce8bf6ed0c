//! Explains a cluster in which no thread can run.

use std::fmt::Write;

use super::{Cluster, Wait};
use crate::error::{Checked, Origin, fault};

impl Cluster<'_> {
    /// Called when nothing is left to run or to complete.
    pub(super) fn check_all_exited(&self) -> Checked {
        let blocked: Vec<usize> =
            (0..self.threads.len()).filter(|&thread| self.threads[thread].wait != Wait::Nothing).collect();
        let Some(&first) = blocked.first() else { return Ok(()) };
        let place =
            |thread: usize| (thread / self.stride, self.threads[thread].wait, self.threads[thread].site);

        let mut detail = String::from("no thread can run.");
        for run in blocked.chunk_by(|&a, &b| a + 1 == b && place(a) == place(b)) {
            let (rank, wait, site) = place(run[0]);
            let (from, [x, y, z]) = (run[0] % self.stride, self.blocks[rank].index);
            let site = site.map_or(String::new(), |site| format!(" at {}:{}", site.file(), site.line()));
            let (to, what) = (from + run.len() - 1, self.describe_wait(rank, wait));
            // Writing to a string cannot fail.
            let _ = write!(detail, "\n  block ({x}, {y}, {z}), threads {from} to {to}{site}: {what}");
        }
        let origin = Origin { thread: first, site: self.threads[first].site };
        fault!(by origin, Deadlock, "{detail}\n  any others have exited")
    }

    fn describe_wait(&self, rank: usize, wait: Wait) -> String {
        match wait {
            Wait::Nothing => "running".into(),
            Wait::Warp(instruction) => format!("{instruction} waits for the rest of the warp"),
            Wait::Barrier(id) => format!("barrier {id}, {}", self.blocks[rank].barriers[id as usize]),
            Wait::ClusterBarrier => format!("the cluster barrier, {}", self.barrier),
            Wait::Mbarrier { index, parity } => {
                format!("parity {parity} of {}", self.blocks[rank].mbarriers[index])
            }
            Wait::Wgmma => "wgmma.wait_group waits for the rest of the warpgroup".into(),
            Wait::Count { address, count } => format!("a count of {count} at {address:#x}"),
            Wait::Flag { address } => format!("the flag at {address:#x}"),
            Wait::BulkStores => "cp.async.bulk.wait_group".into(),
        }
    }
}
