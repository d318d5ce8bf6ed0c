//! Queues of work, and graphs captured from them.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::buffer::Buffer;
use crate::error::{Error, Result, ensure};
use crate::gpu::{Gpu, GpuGraph, GpuStream, RawStream};

/// A queue whose work runs in order. Clones are the same stream.
///
/// Each [`Tensor`](crate::Tensor) belongs to one stream, and a layer runs on the stream of its input. That is what keeps the safe
/// API free of races. On the CPU and the emulator, work has finished when its call returns.
///
/// ```
/// # let device = lowbit::Device::best()?;
/// let stream = device.new_stream()?;
/// let mut x = stream.zeros::<lowbit::bf16>([4, 64])?;
/// x.move_to(device.stream())?;
/// # Ok::<(), lowbit::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Stream(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    card: Option<(Gpu, Arc<GpuStream>)>,
    /// Serves every layer that runs here through the safe API, and only grows.
    workspace: Mutex<Option<Buffer>>,
}

/// Captured launches, which a GPU replays with almost no host time.
#[derive(Debug)]
pub struct Graph {
    graph: GpuGraph,
    stream: Stream,
}

impl Stream {
    pub(crate) fn on_cpu() -> Self {
        Self(Arc::new(Shared { card: None, workspace: Mutex::default() }))
    }

    pub(crate) fn on_gpu(gpu: &Gpu) -> Result<Self> {
        let card = Some((gpu.clone(), Arc::new(gpu.stream()?)));
        Ok(Self(Arc::new(Shared { card, workspace: Mutex::default() })))
    }

    /// Waits for all queued work, and reports a kernel's failure.
    pub fn synchronize(&self) -> Result<()> {
        self.0.card.as_ref().map_or(Ok(()), |(_, stream)| stream.synchronize())
    }

    /// The handle, for the [launch API](crate::launch). It is valid while the stream or one of its tensors lives.
    pub fn raw(&self) -> RawStream {
        self.0.card.as_ref().map_or(RawStream::DEFAULT, |(_, stream)| stream.raw())
    }

    /// Records, without running them, the [launches](crate::Linear::launch) that `work` queues on this stream.
    /// Meanwhile the stream refuses the safe API's calls, and any wait.
    ///
    /// # Errors
    /// If `work` fails, and on the CPU, which has no graphs. The stream stays usable.
    pub fn capture(&self, work: impl FnOnce(RawStream) -> Result<()>) -> Result<Graph> {
        let Some((_, stream)) = &self.0.card else {
            return Err(Error::Unsupported(
                "the CPU device has no graphs; launch the layers directly".into(),
            ));
        };
        // The lock keeps the capture from beginning in the middle of another thread's call.
        let graph = stream.capture_holding(self.workspace(), || work(stream.raw()))?;
        Ok(Graph { graph, stream: self.clone() })
    }

    pub(crate) fn gpu(&self) -> Option<&Gpu> {
        self.0.card.as_ref().map(|(gpu, _)| gpu)
    }

    /// Refuses `what`, which is on this stream, unless `gpu` is this stream's device.
    pub(crate) fn check_device(&self, what: &str, gpu: Option<&Gpu>) -> Result<()> {
        let same = match (self.gpu(), gpu) {
            (Some(ours), Some(theirs)) => ours.same_card(theirs),
            (ours, theirs) => ours.is_none() && theirs.is_none(),
        };
        ensure!(same, "{what} is on another device; upload it to this one");
        Ok(())
    }

    /// Refuses `what`, which is on this stream, unless x's stream is the same.
    pub(crate) fn check_same(&self, what: &str, stream_of_x: &Self) -> Result<()> {
        self.check_device(what, stream_of_x.gpu())?;
        ensure!(
            Arc::ptr_eq(&self.0, &stream_of_x.0),
            "{what} and x belong to different streams; move one with `Tensor::move_to`"
        );
        Ok(())
    }

    /// Memory for what the next call here writes. It may be an earlier result's, which queued work still uses.
    pub(crate) fn result(&self, bytes: usize) -> Result<Buffer> {
        match &self.0.card {
            Some((gpu, stream)) => gpu.allocate_in_order(stream, bytes).map(Buffer::Gpu),
            None => Buffer::new(None, bytes),
        }
    }

    /// The same, for a call that may leave a part unwritten.
    pub(crate) fn zeroed_result(&self, bytes: usize) -> Result<Buffer> {
        let buffer = self.result(bytes)?;
        if let (Buffer::Gpu(allocation), Some((_, stream))) = (&buffer, &self.0.card) {
            self.run(0, |_| allocation.clear_in_order(stream))?;
        }
        Ok(buffer)
    }

    fn workspace(&self) -> MutexGuard<'_, Option<Buffer>> {
        self.0.workspace.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Makes a call of the safe API, and lends it a workspace's address. The lock keeps another thread's kernels
    /// from coming between those of `work`.
    pub(crate) fn run(&self, bytes: usize, work: impl FnOnce(u64) -> Result<()>) -> Result<()> {
        // The CPU needs no workspace, and so no lock that a forked child could find held.
        let Some((_, stream)) = &self.0.card else { return work(0) };
        let mut workspace = self.workspace();
        ensure!(
            !stream.is_capturing()?,
            "x's stream is being captured, so this call would write nothing; a graph takes only the launch API"
        );
        if workspace.as_ref().map_or(0, Buffer::bytes) < bytes {
            // Freed first, so that the two need not fit at once.
            *workspace = None;
            *workspace = Some(Buffer::new(self.gpu(), bytes)?);
        }
        work(workspace.as_ref().map_or(0, Buffer::address))
    }
}

impl Graph {
    /// Queues the launches on the stream that captured them. They read whatever their memory holds by then.
    ///
    /// # Safety
    /// What each captured launch required holds again: its layer and all its memory are alive, and nothing races it.
    pub unsafe fn replay(&mut self) -> Result<()> {
        // SAFETY: the caller's promise, and the graph keeps its stream alive.
        unsafe { self.graph.replay(self.stream.raw()) }
    }
}
