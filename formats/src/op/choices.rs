//! Each token's experts and their weights, unsorted, as an engine's router gives them.

use crate::error::check_length;
use crate::limits::check_top_k;
use crate::{DType, Error, Result};

/// Expert ids, in any of the types that engines use. -1 means no expert, and so does `u32::MAX`, which has its bits.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Ids<'a> {
    /// 32 bits, signed.
    I32(&'a [i32]),
    /// 32 bits, unsigned.
    U32(&'a [u32]),
    /// 64 bits, signed.
    I64(&'a [i64]),
}

impl<'a> Ids<'a> {
    /// From their bytes, which are aligned to their type.
    #[doc(hidden)]
    pub fn from_bytes(dtype: DType, bytes: &'a [u8]) -> Result<Self> {
        let ids = match dtype {
            DType::I32 => bytemuck::try_cast_slice(bytes).map(Self::I32).ok(),
            DType::U32 => bytemuck::try_cast_slice(bytes).map(Self::U32).ok(),
            DType::I64 => bytemuck::try_cast_slice(bytes).map(Self::I64).ok(),
            DType::F16 | DType::Bf16 | DType::F32 | DType::E4m3 | DType::I8 | DType::U8 => None,
        };
        ids.ok_or_else(|| {
            Error::Invalid(format!("the expert ids are {dtype}, but must be aligned i32, u32 or i64"))
        })
    }

    /// The id at a row-major place.
    #[doc(hidden)]
    pub fn at(self, place: usize) -> i64 {
        match self {
            Self::I32(ids) => ids[place].into(),
            Self::U32(ids) if ids[place] == u32::MAX => -1,
            Self::U32(ids) => ids[place].into(),
            Self::I64(ids) => ids[place],
        }
    }

    /// Checks that they are `[m, top_k]`, and that each is -1 or one of `experts`.
    #[doc(hidden)]
    pub fn validate(self, m: usize, top_k: usize, experts: usize) -> Result<()> {
        check_top_k(top_k)?;
        let count = match self {
            Self::I32(ids) => ids.len(),
            Self::U32(ids) => ids.len(),
            Self::I64(ids) => ids.len(),
        };
        check_length("the tensor of expert ids", count, m * top_k)?;
        let max = experts as i64 - 1;
        match (0..count).find(|&place| !(-1..=max).contains(&self.at(place))) {
            Some(place) => Err(Error::OutOfRange {
                what: "the expert id",
                row: place / top_k,
                column: place % top_k,
                value: self.at(place),
                min: -1,
                max,
            }),
            None => Ok(()),
        }
    }
}

/// `[M, top_k]` ids and weights. An id that a token repeats counts each time.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub struct Choices<'a> {
    /// The experts.
    pub ids: Ids<'a>,
    /// What multiplies each one's output, as it is. The weight beside an id of -1 is not read.
    pub weights: &'a [f32],
    /// The places of each token. It need not be the router's.
    pub top_k: usize,
}

impl<'a> Choices<'a> {
    /// A call checks them against its tokens and its block.
    pub fn new(ids: Ids<'a>, weights: &'a [f32], top_k: usize) -> Self {
        Self { ids, weights, top_k }
    }

    /// The id at a row-major place.
    pub(crate) fn id_at(&self, place: usize) -> i64 {
        self.ids.at(place)
    }

    /// Checks that they are for `m` tokens, and that each id is -1 or one of `experts`.
    pub(crate) fn validate(&self, m: usize, experts: usize) -> Result<()> {
        self.ids.validate(m, self.top_k, experts)?;
        check_length("the tensor of expert weights", self.weights.len(), m * self.top_k)
    }
}
