//! Untyped memory on any device.

use std::sync::atomic::{AtomicU32, Ordering};

use crate::error::{Error, Result};
use crate::gpu::{Allocation, Gpu};

/// The alignment of a GPU's allocations, which the host's copy so that the same rules hold everywhere.
const ALIGNMENT: usize = 256;

#[derive(Debug)]
pub(crate) enum Buffer {
    Host(HostMemory),
    Gpu(Allocation),
}

/// Host memory that launches reach by its address, as they do a GPU's.
pub(crate) struct HostMemory {
    /// Owns the bytes, and is never borrowed, so that `address` stays valid.
    _storage: Vec<u8>,
    address: usize,
    bytes: usize,
}

impl Buffer {
    /// Memory with unspecified contents, on the card if there is one.
    pub fn new(gpu: Option<&Gpu>, bytes: usize) -> Result<Self> {
        if let Some(gpu) = gpu {
            return gpu.allocate(bytes).map(Self::Gpu);
        }
        let mut storage = bytemuck::try_zeroed_vec::<u8>(bytes.saturating_add(ALIGNMENT))
            .map_err(|()| Error::OutOfMemory { requested: bytes, free: None })?;
        let address = storage.as_mut_ptr().expose_provenance().next_multiple_of(ALIGNMENT);
        Ok(Self::Host(HostMemory { _storage: storage, address, bytes }))
    }

    pub fn zeroed(gpu: Option<&Gpu>, bytes: usize) -> Result<Self> {
        let buffer = Self::new(gpu, bytes)?;
        if let Self::Gpu(allocation) = &buffer {
            allocation.fill(0)?;
        }
        Ok(buffer)
    }

    pub fn address(&self) -> u64 {
        match self {
            Self::Host(memory) => memory.address as u64,
            Self::Gpu(allocation) => allocation.address(),
        }
    }

    /// Says that any stream may use it from now on, so that freeing it has to wait for them all.
    pub fn share(&self) {
        if let Self::Gpu(allocation) = self {
            allocation.share();
        }
    }

    pub fn bytes(&self) -> usize {
        match self {
            Self::Host(memory) => memory.bytes,
            Self::Gpu(allocation) => allocation.bytes(),
        }
    }

    /// Copies over the start.
    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        match self {
            Self::Host(memory) => {
                // SAFETY: the range is this buffer's, which is borrowed mutably.
                unsafe {
                    host_slice_mut(memory.address as u64, memory.bytes)[..bytes.len()].copy_from_slice(bytes)
                };
                Ok(())
            }
            Self::Gpu(allocation) => allocation.write(0, bytes),
        }
    }

    /// Whether a status word is set, clearing it if so. Nothing else may read or write such a buffer.
    pub fn take_flag(&self) -> Result<bool> {
        let Self::Gpu(allocation) = self else {
            // SAFETY: the buffer is a status word.
            return Ok(unsafe { host_word(self.address()) }.swap(0, Ordering::Relaxed) != 0);
        };
        let mut word = [0; 4];
        allocation.read(0, &mut word)?;
        if word != [0; 4] {
            allocation.fill(0)?;
        }
        Ok(word != [0; 4])
    }

    /// Copies from the start.
    pub fn read(&self, bytes: &mut [u8]) -> Result<()> {
        match self {
            Self::Host(memory) => {
                // SAFETY: the range is this buffer's, and whatever writes it borrows it mutably.
                bytes.copy_from_slice(unsafe {
                    &host_slice(memory.address as u64, memory.bytes)[..bytes.len()]
                });
                Ok(())
            }
            Self::Gpu(allocation) => allocation.read(0, bytes),
        }
    }
}

/// # Safety
/// `address` is that of `count` aligned, initialised values, which nothing writes during `'a`.
pub(crate) unsafe fn host_slice<'a, T: bytemuck::Pod>(address: u64, count: usize) -> &'a [T] {
    // SAFETY: the caller's promise.
    unsafe { std::slice::from_raw_parts(std::ptr::with_exposed_provenance(address as usize), count) }
}

/// # Safety
/// `address` is that of `count` aligned, initialised values, which nothing else uses during `'a`.
pub(crate) unsafe fn host_slice_mut<'a, T: bytemuck::Pod>(address: u64, count: usize) -> &'a mut [T] {
    // SAFETY: the caller's promise.
    unsafe { std::slice::from_raw_parts_mut(std::ptr::with_exposed_provenance_mut(address as usize), count) }
}

/// # Safety
/// `address` is that of a live, aligned u32 that is only used atomically.
pub(crate) unsafe fn host_word<'a>(address: u64) -> &'a AtomicU32 {
    // SAFETY: the caller's promise.
    unsafe { AtomicU32::from_ptr(std::ptr::with_exposed_provenance_mut(address as usize)) }
}

impl std::fmt::Debug for HostMemory {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} bytes at {:#x}", self.bytes, self.address)
    }
}
