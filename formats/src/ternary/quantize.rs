//! The ternary quantiser.

use super::{TernaryWeights, ZERO_CODE};
use crate::Result;
use crate::format::Codes;
use crate::number::nearest;
use crate::plain::PlainWeights;

/// BitNet b1.58: `ws = max(mean |W|, 1e-5)` and `w = clamp(round(W / ws), -1, 1)`.
pub fn ternary(weights: &PlainWeights) -> Result<TernaryWeights> {
    let [n, k] = weights.shape();
    let sums = weights.map_rows(|row| row.iter().map(|value| f64::from(value.abs())).sum::<f64>())?;
    let scale = ((sums.iter().sum::<f64>() / (n * k) as f64) as f32).max(1e-5);
    let codes = Codes::from_rows(2, [n, k], |row, codes| {
        for (code, value) in codes.iter_mut().zip(weights.row_values(row)) {
            *code = (nearest((value / scale).clamp(-1.0, 1.0)) + f32::from(ZERO_CODE)) as u8;
        }
    })?;
    Ok(TernaryWeights { bias: weights.copy_bias()?, ..TernaryWeights::per_tensor(codes, scale)? })
}
