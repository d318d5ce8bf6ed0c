//! Reads weights back through a product, to show that a kernel gives each one exactly.

use anyhow::{Result, ensure};
use lowbit::{DType, Device, Weights};
use lowbit_formats::cases::{Case, Data, Op, Spec};
use lowbit_formats::op::Matrix;

use super::{ALIGNED, Trial, set_x, values_of};

/// Each of `m` tokens is 1 in one column, so y holds weights, rounded to x's type. K is no multiple of 19.
pub fn read_back(device: &Device, weights: impl Into<Weights>, (dtype, m): (DType, usize)) -> Result<()> {
    let weights = weights.into();
    let [n, k] = weights.shape();
    let mut spec = Spec::new(Op::Plain, [m, n, k], Data::Real, 1);
    (spec.x, spec.y) = (dtype, dtype);
    let mut case = Case::generate(&spec)?;
    let rows = Vec::from_iter((0..n).map(|row| weights.dequantize_row(row)));
    case.weights[0] = weights;
    let column_of = |token: usize| token * 19 % k;
    set_x(&mut case, |token, column| f32::from(column == column_of(token)))?;
    let trial = Trial::new(device, case)?;
    trial.ways(ALIGNED)?.into_iter().try_for_each(|way| {
        let y = trial.launch(ALIGNED, way)?.output()?;
        for (at, found) in values_of(Matrix::from_bytes(dtype, &y, [m, n], n)?).into_iter().enumerate() {
            let (row, column) = (at % n, column_of(at / n));
            let wanted = dtype.round(rows[row][column] as f32);
            ensure!(found == wanted, "row {row}, column {column} is {found:e}, not {wanted:e}, with {way:?}");
        }
        Ok(())
    })
}
