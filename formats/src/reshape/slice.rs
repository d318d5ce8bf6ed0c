//! Cuts a layer for tensor parallelism.

use std::ops::Range;

use crate::format::Window;
use crate::{Error, Experts, Result, Weights};

/// One rank's part of a layer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Slice {
    /// These output channels, as in [`Weights::slice_n`].
    N(Range<usize>),
    /// These input channels, as in [`Weights::slice_k`].
    K(Range<usize>),
}

impl Slice {
    /// `None` unless it lies within a matrix of this shape, and cuts K only at multiples of `k_unit`.
    pub(crate) fn window(&self, [n, k]: [usize; 2], k_unit: usize) -> Option<Window> {
        let (rows, columns) = match self {
            Self::N(rows) => (rows.clone(), 0..k),
            Self::K(columns) => (0..n, columns.clone()),
        };
        let is_within = !rows.is_empty() && rows.end <= n && !columns.is_empty() && columns.end <= k;
        (is_within && cuts_at_multiples(&columns, k, k_unit)).then_some(Window { n, rows, columns })
    }
}

impl Weights {
    /// [`slice_n`](Self::slice_n) or [`slice_k`](Self::slice_k).
    pub fn sliced(&self, slice: &Slice) -> Result<Self> {
        match slice {
            Slice::N(rows) => self.slice_n(rows.clone()),
            Slice::K(columns) => self.slice_k(columns.clone()),
        }
    }

    /// These output channels, for a column-parallel layer. The ranks' results join side by side.
    ///
    /// Any range works, for every format. To cut a fused layer, slice each part and then fuse.
    pub fn slice_n(&self, rows: Range<usize>) -> Result<Self> {
        check_range("N", &rows, self.n())?;
        self.slice(rows, 0..self.k())
    }

    /// These input channels, for a row-parallel layer. Each rank takes the same columns of x, in their usual
    /// order even with act-order, and the ranks' results add up. The slice that starts at 0 keeps the bias.
    ///
    /// Block FP8 cuts at multiples of 128, sparse weights at multiples of 4, MXFP4 of 32, NVFP4 of 16, and the rest
    /// anywhere.
    pub fn slice_k(&self, columns: Range<usize>) -> Result<Self> {
        check_range("K", &columns, self.k())?;
        let unit = self.inner().k_unit();
        if !cuts_at_multiples(&columns, self.k(), unit) {
            return Err(Error::Invalid(format!(
                "this {} layer cannot be cut at columns {columns:?}; cut K at multiples of {unit}",
                self.format_name()
            )));
        }
        self.slice(0..self.n(), columns)
    }

    /// As `clone`, but a lack of memory is [`Error::OutOfMemory`].
    pub fn try_clone(&self) -> Result<Self> {
        self.slice(0..self.n(), 0..self.k())
    }

    fn slice(&self, rows: Range<usize>, columns: Range<usize>) -> Result<Self> {
        let window = Window { n: self.n(), rows, columns };
        let slice = self.slice_inner(&window)?;
        match self.bias() {
            Some(bias) if window.columns.start == 0 => slice.with_bias(window.channels(bias)?),
            Some(_) | None => Ok(slice),
        }
    }
}

impl Experts {
    /// [`Weights::slice_n`] of every expert.
    pub fn slice_n(&self, rows: Range<usize>) -> Result<Self> {
        Self::new(self.as_slice().iter().map(|expert| expert.slice_n(rows.clone())).collect::<Result<_>>()?)
    }

    /// [`Weights::slice_k`] of every expert.
    pub fn slice_k(&self, columns: Range<usize>) -> Result<Self> {
        Self::new(
            self.as_slice().iter().map(|expert| expert.slice_k(columns.clone())).collect::<Result<_>>()?,
        )
    }
}

fn cuts_at_multiples(columns: &Range<usize>, k: usize, unit: usize) -> bool {
    [columns.start, columns.end].iter().all(|&cut| cut.is_multiple_of(unit) || cut == k)
}

fn check_range(axis: &str, range: &Range<usize>, size: usize) -> Result<()> {
    if range.start < range.end && range.end <= size {
        return Ok(());
    }
    Err(Error::Invalid(format!(
        "{range:?} is no slice of {axis} = {size}; give a non-empty range within 0..{size}"
    )))
}
