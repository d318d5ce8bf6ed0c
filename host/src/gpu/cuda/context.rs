//! Calling the driver in a card's context, with no effect on the application's own contexts or captures.

use std::ptr::null_mut;

use cust::sys::{CUcontext, CUdevice, CUstreamCaptureMode, CUstreamCaptureStatus};

use super::abi::{self, stream_of};
use super::driver::{Driver, call};
use crate::error::Result;
use crate::gpu::card::{Handle, RawStream};

/// A card's primary context, which cudarc and PyTorch use too. It is retained for good.
pub struct Context {
    pub driver: &'static Driver,
    device: CUdevice,
    handle: Handle,
}

/// Calls a driver function through [`Context::beside_captures`]. It must stand in an `unsafe` block.
macro_rules! cu {
    ($context:expr, $($call:tt)+) => {
        $context.beside_captures(|| call!($context.driver, $($call)+))
    };
}
pub(super) use cu;

impl Context {
    pub fn primary(driver: &'static Driver, device: CUdevice) -> Result<Self> {
        let mut handle = null_mut();
        // SAFETY: it writes one handle.
        unsafe { call!(driver, cuDevicePrimaryCtxRetain(&mut handle, device)) }?;
        Ok(Self { driver, device, handle: handle as Handle })
    }

    /// Runs `work` in this context, and leaves the thread with the one that it had.
    pub fn current<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let pushed = self.push_over(self.threads_own()?)?;
        let result = work();
        if pushed {
            self.pop();
        }
        result
    }

    /// As [`Self::current`], for calls that allocate, free, copy or wait.
    ///
    /// While any thread captures a graph in global mode, as PyTorch does, such a call fails and ruins that capture,
    /// unless its own thread is in relaxed mode. None of ours touches a captured stream, so all are harmless.
    pub fn beside_captures<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        self.current(|| {
            let mut mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
            // SAFETY: it swaps one value of this type.
            let mut swap = || unsafe { call!(self.driver, cuThreadExchangeStreamCaptureMode(&mut mode)) };
            swap()?;
            let result = work();
            swap().and(result)
        })
    }

    /// Makes a context current in which `stream` means what it means to the caller. Says whether there is then
    /// one to pop, and how many SMs the stream has if it is a green context's.
    pub fn enter(&self, stream: RawStream) -> Result<(bool, Option<u32>)> {
        let own = self.threads_own()?;
        // A default stream belongs to whichever context is current, so a green one of this card has to stay so.
        if stream.0 <= abi::LAST_DEFAULT_STREAM {
            let is_other = !own.is_null() && own as Handle != self.handle;
            return match is_other.then(|| self.green_sm_count(stream)).transpose()?.flatten() {
                Some(sm_count) if self.current_device()? == self.device => Ok((false, Some(sm_count))),
                _ => Ok((self.push_over(own)?, None)),
            };
        }
        let pushed = self.push_over(own)?;
        let share = self.green_sm_count(stream);
        if share.is_err() && pushed {
            self.pop();
        }
        Ok((pushed, share?))
    }

    pub fn pop(&self) {
        // SAFETY: it writes one handle.
        unsafe { (self.driver.cuCtxPopCurrent_v2)(&mut null_mut()) };
    }

    /// A context must be current.
    pub fn is_capturing(&self, stream: RawStream) -> Result<bool> {
        const NONE: CUstreamCaptureStatus = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        let mut status = NONE;
        // SAFETY: the stream is live, and it writes one value of this type.
        unsafe { call!(self.driver, cuStreamIsCapturing(stream_of(stream), &mut status)) }?;
        Ok(status != NONE)
    }

    fn threads_own(&self) -> Result<CUcontext> {
        let mut current = null_mut();
        // SAFETY: it writes one handle.
        unsafe { call!(self.driver, cuCtxGetCurrent(&mut current)) }?;
        Ok(current)
    }

    /// Says whether it had to push.
    fn push_over(&self, current: CUcontext) -> Result<bool> {
        let differs = current as Handle != self.handle;
        if differs {
            // SAFETY: our context is retained for good.
            unsafe { call!(self.driver, cuCtxPushCurrent_v2(self.handle as CUcontext)) }?;
        }
        Ok(differs)
    }

    fn current_device(&self) -> Result<CUdevice> {
        let mut device = 0;
        // SAFETY: it writes one integer.
        unsafe { call!(self.driver, cuCtxGetDevice(&mut device)) }?;
        Ok(device)
    }

    fn green_sm_count(&self, stream: RawStream) -> Result<Option<u32>> {
        let mut green = null_mut();
        // SAFETY: the stream is live, and it writes one handle.
        unsafe { call!(self.driver, cuStreamGetGreenCtx(stream_of(stream), &mut green)) }?;
        if green.is_null() {
            return Ok(None);
        }
        let mut resource = abi::Resource::default();
        // SAFETY: a live stream's context is live, and it writes one resource.
        unsafe { call!(self.driver, cuGreenCtxGetDevResource(green, &mut resource, abi::RESOURCE_SM)) }?;
        Ok(Some(resource.sm_count))
    }
}
