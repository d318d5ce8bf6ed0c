//! Magnitude pruning.

use super::SparseWeights;
use crate::fp8::Fp8Scales;
use crate::fp8::quantize::{channel_scales, encode};
use crate::plain::PlainWeights;
use crate::{Result, buffer};

/// Keeps the two largest magnitudes of each four columns, the earlier on a tie, as e4m3 with channel scales.
///
/// Pruning without retraining harms a model. For weights that are 2:4 already, nothing is pruned.
pub fn sparse_fp8(weights: &PlainWeights) -> Result<SparseWeights> {
    let scales = channel_scales(weights)?;
    let sparse = SparseWeights::compress(
        weights.shape(),
        Fp8Scales::Channel(buffer::try_copied(&scales)?),
        |row, out| {
            let mut values = weights.row_values(row);
            values.chunks_mut(4).for_each(prune);
            encode(&values, scales[row], out);
            Ok(())
        },
    )?;
    Ok(SparseWeights { bias: weights.copy_bias()?, ..sparse })
}

fn prune(group: &mut [f32]) {
    let sizes: [f32; 4] = std::array::from_fn(|at| group.get(at).map_or(0.0, |value| value.abs()));
    for (at, value) in group.iter_mut().enumerate() {
        let beats = |other: &usize| sizes[*other] > sizes[at] || (sizes[*other] == sizes[at] && *other < at);
        if (0..4).filter(beats).count() >= 2 {
            *value = 0.0;
        }
    }
}
