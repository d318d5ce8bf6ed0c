//! The card as the host sees it: memory, tensor maps and launches.

use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::global::Global;
use crate::{CardError, Fault, FaultKind, SEED_VARIABLE, TensorMapSpec, machine};

const MAX_BLOCK_THREADS: u32 = 1024;
const MAX_CLUSTER_BLOCKS: u64 = 8;
const MAX_GRID: [u32; 3] = [i32::MAX as u32, 65535, 65535];
const MAX_PARAMETER_BYTES: usize = 4096;

/// The facts of an emulated card. Start from a constant and change what a test needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Profile {
    /// The compute capability, major and minor. Unless it is 9.0, Hopper's instructions are faults, and under 8.9 so are e4m3's.
    pub compute_capability: (u32, u32),
    /// The number of SMs that the host should plan for.
    pub multiprocessors: u32,
    /// The most dynamic shared memory that a block may have.
    pub shared_bytes_per_block: u32,
    /// The size of global memory. Only the pages in use cost the host anything.
    pub memory_bytes: u64,
}

impl Profile {
    /// An H100 with four SMs.
    pub const HOPPER: Self = Self {
        compute_capability: (9, 0),
        multiprocessors: 4,
        shared_bytes_per_block: 227 << 10,
        memory_bytes: 32 << 30,
    };

    /// An A100 with five SMs.
    pub const A100: Self = Self {
        compute_capability: (8, 0),
        multiprocessors: 5,
        shared_bytes_per_block: 163 << 10,
        ..Self::HOPPER
    };

    /// An RTX 3090 with three SMs.
    pub const RTX_3090: Self = Self {
        compute_capability: (8, 6),
        multiprocessors: 3,
        shared_bytes_per_block: 99 << 10,
        ..Self::HOPPER
    };

    /// An Ampere card with the least shared memory.
    pub const AMPERE: Self = Self::RTX_3090;

    /// An RTX 4090 with four SMs.
    pub const RTX_4090: Self = Self { compute_capability: (8, 9), multiprocessors: 4, ..Self::RTX_3090 };

    /// An RTX 5090 with seven SMs. It also refuses the instructions of Hopper's that such a card has, since no kernel for it uses them.
    pub const RTX_5090: Self = Self { compute_capability: (12, 0), multiprocessors: 7, ..Self::RTX_3090 };

    pub(crate) fn is_hopper(&self) -> bool {
        self.compute_capability.0 == 9
    }
}

/// One launch of a kernel.
#[derive(Clone, Copy, Debug)]
pub struct Launch<'a> {
    /// The name that faults report.
    pub name: &'a str,
    /// The kernel. Each thread calls it with a pointer to the parameters.
    pub entry: unsafe fn(*const u8),
    /// The blocks in the grid.
    pub grid: [u32; 3],
    /// The threads in a block, which has one dimension.
    pub block: u32,
    /// The blocks in a cluster; `[1, 1, 1]` for none.
    pub cluster: [u32; 3],
    /// Each block's dynamic shared memory.
    pub shared_bytes: u32,
    /// The parameter struct, which the card copies to a 64-byte boundary.
    pub parameters: &'a [u8],
    /// Whether the kernel may start before the one ahead of it ends, and so must `griddepcontrol.wait`.
    pub dependent: bool,
    /// The seed of the schedule. `LOWBIT_EMULATOR_SEED` overrides it.
    pub seed: u64,
}

/// An emulated GPU. Calls from several threads take turns, and a launch returns when its kernel has ended.
pub struct Card {
    profile: Profile,
    memory: Mutex<Global>,
}

impl std::fmt::Debug for Card {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Card").field("profile", &self.profile).finish_non_exhaustive()
    }
}

impl Card {
    /// A card with nothing allocated.
    pub fn new(profile: Profile) -> Self {
        Self { profile, memory: Mutex::new(Global::new(profile.memory_bytes)) }
    }

    /// The card's facts.
    pub fn profile(&self) -> Profile {
        self.profile
    }

    /// The bytes of global memory that are not allocated.
    pub fn free_bytes(&self) -> u64 {
        self.memory().free
    }

    /// Allocates global memory at a multiple of 256. Up to 64 MiB, every byte starts as `0xff`.
    pub fn allocate(&self, bytes: u64) -> Result<u64, CardError> {
        self.memory().allocate(bytes)
    }

    /// Frees the allocation that starts at `address`. Its addresses stay unmapped for good.
    pub fn free(&self, address: u64) -> Result<(), CardError> {
        self.memory().release(address)
    }

    /// Declares that no kernel writes the allocation that starts at `address`,
    /// so that a dependent launch may read it before its `griddepcontrol.wait`.
    pub fn mark_immutable(&self, address: u64) -> Result<(), CardError> {
        self.memory().starting_at(address).map(|allocation| allocation.immutable = true)
    }

    /// Copies from global memory.
    pub fn read(&self, address: u64, to: &mut [u8]) -> Result<(), CardError> {
        self.access(address, to.len(), |bytes| to.copy_from_slice(bytes))
    }

    /// Copies to global memory.
    pub fn write(&self, address: u64, from: &[u8]) -> Result<(), CardError> {
        self.access(address, from.len(), |bytes| bytes.copy_from_slice(from))
    }

    /// Sets `bytes` bytes of global memory to `value`.
    pub fn fill(&self, address: u64, bytes: usize, value: u8) -> Result<(), CardError> {
        self.access(address, bytes, |bytes| bytes.fill(value))
    }

    /// The 128 opaque bytes that a kernel passes to TMA, or the rule by which the driver would refuse them.
    pub fn encode_tensor_map(&self, spec: &TensorMapSpec) -> Result<[u64; 16], CardError> {
        if !self.profile.is_hopper() {
            return Err(CardError::BadTensorMap("tensor maps need compute capability 9.0".into()));
        }
        spec.encode()
    }

    /// Runs a kernel to its end or its first fault. The card stays usable after a fault.
    ///
    /// # Safety
    /// `launch.parameters` must be a valid value of the struct that `launch.entry` reads. The kernel must
    /// touch memory only through [`crate::isa`], and hold nothing that needs dropping: a fault abandons its stack.
    #[allow(clippy::result_large_err, reason = "a launch is rare and slow beside a copy of its fault")]
    pub unsafe fn launch(&self, launch: &Launch<'_>) -> Result<(), Fault> {
        let refuse = |detail| Fault {
            kind: FaultKind::InvalidLaunch,
            kernel: launch.name.into(),
            block: None,
            thread: None,
            location: None,
            detail,
            seed: launch.seed,
        };
        self.validate(launch).map_err(refuse)?;
        let launch = Launch { seed: seed_override().map_err(refuse)?.unwrap_or(launch.seed), ..*launch };
        let stacks = machine::Stacks::borrow(launch.block * launch.cluster.iter().product::<u32>())
            .map_err(|error| refuse(format!("cannot map the threads' stacks: {error}")))?;
        // SAFETY: the caller vouches for the kernel and its parameters.
        unsafe { machine::run(&launch, self.profile, &mut self.memory(), stacks) }
    }

    fn validate(&self, launch: &Launch<'_>) -> Result<(), String> {
        let Launch { grid, block, cluster, shared_bytes, .. } = *launch;
        let cluster_blocks = cluster.iter().fold(1u64, |blocks, &side| blocks.saturating_mul(side.into()));
        let shared_limit = self.profile.shared_bytes_per_block;
        Err(if (0..3).any(|axis| !(1..=MAX_GRID[axis]).contains(&grid[axis])) {
            format!("the grid {grid:?} must be from [1, 1, 1] to {MAX_GRID:?}")
        } else if !(1..=MAX_BLOCK_THREADS).contains(&block) {
            format!("a block has {block} threads, and must have 1 to {MAX_BLOCK_THREADS}")
        } else if !(1..=MAX_CLUSTER_BLOCKS).contains(&cluster_blocks) {
            format!("the cluster {cluster:?} must have 1 to {MAX_CLUSTER_BLOCKS} blocks")
        } else if (0..3).any(|axis| !grid[axis].is_multiple_of(cluster[axis])) {
            format!("the grid {grid:?} is not a multiple of the cluster {cluster:?}")
        } else if (cluster_blocks > 1 || launch.dependent) && !self.profile.is_hopper() {
            "clusters and dependent launch need compute capability 9.0".into()
        } else if shared_bytes > shared_limit {
            format!("a block asks for {shared_bytes} bytes of shared memory, and the card has {shared_limit}")
        } else if launch.parameters.len() > MAX_PARAMETER_BYTES {
            format!("{} bytes of parameters pass the limit of {MAX_PARAMETER_BYTES}", launch.parameters.len())
        } else {
            return Ok(());
        })
    }

    fn access(&self, address: u64, size: usize, work: impl FnOnce(&mut [u8])) -> Result<(), CardError> {
        if size == 0 {
            return Ok(());
        }
        let mut memory = self.memory();
        let found = memory.find(address, size);
        work(found.map_err(|miss| CardError::BadAddress(format!("out of bounds: {miss}")))?.0);
        Ok(())
    }

    fn memory(&self) -> MutexGuard<'_, Global> {
        // Memory is plain bytes, which a panic cannot leave in an invalid state.
        self.memory.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn seed_override() -> Result<Option<u64>, String> {
    let Some(text) = std::env::var_os(SEED_VARIABLE).filter(|text| !text.is_empty()) else {
        return Ok(None);
    };
    let seed = text.to_str().and_then(|text| text.parse().ok());
    seed.map(Some)
        .ok_or_else(|| format!("{SEED_VARIABLE} is {text:?}; set it to a whole number, or unset it"))
}
