//! Looks tokens up in a table of embeddings.

use rayon::prelude::*;

use super::dot::LANES;
use super::tokens::VALUES_PER_TASK;
use crate::op::{Ids, MatrixMut, check_matrix};
use crate::{DType, Error, Result, Weights, buffer, threads};

/// The values that are held in f32 at once, before they are rounded into y.
const VALUES_AT_ONCE: usize = 1 << 18;

/// Writes row `ids[m]` of `table`, in any format, to row m of `y`, which is `[M, K]` in f16, bf16 or f32.
///
/// Only those rows are decoded. A bias belongs to the table's use as a tied head, and is not added. Nothing is written
/// if an id is outside the table.
///
/// ```
/// use lowbit_formats::op::{Ids, MatrixMut};
/// use lowbit_formats::{Codes, Groups, IntWeights, cpu};
/// let codes = Codes::from_signed(4, [2, 2], &[1, 2, 3, -4])?;
/// let table = IntWeights::new(codes, Groups::PerChannel, vec![1.0, 0.5])?.into();
/// let mut y = [0f32; 4];
/// cpu::embed(&table, Ids::U32(&[1, 0]), MatrixMut::new(&mut y, [2, 2])?)?;
/// assert_eq!(y, [1.5, -2.0, 1.0, 2.0]);
/// # Ok::<(), lowbit_formats::Error>(())
/// ```
pub fn embed(table: &Weights, ids: Ids, mut y: MatrixMut) -> Result<()> {
    let ([n, k], dtype) = (table.shape(), y.as_matrix().dtype());
    let rows = ids.rows_among(n)?;
    check_matrix("y", y.as_matrix(), [rows.len(), k])?;
    if !matches!(dtype, DType::F16 | DType::Bf16 | DType::F32) {
        return Err(Error::Invalid(format!("y is {dtype}, but embeddings are f16, bf16 or f32")));
    }
    if table.describe().act_scale.is_some() {
        return Err(Error::Invalid(
            "these weights have an act_scale, so their rows are no embeddings".into(),
        ));
    }
    let block = VALUES_AT_ONCE.div_ceil(k);
    let mut values = buffer::try_zeroed::<f32>(block.min(rows.len()) * k)?;
    for (first, rows) in (0..).step_by(block).zip(rows.chunks(block)) {
        let tokens = values.par_chunks_mut(k).zip(rows).with_min_len(VALUES_PER_TASK.div_ceil(k));
        threads::run(|| {
            tokens.for_each_init(
                || (vec![0; k], vec![0.0; k.next_multiple_of(LANES)]),
                |(scratch, padded), (out, &row)| {
                    table.decode_row(row, scratch, padded);
                    let scale = table.inner().scale_after_sum(row);
                    out.iter_mut().zip(padded).for_each(|(out, value)| *out = *value * scale);
                },
            )
        });
        y.fill_rows(first..first + rows.len(), |token, column| values[token * k + column]);
    }
    Ok(())
}

impl Ids<'_> {
    /// The rows that they name in a table of `n`.
    #[doc(hidden)]
    pub fn rows_among(self, n: usize) -> Result<Vec<usize>> {
        match self {
            Ids::I32(ids) => rows_named(ids, n),
            Ids::U32(ids) => rows_named(ids, n),
            Ids::I64(ids) => rows_named(ids, n),
        }
    }
}

fn rows_named<T: Copy + Into<i64>>(ids: &[T], n: usize) -> Result<Vec<usize>> {
    let values = ids.iter().map(|&id| id.into());
    if let Some((token, id)) = values.clone().enumerate().find(|(_, id)| !(0..n as i64).contains(id)) {
        return Err(Error::Invalid(format!("token {token} has the id {id}, but the table has {n} rows")));
    }
    buffer::try_collect(ids.len(), values.map(|id| id as usize))
}
