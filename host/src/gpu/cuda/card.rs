//! Each of a card's operations, as calls into the driver.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::{Arc, Mutex, PoisonError};

use cust::sys::{CUstream, CUstreamCaptureMode};

use super::abi::{self, stream_of};
use super::context::{Context, cu};
use super::discover::discover;
use super::driver::{Driver, call};
use super::in_flight::InFlight;
use super::modules::{self, Modules};
use super::spares::Spares;
use crate::error::{Error, Result};
use crate::gpu::card::{Card, CardFacts, Entered, Handle, Kernel, LaunchConfig, RawStream, TensorMapSpec};

/// A card, and what we loaded into its primary context.
pub struct CudaCard {
    context: Context,
    facts: CardFacts,
    modules: Modules,
    in_flight: InFlight,
    spares: Spares,
    /// Copies use this, because the default stream would wait for the application's work and break its captures.
    copies: RawStream,
}

impl CudaCard {
    /// The one instance for this ordinal. It lasts as long as the process, so no drop can pull the context or a
    /// module from under work in flight.
    pub fn shared(ordinal: usize) -> Result<Arc<Self>> {
        static CARDS: Mutex<BTreeMap<usize, Arc<CudaCard>>> = Mutex::new(BTreeMap::new());
        let mut cards = CARDS.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(card) = cards.get(&ordinal) {
            return Ok(card.clone());
        }
        let card = Arc::new(Self::open(ordinal)?);
        cards.insert(ordinal, card.clone());
        Ok(card)
    }

    fn open(ordinal: usize) -> Result<Self> {
        let driver = Driver::get()?;
        let (device, facts) = discover(driver, ordinal)?;
        let mut card = Self {
            context: Context::primary(driver, device)?,
            facts,
            modules: Modules::new(),
            in_flight: InFlight::default(),
            spares: Spares::default(),
            copies: RawStream::DEFAULT,
        };
        card.in_flight.reserve(&card.context)?;
        card.copies = card.create_stream()?;
        Ok(card)
    }

    /// Queues a copy and waits for it.
    fn copy(&self, queue: impl FnOnce(CUstream) -> Result<()>) -> Result<()> {
        self.context.beside_captures(|| queue(stream_of(self.copies)))?;
        self.synchronize(self.copies)
    }

    fn free_spares(&self, only: Option<RawStream>) {
        self.spares.take_all(only).into_iter().for_each(|address| self.free(address));
    }

    /// `None` if there is no room.
    fn try_allocate(&self, bytes: usize) -> Result<Option<u64>> {
        let mut address = 0;
        // SAFETY: it writes one address.
        match unsafe { cu!(self.context, cuMemAlloc_v2(&mut address, bytes)) } {
            Err(Error::Cuda { code: abi::ERROR_OUT_OF_MEMORY, .. }) => Ok(None),
            result => result.map(|()| Some(address)),
        }
    }
}

// What a destructor returns is dropped below: it fails only in a context that an earlier, reported error has ruined.
impl Card for CudaCard {
    fn facts(&self) -> &CardFacts {
        &self.facts
    }

    fn enter(&self, stream: RawStream) -> Result<Entered> {
        let (pushed, share) = self.context.enter(stream)?;
        Ok(Entered { pushed, sm_count: share.unwrap_or(self.facts.sm_count) })
    }

    fn note(&self, stream: RawStream) -> Result<()> {
        self.in_flight.note(&self.context, stream)
    }

    fn pop_context(&self) {
        self.context.pop();
    }

    fn allocate(&self, bytes: usize) -> Result<u64> {
        if let Some(address) = self.try_allocate(bytes)? {
            return Ok(address);
        }
        self.release_spares();
        match self.try_allocate(bytes)? {
            Some(address) => Ok(address),
            None => Err(Error::OutOfMemory { requested: bytes, free: self.free_bytes()? }),
        }
    }

    fn allocate_in_order(&self, stream: RawStream, bytes: usize) -> Result<u64> {
        self.spares.take(stream, bytes).map_or_else(|| self.allocate(Spares::block_bytes(bytes)), Ok)
    }

    fn free_in_order(&self, stream: RawStream, address: u64, bytes: usize) {
        self.spares.keep(stream, bytes, address);
    }

    fn release_spares(&self) {
        self.free_spares(None);
    }

    fn free(&self, address: u64) {
        // SAFETY: the address is from `cuMemAlloc`, and no launch of ours uses it any more.
        let _ = self
            .in_flight
            .wait(&self.context)
            .and_then(|()| unsafe { cu!(self.context, cuMemFree_v2(address)) });
    }

    fn free_bytes(&self) -> Result<Option<usize>> {
        let (mut free, mut total) = (0, 0);
        // SAFETY: it writes two sizes.
        unsafe { cu!(self.context, cuMemGetInfo_v2(&mut free, &mut total)) }?;
        Ok(Some(free))
    }

    fn write(&self, address: u64, bytes: &[u8]) -> Result<()> {
        // SAFETY: the slice outlives the copy, which is waited for.
        self.copy(|stream| unsafe {
            call!(
                self.context.driver,
                cuMemcpyHtoDAsync_v2(address, bytes.as_ptr().cast(), bytes.len(), stream)
            )
        })
    }

    fn read(&self, address: u64, bytes: &mut [u8]) -> Result<()> {
        // SAFETY: the slice outlives the copy, which is waited for.
        self.copy(|stream| unsafe {
            call!(
                self.context.driver,
                cuMemcpyDtoHAsync_v2(bytes.as_mut_ptr().cast(), address, bytes.len(), stream)
            )
        })
    }

    fn fill(&self, address: u64, bytes: usize, value: u8) -> Result<()> {
        // SAFETY: it touches no host memory.
        self.copy(|stream| unsafe {
            call!(self.context.driver, cuMemsetD8Async(address, value, bytes, stream))
        })
    }

    fn clear_in_order(&self, stream: RawStream, address: u64, bytes: usize) -> Result<()> {
        // SAFETY: it touches no host memory.
        unsafe { call!(self.context.driver, cuMemsetD8Async(address, 0, bytes, stream_of(stream))) }
    }

    fn kernel(&self, entry: &str) -> Result<Kernel> {
        self.modules.kernel(&self.context, &self.facts, entry)
    }

    fn load(&self, entries: &[&str]) -> Result<()> {
        self.modules.load_all(&self.context, &self.facts, entries)
    }

    fn kernel_from(&self, entry: &'static str, archive: &[u8]) -> Result<Kernel> {
        modules::compile(&self.context, &self.facts, entry, archive)
    }

    fn max_active_clusters(&self, kernel: Kernel, config: &LaunchConfig) -> Result<u32> {
        let (function, mut count) = (kernel.handle as _, 0);
        if config.cluster > 1 {
            let config = LaunchConfig { grid: [config.cluster, 1, 1], dependent: false, ..*config };
            // SAFETY: the kernel is loaded, and it writes one integer.
            abi::with_config(&config, RawStream::DEFAULT, |config| unsafe {
                cu!(self.context, cuOccupancyMaxActiveClusters(&mut count, function, config))
            })?;
            return Ok(count as u32);
        }
        let (threads, shared) = (config.block as i32, config.shared_bytes as usize);
        // SAFETY: the kernel is loaded, and it writes one integer.
        unsafe {
            cu!(
                self.context,
                cuOccupancyMaxActiveBlocksPerMultiprocessor(&mut count, function, threads, shared)
            )
        }?;
        Ok(count as u32 * self.facts.sm_count)
    }

    fn encode_tensor_map(&self, spec: &TensorMapSpec) -> Result<[u8; 128]> {
        // `CUtensorMapDataType` starts with the unsigned integers of 1, 2 and 4 bytes.
        let data_type = spec.element_bytes.ilog2();
        let (sizes, box_sizes, steps) =
            ([spec.columns, spec.rows], [spec.box_columns, spec.box_rows], [1, 1]);
        let (no_interleave, fill_with_zeros) = (0, 0);
        let mut map = abi::TensorMap([0; 128]);
        // SAFETY: each array has the length that rank 2 needs, and the map is aligned.
        self.context.current(|| unsafe {
            call!(
                self.context.driver,
                cuTensorMapEncodeTiled(
                    &mut map,
                    data_type,
                    2,
                    spec.address as *mut c_void,
                    sizes.as_ptr(),
                    &spec.row_pitch,
                    box_sizes.as_ptr(),
                    steps.as_ptr(),
                    no_interleave,
                    spec.swizzle as u32,
                    spec.l2_promotion as u32,
                    fill_with_zeros,
                )
            )
        })?;
        Ok(map.0)
    }

    unsafe fn launch(
        &self,
        kernel: Kernel,
        config: &LaunchConfig,
        params: *const [u8],
        stream: RawStream,
    ) -> Result<()> {
        let mut arguments = [params as *mut c_void];
        // SAFETY: the caller's promise. The driver copies the one argument before it returns.
        let mut result = abi::with_config(config, stream, |config| unsafe {
            call!(
                self.context.driver,
                cuLaunchKernelEx(config, kernel.handle as _, arguments.as_mut_ptr(), null_mut())
            )
        });
        if let Err(Error::Cuda { message, .. }) = &mut result {
            *message += &format!(" (launching {} with {config:?})", kernel.name);
        }
        result
    }

    fn create_stream(&self) -> Result<RawStream> {
        let mut stream = null_mut();
        // SAFETY: it writes one handle.
        unsafe { cu!(self.context, cuStreamCreate(&mut stream, abi::STREAM_NON_BLOCKING)) }?;
        Ok(RawStream::from_ptr(stream.cast()))
    }

    fn destroy_stream(&self, stream: RawStream) {
        self.free_spares(Some(stream));
        // SAFETY: the stream is live; the driver lets its work finish.
        let _ = unsafe { cu!(self.context, cuStreamDestroy_v2(stream_of(stream))) };
    }

    fn synchronize(&self, stream: RawStream) -> Result<()> {
        // SAFETY: the stream is live.
        unsafe { cu!(self.context, cuStreamSynchronize(stream_of(stream))) }
    }

    fn record_event(&self, stream: RawStream) -> Result<Handle> {
        let mut event = null_mut();
        // SAFETY: the first call writes the handle that the second takes, with a live stream.
        unsafe {
            cu!(self.context, cuEventCreate(&mut event, 0))?;
            cu!(self.context, cuEventRecord(event, stream_of(stream)))
                .inspect_err(|_| self.destroy_event(event as Handle))?;
        }
        Ok(event as Handle)
    }

    fn destroy_event(&self, event: Handle) {
        // SAFETY: the event is live.
        let _ = unsafe { cu!(self.context, cuEventDestroy_v2(event as _)) };
    }

    fn seconds_between(&self, start: Handle, end: Handle) -> Result<f64> {
        let mut milliseconds = 0.0;
        // SAFETY: both events are live, and it writes one float.
        unsafe {
            cu!(self.context, cuEventSynchronize(end as _))?;
            cu!(self.context, cuEventElapsedTime(&mut milliseconds, start as _, end as _))?;
        }
        Ok(f64::from(milliseconds) / 1e3)
    }

    fn is_capturing(&self, stream: RawStream) -> Result<bool> {
        self.context.current(|| self.context.is_capturing(stream))
    }

    fn begin_capture(&self, stream: RawStream) -> Result<()> {
        // Other threads may go on allocating meanwhile.
        let mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
        // SAFETY: the stream is live.
        self.context.current(|| unsafe {
            call!(self.context.driver, cuStreamBeginCapture_v2(stream_of(stream), mode))
        })
    }

    fn end_capture(&self, stream: RawStream) -> Result<Handle> {
        let (mut graph, mut executable) = (null_mut(), null_mut());
        // SAFETY: the stream is live, and an executable graph does not need the one that it was made from.
        unsafe {
            self.context
                .current(|| call!(self.context.driver, cuStreamEndCapture(stream_of(stream), &mut graph)))?;
            let made = cu!(self.context, cuGraphInstantiateWithFlags(&mut executable, graph, 0));
            let _ = cu!(self.context, cuGraphDestroy(graph));
            made.map(|()| executable as Handle)
        }
    }

    fn destroy_graph(&self, graph: Handle) {
        // SAFETY: the graph is live; the driver lets a replay finish.
        let _ = unsafe { cu!(self.context, cuGraphExecDestroy(graph as _)) };
    }

    unsafe fn replay(&self, graph: Handle, stream: RawStream) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { cu!(self.context, cuGraphLaunch(graph as _, stream_of(stream))) }
    }
}
