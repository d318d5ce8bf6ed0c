//! A card, its facts and its kernels.

use std::sync::Arc;

use lowbit_kernels::target::Target;

use super::card::{Card, CardFacts, Kernel, LaunchConfig, TensorMapSpec};
use crate::error::{Error, Result};

/// A card. Clones share it, and every method may be called from any thread.
#[derive(Clone)]
pub struct Gpu {
    pub(super) card: Arc<dyn Card>,
    /// The target that it keeps to, if it has a better one.
    forced: Option<Target>,
    /// In place of the card's own, where plans are held to less shared memory or fewer SMs.
    held: Option<Arc<CardFacts>>,
}

impl Gpu {
    /// Opens the CUDA device with this ordinal.
    pub fn cuda(ordinal: usize) -> Result<Self> {
        #[cfg(cuda)]
        return Ok(Self { card: super::cuda::CudaCard::shared(ordinal)?, forced: None, held: None });
        #[cfg(not(cuda))]
        Err(Error::NoGpu(format!(
            "this build cannot open GPU {ordinal}; enable lowbit's `cuda` feature, on x86-64 or AArch64 Linux"
        )))
    }

    /// A new emulated card.
    #[cfg(feature = "emulator")]
    pub fn emulator(profile: lowbit_emulator::Profile) -> Self {
        Self { card: Arc::new(super::emulated::EmulatedCard::new(profile)), forced: None, held: None }
    }

    /// Makes a Hopper card act as an older one, or stops that.
    pub fn force_sm80(self, force_sm80: bool) -> Self {
        Self { forced: force_sm80.then_some(Target::SM_80), ..self }
    }

    /// Makes a Hopper card act as an Ada one. [`Self::force_sm80`] undoes it.
    pub fn force_sm89(self) -> Self {
        let has_e4m3 = Target::of_card(self.facts().compute_capability).is_some_and(|target| target.e4m3);
        Self { forced: has_e4m3.then_some(Target::SM_89), ..self }
    }

    /// Makes plans count on no more than this much of each SM's shared memory, as on a smaller card.
    pub fn hold_shared_memory(self, bytes: u32) -> Self {
        let mut facts = self.facts().clone();
        let lost = facts.shared_bytes_per_sm.saturating_sub(bytes);
        facts.shared_bytes_per_sm -= lost;
        facts.shared_bytes_per_block = facts.shared_bytes_per_block.saturating_sub(lost);
        Self { held: Some(Arc::new(facts)), ..self }
    }

    /// Makes products' plans count on no more than this many SMs, as on a smaller card.
    pub fn hold_sm_count(self, sm_count: u32) -> Self {
        let facts = CardFacts { sm_count: self.facts().sm_count.min(sm_count), ..self.facts().clone() };
        Self { held: Some(Arc::new(facts)), ..self }
    }

    /// What the card says of itself.
    pub fn facts(&self) -> &CardFacts {
        self.held.as_deref().unwrap_or_else(|| self.card.facts())
    }

    /// The instruction set whose kernels it runs, which says what they can do.
    pub fn target(&self) -> Target {
        // No card older than Ampere is ever opened.
        self.forced.or(Target::of_card(self.facts().compute_capability)).unwrap_or(Target::SM_80)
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
        let target = self.target().name;
        Error::Unsupported(match (*major, *minor) {
            (9, 0) => format!(
                "{operation} has no {target} kernel, and this device is forced to {target}; \
                 turn off `force_sm80`, and unset LOWBIT_FORCE_SM80 and LOWBIT_FORCE_SM89"
            ),
            _ => format!(
                "{operation} needs a Hopper GPU (compute capability 9.0), and {name} is {major}.{minor}"
            ),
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
        f.debug_struct("Gpu").field("facts", self.facts()).field("target", &self.target().name).finish()
    }
}

#[cfg(all(test, feature = "emulator"))]
mod tests {
    use lowbit_emulator::Profile;

    use super::*;

    #[test]
    fn only_hopper_gets_its_own_kernels() {
        let cards = [
            ((8, 0), "sm_80"),
            ((8, 6), "sm_80"),
            ((8, 9), "sm_89"),
            ((9, 0), "sm_90a"),
            ((10, 0), "sm_80"),
            ((12, 0), "sm_89"),
        ];
        for (compute_capability, target) in cards {
            let mut profile = Profile::RTX_3090;
            profile.compute_capability = compute_capability;
            assert_eq!(Gpu::emulator(profile).target().name, target, "{compute_capability:?}");
        }
    }

    #[test]
    fn held_shared_memory_is_that_of_a_small_card() {
        let sizes = |gpu: Gpu| (gpu.facts().shared_bytes_per_sm, gpu.facts().shared_bytes_per_block);
        let held = |profile| sizes(Gpu::emulator(profile).hold_shared_memory(100 << 10));
        assert_eq!(
            [held(Profile::HOPPER), held(Profile::RTX_3090)],
            [sizes(Gpu::emulator(Profile::RTX_3090)); 2]
        );
    }
}
