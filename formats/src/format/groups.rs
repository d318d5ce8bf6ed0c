//! The groups of columns that share a scale.

use crate::error::check_length;
use crate::limits::{MAX_K, check_range};
use crate::{Error, Result};

/// Which columns of a row share a scale and a zero.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Groups {
    /// The whole row.
    PerChannel,
    /// Runs of this many columns. The last may be short. 32, 64 and 128 are the kernels' own sizes.
    Size(usize),
    /// Any assignment, such as GPTQ's act-order or a slice of it. Groups may differ in size, or be empty.
    Indexed {
        /// The number of groups.
        count: usize,
        /// Each column's group, `[K]`: GPTQ's `g_idx`.
        index: Vec<u32>,
    },
}

impl Groups {
    /// The number of groups in a row of `k` columns.
    pub fn count(&self, k: usize) -> usize {
        match self {
            Self::PerChannel => 1,
            Self::Size(size) => k.div_ceil((*size).max(1)),
            Self::Indexed { count, .. } => *count,
        }
    }

    /// The group of a column.
    #[inline]
    pub(crate) fn of(&self, column: usize) -> usize {
        match self {
            Self::PerChannel => 0,
            Self::Size(size) => column / size,
            Self::Indexed { index, .. } => index[column] as usize,
        }
    }

    /// Each group's columns, in order.
    pub(crate) fn members(&self, k: usize) -> Vec<Vec<usize>> {
        let mut members = vec![Vec::new(); self.count(k)];
        (0..k).for_each(|column| members[self.of(column)].push(column));
        members
    }

    /// Checks the groups, and gives them their simplest form, which has the fastest kernel.
    pub(crate) fn validated(self, k: usize) -> Result<Self> {
        match &self {
            Self::PerChannel => {}
            Self::Size(size) => check_range("the group size", *size as u64, 1, MAX_K as u64)?,
            Self::Indexed { count, index } => {
                check_range("the number of groups", *count as u64, 1, MAX_K as u64)?;
                check_length("the group index", index.len(), k)?;
                if let Some(column) = index.iter().position(|&group| group as usize >= *count) {
                    return Err(Error::Invalid(format!(
                        "the group index of column {column} is {}, but there are only {count} groups",
                        index[column]
                    )));
                }
                let size = index.iter().take_while(|&&group| group == 0).count().max(1);
                if k.div_ceil(size) == *count && (0..k).all(|column| self.of(column) == column / size) {
                    return Self::Size(size).validated(k);
                }
            }
        }
        Ok(if self.count(k) == 1 { Self::PerChannel } else { self })
    }
}
