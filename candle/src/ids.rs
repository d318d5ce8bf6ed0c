//! Checks of the ids of tokens and experts, which a kernel cannot refuse.

use candle_core::{DType, Error, Result, Tensor, bail};
use lowbit::formats::op::Ids;

pub fn check_type(ids: &Tensor) -> Result<()> {
    if !matches!(ids.dtype(), DType::I32 | DType::U32 | DType::I64) {
        bail!("the ids are {}, but must be i32, u32 or i64", ids.dtype().as_str())
    }
    Ok(())
}

/// Copies them to the host for `check`, which on a GPU waits for their stream.
pub fn check_values(ids: &Tensor, check: impl FnOnce(Ids) -> lowbit::formats::Result<()>) -> Result<()> {
    let ids = ids.flatten_all()?;
    match ids.dtype() {
        DType::I32 => check(Ids::I32(&ids.to_vec1()?)),
        DType::U32 => check(Ids::U32(&ids.to_vec1()?)),
        _ => check(Ids::I64(&ids.to_vec1()?)),
    }
    .map_err(Error::wrap)
}
