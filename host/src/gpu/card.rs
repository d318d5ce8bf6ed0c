//! What a card must provide, and the plain types that it takes.

use std::ffi::c_void;

use crate::error::{Result, ensure};

/// A borrowed `CUstream` or `cudaStream_t`. lowbit never destroys or synchronises it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct RawStream(pub(super) Handle);

impl RawStream {
    /// CUDA's legacy default stream.
    pub const DEFAULT: Self = Self(0);

    /// Wraps a handle. The launch that takes it states what must hold.
    pub fn from_ptr(stream: *mut c_void) -> Self {
        Self(stream as Handle)
    }

    /// The handle.
    pub fn as_ptr(self) -> *mut c_void {
        self.0 as *mut c_void
    }
}

/// What a card says of itself.
#[derive(Clone, Debug)]
pub struct CardFacts {
    /// Such as "NVIDIA H100 80GB HBM3".
    pub name: String,
    /// Whether this is the emulator.
    pub emulated: bool,
    /// Streaming multiprocessors. A stream of a green context has only some of them.
    pub sm_count: u32,
    /// Major and minor.
    pub compute_capability: (u32, u32),
    /// The most dynamic shared memory that one block may ask for.
    pub shared_bytes_per_block: u32,
    /// An SM's shared memory, of which each resident block takes 1 KiB more than it asks for.
    pub shared_bytes_per_sm: u32,
}

/// A loaded kernel. It stays valid for as long as the process runs.
#[derive(Clone, Copy, Debug)]
pub struct Kernel {
    /// The entry's name.
    pub name: &'static str,
    #[cfg_attr(not(cuda), allow(dead_code, reason = "only a real card reads it"))]
    pub(super) handle: usize,
}

/// The shape of a launch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LaunchConfig {
    /// Blocks along x, y and z. The first is a multiple of `cluster`.
    pub grid: [u32; 3],
    /// Threads a block, along x.
    pub block: u32,
    /// Blocks a cluster, along x, up to 8. With 1 there are no clusters.
    pub cluster: u32,
    /// Dynamic shared memory a block.
    pub shared_bytes: u32,
    /// Lets the kernel start before the one ahead of it ends, so every block must run `griddepcontrol.wait`.
    pub dependent: bool,
}

/// How TMA permutes a box's 16-byte chunks in shared memory. The values are `CUtensorMapSwizzle`'s.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Swizzle {
    None = 0,
    Bytes32 = 1,
    Bytes64 = 2,
    Bytes128 = 3,
}

/// How much L2 fetches at a time for TMA. The values are `CUtensorMapL2promotion`'s.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum L2Promotion {
    None = 0,
    Bytes64 = 1,
    Bytes128 = 2,
    Bytes256 = 3,
}

/// A row-major matrix that TMA moves in boxes. Loads past its edges give zeros.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TensorMapSpec {
    /// The first element; a multiple of 16.
    pub address: u64,
    /// 1, 2 or 4.
    pub element_bytes: u32,
    /// Elements a row.
    pub columns: u64,
    /// Rows.
    pub rows: u64,
    /// Bytes from one row to the next; a multiple of 16.
    pub row_pitch: u64,
    /// Elements in a row of the box.
    pub box_columns: u32,
    /// Rows of the box.
    pub box_rows: u32,
    /// The box's layout in shared memory.
    pub swizzle: Swizzle,
    /// The size of L2's fetches.
    pub l2_promotion: L2Promotion,
}

impl TensorMapSpec {
    /// The rules of `cuTensorMapEncodeTiled`, whose own error does not say which one was broken.
    pub(super) fn check(&self) -> Result<()> {
        let box_row_bytes = u64::from(self.box_columns) * u64::from(self.element_bytes);
        let rules = [
            ([1, 2, 4].contains(&self.element_bytes), "elements of 1, 2 or 4 bytes"),
            (self.address != 0 && self.address.is_multiple_of(16), "an address that is a multiple of 16"),
            (
                [self.columns, self.rows].iter().all(|size| (1..=1 << 32).contains(size)),
                "sizes from 1 to 2^32",
            ),
            (self.row_pitch.is_multiple_of(16), "a row pitch that is a multiple of 16"),
            (self.row_pitch < 1 << 40, "a row pitch under 2^40"),
            (
                self.row_pitch >= self.columns.saturating_mul(self.element_bytes.into()),
                "rows that do not overlap",
            ),
            (
                [self.box_columns, self.box_rows].iter().all(|size| (1..=256).contains(size)),
                "box sides to 256",
            ),
            (box_row_bytes.is_multiple_of(16), "box rows that are a multiple of 16 bytes"),
            (
                self.swizzle == Swizzle::None || box_row_bytes <= 16 << self.swizzle as u32,
                "box rows within the swizzle",
            ),
        ];
        for (holds, rule) in rules {
            ensure!(holds, "a tensor map needs {rule}: {self:?}");
        }
        Ok(())
    }
}

/// A stream, event or graph, as its card names it.
pub(super) type Handle = usize;

/// What a card found when it got ready to launch on a stream.
pub(super) struct Entered {
    /// Whether there is a context to pop afterwards.
    pub pushed: bool,
    /// The SMs that the stream's kernels can use.
    pub sm_count: u32,
}

/// The raw operations. Handles and addresses must be live ones of this card; the owning types see to that.
pub(super) trait Card: Send + Sync {
    fn facts(&self) -> &CardFacts;
    /// Makes a context current in which [`Self::launch`] can use this stream.
    fn enter(&self, stream: RawStream) -> Result<Entered>;
    /// Notes the work that has been queued on a stream that is still entered.
    fn note(&self, stream: RawStream) -> Result<()>;
    fn pop_context(&self);

    fn allocate(&self, bytes: usize) -> Result<u64>;
    /// First waits for all the work that [`Self::note`] has noted.
    fn free(&self, address: u64);
    /// Memory that only this stream of our own will use, and which its earlier work may be using still.
    fn allocate_in_order(&self, _stream: RawStream, bytes: usize) -> Result<u64> {
        self.allocate(bytes)
    }
    /// Takes such memory back, and need not wait.
    fn free_in_order(&self, _stream: RawStream, address: u64, _bytes: usize) {
        self.free(address);
    }
    /// Frees whatever that has kept.
    fn release_spares(&self) {}
    fn free_bytes(&self) -> Result<Option<usize>>;
    /// Only the emulator has a use for this.
    fn mark_immutable(&self, _address: u64) -> Result<()> {
        Ok(())
    }
    /// The three copies have finished when they return, and wait for no other stream.
    fn write(&self, address: u64, bytes: &[u8]) -> Result<()>;
    fn read(&self, address: u64, bytes: &mut [u8]) -> Result<()>;
    fn fill(&self, address: u64, bytes: usize, value: u8) -> Result<()>;
    /// Queues the writing of zeros on a stream that has been entered.
    fn clear_in_order(&self, stream: RawStream, address: u64, bytes: usize) -> Result<()>;

    fn kernel(&self, entry: &str) -> Result<Kernel>;
    /// Loads several kernels, sooner than one after another.
    fn load(&self, entries: &[&str]) -> Result<()>;
    fn kernel_from(&self, entry: &'static str, archive: &[u8]) -> Result<Kernel>;
    fn max_active_clusters(&self, kernel: Kernel, config: &LaunchConfig) -> Result<u32>;
    fn encode_tensor_map(&self, spec: &TensorMapSpec) -> Result<[u8; 128]>;
    /// # Safety
    /// As for `Gpu::launch`, and the stream has been entered. `params` is a pointer because a struct's padding is not initialised.
    unsafe fn launch(
        &self,
        kernel: Kernel,
        config: &LaunchConfig,
        params: *const [u8],
        stream: RawStream,
    ) -> Result<()>;

    fn create_stream(&self) -> Result<RawStream>;
    fn destroy_stream(&self, stream: RawStream);
    fn synchronize(&self, stream: RawStream) -> Result<()>;

    fn record_event(&self, stream: RawStream) -> Result<Handle>;
    fn destroy_event(&self, event: Handle);
    /// Waits for `end`.
    fn seconds_between(&self, start: Handle, end: Handle) -> Result<f64>;

    fn is_capturing(&self, stream: RawStream) -> Result<bool>;
    fn begin_capture(&self, stream: RawStream) -> Result<()>;
    fn end_capture(&self, stream: RawStream) -> Result<Handle>;
    fn destroy_graph(&self, graph: Handle);
    /// # Safety
    /// As for each launch that the graph captured, and the stream has been entered.
    unsafe fn replay(&self, graph: Handle, stream: RawStream) -> Result<()>;
}
