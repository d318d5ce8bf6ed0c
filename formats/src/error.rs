//! The crate's error, and the checks that several constructors share.

use crate::checkpoint::CheckpointError;

/// Why weights or operands were refused.
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A tensor does not have as many elements as its shape needs.
    #[error("{what} has {actual} elements, but this shape needs {expected}")]
    Length {
        /// The tensor.
        what: &'static str,
        /// What the shape needs.
        expected: usize,
        /// What was given.
        actual: usize,
    },
    /// A size is zero, or passes one of the [limits](crate::limits).
    #[error("{what} is {actual}, but must be from {min} to {max}")]
    Limit {
        /// The size.
        what: &'static str,
        /// What was given.
        actual: u64,
        /// The least allowed.
        min: u64,
        /// The most allowed.
        max: u64,
    },
    /// A scale, bias or weight is NaN or infinite.
    #[error("element {index} of {what} is {value}, but must be finite")]
    NotFinite {
        /// The tensor.
        what: &'static str,
        /// The row-major position.
        index: usize,
        /// The value found.
        value: f32,
    },
    /// An integer does not fit its format.
    #[error("{what} at row {row}, column {column} is {value}, but must be from {min} to {max}")]
    OutOfRange {
        /// The tensor.
        what: &'static str,
        /// Its row.
        row: usize,
        /// Its column.
        column: usize,
        /// The value found.
        value: i64,
        /// The least allowed.
        min: i64,
        /// The most allowed.
        max: i64,
    },
    /// A group of four holds three or four non-zeros.
    #[error(
        "weights are not 2:4 sparse: row {row} keeps {kept} values in the four columns from column {column}; \
         prune them to at most two first"
    )]
    NotSparse {
        /// The row.
        row: usize,
        /// The group's first column.
        column: usize,
        /// How many values the group keeps.
        kept: usize,
    },
    /// A buffer of a layer's size could not be allocated.
    #[error("there is not enough host memory for a buffer of {bytes} bytes")]
    #[non_exhaustive]
    OutOfMemory {
        /// The size of the buffer.
        bytes: usize,
    },
    /// An expert that was left in its checkpoint until it was needed could not be read.
    #[error(transparent)]
    Checkpoint(Box<CheckpointError>),
    /// Anything else; the text says what is wrong and what to do.
    #[error("{0}")]
    Invalid(String),
}

impl From<CheckpointError> for Error {
    fn from(error: CheckpointError) -> Self {
        Self::Checkpoint(Box::new(error))
    }
}

/// This crate's result.
pub type Result<T, E = Error> = std::result::Result<T, E>;

pub(crate) fn check_length(what: &'static str, actual: usize, expected: usize) -> Result<()> {
    if actual == expected { Ok(()) } else { Err(Error::Length { what, expected, actual }) }
}

pub(crate) fn check_finite(what: &'static str, values: impl IntoIterator<Item = f32>) -> Result<()> {
    match values.into_iter().enumerate().find(|(_, value)| !value.is_finite()) {
        Some((index, value)) => Err(Error::NotFinite { what, index, value }),
        None => Ok(()),
    }
}

/// Passes on a vector of exactly `expected` finite values.
pub(crate) fn finite_vector(what: &'static str, values: Vec<f32>, expected: usize) -> Result<Vec<f32>> {
    check_length(what, values.len(), expected)?;
    check_finite(what, values.iter().copied())?;
    Ok(values)
}

/// Parses one of `all` by its displayed name, in any letter case.
pub(crate) fn find_named<T: Copy + ToString>(what: &str, name: &str, all: &[T]) -> Result<T> {
    all.iter().copied().find(|item| item.to_string().eq_ignore_ascii_case(name)).ok_or_else(|| {
        let names = all.iter().map(T::to_string).collect::<Vec<_>>().join(", ");
        Error::Invalid(format!("there is no {what} named {name:?}; use one of {names}"))
    })
}
