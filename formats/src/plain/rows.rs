//! How the quantisers read plain weights.

use rayon::prelude::*;

use super::PlainWeights;
use crate::{Error, Result, buffer, threads};

impl PlainWeights {
    /// A row as a new vector.
    pub(crate) fn row_values(&self, row: usize) -> Vec<f32> {
        let mut values = vec![0.0; self.shape[1]];
        self.read_row(row, &mut values);
        values
    }

    /// One figure from each row. Weights that are not finite are refused.
    pub(crate) fn map_rows<T>(&self, map: impl Fn(&[f32]) -> T + Sync) -> Result<Vec<T>>
    where
        T: Clone + Default + Send,
    {
        self.tabulate_rows(1, |values, out| out[0] = map(values))
    }

    /// `[N, width]` figures, which `fill` makes from each row. Weights that are not finite are refused.
    pub(crate) fn tabulate_rows<T>(
        &self,
        width: usize,
        fill: impl Fn(&[f32], &mut [T]) + Sync,
    ) -> Result<Vec<T>>
    where
        T: Clone + Default + Send,
    {
        let [n, k] = self.shape;
        let mut table = buffer::try_filled(T::default(), n * width)?;
        let outcomes = table.par_chunks_mut(width).enumerate().map_init(
            || vec![0.0; k],
            |values, (row, out)| {
                self.read_row(row, values);
                check_quantisable(row, values).map(|()| fill(values, out))
            },
        );
        threads::run(|| outcomes.find_first(Result::is_err)).transpose()?;
        Ok(table)
    }

    /// The bias, for the quantised layer to keep.
    pub(crate) fn copy_bias(&self) -> Result<Option<Vec<f32>>> {
        self.bias.as_deref().map(buffer::try_copied).transpose()
    }
}

fn check_quantisable(row: usize, values: &[f32]) -> Result<()> {
    match values.iter().position(|value| !value.is_finite()) {
        Some(column) => Err(Error::Invalid(format!(
            "the weight at row {row}, column {column} is {}; only finite weights can be quantised",
            values[column]
        ))),
        None => Ok(()),
    }
}
