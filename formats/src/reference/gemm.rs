//! `D = alpha * A · BT + beta * C` as a plain triple loop.

use std::marker::PhantomData;
use std::ops::{Add, Mul};

use super::Expected;
use super::estimate::Estimate;
use super::numbers::elements_of;
use crate::limits::{check_shape, check_tokens};
use crate::op::{Matrix, check_matrix};
use crate::{DType, Result};

/// The type in which a [`Gemm`] multiplies and adds.
pub trait Accumulator: Copy + Default + Add<Output = Self> + Mul<Output = Self> {
    /// Converts an element of A or B.
    fn from_element(value: f32) -> Self;
    /// Converts a finished sum.
    fn to_f64(self) -> f64;
}

macro_rules! accumulators {
    ($($type:ty => $from:expr, $to:expr;)*) => {$(
        impl Accumulator for $type {
            fn from_element(value: f32) -> Self {
                $from(value)
            }
            fn to_f64(self) -> f64 {
                $to(self)
            }
        }
    )*};
}
accumulators! {
    f64 => f64::from, f64::from;
    f32 => f32::from, f64::from;
    std::num::Wrapping<i32> => |value| Self(value as i32), |sum: Self| f64::from(sum.0);
}

/// The reference GEMM, for checking any kernel that accumulates in f32 or better.
///
/// ```
/// use lowbit_formats::op::Matrix;
/// use lowbit_formats::{DType, reference::Gemm};
/// let (a, b) = ([1f32, 2.0], [3f32, 4.0, 5.0, 6.0]);
/// let gemm = Gemm::new(Matrix::new(&a, [1, 2])?, Matrix::new(&b, [2, 2])?).alpha(2.0);
/// let expected = gemm.exact(true).run(DType::F32)?;
/// println!("{}", expected.check(&[22f32, 34.0])?);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug, Clone, Copy)]
pub struct Gemm<'a, A = f64> {
    a: Matrix<'a>,
    b: Matrix<'a>,
    alpha: f64,
    addend: Option<(f64, Matrix<'a>)>,
    exact: bool,
    accumulator: PhantomData<A>,
}

impl<'a> Gemm<'a> {
    /// `a` is `[M, K]` and `b` is `[N, K]`. Sums are f64.
    pub fn new(a: Matrix<'a>, b: Matrix<'a>) -> Self {
        Self { a, b, alpha: 1.0, addend: None, exact: false, accumulator: PhantomData }
    }
}

impl<'a, A: Accumulator> Gemm<'a, A> {
    /// Sums in another type: `f32` or `Wrapping<i32>`.
    pub fn accumulator<B: Accumulator>(self) -> Gemm<'a, B> {
        let Self { a, b, alpha, addend, exact, .. } = self;
        Gemm { a, b, alpha, addend, exact, accumulator: PhantomData }
    }

    /// Multiplies the product.
    pub fn alpha(self, alpha: f64) -> Self {
        Self { alpha, ..self }
    }

    /// Adds `beta * c`, where `c` is `[M, N]`. With a beta of zero, `c` is not read.
    pub fn plus(self, beta: f64, c: Matrix<'a>) -> Self {
        Self { addend: (beta != 0.0).then_some((beta, c)), ..self }
    }

    /// States that every sum is exact, so that no error is allowed.
    pub fn exact(self, exact: bool) -> Self {
        Self { exact, ..self }
    }

    /// Computes D, to be compared in the type `output`.
    pub fn run(self, output: DType) -> Result<Expected> {
        let (m, [n, k]) = (self.a.shape()[0], self.b.shape());
        check_tokens(m)?;
        check_shape(n, k)?;
        check_matrix("A", self.a, [m, k])?;
        self.addend.map_or(Ok(()), |(_, c)| check_matrix("C", c, [m, n]))?;
        let largest =
            |row: &[f32]| row.iter().fold(0.0, |largest, &value| f64::from(value.abs()).max(largest));

        let mut expected = Expected::new([m, n], output, (0..n).collect());
        let b: Vec<Vec<f32>> = (0..n).map(|row| elements_of(self.b, row)).collect();
        b.iter().for_each(|b| expected.note_inputs(0.0, largest(b)));
        for row in 0..m {
            let (a, c) = (elements_of(self.a, row), self.addend.map(|(beta, c)| (beta, elements_of(c, row))));
            let element = |column: usize| {
                let addend = c.as_ref().map_or(0.0, |(beta, c)| beta * f64::from(c[column]));
                self.inner_product(&a, &b[column]).scaled(self.alpha).plus([addend, 0.0], self.exact)
            };
            expected.push_row(row, (0..n).map(element));
            expected.note_inputs(largest(&a), 0.0);
        }
        Ok(expected)
    }

    fn inner_product(&self, a: &[f32], b: &[f32]) -> Estimate {
        let (mut sum, mut sizes, mut squares) = (A::default(), 0.0, 0.0);
        for (&a, &b) in a.iter().zip(b) {
            let product = A::from_element(a) * A::from_element(b);
            sum = sum + product;
            sizes += product.to_f64().abs();
            squares += product.to_f64().powi(2);
        }
        let sum = Estimate::exactly(sum.to_f64());
        if self.exact { sum } else { sum.summed_in_f32(a.len(), sizes, squares) }
    }
}
