//! A format's rules for cutting and joining matrices, and the copies that they are made of.

use std::ops::Range;

use super::Codes;
use crate::{Result, buffer};

/// Cuts and joins without changing a value. Results have no bias: the caller moves that.
pub(crate) trait Reshape {
    /// K can be cut only at multiples of this.
    fn k_unit(&self) -> usize;

    fn slice(&self, window: &Window) -> Result<Self>
    where
        Self: Sized;

    /// What keeps two matrices apart, besides their names, shapes and scaling of x, which the caller compares.
    fn difference(&self, other: &Self, joining: Joining) -> Option<String>
    where
        Self: Sized;

    /// The parts, which have no difference, one below another in a matrix of `shape`.
    fn fuse(shape: [usize; 2], parts: &[&Self]) -> Result<Self>
    where
        Self: Sized;
}

/// What two matrices are to become.
#[derive(Clone, Copy)]
pub(crate) enum Joining {
    /// One matrix.
    Fused,
    /// Up and gate, or experts, which share one prepared x and one kernel.
    OneLaunch,
}

/// A part of a matrix that has `n` rows.
#[derive(Clone)]
pub(crate) struct Window {
    pub n: usize,
    pub rows: Range<usize>,
    pub columns: Range<usize>,
}

impl Window {
    pub fn whole([n, k]: [usize; 2]) -> Self {
        Self { n, rows: 0..n, columns: 0..k }
    }

    pub fn shape(&self) -> [usize; 2] {
        [self.rows.len(), self.columns.len()]
    }

    fn rows_of<'a, T>(&self, table: &'a [T]) -> impl Iterator<Item = &'a [T]> + Clone {
        table.chunks(table.len() / self.n).skip(self.rows.start).take(self.rows.len())
    }

    /// The window's part of a table with one entry for each row.
    pub fn channels(&self, table: &[f32]) -> Result<Vec<f32>> {
        buffer::try_copied(&table[self.rows.clone()])
    }

    /// These columns of the window's rows, from a table of any width.
    pub fn table<T: Copy + Send + Sync>(&self, table: &[T], columns: &Range<usize>) -> Result<Vec<T>> {
        let width = table.len() / self.n;
        if columns.len() == width {
            return buffer::try_copied(&table[self.rows.start * width..self.rows.end * width]);
        }
        buffer::try_concat(self.rows_of(table).map(|row| &row[columns.clone()]))
    }

    /// As `table`, for columns that need not be neighbours.
    pub fn pick<T: Copy>(&self, table: &[T], columns: &[usize]) -> Result<Vec<T>> {
        let picked = self.rows_of(table).flat_map(|row| columns.iter().map(|&column| row[column]));
        buffer::try_collect(self.rows.len() * columns.len(), picked)
    }

    /// As `table`, for codes.
    pub fn codes(&self, codes: &Codes, columns: &Range<usize>) -> Result<Codes> {
        let shape = [self.rows.len(), columns.len()];
        let per_byte = 8 / codes.bits() as usize;
        if columns.start.is_multiple_of(per_byte) {
            let bytes = self.table(codes.as_bytes(), &covering(columns, per_byte))?;
            return Codes::from_bytes(codes.bits(), shape, bytes);
        }
        Codes::from_rows(codes.bits(), shape, |row, out| {
            for (code, column) in out.iter_mut().zip(columns.clone()) {
                *code = codes.get(self.rows.start + row, column);
            }
        })
    }
}

/// The runs of `unit` columns that `columns` touches.
pub(crate) fn covering(columns: &Range<usize>, unit: usize) -> Range<usize> {
    columns.start / unit..columns.end.div_ceil(unit)
}

/// One table of each part, end to end.
pub(crate) fn join<P, T: Copy>(parts: &[&P], table: impl Fn(&P) -> &[T]) -> Result<Vec<T>> {
    buffer::try_concat(parts.iter().map(|part| table(part)))
}

pub(crate) fn join_codes<P>(parts: &[&P], codes: impl Fn(&P) -> &Codes) -> Result<Codes> {
    let first = codes(parts[0]);
    let rows = parts.iter().map(|part| codes(part).shape()[0]).sum();
    Codes::from_bytes(first.bits(), [rows, first.shape()[1]], join(parts, |part| codes(part).as_bytes())?)
}

/// Joins tables that only some parts have, given each with its length. The others get `absent`.
pub(crate) fn join_optional<'a, T: Copy + 'a>(
    tables: impl Iterator<Item = (Option<&'a [T]>, usize)> + Clone,
    absent: T,
) -> Result<Option<Vec<T>>> {
    if tables.clone().all(|(table, _)| table.is_none()) {
        return Ok(None);
    }
    let mut joined = buffer::try_with_capacity(tables.clone().map(|(_, length)| length).sum())?;
    for (table, length) in tables {
        match table {
            Some(table) => joined.extend_from_slice(table),
            None => joined.resize(joined.len() + length, absent),
        }
    }
    Ok(Some(joined))
}
