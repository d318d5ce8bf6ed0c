//! Memory that a stream has finished with, in its own order, and may use again with no call of the driver.
//!
//! `cuMemAllocAsync` and `cuMemFreeAsync` would add two calls to each layer's host time.

use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::gpu::card::RawStream;

/// The driver rounds up to this anyway.
const LEAST_BYTES: usize = 512;
/// Sizes for each power of two. With more, a loop whose M varies would keep more blocks, and with fewer larger ones.
const SIZES_PER_DOUBLING: usize = 4;

/// The addresses of each stream and size.
#[derive(Default)]
pub struct Spares(Mutex<HashMap<(RawStream, usize), Vec<u64>>>);

impl Spares {
    /// The size of the block that holds this many bytes.
    pub fn block_bytes(bytes: usize) -> usize {
        let unit = ((1 << bytes.max(1).ilog2()) / SIZES_PER_DOUBLING).max(LEAST_BYTES);
        bytes.checked_next_multiple_of(unit).unwrap_or(bytes)
    }

    pub fn take(&self, stream: RawStream, bytes: usize) -> Option<u64> {
        self.blocks().get_mut(&(stream, Self::block_bytes(bytes)))?.pop()
    }

    pub fn keep(&self, stream: RawStream, bytes: usize, address: u64) {
        self.blocks().entry((stream, Self::block_bytes(bytes))).or_default().push(address);
    }

    /// Takes all the blocks of one stream, or of every one.
    pub fn take_all(&self, only: Option<RawStream>) -> Vec<u64> {
        let is_wanted = |&(stream, _): &(RawStream, usize), _: &mut _| only.is_none_or(|only| only == stream);
        self.blocks().extract_if(is_wanted).flat_map(|(_, addresses)| addresses).collect()
    }

    fn blocks(&self) -> MutexGuard<'_, HashMap<(RawStream, usize), Vec<u64>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_block_is_large_enough_and_wastes_at_most_a_quarter() {
        for bytes in (1..5000).chain([(1 << 30) + 1, isize::MAX as usize, usize::MAX]) {
            let block = Spares::block_bytes(bytes);
            assert!(block >= bytes && block - bytes < (bytes / 4).max(LEAST_BYTES), "{bytes}: {block}");
        }
    }
}
