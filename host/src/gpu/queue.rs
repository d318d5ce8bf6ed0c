//! Launching kernels on a stream.

use super::card::{Card, Entered, Kernel, LaunchConfig, RawStream};
use super::handle::Gpu;
use crate::error::Result;

/// A stream that is ready for launches.
#[derive(Debug)]
pub struct Queue<'a> {
    /// The stream's card.
    pub gpu: &'a Gpu,
    /// The SMs that its kernels can use: the card's, or a green context's share of them.
    pub sm_count: u32,
    stream: RawStream,
    dependent: bool,
}

/// The shape of a launch along one axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Grid {
    /// Blocks, a multiple of `cluster`.
    pub blocks: u32,
    /// Threads a block.
    pub threads: u32,
    /// Blocks a cluster.
    pub cluster: u32,
    /// Dynamic shared memory a block.
    pub shared_bytes: u32,
}

impl Gpu {
    /// Lends the stream to `work`. Memory that is freed afterwards waits for whatever `work` queued.
    ///
    /// With `dependent`, each kernel may start before the one ahead of it ends, if the card can do that.
    ///
    /// # Safety
    /// `stream` is a live stream of this card.
    pub unsafe fn queue<T>(
        &self,
        stream: RawStream,
        dependent: bool,
        work: impl FnOnce(&Queue) -> Result<T>,
    ) -> Result<T> {
        let dependent = dependent && self.target().dependent_launch;
        self.entered(stream, |sm_count| {
            let result = work(&Queue { gpu: self, sm_count, stream, dependent });
            // A call that failed may have queued a part of its work.
            let noted = self.card.note(stream);
            result.and_then(|value| noted.map(|()| value))
        })
    }

    /// Keeps a context of the card current on this thread while `work` runs.
    pub fn bound<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        self.entered(RawStream::DEFAULT, |_| work())
    }

    fn entered<T>(&self, stream: RawStream, work: impl FnOnce(u32) -> Result<T>) -> Result<T> {
        struct Restore<'a>(&'a dyn Card);
        impl Drop for Restore<'_> {
            fn drop(&mut self) {
                self.0.pop_context();
            }
        }
        let Entered { pushed, sm_count } = self.card.enter(stream)?;
        let _restore = pushed.then(|| Restore(&*self.card));
        work(sm_count)
    }

    /// Queues one kernel. It does not allocate, copy or wait.
    ///
    /// # Safety
    /// `P` is the kernel's parameter struct, `kernel` and `stream` are this card's, and the memory that `params`
    /// names stays valid, and free of races, until the kernel ends.
    pub unsafe fn launch<P>(
        &self,
        kernel: Kernel,
        config: &LaunchConfig,
        params: &P,
        stream: RawStream,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.queue(stream, false, |queue| queue.launch_loaded(kernel, config, params)) }
    }
}

impl Queue<'_> {
    /// Queues the kernel with this entry name, after loading it if this is its first use.
    ///
    /// # Safety
    /// As for [`Gpu::launch`].
    pub unsafe fn launch<P>(&self, entry: &str, grid: Grid, params: &P) -> Result<()> {
        let config = LaunchConfig {
            grid: [grid.blocks, 1, 1],
            block: grid.threads,
            cluster: grid.cluster,
            shared_bytes: grid.shared_bytes,
            dependent: self.dependent,
        };
        // SAFETY: the caller's promise.
        unsafe { self.launch_loaded(self.gpu.kernel(entry)?, &config, params) }
    }

    /// # Safety
    /// As for [`Gpu::launch`].
    unsafe fn launch_loaded<P>(&self, kernel: Kernel, config: &LaunchConfig, params: &P) -> Result<()> {
        let params = std::ptr::slice_from_raw_parts(std::ptr::from_ref(params).cast::<u8>(), size_of::<P>());
        // SAFETY: the caller's promise, `params` points at a live `P`, and a queue's stream has been entered.
        unsafe { self.gpu.card.launch(kernel, config, params, self.stream) }
    }
}
