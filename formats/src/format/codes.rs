//! Compact storage for small unsigned integers.

use std::fmt;

use rayon::prelude::*;

use crate::error::check_length;
use crate::limits::check_shape;
use crate::{Error, Result, buffer, threads};

/// A matrix of unsigned 2-, 4- or 8-bit codes. It is row-major, each row starts on a byte, and a byte
/// fills from its lowest bit. A signed value `v` has the code `v + 2^(bits - 1)`.
#[derive(Clone, PartialEq, Eq)]
pub struct Codes {
    pub(crate) bits: u32,
    pub(crate) rows: usize,
    pub(crate) columns: usize,
    pub(crate) bytes: Vec<u8>,
}

impl Codes {
    /// Takes bytes that are in this layout already.
    pub fn from_bytes(bits: u32, [rows, columns]: [usize; 2], mut bytes: Vec<u8>) -> Result<Self> {
        let row_bytes = checked_row_bytes(bits, rows, columns)?;
        check_length("the packed codes", bytes.len(), rows * row_bytes)?;
        let spare_bits = row_bytes * 8 - columns * bits as usize;
        if spare_bits > 0 {
            bytes.chunks_mut(row_bytes).for_each(|row| row[row_bytes - 1] &= u8::MAX >> spare_bits);
        }
        Ok(Self { bits, rows, columns, bytes })
    }

    /// Takes one unsigned code for each element, row-major.
    pub fn from_unsigned(bits: u32, shape: [usize; 2], codes: &[u8]) -> Result<Self> {
        Self::from_values(bits, shape, codes, false)
    }

    /// Takes one signed value for each element, row-major.
    pub fn from_signed(bits: u32, shape: [usize; 2], values: &[i8]) -> Result<Self> {
        Self::from_values(bits, shape, values, true)
    }

    fn from_values<T>(bits: u32, [rows, columns]: [usize; 2], values: &[T], signed: bool) -> Result<Self>
    where
        T: Copy + Into<i64> + Sync,
    {
        checked_row_bytes(bits, rows, columns)?;
        check_length("the weight matrix", values.len(), rows * columns)?;
        let min = if signed { -(1 << (bits - 1)) } else { 0 };
        let max = min + (1 << bits) - 1;
        if let Some(at) = values.iter().position(|&value| !(min..=max).contains(&value.into())) {
            let (row, column, value) = (at / columns, at % columns, values[at].into());
            return Err(Error::OutOfRange { what: "the weight", row, column, value, min, max });
        }
        Self::from_rows(bits, [rows, columns], |row, codes| {
            for (code, &value) in codes.iter_mut().zip(&values[row * columns..]) {
                *code = (value.into() - min) as u8;
            }
        })
    }

    /// Builds rows in parallel. `fill` writes one byte for each column, of which the low `bits` are kept.
    pub(crate) fn from_rows(
        bits: u32,
        [rows, columns]: [usize; 2],
        fill: impl Fn(usize, &mut [u8]) + Sync,
    ) -> Result<Self> {
        let row_bytes = checked_row_bytes(bits, rows, columns)?;
        let mut bytes = buffer::try_zeroed(rows * row_bytes)?;
        threads::run(|| {
            bytes.par_chunks_mut(row_bytes).enumerate().for_each_init(
                || vec![0; columns],
                |codes, (row, packed)| {
                    fill(row, codes);
                    squeeze_row(bits, codes, packed);
                },
            )
        });
        Ok(Self { bits, rows, columns, bytes })
    }

    /// Bits in one code.
    pub fn bits(&self) -> u32 {
        self.bits
    }

    /// Rows and columns.
    pub fn shape(&self) -> [usize; 2] {
        [self.rows, self.columns]
    }

    /// All rows, packed.
    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// One packed row. Panics if there is no such row.
    #[inline]
    pub fn row(&self, row: usize) -> &[u8] {
        let row_bytes = (self.columns * self.bits as usize).div_ceil(8);
        &self.bytes[row * row_bytes..][..row_bytes]
    }

    /// One code. Panics outside the matrix.
    #[inline]
    pub fn get(&self, row: usize, column: usize) -> u8 {
        assert!(column < self.columns, "column {column} is outside {} columns", self.columns);
        let bit = column * self.bits as usize;
        (self.row(row)[bit / 8] >> (bit % 8)) & (u8::MAX >> (8 - self.bits))
    }

    /// Writes a row's codes, one to a byte, over the start of `codes`. Panics if that is too short.
    #[inline(always)] // so that the CPU back end compiles it with its wider vectors
    pub fn unpack_row(&self, row: usize, codes: &mut [u8]) {
        unpack(self.bits, self.row(row), &mut codes[..self.columns]);
    }
}

impl fmt::Debug for Codes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Codes({} bits, {} x {})", self.bits, self.rows, self.columns)
    }
}

fn checked_row_bytes(bits: u32, rows: usize, columns: usize) -> Result<usize> {
    if ![2, 4, 8].contains(&bits) {
        return Err(Error::Invalid(format!("{bits}-bit codes are not supported; use 2, 4 or 8 bits")));
    }
    check_shape(rows, columns)?;
    Ok((columns * bits as usize).div_ceil(8))
}

/// Spreads a row of a [`Codes`] over `codes`, one to a byte.
#[inline(always)]
pub(crate) fn unpack(bits: u32, packed: &[u8], codes: &mut [u8]) {
    match bits {
        // Shifting whole words vectorises far better than picking out each field.
        2 => spread(packed, codes, |byte| {
            let halves = u32::from(byte) | u32::from(byte) << 12;
            ((halves | halves << 6) & 0x0303_0303).to_le_bytes()
        }),
        4 => spread(packed, codes, |byte| ((u16::from(byte) | u16::from(byte) << 4) & 0x0f0f).to_le_bytes()),
        8 => codes.copy_from_slice(packed),
        other => unreachable!("there are no {other}-bit codes"),
    }
}

/// Packs one code to a byte into a row of a [`Codes`].
fn squeeze_row(bits: u32, codes: &[u8], packed: &mut [u8]) {
    match bits {
        2 => squeeze::<4>(codes, packed),
        4 => squeeze::<2>(codes, packed),
        8 => packed.copy_from_slice(codes),
        other => unreachable!("there are no {other}-bit codes"),
    }
}

fn squeeze<const PER_BYTE: usize>(codes: &[u8], packed: &mut [u8]) {
    let bits = 8 / PER_BYTE;
    let join =
        |codes: &[u8]| codes.iter().rev().fold(0, |byte, code| byte << bits | code & ((1 << bits) - 1));
    let (whole, rest) = codes.as_chunks::<PER_BYTE>();
    packed.iter_mut().zip(whole).for_each(|(byte, codes)| *byte = join(codes));
    if !rest.is_empty() {
        packed[whole.len()] = join(rest);
    }
}

#[inline(always)]
fn spread<const PER_BYTE: usize>(packed: &[u8], codes: &mut [u8], split: impl Fn(u8) -> [u8; PER_BYTE]) {
    let (whole, rest) = codes.as_chunks_mut::<PER_BYTE>();
    whole.iter_mut().zip(packed).for_each(|(codes, &byte)| *codes = split(byte));
    if !rest.is_empty() {
        rest.copy_from_slice(&split(packed[whole.len()])[..rest.len()]);
    }
}
