//! Each token's experts and their weights, unsorted, as an engine's router gives them.

use crate::error::check_length;
use crate::limits::{MAX_EXPERTS, check_range};
use crate::{Error, Result};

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
        match self.ids {
            Ids::I32(ids) => ids[place].into(),
            Ids::U32(ids) if ids[place] == u32::MAX => -1,
            Ids::U32(ids) => ids[place].into(),
            Ids::I64(ids) => ids[place],
        }
    }

    /// Checks that they are for `m` tokens, and that each id is -1 or one of `experts`.
    pub(crate) fn validate(&self, m: usize, experts: usize) -> Result<()> {
        check_range("top_k (the experts of each token)", self.top_k as u64, 1, MAX_EXPERTS as u64)?;
        let places = m * self.top_k;
        let ids = match self.ids {
            Ids::I32(ids) => ids.len(),
            Ids::U32(ids) => ids.len(),
            Ids::I64(ids) => ids.len(),
        };
        check_length("the tensor of expert ids", ids, places)?;
        check_length("the tensor of expert weights", self.weights.len(), places)?;
        let max = experts as i64 - 1;
        match (0..places).find(|&place| !(-1..=max).contains(&self.id_at(place))) {
            Some(place) => Err(Error::OutOfRange {
                what: "the expert id",
                row: place / self.top_k,
                column: place % self.top_k,
                value: self.id_at(place),
                min: -1,
                max,
            }),
            None => Ok(()),
        }
    }
}
