//! Unpacks and compiles each embedded kernel on its first use.

use std::cmp::Reverse;
use std::ffi::{CStr, CString, c_void};
use std::ptr::null_mut;
use std::sync::{Mutex, OnceLock, PoisonError};
use std::thread;

use cust::sys::{CUfunction, CUfunction_attribute, CUjit_option, CUmodule};

use super::abi;
use super::context::Context;
use super::driver::{Driver, call};
use crate::error::{Error, Result};
use crate::gpu::card::{CardFacts, Kernel};

/// Entry names, in order, each with its family's archive and roughly the length of its PTX.
static PTX: &[(&str, &[u8], usize)] = include!(concat!(env!("OUT_DIR"), "/ptx.rs"));

/// One card's kernels, in the order of [`PTX`]. They are never unloaded, so a graph may outlive any layer.
pub struct Modules(Vec<Slot>);

#[derive(Default)]
struct Slot {
    kernel: OnceLock<Kernel>,
    /// Keeps two threads from compiling the same module.
    loading: Mutex<()>,
}

impl Modules {
    pub fn new() -> Self {
        Self(PTX.iter().map(|_| Slot::default()).collect())
    }

    pub fn kernel(&self, context: &Context, facts: &CardFacts, entry: &str) -> Result<Kernel> {
        self.kernel_at(context, facts, index_of(entry)?)
    }

    /// Compiles those that are missing on as many threads as there are cores, the longest first.
    pub fn load_all(&self, context: &Context, facts: &CardFacts, entries: &[&str]) -> Result<()> {
        let mut missing = entries.iter().map(|entry| index_of(entry)).collect::<Result<Vec<_>>>()?;
        missing.retain(|&index| self.0[index].kernel.get().is_none());
        if missing.is_empty() {
            return Ok(());
        }
        missing.sort_by_key(|&index| Reverse(PTX[index].2));
        let threads = thread::available_parallelism().map_or(1, usize::from).min(missing.len());
        let missing = Mutex::new(missing.into_iter());
        let next = || missing.lock().unwrap_or_else(PoisonError::into_inner).next();
        let work =
            || std::iter::from_fn(next).try_for_each(|index| self.kernel_at(context, facts, index).map(drop));
        thread::scope(|scope| {
            // If the system has no threads to spare, this one does more of the work.
            let others: Vec<_> =
                (1..threads).flat_map(|_| thread::Builder::new().spawn_scoped(scope, work)).collect();
            let own = work();
            let joined = others
                .into_iter()
                .map(|other| other.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
            joined.chain([own]).collect()
        })
    }

    fn kernel_at(&self, context: &Context, facts: &CardFacts, index: usize) -> Result<Kernel> {
        let slot = &self.0[index];
        if let Some(kernel) = slot.kernel.get() {
            return Ok(*kernel);
        }
        let _loading = slot.loading.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(kernel) = slot.kernel.get() {
            return Ok(*kernel);
        }
        let (name, archive, _) = PTX[index];
        let kernel = compile(context, facts, name, archive)?;
        Ok(*slot.kernel.get_or_init(|| kernel))
    }
}

fn index_of(entry: &str) -> Result<usize> {
    PTX.binary_search_by_key(&entry, |(name, ..)| name).map_err(|_| {
        Error::Unsupported(format!("this build has no PTX for {entry}; run `cargo xtask build-ptx`"))
    })
}

pub fn compile(context: &Context, facts: &CardFacts, name: &'static str, archive: &[u8]) -> Result<Kernel> {
    let ptx = lowbit_ptx_archive::unpack(archive, name).map_err(|error| {
        Error::Unsupported(format!("the PTX of {name} is damaged ({error}); run `cargo xtask build-ptx`"))
    })?;
    let ptx = ptx + "\0";
    let function = context.beside_captures(|| {
        let module = module_of(context.driver, name, ptx.as_bytes())?;
        function_of(context.driver, facts, module, name)
    })?;
    Ok(Kernel { name, handle: function as usize })
}

/// The driver compiles modules one at a time, but libraries side by side.
fn module_of(driver: &Driver, entry: &str, terminated_ptx: &[u8]) -> Result<CUmodule> {
    const LOG_BYTES: usize = 2048;
    // A library keeps its options, to compile again for another context, so they last as long as it does.
    let log = Box::into_raw(Box::new([0u8; LOG_BYTES]));
    let options = [CUjit_option::CU_JIT_ERROR_LOG_BUFFER, CUjit_option::CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES];
    let options = Box::leak(Box::new(options)).as_mut_ptr();
    let values = Box::leak(Box::new([log.cast(), (LOG_BYTES - 1) as *mut c_void])).as_mut_ptr();
    let (ptx, mut library, mut module) = (terminated_ptx.as_ptr().cast(), null_mut(), null_mut());
    // SAFETY: the PTX ends in NUL and the driver copies it, and the two options describe `log`.
    let mut loaded = unsafe {
        call!(driver, cuLibraryLoadData(&mut library, ptx, options, values, 2, null_mut(), null_mut(), 0))
            .and_then(|()| call!(driver, cuLibraryGetModule(&mut module, library)))
    };
    if let Err(Error::Cuda { message, .. }) = &mut loaded {
        // SAFETY: the log is never freed, and the driver has finished with it.
        let log = CStr::from_bytes_until_nul(unsafe { &*log }).unwrap_or_default().to_string_lossy();
        *message += format!(" (compiling {entry}) {log}").trim_end();
    }
    loaded.map(|()| module)
}

/// The entry, allowed all the shared memory that a block can have.
fn function_of(driver: &Driver, facts: &CardFacts, module: CUmodule, entry: &str) -> Result<CUfunction> {
    use CUfunction_attribute::*;
    let name = CString::new(entry).expect("an entry's name has no NUL");
    let (mut function, mut static_bytes) = (null_mut(), 0);
    // SAFETY: the module is loaded, and each pointer is to a local of the right type.
    unsafe {
        call!(driver, cuModuleGetFunction(&mut function, module, name.as_ptr()))?;
        call!(driver, cuFuncGetAttribute(&mut static_bytes, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function))?;
        let dynamic_bytes = facts.shared_bytes_per_block as i32 - static_bytes;
        call!(
            driver,
            cuFuncSetAttribute(function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, dynamic_bytes)
        )?;
        let carveout = CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT;
        call!(driver, cuFuncSetAttribute(function, carveout, abi::CARVEOUT_MAX_SHARED))?;
    }
    Ok(function)
}
