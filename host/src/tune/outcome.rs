//! What tuning gives.

use std::io;
use std::path::PathBuf;

use crate::backend::FOLDER_VARIABLE;
use crate::error::Error;

/// What tuning found for one M.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Tuned {
    /// The tokens. The winner also serves every M above half of this.
    pub m: usize,
    /// Microseconds a launch with the cost model's choice.
    pub untuned_us: f64,
    /// Microseconds a launch with the winner, which is that same choice unless another is clearly faster.
    pub tuned_us: f64,
    /// The winner, as [`Linear::describe`](crate::Linear::describe) begins.
    pub kernel: String,
    /// How many choices were timed.
    pub candidates: usize,
}

/// Why tuning stopped. The file is as it was.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum TuneError {
    /// The layer could not be built or run.
    #[error(transparent)]
    Layer(#[from] Error),
    /// A kernel's output did not match the reference.
    #[error("{0}; this is a fault in lowbit or the card, so run `lowbit verify` and report it")]
    WrongResult(String),
    /// The tuning file could not be written.
    #[error("cannot write {path:?}: {cause}; set {} to a folder that you can write", FOLDER_VARIABLE)]
    #[non_exhaustive]
    File {
        /// The file.
        path: PathBuf,
        /// The system's error.
        cause: io::Error,
    },
}
