//! Plants chosen values in a generated case.

use anyhow::{Result, bail};
use lowbit_formats::cases::{Case, Tensor};
use lowbit_formats::op::Matrix;
use lowbit_formats::{Codes, IntWeights, Weights};

/// Replaces x with `value(token, column)`.
pub fn set_x(case: &mut Case, value: impl Fn(usize, usize) -> f32) -> Result<()> {
    edit_x(case, |token, row| row.iter_mut().enumerate().for_each(|(column, x)| *x = value(token, column)))
}

/// Calls `edit` with each token's number and values.
pub fn edit_x(case: &mut Case, edit: impl Fn(usize, &mut [f32])) -> Result<()> {
    edit_rows(&mut case.x, edit)
}

/// The same for any matrix.
pub fn edit_rows(tensor: &mut Tensor, edit: impl Fn(usize, &mut [f32])) -> Result<()> {
    let matrix = tensor.as_matrix();
    let (shape, mut values) = (matrix.shape(), values_of(matrix));
    values.chunks_mut(shape[1]).enumerate().for_each(|(token, row)| edit(token, row));
    *tensor = Tensor::new(matrix.dtype(), shape, &values)?;
    Ok(())
}

pub fn values_of(matrix: Matrix) -> Vec<f32> {
    let [m, columns] = matrix.shape();
    let mut values = vec![0.0; m * columns];
    values.chunks_mut(columns).enumerate().for_each(|(token, row)| matrix.read_row(token, row));
    values
}

/// One row of weight-only weights: a code for each column, and a scale and a zero point for each group.
pub struct IntParts<'a> {
    pub codes: &'a mut [u8],
    pub scales: &'a mut [f32],
    pub zero_points: &'a mut [u8],
    /// The largest code.
    pub top: u8,
}

/// Calls `edit` with each row's number and parts. Weights with no zero points keep none unless `edit` moves one.
pub fn edit_ints(case: &mut Case, edit: impl Fn(usize, IntParts)) -> Result<()> {
    let Weights::Int(old) = &case.weights[0] else { bail!("these weights are not weight-only") };
    let ([n, k], groups, top) = (old.shape(), old.group_count(), u8::MAX >> (8 - old.bits()));
    let (mut codes, mut scales) = (vec![0; n * k], old.scales().to_vec());
    let middles = vec![top / 2 + 1; n * groups];
    let mut zero_points = old.zero_points().unwrap_or(&middles).to_vec();
    let tables = scales.chunks_mut(groups).zip(zero_points.chunks_mut(groups));
    for (row, (codes, (scales, zero_points))) in codes.chunks_mut(k).zip(tables).enumerate() {
        old.codes().unpack_row(row, codes);
        edit(row, IntParts { codes, scales, zero_points, top });
    }

    let mut new =
        IntWeights::new(Codes::from_unsigned(old.bits(), [n, k], &codes)?, old.groups().clone(), scales)?;
    if zero_points != middles {
        new = new.with_zero_points(zero_points)?;
    }
    if let Some(zeros) = old.zeros() {
        new = new.with_zeros(zeros.to_vec())?;
    }
    if let Some(factors) = old.act_scale() {
        new = new.with_act_scale(factors.to_vec())?;
    }
    if let Some(bias) = old.bias() {
        new = new.with_bias(bias.to_vec())?;
    }
    case.weights[0] = new.into();
    Ok(())
}
