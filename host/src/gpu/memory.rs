//! Device memory.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::handle::Gpu;
use super::stream::GpuStream;
use crate::error::{Result, ensure};

/// Device memory, at a multiple of 256 bytes. Dropping it waits for the launches that lowbit has queued,
/// unless only one stream has used it, which then gets it back.
///
/// Its copies have finished when they return, and are ordered with no stream: synchronise any that uses it first.
#[derive(Debug)]
pub struct Allocation {
    gpu: Gpu,
    address: u64,
    bytes: usize,
    /// The stream in whose order it was allocated.
    home: Option<Arc<GpuStream>>,
    /// Whether another may have used it.
    shared: AtomicBool,
}

impl Gpu {
    /// Memory with unspecified contents. With no bytes, its address is 0.
    pub fn allocate(&self, bytes: usize) -> Result<Allocation> {
        let address = if bytes == 0 { 0 } else { self.card.allocate(bytes)? };
        Ok(Allocation { gpu: self.clone(), address, bytes, home: None, shared: AtomicBool::new(true) })
    }

    /// Memory that only work queued on `stream` from now on may use, until that has been waited for.
    pub(crate) fn allocate_in_order(&self, stream: &Arc<GpuStream>, bytes: usize) -> Result<Allocation> {
        let address = if bytes == 0 { 0 } else { self.card.allocate_in_order(stream.raw(), bytes)? };
        let home = Some(Arc::clone(stream));
        Ok(Allocation { gpu: self.clone(), address, bytes, home, shared: AtomicBool::new(false) })
    }

    /// Frees the memory that streams have got back and not used again.
    pub fn release_spares(&self) {
        self.card.release_spares();
    }

    /// Memory that holds a copy of `values`, ready for any stream.
    pub fn upload<T: bytemuck::NoUninit>(&self, values: &[T]) -> Result<Allocation> {
        let allocation = self.allocate(size_of_val(values))?;
        allocation.write(0, bytemuck::cast_slice(values))?;
        Ok(allocation)
    }

    /// As [`Self::upload`], for what no kernel writes. A dependent launch may read only such memory before its wait.
    pub fn upload_immutable<T: bytemuck::NoUninit>(&self, values: &[T]) -> Result<Allocation> {
        self.upload(values)?.into_immutable()
    }

    /// How much memory the card has left, if it has a limit of its own.
    pub fn free_bytes(&self) -> Result<Option<usize>> {
        self.card.free_bytes()
    }
}

impl Allocation {
    /// The first byte's address.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// The size.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Copies from the host.
    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        self.range(offset, bytes.len())?.map_or(Ok(()), |address| self.gpu.card.write(address, bytes))
    }

    /// Copies to the host.
    pub fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        self.range(offset, bytes.len())?.map_or(Ok(()), |address| self.gpu.card.read(address, bytes))
    }

    /// Says that it is filled, and that no kernel writes it.
    pub fn into_immutable(self) -> Result<Self> {
        if self.bytes > 0 {
            self.gpu.card.mark_immutable(self.address)?;
        }
        Ok(self)
    }

    /// Sets every byte.
    pub fn fill(&self, value: u8) -> Result<()> {
        self.range(0, self.bytes)?.map_or(Ok(()), |address| self.gpu.card.fill(address, self.bytes, value))
    }

    /// Queues the writing of zeros.
    pub(crate) fn clear_in_order(&self, stream: &GpuStream) -> Result<()> {
        let Some(address) = self.range(0, self.bytes)? else { return Ok(()) };
        let stream = stream.raw();
        // SAFETY: a borrowed stream is live.
        unsafe {
            self.gpu.queue(stream, false, |_| self.gpu.card.clear_in_order(stream, address, self.bytes))
        }
    }

    /// Says that any stream may use it from now on.
    pub(crate) fn share(&self) {
        self.shared.store(true, Ordering::Relaxed);
    }

    /// The address of a range inside the allocation, unless the range is empty.
    fn range(&self, offset: usize, bytes: usize) -> Result<Option<u64>> {
        ensure!(
            offset.checked_add(bytes).is_some_and(|end| end <= self.bytes),
            "{bytes} bytes at offset {offset} pass the end of an allocation of {}",
            self.bytes
        );
        Ok((bytes > 0).then(|| self.address + offset as u64))
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        if self.bytes == 0 {
            return;
        }
        match &self.home {
            Some(home) if !*self.shared.get_mut() => {
                self.gpu.card.free_in_order(home.raw(), self.address, self.bytes);
            }
            _ => self.gpu.card.free(self.address),
        }
    }
}
