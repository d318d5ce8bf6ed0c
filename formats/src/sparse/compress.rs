//! Makes sparse weights from rows that are 2:4 already.

use rayon::prelude::*;

use super::{SparseWeights, no_blocks};
use crate::error::check_length;
use crate::format::{ActivationScaling, Codes};
use crate::fp8::{Fp8Scales, Fp8Weights, check_no_nan};
use crate::limits::check_shape;
use crate::{E4m3, Error, Result, buffer, threads};

/// The two positions to store, for each mask of at most two non-zeros.
const POSITIONS: [u8; 16] = {
    let mut table = [0; 16];
    let mut mask = 0;
    while mask < 16 {
        let mut kept = mask as u8;
        while kept.count_ones() < 2 {
            kept |= kept + 1; // sets the lowest clear bit
        }
        table[mask] = (kept.trailing_zeros() | kept.ilog2() << 2) as u8;
        mask += 1;
    }
    table
};

impl SparseWeights {
    /// Compresses weights that are 2:4 already, with their scales, bias and activation scaling. -0.0 counts
    /// as zero. A group with three non-zeros is an error that names its row and column.
    pub fn from_dense(dense: &Fp8Weights) -> Result<Self> {
        let sparse = Self::compress(dense.shape, dense.scales.try_clone()?, |row, out| {
            out.copy_from_slice(dense.row(row));
            Ok(())
        })?;
        let bias = dense.bias.as_deref().map(buffer::try_copied).transpose()?;
        Self { bias, ..sparse }.with_activations(dense.activations)
    }

    /// From compressed-tensors' `sparse-24-bitmask`. `kept` is `[N, 2 * ceil(K / 4)]`, each row's kept values
    /// in order, and `bitmask` is `[N, ceil(K / 8)]`, with bit `k % 8` set for a kept column.
    pub fn from_bitmask(
        [n, k]: [usize; 2],
        kept: &[E4m3],
        bitmask: &[u8],
        scales: Fp8Scales,
    ) -> Result<Self> {
        check_shape(n, k)?;
        let (width, mask_width) = (2 * k.div_ceil(4), k.div_ceil(8));
        check_length("the tensor of kept values", kept.len(), n * width)?;
        check_length("the bitmask", bitmask.len(), n * mask_width)?;
        check_no_nan(kept, width)?;
        Self::compress([n, k], scales, |row, out| {
            let (kept, masks) = (&kept[row * width..][..width], &bitmask[row * mask_width..]);
            for (group, (out, pair)) in out.chunks_mut(4).zip(kept.as_chunks::<2>().0).enumerate() {
                let mask = masks[group / 2] >> (group % 2 * 4) & ((1 << out.len()) - 1);
                let (column, count) = (group * 4, mask.count_ones() as usize);
                if count > 2 {
                    return Err(Error::NotSparse { row, column, kept: count });
                }
                if count < out.len().min(2) {
                    return Err(Error::Invalid(format!(
                        "the bitmask marks {count} of the four columns from column {column} in row {row}, but \
                         two values are stored for them; mark two, even where a kept value is zero"
                    )));
                }
                out.fill(E4m3::ZERO);
                out[mask.ilog2() as usize] = pair[1];
                out[mask.trailing_zeros() as usize] = pair[0];
            }
            Ok(())
        })
    }

    /// Compresses the dense rows that `read_row` writes, without ever holding the dense matrix.
    pub(crate) fn compress(
        [n, k]: [usize; 2],
        scales: Fp8Scales,
        read_row: impl Fn(usize, &mut [E4m3]) -> Result<()> + Sync,
    ) -> Result<Self> {
        let scales = match scales.validated([n, k])? {
            Fp8Scales::Tensor(scale) => buffer::try_filled(scale, n)?,
            Fp8Scales::Channel(scales) => scales,
            Fp8Scales::Block(_) => return Err(no_blocks()),
        };
        let groups = k.div_ceil(4);
        let mut values = buffer::try_zeroed(n * groups * 2)?;
        let mut positions = buffer::try_zeroed(n * groups.div_ceil(2))?;
        let rows = values.par_chunks_mut(groups * 2).zip(positions.par_chunks_mut(groups.div_ceil(2)));
        let outcomes = rows.enumerate().map_init(
            || vec![E4m3::ZERO; groups * 4],
            |dense, (row, (values, positions))| {
                read_row(row, &mut dense[..k])?;
                compress_row(row, dense, values, positions)
            },
        );
        threads::run(|| outcomes.find_first(Result::is_err)).transpose()?;
        let positions = Codes::from_bytes(4, [n, groups], positions)?;
        Ok(Self {
            shape: [n, k],
            values,
            positions,
            scales,
            activations: ActivationScaling::Token,
            bias: None,
        })
    }
}

fn compress_row(row: usize, dense: &[E4m3], values: &mut [E4m3], positions: &mut [u8]) -> Result<()> {
    for (group, (four, pair)) in dense.as_chunks::<4>().0.iter().zip(values.as_chunks_mut().0).enumerate() {
        let mask = four.iter().rev().fold(0, |mask, value| mask << 1 | usize::from(!value.is_zero()));
        if mask.count_ones() > 2 {
            return Err(Error::NotSparse { row, column: group * 4, kept: mask.count_ones() as usize });
        }
        let nibble = POSITIONS[mask];
        *pair = [four[usize::from(nibble & 3)], four[usize::from(nibble >> 2 & 3)]];
        positions[group / 2] |= nibble << (group % 2 * 4);
    }
    Ok(())
}
