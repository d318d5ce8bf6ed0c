//! A tensor in a mapped file, and the checks that every reader makes of one.

use std::fmt::{self, Display};
use std::path::Path;

use half::{bf16, f16};
use rayon::prelude::*;
use safetensors::Dtype;

use super::error::{CheckpointError, CheckpointErrorKind, Result};
use crate::buffer::{self, SHARE};
use crate::number::e8m0_to_f32;

/// A tensor as its file stores it. It borrows the mapping, so it costs no memory.
#[derive(Clone, Copy)]
pub struct StoredTensor<'a> {
    pub(super) file: &'a Path,
    pub(super) name: &'a str,
    pub(super) dtype: Dtype,
    pub(super) shape: &'a [usize],
    pub(super) bytes: &'a [u8],
}

impl<'a> StoredTensor<'a> {
    /// The type of its elements.
    #[doc(hidden)]
    pub fn dtype(&self) -> Dtype {
        self.dtype
    }

    /// Its dimensions, outermost first.
    pub fn shape(&self) -> &'a [usize] {
        self.shape
    }

    /// Its elements, row-major and little-endian. They need not be aligned.
    pub fn bytes(&self) -> &'a [u8] {
        self.bytes
    }

    /// Its elements as f32.
    ///
    /// # Errors
    /// If it is not f16, bf16 or f32, or there is no memory for the result.
    pub fn to_f32(&self) -> Result<Vec<f32>> {
        match self.dtype {
            Dtype::F16 => self.decode(|bytes| f16::from_le_bytes(bytes).to_f32()),
            Dtype::BF16 => self.decode(|bytes| bf16::from_le_bytes(bytes).to_f32()),
            Dtype::F32 => self.decode(f32::from_le_bytes),
            other => Err(self.malformed(format_args!("its type is {other}, but must be F16, BF16 or F32"))),
        }
    }

    pub(super) fn decode<const BYTES: usize, T: Send>(
        &self,
        read: impl Fn([u8; BYTES]) -> T + Sync,
    ) -> Result<Vec<T>> {
        let values = self.bytes.as_chunks().0.par_iter().with_min_len(SHARE).map(|&bytes| read(bytes));
        buffer::try_collect_parallel(values).map_err(|error| self.refused(error))
    }

    pub(super) fn is_float(&self) -> bool {
        matches!(self.dtype, Dtype::F16 | Dtype::BF16 | Dtype::F32)
    }

    pub(super) fn is_scalar(&self) -> bool {
        self.shape.iter().all(|&size| size == 1)
    }

    pub(super) fn malformed(&self, cause: impl Display) -> CheckpointError {
        CheckpointError::malformed(self.file, cause).in_tensor(self.name)
    }

    pub(super) fn unsupported(&self, cause: impl Display) -> CheckpointError {
        CheckpointError::unsupported(self.file, cause).in_tensor(self.name)
    }

    /// Blames it for what the logical weights refuse, unless memory ran out.
    pub(super) fn refused(&self, error: crate::Error) -> CheckpointError {
        CheckpointError::from_weights(CheckpointErrorKind::Malformed, self.file, "", error)
            .in_tensor(self.name)
    }

    pub(super) fn of_type(self, dtype: Dtype) -> Result<Self> {
        if self.dtype == dtype {
            return Ok(self);
        }
        Err(self.malformed(format_args!("its type is {}, but this format stores it as {dtype}", self.dtype)))
    }

    /// The rows and columns of a matrix that has some of each.
    pub(super) fn matrix(&self) -> Result<[usize; 2]> {
        match *self.shape {
            [rows, columns] if rows > 0 && columns > 0 => Ok([rows, columns]),
            _ => {
                Err(self
                    .malformed(format_args!("its shape is {:?}, but must be a non-empty matrix", self.shape)))
            }
        }
    }

    /// Checks the shape. Writers differ over dimensions of 1 (`[]`, `[1]`, `[N, 1]`), so those are ignored.
    pub(super) fn shaped(self, expected: &[usize], because: impl Display) -> Result<Self> {
        if self.shape.iter().filter(|&&size| size != 1).eq(expected.iter().filter(|&&size| size != 1)) {
            return Ok(self);
        }
        Err(self
            .malformed(format_args!("its shape is {:?}, but must be {expected:?} for {because}", self.shape)))
    }

    /// The values of a scale or bias, all of which must be finite.
    pub(super) fn finite(&self) -> Result<Vec<f32>> {
        let values = if self.dtype == Dtype::F8_E8M0 {
            self.decode(|[byte]| e8m0_to_f32(byte))?
        } else {
            self.to_f32()?
        };
        match values.iter().position(|value| !value.is_finite()) {
            None => Ok(values),
            Some(at) => {
                Err(self.malformed(format_args!("element {at} is {}, which is not finite", values[at])))
            }
        }
    }

    /// The reciprocals of a scale that its format divides by.
    pub(super) fn reciprocals(&self) -> Result<Vec<f32>> {
        let mut values = self.finite()?;
        for (at, value) in values.iter_mut().enumerate() {
            if !value.recip().is_finite() {
                return Err(
                    self.malformed(format_args!("element {at} is {value:e}, which cannot be divided by"))
                );
            }
            *value = value.recip();
        }
        Ok(values)
    }

    pub(super) fn integers(&self) -> Result<Vec<i64>> {
        match self.dtype {
            Dtype::I8 => self.decode(|bytes| i8::from_le_bytes(bytes).into()),
            Dtype::I32 => self.decode(|bytes| i32::from_le_bytes(bytes).into()),
            Dtype::I64 => self.decode(i64::from_le_bytes),
            other => Err(self.malformed(format_args!("its type is {other}, but must be I8, I32 or I64"))),
        }
    }

    /// The N and K that a tensor such as `weight_shape` holds.
    pub(super) fn dimensions(self) -> Result<[usize; 2]> {
        let sizes = self.shaped(&[2], "a matrix's N and K")?.integers()?;
        match [sizes[0], sizes[1]].map(u32::try_from) {
            [Ok(n @ 1..), Ok(k @ 1..)] => Ok([n as usize, k as usize]),
            _ => Err(self.malformed(format_args!("it holds {sizes:?}, which is not a matrix's N and K"))),
        }
    }
}

impl fmt::Debug for StoredTensor<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {} {:?}", self.name, self.dtype, self.shape)
    }
}
