//! The emulator as a card. Work runs as it is queued, so streams matter only to capture.

use std::collections::{BTreeSet, HashMap};
use std::mem::MaybeUninit;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use lowbit_emulator::{self as emulator, CardError, Profile};

use super::card::{
    Card, CardFacts, Entered, Handle, Kernel, LaunchConfig, RawStream, Swizzle, TensorMapSpec,
};
use crate::error::{Error, Result};

/// What a real SM sets aside for each resident block.
const RESERVED_SHARED_BYTES: u32 = 1024;

pub struct EmulatedCard {
    card: emulator::Card,
    facts: CardFacts,
    /// Seeds each launch's schedule, so that no two are alike and yet a program repeats itself.
    launches: AtomicU64,
    objects: Mutex<Objects>,
}

#[derive(Default)]
struct Objects {
    last_handle: Handle,
    capturing: HashMap<RawStream, Vec<Recorded>>,
    graphs: HashMap<Handle, Vec<Recorded>>,
    events: HashMap<Handle, Instant>,
}

#[derive(Clone)]
struct Recorded {
    kernel: Kernel,
    config: LaunchConfig,
    params: Vec<u8>,
}

impl Objects {
    fn new_handle(&mut self) -> Handle {
        self.last_handle += 1;
        self.last_handle
    }
}

impl From<CardError> for Error {
    fn from(error: CardError) -> Self {
        match error {
            CardError::OutOfMemory { requested, free } => {
                Self::OutOfMemory { requested: requested as usize, free: Some(free as usize) }
            }
            other => Self::Emulator(other.to_string()),
        }
    }
}

impl EmulatedCard {
    pub fn new(profile: Profile) -> Self {
        let (major, minor) = profile.compute_capability;
        let facts = CardFacts {
            name: format!("an emulated sm_{major}{minor} card"),
            emulated: true,
            sm_count: profile.multiprocessors,
            compute_capability: profile.compute_capability,
            shared_bytes_per_block: profile.shared_bytes_per_block,
            shared_bytes_per_sm: profile.shared_bytes_per_block + RESERVED_SHARED_BYTES,
        };
        Self {
            card: emulator::Card::new(profile),
            facts,
            launches: AtomicU64::new(0),
            objects: Mutex::default(),
        }
    }

    fn objects(&self) -> MutexGuard<'_, Objects> {
        self.objects.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// # Safety
    /// The parameters are those of the kernel.
    unsafe fn queue(&self, launch: Recorded, stream: RawStream) -> Result<()> {
        if let Some(captured) = self.objects().capturing.get_mut(&stream) {
            captured.push(launch);
            return Ok(());
        }
        let Recorded { kernel, config, params } = launch;
        let launch = emulator::Launch {
            name: kernel.name,
            entry: entry_point(kernel.name)?,
            grid: config.grid,
            block: config.block,
            cluster: [config.cluster, 1, 1],
            shared_bytes: config.shared_bytes,
            parameters: &params,
            dependent: config.dependent,
            seed: self.launches.fetch_add(1, Ordering::Relaxed),
        };
        // SAFETY: the caller's promise; our kernels touch memory only through `arch`, and drop nothing.
        unsafe { self.card.launch(&launch) }.map_err(|fault| Error::Emulator(fault.to_string()))
    }
}

fn entry_point(name: &str) -> Result<unsafe fn(*const u8)> {
    lowbit_kernels::entry(name).ok_or_else(|| Error::Unsupported(format!("there is no kernel named {name}")))
}

/// A copy of `name` that lasts. Each kernel's is made once.
fn intern(name: &str) -> &'static str {
    static NAMES: Mutex<BTreeSet<&str>> = Mutex::new(BTreeSet::new());
    let mut names = NAMES.lock().unwrap_or_else(PoisonError::into_inner);
    let kept = names.get(name).copied().unwrap_or_else(|| String::from(name).leak());
    names.insert(kept);
    kept
}

/// A struct's bytes, with whatever its padding happens to hold.
///
/// # Safety
/// `source` is readable.
unsafe fn copy_with_padding(source: *const [u8]) -> Vec<u8> {
    let mut bytes = vec![MaybeUninit::<u8>::uninit(); source.len()];
    // SAFETY: the caller's promise. The empty `asm` may have written any byte, so afterwards all are initialised.
    unsafe {
        bytes.as_mut_ptr().cast::<u8>().copy_from_nonoverlapping(source.cast(), source.len());
        std::arch::asm!("/* {} */", in(reg) bytes.as_mut_ptr(), options(nostack, preserves_flags));
        bytes.into_iter().map(|byte| byte.assume_init()).collect()
    }
}

impl Card for EmulatedCard {
    fn facts(&self) -> &CardFacts {
        &self.facts
    }

    fn enter(&self, _: RawStream) -> Result<Entered> {
        Ok(Entered { pushed: false, sm_count: self.facts.sm_count })
    }

    fn note(&self, _: RawStream) -> Result<()> {
        Ok(())
    }

    fn pop_context(&self) {}

    fn allocate(&self, bytes: usize) -> Result<u64> {
        Ok(self.card.allocate(bytes as u64)?)
    }

    fn free(&self, address: u64) {
        self.card.free(address).expect("an allocation is freed once");
    }

    fn free_bytes(&self) -> Result<Option<usize>> {
        Ok(Some(self.card.free_bytes() as usize))
    }

    fn mark_immutable(&self, address: u64) -> Result<()> {
        Ok(self.card.mark_immutable(address)?)
    }

    fn write(&self, address: u64, bytes: &[u8]) -> Result<()> {
        Ok(self.card.write(address, bytes)?)
    }

    fn read(&self, address: u64, bytes: &mut [u8]) -> Result<()> {
        Ok(self.card.read(address, bytes)?)
    }

    fn fill(&self, address: u64, bytes: usize, value: u8) -> Result<()> {
        Ok(self.card.fill(address, bytes, value)?)
    }

    fn clear_in_order(&self, _: RawStream, address: u64, bytes: usize) -> Result<()> {
        self.fill(address, bytes, 0)
    }

    fn kernel(&self, entry: &str) -> Result<Kernel> {
        let handle = entry_point(entry)? as usize;
        Ok(Kernel { name: intern(entry), handle })
    }

    fn load(&self, entries: &[&str]) -> Result<()> {
        entries.iter().try_for_each(|entry| entry_point(entry).map(drop))
    }

    /// The emulator has the source of every kernel.
    fn kernel_from(&self, entry: &'static str, _: &[u8]) -> Result<Kernel> {
        self.kernel(entry)
    }

    /// Counts shared memory and threads. The emulator knows nothing of registers, and runs one cluster of any size,
    /// however few its SMs.
    fn max_active_clusters(&self, _: Kernel, config: &LaunchConfig) -> Result<u32> {
        let by_shared = self.facts.shared_bytes_per_sm / (config.shared_bytes + RESERVED_SHARED_BYTES);
        let blocks_per_sm = by_shared.min(2048 / config.block.max(1));
        Ok((blocks_per_sm * self.facts.sm_count / config.cluster.max(1)).max(blocks_per_sm.min(1)))
    }

    fn encode_tensor_map(&self, spec: &TensorMapSpec) -> Result<[u8; 128]> {
        let map = self.card.encode_tensor_map(&emulator::TensorMapSpec {
            address: spec.address,
            element_bytes: spec.element_bytes,
            columns: spec.columns,
            rows: spec.rows,
            row_stride_bytes: spec.row_pitch,
            box_columns: spec.box_columns,
            box_rows: spec.box_rows,
            swizzle_bytes: if spec.swizzle == Swizzle::None { 0 } else { 16 << spec.swizzle as u32 },
        })?;
        Ok(bytemuck::cast(map))
    }

    unsafe fn launch(
        &self,
        kernel: Kernel,
        config: &LaunchConfig,
        params: *const [u8],
        stream: RawStream,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.queue(Recorded { kernel, config: *config, params: copy_with_padding(params) }, stream) }
    }

    fn create_stream(&self) -> Result<RawStream> {
        Ok(RawStream(self.objects().new_handle()))
    }

    fn destroy_stream(&self, _: RawStream) {}

    fn synchronize(&self, _: RawStream) -> Result<()> {
        Ok(())
    }

    fn record_event(&self, _: RawStream) -> Result<Handle> {
        let mut objects = self.objects();
        let event = objects.new_handle();
        objects.events.insert(event, Instant::now());
        Ok(event)
    }

    fn destroy_event(&self, event: Handle) {
        self.objects().events.remove(&event);
    }

    fn seconds_between(&self, start: Handle, end: Handle) -> Result<f64> {
        let events = &self.objects().events;
        Ok((events[&end] - events[&start]).as_secs_f64())
    }

    fn is_capturing(&self, stream: RawStream) -> Result<bool> {
        Ok(self.objects().capturing.contains_key(&stream))
    }

    fn begin_capture(&self, stream: RawStream) -> Result<()> {
        self.objects().capturing.insert(stream, Vec::new());
        Ok(())
    }

    fn end_capture(&self, stream: RawStream) -> Result<Handle> {
        let mut objects = self.objects();
        let (launches, graph) = (objects.capturing.remove(&stream).unwrap_or_default(), objects.new_handle());
        objects.graphs.insert(graph, launches);
        Ok(graph)
    }

    fn destroy_graph(&self, graph: Handle) {
        self.objects().graphs.remove(&graph);
    }

    unsafe fn replay(&self, graph: Handle, stream: RawStream) -> Result<()> {
        let launches = self.objects().graphs[&graph].clone();
        // SAFETY: the caller's promise.
        launches.into_iter().try_for_each(|launch| unsafe { self.queue(launch, stream) })
    }
}
