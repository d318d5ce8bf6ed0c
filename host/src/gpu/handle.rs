//! A card, its facts and its kernels.

use std::sync::Arc;

use lowbit_kernels::target::Target;

use super::card::{Card, CardFacts, Kernel, LaunchConfig, TensorMapSpec};
use crate::error::{Error, Result};

/// A card. Clones share it, and every method may be called from any thread.
#[derive(Clone)]
pub struct Gpu {
    pub(super) card: Arc<dyn Card>,
    force_sm80: bool,
}

impl Gpu {
    /// Opens the CUDA device with this ordinal.
    pub fn cuda(ordinal: usize) -> Result<Self> {
        #[cfg(cuda)]
        return Ok(Self { card: super::cuda::CudaCard::shared(ordinal)?, force_sm80: false });
        #[cfg(not(cuda))]
        Err(Error::NoGpu(format!(
            "this build cannot open GPU {ordinal}; enable lowbit's `cuda` feature, on x86-64 or AArch64 Linux"
        )))
    }

    /// A new emulated card.
    #[cfg(feature = "emulator")]
    pub fn emulator(profile: lowbit_emulator::Profile) -> Self {
        Self { card: Arc::new(super::emulated::EmulatedCard::new(profile)), force_sm80: false }
    }

    /// Makes a Hopper card act as an older one, or stops that.
    pub fn force_sm80(self, force_sm80: bool) -> Self {
        Self { force_sm80, ..self }
    }

    /// What the card says of itself.
    pub fn facts(&self) -> &CardFacts {
        self.card.facts()
    }

    /// The instruction set whose kernels it runs, which says what they can do.
    pub fn target(&self) -> Target {
        match Target::of_card(self.facts().compute_capability) {
            Some(target) if !self.force_sm80 => target,
            // No card older than this is ever opened.
            _ => Target::SM_80,
        }
    }

    /// Whether its target is `sm_90a`.
    pub fn is_hopper(&self) -> bool {
        self.target() == Target::SM_90A
    }

    /// Refuses `operation` unless [`Self::is_hopper`].
    pub fn require_hopper(&self, operation: &str) -> Result<()> {
        if self.is_hopper() { Ok(()) } else { Err(self.no_kernel_for(operation)) }
    }

    /// The error for an operation that only Hopper has kernels for.
    pub(crate) fn no_kernel_for(&self, operation: &str) -> Error {
        let CardFacts { name, compute_capability: (major, minor), .. } = self.facts();
        Error::Unsupported(if (*major, *minor) == (9, 0) {
            format!(
                "{operation} has no sm_80 kernel, and this device is forced to sm_80; \
                 turn off `force_sm80` and unset LOWBIT_FORCE_SM80"
            )
        } else {
            format!(
                "{operation} needs a Hopper GPU (compute capability 9.0), and {name} is {major}.{minor}; \
                 use int4, int8 or ternary weights on this card, or the CPU device"
            )
        })
    }

    /// Whether addresses and streams of `other` are valid here.
    pub fn same_card(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.card, &other.card)
    }

    /// The kernel with this entry name, loaded on first use. Later calls neither lock nor allocate on a real card.
    pub fn kernel(&self, entry: &str) -> Result<Kernel> {
        self.card.kernel(entry)
    }

    /// Loads these kernels now, compiling them side by side.
    pub fn load(&self, entries: &[&str]) -> Result<()> {
        self.card.load(entries)
    }

    /// Loads a kernel that the library does not embed, from an archive that `cargo xtask build-ptx` wrote.
    pub fn kernel_from(&self, entry: &'static str, archive: &[u8]) -> Result<Kernel> {
        self.card.kernel_from(entry, archive)
    }

    /// How many clusters of this configuration the card runs at once; blocks, if the cluster size is 1.
    /// It asks the driver, so keep it off the launch path.
    pub fn max_active_clusters(&self, kernel: Kernel, config: &LaunchConfig) -> Result<u32> {
        self.card.max_active_clusters(kernel, config)
    }

    /// The 128 bytes that describe a matrix to TMA. A kernel needs them at a multiple of 64 bytes.
    pub fn encode_tensor_map(&self, spec: &TensorMapSpec) -> Result<[u8; 128]> {
        spec.check()?;
        self.card.encode_tensor_map(spec)
    }
}

impl std::fmt::Debug for Gpu {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Gpu").field("facts", self.facts()).field("force_sm80", &self.force_sm80).finish()
    }
}
