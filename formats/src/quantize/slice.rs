//! Quantises a slice of a layer to the codes and scales that it has within the whole.

use std::ops::Range;

use super::{INT4_GROUP, Scheme, quantize};
use crate::{MXFP4_BLOCK, Result, Slice, Weights};

pub(crate) fn quantize_if_plain(
    weights: Weights,
    scheme: Scheme,
    group_size: Option<usize>,
) -> Result<Weights> {
    let Weights::Plain(plain) = &weights else { return Ok(weights) };
    quantize(plain, scheme, group_size)
}

/// `read` gives a slice of the layer, or all of it.
pub(crate) fn quantize_slice(
    read: impl Fn(Option<&Slice>) -> Result<Weights>,
    slice: &Slice,
    scheme: Scheme,
    group_size: Option<usize>,
) -> Result<Weights> {
    if has_its_own_scales(slice, scheme, group_size) {
        return quantize_if_plain(read(Some(slice))?, scheme, group_size);
    }
    quantize_if_plain(read(None)?, scheme, group_size)?.sliced(slice)
}

fn has_its_own_scales(slice: &Slice, scheme: Scheme, group_size: Option<usize>) -> bool {
    // The rows and the columns that share a scale, where `None` is all of them.
    let [height, width] = match scheme {
        Scheme::Int4 => [Some(1), group_size.or(Some(INT4_GROUP))],
        Scheme::Int8 => [Some(1), group_size],
        Scheme::Fp8 => [group_size.or(Some(1)), group_size],
        Scheme::SparseFp8 | Scheme::W8a8 => [Some(1), None],
        Scheme::Mxfp4 => [Some(1), Some(MXFP4_BLOCK)],
        Scheme::Ternary | Scheme::Nvfp4 => [None, None],
    };
    let is_aligned = |range: &Range<usize>, unit: usize| {
        range.start.is_multiple_of(unit) && range.end.is_multiple_of(unit)
    };
    match slice {
        Slice::N(rows) => height.is_some_and(|height| is_aligned(rows, height)),
        Slice::K(columns) => width.is_some_and(|width| is_aligned(columns, width)),
    }
}
