//! RMSNorm.

use rayon::prelude::*;

use super::tokens::VALUES_PER_TASK;
use crate::op::{Matrix, RmsNorm};
use crate::{Result, buffer, threads};

/// `[M, K]` normalised values, which are not rounded to x's type.
pub fn normalize(x: Matrix, norm: &RmsNorm) -> Result<Vec<f32>> {
    norm.validate(x)?;
    let [m, k] = x.shape();
    let mut values = buffer::try_zeroed::<f32>(m * k)?;
    let width = k.max(1);
    let rows = values.par_chunks_mut(width).enumerate().with_min_len(VALUES_PER_TASK.div_ceil(width));
    threads::run(|| {
        rows.for_each(|(row, values)| {
            x.read_row(row, values);
            // One long sum in f32 would lose more than a GPU's tree of short ones.
            let squares: f64 = values.iter().map(|&value| f64::from(value).powi(2)).sum();
            let mean = squares as f32 / k as f32 + norm.epsilon;
            let inverse_rms = if mean < f32::MIN_POSITIVE { 0.0 } else { mean.sqrt().recip() };
            values.iter_mut().zip(&norm.gains).for_each(|(value, gain)| *value = *value * inverse_rms * gain);
        });
    });
    Ok(values)
}
