//! Holds an output against a reference.

use std::fmt;

use super::estimate::Estimate;
use super::numbers::{elements_of, half_step, stored_as};
use crate::op::{Matrix, check_matrix};
use crate::{DType, Element};

/// What a reference computed: each element's value, and how far from it a correct result can be.
///
/// Rows that belong to no expert are not checked. A token that holds NaN or infinity must give NaN in a ternary
/// layer, and is not checked in any other.
#[derive(Debug, Clone)]
pub struct Expected {
    shape: [usize; 2],
    dtype: DType,
    rows: Vec<usize>,
    columns: Vec<usize>,
    /// `[rows, columns]`.
    elements: Vec<Estimate>,
    input_norms: [f64; 2],
    zeros_allowed: bool,
}

/// The figures of a comparison. Its norms are infinity norms: the largest magnitude of any checked element.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
#[non_exhaustive]
pub struct Comparison {
    /// How many elements were checked.
    pub elements: usize,
    /// The norm of x, or A, with its scales.
    pub x_norm: f64,
    /// The norm of the weights, or B, with their scales.
    pub weight_norm: f64,
    /// The norm of the reference, rounded to the output's type.
    pub expected_norm: f64,
    /// The norm of the output.
    pub actual_norm: f64,
    /// The norm of their difference.
    pub difference_norm: f64,
    /// The row and column of the largest difference.
    pub worst: [usize; 2],
    /// The Frobenius norm of the error from the unrounded reference, over that of the reference.
    pub relative_error: f64,
    /// The most that `relative_error` may be.
    pub relative_limit: f64,
}

/// A failed comparison.
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
#[error("{reason} ({comparison})")]
#[non_exhaustive]
pub struct Mismatch {
    /// What failed, and where.
    pub reason: String,
    /// The figures.
    pub comparison: Comparison,
}

impl Expected {
    pub(super) fn new(shape: [usize; 2], dtype: DType, columns: Vec<usize>) -> Self {
        let (rows, elements) = (Vec::new(), Vec::new());
        Self { shape, dtype, rows, columns, elements, input_norms: [0.0; 2], zeros_allowed: false }
    }

    pub(super) fn push_row(&mut self, row: usize, elements: impl Iterator<Item = Estimate>) {
        self.rows.push(row);
        self.elements.extend(elements);
    }

    pub(super) fn note_inputs(&mut self, x: f64, weight: f64) {
        self.input_norms = [self.input_norms[0].max(x), self.input_norms[1].max(weight)];
    }

    /// Says that the reference may be all zero. Otherwise that fails, because it proves nothing.
    pub fn allow_all_zero(self) -> Self {
        Self { zeros_allowed: true, ..self }
    }

    /// Whether there are numbers to check, and all of them round to zero.
    pub fn is_all_zero(&self) -> bool {
        let mut numbers = self.elements.iter().filter(|element| !element.value.is_nan()).peekable();
        numbers.peek().is_some() && numbers.all(|element| self.as_output(element.value) == 0.0)
    }

    /// An element before rounding, or `None` if it is not checked.
    pub fn value(&self, row: usize, column: usize) -> Option<f64> {
        let (row, column) = (self.rows.binary_search(&row).ok()?, self.columns.binary_search(&column).ok()?);
        Some(self.elements[row * self.columns.len() + column].value)
    }

    /// Checks a contiguous `[M, N]` output.
    pub fn check<T: Element>(&self, actual: &[T]) -> Result<Comparison, Mismatch> {
        crate::error::check_length("the output", actual.len(), self.shape[0] * self.shape[1])
            .map_err(unusable)?;
        self.check_matrix(Matrix::new(actual, self.shape).map_err(unusable)?)
    }

    /// Checks an output: each element against its own bound, and the whole matrix's norm against a tighter one.
    pub fn check_matrix(&self, actual: Matrix) -> Result<Comparison, Mismatch> {
        check_matrix("the output", actual, self.shape).map_err(unusable)?;
        if actual.dtype() != self.dtype {
            return Err(unusable(format!(
                "the output is {}, but the reference is for {}",
                actual.dtype(),
                self.dtype
            )));
        }
        let [x_norm, weight_norm] = self.input_norms;
        let comparison =
            Comparison { elements: self.elements.len(), x_norm, weight_norm, ..Comparison::default() };
        let mut tally = Tally { comparison, ..Tally::default() };
        for (&row, elements) in self.rows.iter().zip(self.elements.chunks(self.columns.len())) {
            let values = elements_of(actual, row);
            for (&column, element) in self.columns.iter().zip(elements) {
                tally.add(self, [row, column], element, values[column].into());
            }
        }
        tally.verdict(self)
    }

    fn as_output(&self, value: f64) -> f64 {
        stored_as(self.dtype, value as f32)
    }
}

pub(super) fn unusable(reason: impl ToString) -> Mismatch {
    Mismatch { reason: reason.to_string(), comparison: Comparison::default() }
}

#[derive(Default)]
struct Tally {
    comparison: Comparison,
    wrong: usize,
    first_wrong: String,
    squared_error: f64,
    squared_limit: f64,
    squared_values: f64,
}

impl Tally {
    fn add(&mut self, expected: &Expected, place: [usize; 2], element: &Estimate, actual: f64) {
        let Estimate { value, bound, .. } = *element;
        let rounded = expected.as_output(value);
        // Rounding keeps order, so a result within the bound rounds to between these.
        let (low, high) = (expected.as_output(value - bound), expected.as_output(value + bound));
        let same = actual == rounded || (actual.is_nan() && rounded.is_nan());
        if !(same || (low..=high).contains(&actual)) {
            if self.wrong == 0 {
                let range = if low == high { String::new() } else { format!(" (from {low:e} to {high:e})") };
                self.first_wrong = format!("{place:?} is {actual:e}, but should be {rounded:e}{range}");
            }
            self.wrong += 1;
        }

        let figures = &mut self.comparison;
        let difference = if same { 0.0 } else { (actual - rounded).abs() };
        if difference.total_cmp(&figures.difference_norm).is_gt() {
            (figures.difference_norm, figures.worst) = (difference, place);
        }
        figures.expected_norm = figures.expected_norm.max(rounded.abs());
        figures.actual_norm = figures.actual_norm.max(actual.abs());
        if rounded.is_finite() && actual.is_finite() {
            let typical = element.one_of(figures.elements).typical;
            let rounding = half_step(value.abs() + bound, expected.dtype).max((rounded - value).abs());
            self.squared_error += (actual - value).powi(2);
            self.squared_limit += (typical + rounding).powi(2);
            self.squared_values += value * value;
        }
    }

    fn verdict(mut self, expected: &Expected) -> Result<Comparison, Mismatch> {
        let relative =
            |squares: f64| if squares == 0.0 { 0.0 } else { (squares / self.squared_values).sqrt() };
        self.comparison.relative_error = relative(self.squared_error);
        self.comparison.relative_limit = relative(self.squared_limit);
        let reason = if self.wrong > 0 {
            format!(
                "{} of {} elements are wrong; the first at {}",
                self.wrong, self.comparison.elements, self.first_wrong
            )
        } else if self.squared_error > self.squared_limit {
            "each element is within its bound, but the error of the whole matrix is too large".into()
        } else if expected.is_all_zero() && !expected.zeros_allowed {
            "the reference is all zero, which proves nothing; use other data".into()
        } else {
            return Ok(self.comparison);
        };
        Err(Mismatch { reason, comparison: self.comparison })
    }
}

impl fmt::Display for Comparison {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "|x| {:.3e}, |w| {:.3e}, |expected| {:.3e}, |actual| {:.3e}, |difference| {:.3e} at {:?}, relative \
             error {:.2e} of {:.2e} allowed",
            self.x_norm,
            self.weight_norm,
            self.expected_norm,
            self.actual_norm,
            self.difference_norm,
            self.worst,
            self.relative_error,
            self.relative_limit
        )
    }
}
