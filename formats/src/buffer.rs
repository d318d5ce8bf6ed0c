//! Buffers of a layer's size, for which running out of memory is [`Error::OutOfMemory`] and not an abort.
//!
//! Touching fresh pages costs more than filling them, so all threads share it.

use std::mem::MaybeUninit;

use bytemuck::Pod;
use rayon::prelude::*;

use crate::{Error, Result, threads};

/// The elements that are worth handing to another thread.
pub(crate) const SHARE: usize = 1 << 16;

/// An empty vector with room for `length` elements.
pub fn try_with_capacity<T>(length: usize) -> Result<Vec<T>> {
    let mut buffer = Vec::new();
    match buffer.try_reserve_exact(length) {
        Ok(()) => Ok(buffer),
        Err(_) => Err(Error::OutOfMemory { bytes: length.saturating_mul(size_of::<T>()) }),
    }
}

/// `length` zeros.
pub fn try_zeroed<T: Pod + Send>(length: usize) -> Result<Vec<T>> {
    let mut buffer = try_with_capacity(length)?;
    let room = &mut buffer.spare_capacity_mut()[..length];
    threads::run(|| room.par_chunks_mut(SHARE).for_each(|part| part.fill(MaybeUninit::zeroed())));
    // SAFETY: the first `length` elements were just set to zero, which is a value of every `Pod` type.
    unsafe { buffer.set_len(length) };
    Ok(buffer)
}

/// `length` copies of `value`.
pub fn try_filled<T: Clone>(value: T, length: usize) -> Result<Vec<T>> {
    try_collect(length, std::iter::repeat_n(value, length))
}

/// A copy of `values`.
pub fn try_copied<T: Copy + Send + Sync>(values: &[T]) -> Result<Vec<T>> {
    let mut copy = try_with_capacity(values.len())?;
    let room = &mut copy.spare_capacity_mut()[..values.len()];
    threads::run(|| {
        room.par_chunks_mut(SHARE).zip(values.par_chunks(SHARE)).for_each(|(to, from)| {
            to.write_copy_of_slice(from);
        });
    });
    // SAFETY: that many elements were just written.
    unsafe { copy.set_len(values.len()) };
    Ok(copy)
}

/// The items, of which there are at most `length`.
pub fn try_collect<T>(length: usize, items: impl IntoIterator<Item = T>) -> Result<Vec<T>> {
    let mut buffer = try_with_capacity(length)?;
    buffer.extend(items);
    debug_assert!(buffer.len() <= length, "the buffer grew past the {length} elements that were reserved");
    Ok(buffer)
}

/// The items, computed in parallel.
pub fn try_collect_parallel<I: IndexedParallelIterator>(items: I) -> Result<Vec<I::Item>> {
    let mut buffer = try_with_capacity(items.len())?;
    threads::run(|| items.collect_into_vec(&mut buffer));
    Ok(buffer)
}

/// The parts, one after another.
pub fn try_concat<'a, T: Copy + 'a>(parts: impl Iterator<Item = &'a [T]> + Clone) -> Result<Vec<T>> {
    let mut buffer = try_with_capacity(parts.clone().map(<[T]>::len).sum())?;
    parts.for_each(|part| buffer.extend_from_slice(part));
    Ok(buffer)
}
