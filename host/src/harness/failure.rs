//! How a case fails.

use lowbit_formats::reference::Mismatch;

use crate::error::Error;

/// Why a case did not pass.
#[derive(Debug, thiserror::Error)]
pub enum Failure {
    /// It could not be run.
    #[error(transparent)]
    Error(#[from] Error),
    /// The output is wrong.
    #[error(transparent)]
    Mismatch(#[from] Box<Mismatch>),
    /// Something other than the output changed.
    #[error("{0}")]
    StrayWrite(String),
}
