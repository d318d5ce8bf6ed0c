//! Memory that a call names by its address.

use std::ops::Range;

use lowbit_formats::{DType, FP8_BLOCK};
use lowbit_kernels::params::{Matrix, Number, Reals, SCALE_BLOCK, Scales};

use crate::error::{Error, Result};

const _: () = assert!(SCALE_BLOCK as usize == FP8_BLOCK);

/// What TMA and `cp.async` need of an address and a pitch.
pub(super) const COPY_ALIGNMENT: u64 = 16;

/// A row-major matrix on the device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Operand {
    /// The first element.
    pub address: u64,
    /// The elements' type.
    pub dtype: DType,
    /// Elements from one row to the next.
    pub stride: usize,
}

/// The address of the f32 scales of x that is quantised already. Those of e4m3 multiply, and those of int8 divide.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ScalesAt {
    /// x is f16 or bf16.
    None,
    /// One value.
    Tensor(u64),
    /// `[M]`.
    Token(u64),
    /// `[M, ceil(K / 128)]`, row-major.
    Block(u64),
}

impl Operand {
    /// As a kernel takes it.
    pub(super) fn matrix(self, columns: u32) -> Result<Matrix> {
        let number = number(self.dtype)?;
        Ok(Matrix {
            address: self.address,
            pitch: (self.stride as u64) << number.size_shift(),
            columns,
            number,
        })
    }

    /// The same for a kernel that takes f32 too.
    pub(super) fn reals(self, columns: u32) -> Result<Reals> {
        let is_f32 = self.dtype == DType::F32;
        let halves = Self { dtype: DType::F16, stride: 2 * self.stride, ..self };
        Ok(Reals { matrix: if is_f32 { halves } else { self }.matrix(columns)?, is_f32: is_f32.into() })
    }

    pub(crate) fn region(self, [rows, columns]: [usize; 2]) -> Region {
        let bytes = |elements: usize| (elements * self.dtype.size()) as u64;
        Region {
            address: self.address,
            rows: rows as u64,
            row_bytes: bytes(columns),
            pitch: bytes(self.stride),
        }
    }
}

fn number(dtype: DType) -> Result<Number> {
    match dtype {
        DType::F16 => Ok(Number::F16),
        DType::Bf16 => Ok(Number::Bf16),
        DType::E4m3 => Ok(Number::E4m3),
        DType::I8 => Ok(Number::Int8),
        other => Err(Error::Unsupported(format!("no GPU kernel takes {other}"))),
    }
}

/// Whether the wide copies can read or write a matrix of `m` rows in place.
pub(super) fn is_aligned(matrix: &Matrix, m: u32) -> bool {
    // The `mma` products multiply by the pitch in 32 bits.
    let is_regular = matrix.pitch.is_multiple_of(COPY_ALIGNMENT) && u32::try_from(matrix.pitch).is_ok();
    matrix.address.is_multiple_of(COPY_ALIGNMENT) && (m == 1 || is_regular)
}

/// Whether its rows end at a boundary too. A TMA store would write up to the next one.
pub(super) fn takes_vectors(matrix: &Matrix, m: u32) -> bool {
    is_aligned(matrix, m)
        && u64::from(matrix.columns << matrix.number.size_shift()).is_multiple_of(COPY_ALIGNMENT)
}

impl ScalesAt {
    /// As a kernel takes them, for rows of `k` columns.
    pub(super) fn scales(self, k: u32) -> Scales {
        match self {
            Self::None => Scales::default(),
            Self::Tensor(address) => Scales { address, token_pitch: 0, block_pitch: 0 },
            Self::Token(address) => Scales { address, token_pitch: 4, block_pitch: 0 },
            Self::Block(address) => {
                Scales { address, token_pitch: 4 * u64::from(k.div_ceil(SCALE_BLOCK)), block_pitch: 4 }
            }
        }
    }

    /// Where they lie, for x of this shape.
    pub(crate) fn region(self, [m, k]: [usize; 2]) -> Option<Region> {
        let (address, count) = match self {
            Self::None => return None,
            Self::Tensor(address) => (address, 1),
            Self::Token(address) => (address, m),
            Self::Block(address) => (address, m * k.div_ceil(FP8_BLOCK)),
        };
        Some(Region::dense(address, count * size_of::<f32>()))
    }
}

/// The bytes of one or more rows, without the gaps between them.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Region {
    pub address: u64,
    rows: u64,
    /// Above zero.
    row_bytes: u64,
    /// At least `row_bytes`.
    pitch: u64,
}

impl Region {
    pub fn dense(address: u64, bytes: usize) -> Self {
        Self { address, rows: 1, row_bytes: bytes as u64, pitch: bytes as u64 }
    }

    /// From its first byte to the end of its last.
    pub fn span(&self) -> Range<u64> {
        self.address..self.row(self.rows - 1).end
    }

    /// Whether the two have a byte in common. Columns of one buffer, side by side, have none.
    pub fn overlaps(&self, other: &Self) -> bool {
        if !self.interleaves(other) {
            return false;
        }
        // With one pitch, two rows that meet still do when both are moved back until one is its matrix's first.
        if self.pitch == other.pitch {
            return self.touches(other.row(0)) || other.touches(self.row(0));
        }
        let (fewer, more) = if self.rows <= other.rows { (self, other) } else { (other, self) };
        (0..fewer.rows).any(|row| more.touches(fewer.row(row)))
    }

    /// Whether their spans overlap.
    pub fn interleaves(&self, other: &Self) -> bool {
        self.address < other.span().end && other.address < self.span().end
    }

    fn row(&self, row: u64) -> Range<u64> {
        let start = self.address.saturating_add(row * self.pitch);
        start..start.saturating_add(self.row_bytes)
    }

    fn touches(&self, bytes: Range<u64>) -> bool {
        let rows_that_end_before = match bytes.start.checked_sub(self.row(0).end) {
            Some(past) => past / self.pitch + 1,
            None => 0,
        };
        rows_that_end_before < self.rows && self.row(rows_that_end_before).start < bytes.end
    }
}

#[cfg(test)]
mod tests {
    use super::Region;

    #[test]
    fn regions_overlap_exactly_when_they_share_a_byte() {
        let mut regions = Vec::new();
        for (address, rows) in (0..9).flat_map(|address| (1..4).map(move |rows| (address, rows))) {
            for (row_bytes, gap) in (1..4).flat_map(|bytes| (0..4).map(move |gap| (bytes, gap))) {
                let region = Region { address, rows, row_bytes, pitch: row_bytes + gap };
                let bytes =
                    (0..rows).flat_map(|row| region.row(row)).fold(0u64, |mask, byte| mask | 1 << byte);
                regions.push((region, bytes));
            }
        }
        for (a, a_bytes) in &regions {
            for (b, b_bytes) in &regions {
                assert_eq!(a.overlaps(b), a_bytes & b_bytes != 0, "{a:?} and {b:?}");
            }
        }
    }
}
