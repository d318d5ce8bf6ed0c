//! Borrowed matrices in host memory, of any element type and row stride.

use half::{bf16, f16};
use rayon::prelude::*;

use crate::{DType, E4m3, Element, Error, Result, threads};

#[derive(Debug, Clone, Copy)]
pub(crate) struct Layout {
    pub dtype: DType,
    pub shape: [usize; 2],
    /// In elements.
    pub stride: usize,
}

impl Layout {
    fn new(dtype: DType, [rows, columns]: [usize; 2], stride: usize, bytes: usize) -> Result<Self> {
        if columns == 0 || stride < columns {
            return Err(Error::Invalid(format!(
                "a matrix of {columns} columns cannot have a row stride of {stride}; it needs at least one \
                 column, and a stride no less than that"
            )));
        }
        let needed =
            rows.checked_sub(1).map_or(0, |last| last.saturating_mul(stride).saturating_add(columns));
        let actual = bytes / dtype.size();
        if actual < needed {
            return Err(Error::Length { what: "the matrix", expected: needed, actual });
        }
        Ok(Self { dtype, shape: [rows, columns], stride: if rows > 1 { stride } else { columns } })
    }

    fn row_bytes(&self) -> usize {
        self.shape[1] * self.dtype.size()
    }

    fn stride_bytes(&self) -> usize {
        self.stride * self.dtype.size()
    }
}

/// A row-major matrix to read.
#[derive(Clone, Copy)]
pub struct Matrix<'a> {
    pub(crate) layout: Layout,
    pub(crate) bytes: &'a [u8],
}

impl<'a> Matrix<'a> {
    /// With no gap between rows.
    pub fn new<T: Element>(values: &'a [T], shape: [usize; 2]) -> Result<Self> {
        Self::strided(values, shape, shape[1])
    }

    /// With rows that start `stride` elements apart.
    pub fn strided<T: Element>(values: &'a [T], shape: [usize; 2], stride: usize) -> Result<Self> {
        Self::from_bytes(T::DTYPE, bytemuck::cast_slice(values), shape, stride)
    }

    /// From bytes of any alignment. `stride` is in elements.
    pub fn from_bytes(dtype: DType, bytes: &'a [u8], shape: [usize; 2], stride: usize) -> Result<Self> {
        Ok(Self { layout: Layout::new(dtype, shape, stride, bytes.len())?, bytes })
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.layout.dtype
    }

    /// Rows and columns.
    pub fn shape(&self) -> [usize; 2] {
        self.layout.shape
    }

    /// Copies a row as f32 over the start of `out`. Panics if there is no such row, or `out` is too short.
    pub fn read_row(&self, row: usize, out: &mut [f32]) {
        assert!(row < self.shape()[0], "row {row} is outside {} rows", self.shape()[0]);
        let bytes = self.bytes_of_row(row);
        let out = &mut out[..self.shape()[1]];
        match self.dtype() {
            DType::F16 => widen(bytes, out, f16::to_f32),
            DType::Bf16 => widen(bytes, out, bf16::to_f32),
            DType::F32 => widen(bytes, out, |value: f32| value),
            DType::E4m3 => widen(bytes, out, E4m3::to_f32),
            DType::I8 => widen(bytes, out, |value: i8| value.into()),
            DType::U8 => widen(bytes, out, |value: u8| value.into()),
            DType::I32 => widen(bytes, out, |value: i32| value as f32),
            DType::U32 => widen(bytes, out, |value: u32| value as f32),
            DType::I64 => widen(bytes, out, |value: i64| value as f32),
        }
    }

    pub(crate) fn bytes_of_row(&self, row: usize) -> &'a [u8] {
        &self.bytes[row * self.layout.stride_bytes()..][..self.layout.row_bytes()]
    }

    /// A row as a new vector.
    pub(crate) fn row(&self, row: usize) -> Vec<f32> {
        let mut values = vec![0.0; self.shape()[1]];
        self.read_row(row, &mut values);
        values
    }
}

/// A row-major matrix to write. The gaps between rows are never touched.
pub struct MatrixMut<'a> {
    layout: Layout,
    bytes: &'a mut [u8],
}

impl<'a> MatrixMut<'a> {
    /// With no gap between rows.
    pub fn new<T: Element>(values: &'a mut [T], shape: [usize; 2]) -> Result<Self> {
        Self::strided(values, shape, shape[1])
    }

    /// With rows that start `stride` elements apart.
    pub fn strided<T: Element>(values: &'a mut [T], shape: [usize; 2], stride: usize) -> Result<Self> {
        Self::from_bytes(T::DTYPE, bytemuck::cast_slice_mut(values), shape, stride)
    }

    /// From bytes of any alignment. `stride` is in elements.
    pub fn from_bytes(dtype: DType, bytes: &'a mut [u8], shape: [usize; 2], stride: usize) -> Result<Self> {
        Ok(Self { layout: Layout::new(dtype, shape, stride, bytes.len())?, bytes })
    }

    /// The same matrix, to read.
    pub fn as_matrix(&self) -> Matrix<'_> {
        Matrix { layout: self.layout, bytes: self.bytes }
    }

    /// Rounds `value(row - rows.start, column)` into each element of some rows, in parallel.
    pub(crate) fn fill_rows(
        &mut self,
        rows: std::ops::Range<usize>,
        value: impl Fn(usize, usize) -> f32 + Sync,
    ) {
        /// Fewer elements than this are not worth waking a thread for.
        const ELEMENTS_PER_TASK: usize = 1 << 14;
        let layout = self.layout;
        let chunks = self.bytes[rows.start * layout.stride_bytes()..].par_chunks_mut(layout.stride_bytes());
        let chunks =
            chunks.take(rows.len()).enumerate().with_min_len(ELEMENTS_PER_TASK.div_ceil(layout.shape[1]));
        let fill_row = |(row, bytes): (usize, &mut [u8])| {
            let (bytes, value) = (&mut bytes[..layout.row_bytes()], |column| value(row, column));
            match layout.dtype {
                DType::F16 => store(bytes, |at| f16::from_f32(value(at))),
                DType::Bf16 => store(bytes, |at| bf16::from_f32(value(at))),
                DType::F32 => store(bytes, value),
                DType::E4m3 => store(bytes, |at| E4m3::from_f32(value(at))),
                DType::I8 => store(bytes, |at| value(at).round_ties_even() as i8),
                DType::U8 => store(bytes, |at| value(at).round_ties_even() as u8),
                DType::I32 => store(bytes, |at| value(at).round_ties_even() as i32),
                DType::U32 => store(bytes, |at| value(at).round_ties_even() as u32),
                DType::I64 => store(bytes, |at| value(at).round_ties_even() as i64),
            }
        };
        threads::run(|| chunks.for_each(fill_row));
    }
}

impl std::fmt::Debug for Matrix<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Matrix({} {:?})", self.dtype(), self.shape())
    }
}

impl std::fmt::Debug for MatrixMut<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.as_matrix().fmt(f)
    }
}

fn widen<T: Element>(bytes: &[u8], out: &mut [f32], convert: impl Fn(T) -> f32) {
    for (out, bytes) in out.iter_mut().zip(bytes.chunks_exact(size_of::<T>())) {
        *out = convert(bytemuck::pod_read_unaligned(bytes));
    }
}

fn store<T: Element>(bytes: &mut [u8], value: impl Fn(usize) -> T) {
    for (column, bytes) in bytes.chunks_exact_mut(size_of::<T>()).enumerate() {
        bytes.copy_from_slice(bytemuck::bytes_of(&value(column)));
    }
}
