//! A tensor of any rank as the matrix that a launch takes.

use candle_core::{DType, Layout, Result, Tensor, bail};
use lowbit::launch::Operand;

/// A tensor whose rows are dense and evenly spaced.
pub struct Rows {
    pub tensor: Tensor,
    dtype: lowbit::DType,
    stride: usize,
}

impl Rows {
    /// Copies the tensor only if no row stride describes it.
    pub fn strided(tensor: &Tensor) -> Result<Self> {
        match row_stride(tensor.layout()) {
            Some(stride) => Ok(Self { tensor: tensor.clone(), dtype: element_type(tensor.dtype())?, stride }),
            None => Self::dense(tensor),
        }
    }

    /// For an operand that has no stride.
    pub fn dense(tensor: &Tensor) -> Result<Self> {
        let stride = tensor.dims().last().copied().unwrap_or(1);
        Ok(Self { tensor: tensor.contiguous()?, dtype: element_type(tensor.dtype())?, stride })
    }

    /// `storage` is the address of the whole allocation, of which the tensor may be any part.
    pub fn within(&self, storage: u64) -> Operand {
        let offset = self.tensor.layout().start_offset() * self.dtype.size();
        Operand { address: storage + offset as u64, dtype: self.dtype, stride: self.stride }
    }
}

/// The distance between rows, if the leading axes step through them evenly and no two overlap.
fn row_stride(layout: &Layout) -> Option<usize> {
    let mut axes = layout.dims().iter().copied().zip(layout.stride().iter().copied()).rev();
    let (columns, column_stride) = axes.next()?;
    if columns > 1 && column_stride != 1 {
        return None;
    }
    // An axis of one element may have any stride.
    let mut leading = axes.filter(|&(size, _)| size > 1);
    let Some((rows, stride)) = leading.next() else { return Some(columns) };
    leading.try_fold(rows * stride, |span, (size, step)| (step == span).then_some(span * size))?;
    (stride >= columns).then_some(stride)
}

pub fn element_type(dtype: DType) -> Result<lowbit::DType> {
    Ok(match dtype {
        DType::F16 => lowbit::DType::F16,
        DType::BF16 => lowbit::DType::Bf16,
        DType::F32 => lowbit::DType::F32,
        DType::I32 => lowbit::DType::I32,
        DType::U32 => lowbit::DType::U32,
        DType::I64 => lowbit::DType::I64,
        other => bail!("lowbit takes no tensors of {}", other.as_str()),
    })
}

pub fn check_real(name: &str, dtype: DType) -> Result<()> {
    if !matches!(dtype, DType::F16 | DType::BF16 | DType::F32) {
        bail!("{name} is {}, but must be f16, bf16 or f32", dtype.as_str())
    }
    Ok(())
}

/// Checks that x is `[..., columns]` of real numbers, and gives its number of rows.
pub fn count_tokens(x: &Tensor, columns: usize) -> Result<usize> {
    check_real("x", x.dtype())?;
    match x.dims().split_last() {
        Some((&last, leading)) if last == columns => Ok(leading.iter().product()),
        _ => bail!("x has the shape {:?}, but its last axis must be {columns}", x.dims()),
    }
}

/// x's shape with another last axis.
pub fn shape_with_columns(x: &Tensor, columns: usize) -> Vec<usize> {
    [&x.dims()[..x.rank() - 1], &[columns]].concat()
}

/// The kernels take 16-bit x. f32 becomes bf16, which has its range, as f16 does not.
pub fn in_16_bits(x: &Tensor) -> Result<Rows> {
    if x.dtype() == DType::F32 { Rows::dense(&x.to_dtype(DType::BF16)?) } else { Rows::strided(x) }
}

pub fn check_residual(residual: &Tensor, shape: &[usize], dtype: DType) -> Result<()> {
    if residual.dims() != shape || residual.dtype() != dtype {
        bail!(
            "the residual is {:?} of {}, but must be {shape:?} of {}, as the result is",
            residual.dims(),
            residual.dtype().as_str(),
            dtype.as_str()
        )
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use candle_core::Device;

    use super::*;

    #[test]
    fn only_what_no_stride_describes_is_copied() -> Result<()> {
        let whole = Tensor::zeros((2, 3, 8), DType::BF16, &Device::Cpu)?;
        // Each view, with its offset in bytes and its stride if it is used where it lies.
        let views = [
            (whole.clone(), Some((0, 8))),
            (whole.narrow(0, 1, 1)?, Some((48, 8))),
            (whole.narrow(2, 3, 4)?, Some((6, 8))),
            (whole.narrow(1, 2, 1)?, Some((32, 24))),
            (whole.get(1)?.get(2)?, Some((80, 8))),
            (whole.narrow(1, 0, 2)?, None),
            (whole.transpose(0, 1)?, None),
            (whole.transpose(1, 2)?, None),
            (whole.narrow(0, 0, 1)?.narrow(1, 0, 1)?.broadcast_as((1, 3, 8))?, None),
        ];
        for (view, expected) in views {
            let rows = Rows::strided(&view)?;
            let Operand { address, stride, .. } = rows.within(0);
            let in_place = (rows.tensor.id() == view.id()).then_some((address, stride));
            assert_eq!(in_place, expected, "{:?}", view.layout());
        }
        Ok(())
    }
}
