//! What planning needs to know of a card.

use lowbit_kernels::catalog::{Job, Product, Skeleton};
use lowbit_kernels::params::{COPY_THREADS, Number};
use lowbit_kernels::target::Target;

use crate::error::Result;
use crate::gpu::{Gpu, LaunchConfig};

/// The largest cluster that every card with clusters takes.
pub const MOST_CLUSTER_BLOCKS: u32 = 8;

/// A green context's SMs come in pairs, and the driver promises no more about where they lie.
const MOST_CLUSTER_BLOCKS_IN_A_SHARE: u32 = 2;

/// What the driver keeps of each resident block's shared memory.
const RESERVED_BYTES: u32 = 1024;

/// A card, or the share of it that a green context has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Machine {
    /// Whose kernels it runs.
    pub skeleton: Skeleton,
    /// The best target that it runs.
    pub target: Target,
    /// The most dynamic shared memory that one block may ask for.
    pub shared_bytes_per_block: u32,
    /// An SM's shared memory.
    pub shared_bytes_per_sm: u32,
    /// Whether every kernel must order its accesses in a way that racecheck can follow.
    pub racecheck: bool,
    /// For each size from 1, the clusters that run at once with a block on each SM. A cluster stays within one group
    /// of SMs, so larger ones leave some idle.
    pub clusters: [u32; MOST_CLUSTER_BLOCKS as usize],
}

impl Machine {
    /// Asks the driver, which takes a kernel to ask about.
    pub(super) fn of(gpu: &Gpu, skeleton: Skeleton) -> Result<Self> {
        let facts = gpu.facts();
        let mut clusters = [0; MOST_CLUSTER_BLOCKS as usize];
        clusters[0] = facts.sm_count;
        if skeleton.target().clusters {
            // Any kernel will do, and every layer may need this one.
            let copy = Job::Prologue(None).kernel(skeleton.target());
            let kernel = gpu.kernel(copy.ok_or_else(|| gpu.no_kernel_for("copying x"))?)?;
            for (cluster, count) in (1..).zip(&mut clusters).skip(1) {
                let config = LaunchConfig {
                    grid: [cluster, 1, 1],
                    block: COPY_THREADS,
                    cluster,
                    shared_bytes: facts.shared_bytes_per_block,
                    dependent: false,
                };
                // The facts may be held to fewer SMs than the driver counts.
                *count = gpu.max_active_clusters(kernel, &config)?.min((facts.sm_count / cluster).max(1));
            }
        }
        Ok(Self {
            skeleton,
            target: gpu.target(),
            shared_bytes_per_block: facts.shared_bytes_per_block,
            shared_bytes_per_sm: facts.shared_bytes_per_sm,
            racecheck: std::env::var_os("LOWBIT_RACECHECK").is_some_and(|value| value == "1"),
            clusters,
        })
    }

    /// The part of this machine that a stream with this many SMs has.
    pub(super) fn share(mut self, sm_count: u32) -> Self {
        if sm_count < self.sm_count() {
            for (size, count) in (1..).zip(&mut self.clusters) {
                *count =
                    if size <= MOST_CLUSTER_BLOCKS_IN_A_SHARE { (sm_count / size).min(*count) } else { 0 };
            }
        }
        self
    }

    /// Whether a product is built for it. Only those of e4m3 differ between Ampere and later cards.
    pub fn runs(&self, product: &Product) -> bool {
        product.target == if product.x == Number::E4m3 { self.target } else { self.target.base() }
    }

    /// The most shared memory with which this many blocks fit an SM.
    pub fn shared_bytes_for_each_of(&self, blocks: u32) -> u32 {
        (self.shared_bytes_per_sm / blocks - RESERVED_BYTES).min(self.shared_bytes_per_block)
    }

    /// Its streaming multiprocessors.
    pub fn sm_count(&self) -> u32 {
        self.clusters(1)
    }

    /// The clusters of this many blocks that run at once with a block on each SM.
    pub fn clusters(&self, blocks: u32) -> u32 {
        self.clusters[blocks as usize - 1]
    }
}
