//! What can go wrong.

/// The result of a lowbit call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// An error. Its message names the cause and, where there is one, the remedy.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An argument has the wrong shape, type, alignment or device. Nothing was launched.
    #[error("{0}")]
    Invalid(String),

    /// Weights or operands do not make a valid operation.
    #[error(transparent)]
    Format(lowbit_formats::Error),

    /// A checkpoint could not be read.
    #[error(transparent)]
    Checkpoint(#[from] lowbit_formats::checkpoint::CheckpointError),

    /// This device or this build of lowbit cannot do what was asked.
    #[error("{0}")]
    Unsupported(String),

    /// The machine has no NVIDIA GPU or driver, or no GPU with that ordinal.
    #[error("no CUDA device: {0}")]
    NoGpu(String),

    /// An NVIDIA driver is installed, but is broken or too old.
    #[error("the NVIDIA driver is unusable: {0}")]
    Driver(String),

    /// An allocation failed. The device is still usable.
    #[error(
        "out of device memory: {requested} bytes are needed{}; drop tensors or layers, or use fewer tokens a call",
        .free.map(|free| format!(" and {free} are free")).unwrap_or_default()
    )]
    #[non_exhaustive]
    OutOfMemory {
        /// The size of the allocation.
        requested: usize,
        /// How many bytes the device had left, if it says.
        free: Option<usize>,
    },

    /// A call into the driver failed.
    #[error("{call} failed with CUDA error {code}: {message}")]
    #[non_exhaustive]
    Cuda {
        /// The driver function.
        call: &'static str,
        /// Its `CUresult`.
        code: i32,
        /// The driver's description, and any advice.
        message: String,
    },

    /// The emulator caught a kernel breaking a rule of the hardware.
    #[error("the emulator stopped a kernel: {0}")]
    Emulator(String),
}

impl From<lowbit_formats::Error> for Error {
    fn from(error: lowbit_formats::Error) -> Self {
        match error {
            // An expert may stay in its file until a device needs it. Its damage is still the checkpoint's.
            lowbit_formats::Error::Checkpoint(error) => Self::Checkpoint(*error),
            other => Self::Format(other),
        }
    }
}

/// Returns [`Error::Invalid`] with this message unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::error::Error::Invalid(format!($($message)+)));
        }
    };
}
pub(crate) use ensure;
