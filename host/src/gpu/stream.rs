//! Streams, events and graphs.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use super::card::{Handle, RawStream};
use super::handle::Gpu;
use crate::error::{Result, ensure};

/// A stream of our own, which does not wait for the default one. Its work goes on after it is dropped.
#[derive(Debug)]
pub struct GpuStream {
    gpu: Gpu,
    raw: RawStream,
}

/// A point in a stream.
#[derive(Debug)]
pub struct Event {
    gpu: Gpu,
    handle: Handle,
}

/// Captured launches.
#[derive(Debug)]
pub struct GpuGraph {
    gpu: Gpu,
    handle: Handle,
}

impl Gpu {
    /// A new stream.
    pub fn stream(&self) -> Result<GpuStream> {
        Ok(GpuStream { gpu: self.clone(), raw: self.card.create_stream()? })
    }
}

impl GpuStream {
    /// The handle, valid until this is dropped.
    pub fn raw(&self) -> RawStream {
        self.raw
    }

    /// Whether what is queued now would go into a graph, and not run.
    pub fn is_capturing(&self) -> Result<bool> {
        self.gpu.card.is_capturing(self.raw)
    }

    /// Waits for all queued work.
    pub fn synchronize(&self) -> Result<()> {
        // The driver would refuse too, but would also ruin the capture.
        ensure!(!self.is_capturing()?, "a stream cannot be waited for while it is being captured");
        self.gpu.card.synchronize(self.raw)
    }

    /// Marks the end of the work queued so far.
    pub fn record(&self) -> Result<Event> {
        Ok(Event { gpu: self.gpu.clone(), handle: self.gpu.card.record_event(self.raw)? })
    }

    /// Records, without running them, the launches that `work` queues on this stream.
    pub fn capture(&self, work: impl FnOnce() -> Result<()>) -> Result<GpuGraph> {
        self.capture_holding((), work)
    }

    /// As [`Self::capture`], and drops `guard` once the capture has begun.
    pub(crate) fn capture_holding<G>(&self, guard: G, work: impl FnOnce() -> Result<()>) -> Result<GpuGraph> {
        ensure!(!self.is_capturing()?, "this stream is being captured already");
        self.gpu.card.begin_capture(self.raw)?;
        drop(guard);
        // The capture ends however `work` does, or the stream would be of no more use.
        let outcome = catch_unwind(AssertUnwindSafe(work));
        let graph =
            self.gpu.card.end_capture(self.raw).map(|handle| GpuGraph { gpu: self.gpu.clone(), handle });
        outcome.unwrap_or_else(|panic| resume_unwind(panic))?;
        graph
    }
}

impl Event {
    /// Waits for this event, and gives the device's time since `start`.
    pub fn seconds_since(&self, start: &Self) -> Result<f64> {
        self.gpu.card.seconds_between(start.handle, self.handle)
    }
}

impl GpuGraph {
    /// Queues the captured launches.
    ///
    /// # Safety
    /// What each launch required holds again, and `stream` is a live stream of the same card.
    pub unsafe fn replay(&mut self, stream: RawStream) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.gpu.queue(stream, false, |_| self.gpu.card.replay(self.handle, stream)) }
    }
}

impl Drop for GpuStream {
    fn drop(&mut self) {
        self.gpu.card.destroy_stream(self.raw);
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        self.gpu.card.destroy_event(self.handle);
    }
}

impl Drop for GpuGraph {
    fn drop(&mut self) {
        self.gpu.card.destroy_graph(self.handle);
    }
}
