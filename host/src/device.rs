//! Where layers run.

use std::fmt;

use lowbit_formats::Element;
use lowbit_kernels::catalog::formats::FP8;

use crate::backend::Processor;
use crate::error::{Error, Result};
use crate::gpu::Gpu;
use crate::stream::Stream;
use crate::tensor::Tensor;

const FORCE_SM80_VARIABLE: &str = "LOWBIT_FORCE_SM80";
const FORCE_SM89_VARIABLE: &str = "LOWBIT_FORCE_SM89";
const SMALL_SHARED_VARIABLE: &str = "LOWBIT_SMALL_SHARED_MEMORY";
/// The shared memory of an SM of an RTX card.
const SMALL_SHARED_BYTES: u32 = 100 << 10;

/// A GPU, the emulator or the CPU, with a default stream. Clones share both, and any thread may use them.
///
/// ```
/// let device = lowbit::Device::best()?;
/// println!("running on {device}");
/// # Ok::<(), lowbit::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Device {
    pub(crate) processor: Processor,
    stream: Stream,
}

/// The three sorts of [`Device`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DeviceKind {
    /// An NVIDIA GPU.
    Cuda,
    /// The GPU kernels' source, run on the CPU. It is for tests, and is slow.
    Emulator,
    /// The threaded CPU back end.
    Cpu,
}

impl Device {
    /// GPU 0, or the CPU where there is no GPU.
    ///
    /// # Errors
    /// A broken or old driver, and a GPU older than Ampere, are errors and not reasons to fall back.
    pub fn best() -> Result<Self> {
        match Self::cuda(0) {
            Err(Error::NoGpu(_)) => Ok(Self::cpu()),
            other => other,
        }
    }

    /// The GPU with this ordinal, in its primary context, which cudarc and PyTorch use too.
    ///
    /// Every call into lowbit leaves the thread with the CUDA context that it had.
    pub fn cuda(ordinal: usize) -> Result<Self> {
        Self::on(Gpu::cuda(ordinal)?)
    }

    /// The CPU, on rayon's thread pool. Its device addresses are ordinary pointers.
    pub fn cpu() -> Self {
        Self { processor: Processor::Cpu, stream: Stream::on_cpu() }
    }

    /// A new emulated Hopper card, which runs the kernels' own source on the CPU and reports their faults.
    #[cfg(feature = "emulator")]
    pub fn emulator() -> Result<Self> {
        Self::on(Gpu::emulator(lowbit_emulator::Profile::HOPPER))
    }

    /// As [`Self::emulator`], with Ampere's instructions and smaller shared memory.
    #[cfg(feature = "emulator")]
    #[doc(hidden)]
    pub fn emulated_ampere() -> Result<Self> {
        Self::on(Gpu::emulator(lowbit_emulator::Profile::RTX_3090))
    }

    /// A device on a card that is open already, such as an emulated one with another profile, whatever the environment says.
    #[doc(hidden)]
    pub fn over(gpu: Gpu) -> Result<Self> {
        Ok(Self { stream: Stream::on_gpu(&gpu)?, processor: Processor::of(gpu) })
    }

    fn on(mut gpu: Gpu) -> Result<Self> {
        if is_set(FORCE_SM89_VARIABLE)? {
            gpu = gpu.force_sm89();
        }
        if is_set(FORCE_SM80_VARIABLE)? {
            gpu = gpu.force_sm80(true);
        }
        if is_set(SMALL_SHARED_VARIABLE)? {
            gpu = gpu.hold_shared_memory(SMALL_SHARED_BYTES);
        }
        Self::over(gpu)
    }

    /// Makes the layers built from now on use the `sm_80` kernels, even on Hopper. `LOWBIT_FORCE_SM80=1` in the
    /// environment sets this at the start. It means nothing to the CPU.
    #[must_use]
    pub fn force_sm80(self, force: bool) -> Self {
        let processor = self.gpu().map_or(Processor::Cpu, |gpu| Processor::of(gpu.clone().force_sm80(force)));
        Self { processor, ..self }
    }

    /// Which sort of device this is.
    pub fn kind(&self) -> DeviceKind {
        match self.gpu() {
            Some(gpu) if gpu.facts().emulated => DeviceKind::Emulator,
            Some(_) => DeviceKind::Cuda,
            None => DeviceKind::Cpu,
        }
    }

    /// Whether FP8 and sparse layers run here, as they do on every device that lowbit opens.
    pub fn supports_fp8(&self) -> bool {
        self.processor.runs(FP8)
    }

    /// Frees the memory of dropped results, which the card's streams keep for later ones. lowbit does so itself when it runs out
    /// of memory, so this is for another library's sake. If there is any, it waits for the work that lowbit has queued.
    pub fn release_memory(&self) {
        self.gpu().inspect(|gpu| gpu.release_spares());
    }

    /// The card's unallocated memory after [`Self::release_memory`], in bytes; `None` for the CPU.
    pub fn free_bytes(&self) -> Result<Option<usize>> {
        self.release_memory();
        self.gpu().map_or(Ok(None), Gpu::free_bytes)
    }

    /// The stream to which [`Self::upload`] and [`Self::zeros`] give their tensors.
    pub fn stream(&self) -> &Stream {
        &self.stream
    }

    /// Another stream, whose work may overlap that of the rest.
    pub fn new_stream(&self) -> Result<Stream> {
        self.gpu().map_or_else(|| Ok(Stream::on_cpu()), Stream::on_gpu)
    }

    /// Copies row-major values to a new tensor on the default stream.
    pub fn upload<T: Element>(&self, values: &[T], shape: impl AsRef<[usize]>) -> Result<Tensor<T>> {
        self.stream.upload(values, shape)
    }

    /// A new tensor of zeros on the default stream.
    pub fn zeros<T: Element>(&self, shape: impl AsRef<[usize]>) -> Result<Tensor<T>> {
        self.stream.zeros(shape)
    }

    /// The card, unless this is the CPU.
    #[doc(hidden)]
    pub fn gpu(&self) -> Option<&Gpu> {
        self.processor.gpu()
    }
}

impl fmt::Display for DeviceKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Cuda => "cuda",
            Self::Emulator => "emulator",
            Self::Cpu => "cpu",
        })
    }
}

/// Such as `cuda (NVIDIA H100 80GB HBM3, sm_90a kernels)`.
impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.kind().fmt(f)?;
        let Some(gpu) = self.gpu() else { return Ok(()) };
        write!(f, " ({}, {} kernels)", gpu.facts().name, gpu.target().name)
    }
}

fn is_set(variable: &str) -> Result<bool> {
    match std::env::var_os(variable).unwrap_or_default() {
        value if value.is_empty() || value == "0" => Ok(false),
        value if value == "1" => Ok(true),
        value => Err(Error::Invalid(format!("{variable} is {value:?}; set it to 1, or unset it"))),
    }
}
