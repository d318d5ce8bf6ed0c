//! Opens the NVIDIA driver at run time.
//!
//! Results are integers here: a newer driver returns codes that cust's enum lacks, which is undefined behaviour.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::path::Path;
use std::sync::OnceLock;

use cust::sys::{
    self, CUcontext, CUdevice, CUdevice_attribute, CUevent, CUfunction, CUfunction_attribute, CUgraph,
    CUgraphExec, CUjit_option, CUmodule, CUstream, CUstreamCaptureMode, CUstreamCaptureStatus,
};
use libloading::Library;

use super::abi;
use crate::error::{Error, Result};

const LIBRARY: &str = "libcuda.so.1";
/// The kernels are PTX 8.4, which is CUDA 12.4's.
const OLDEST_VERSION: c_int = 12040;
const UPDATE: &str = "install NVIDIA driver R550 or newer";

macro_rules! functions {
    (
        known { $($known:ident($($known_arg:ty),*);)* }
        newer { $($newer:ident($($newer_arg:ty),*);)* }
    ) => {
        /// The driver's functions, by their versioned symbols.
        #[allow(non_snake_case)]
        pub struct Driver {
            $(pub $known: unsafe extern "C" fn($($known_arg),*) -> i32,)*
            $(pub $newer: unsafe extern "C" fn($($newer_arg),*) -> i32,)*
        }

        // Holds each name and signature against cust's bindings, without linking to it.
        $(const _: unsafe extern "C" fn($($known_arg),*) -> sys::CUresult = sys::$known;)*

        impl Driver {
            fn resolve(library: &'static Library) -> Result<Self> {
                // SAFETY: each field has the type that `cuda.h` gives its symbol.
                unsafe {
                    Ok(Self {
                        $($known: symbol(library, stringify!($known))?,)*
                        $($newer: symbol(library, stringify!($newer))?,)*
                    })
                }
            }
        }
    };
}

functions! {
    known {
        cuInit(c_uint);
        cuDeviceGetAttribute(*mut c_int, CUdevice_attribute, CUdevice);
        cuDevicePrimaryCtxRetain(*mut CUcontext, CUdevice);
        cuCtxGetCurrent(*mut CUcontext);
        cuCtxGetDevice(*mut CUdevice);
        cuCtxPushCurrent_v2(CUcontext);
        cuCtxPopCurrent_v2(*mut CUcontext);
        cuMemAlloc_v2(*mut u64, usize);
        cuMemFree_v2(u64);
        cuMemGetInfo_v2(*mut usize, *mut usize);
        cuMemcpyHtoDAsync_v2(u64, *const c_void, usize, CUstream);
        cuMemcpyDtoHAsync_v2(*mut c_void, u64, usize, CUstream);
        cuMemsetD8Async(u64, u8, usize, CUstream);
        cuModuleGetFunction(*mut CUfunction, CUmodule, *const c_char);
        cuFuncGetAttribute(*mut c_int, CUfunction_attribute, CUfunction);
        cuFuncSetAttribute(CUfunction, CUfunction_attribute, c_int);
        cuOccupancyMaxActiveBlocksPerMultiprocessor(*mut c_int, CUfunction, c_int, usize);
        cuStreamCreate(*mut CUstream, c_uint);
        cuStreamDestroy_v2(CUstream);
        cuStreamSynchronize(CUstream);
        cuEventCreate(*mut CUevent, c_uint);
        cuEventDestroy_v2(CUevent);
        cuEventRecord(CUevent, CUstream);
        cuEventQuery(CUevent);
        cuEventSynchronize(CUevent);
        cuEventElapsedTime(*mut f32, CUevent, CUevent);
        cuThreadExchangeStreamCaptureMode(*mut CUstreamCaptureMode);
        cuStreamIsCapturing(CUstream, *mut CUstreamCaptureStatus);
        cuStreamBeginCapture_v2(CUstream, CUstreamCaptureMode);
        cuStreamEndCapture(CUstream, *mut CUgraph);
        cuGraphInstantiateWithFlags(*mut CUgraphExec, CUgraph, u64);
        cuGraphDestroy(CUgraph);
        cuGraphLaunch(CUgraphExec, CUstream);
        cuGraphExecDestroy(CUgraphExec);
    }
    newer {
        cuGetErrorString(i32, *mut *const c_char);
        cuLibraryLoadData(
            *mut *mut c_void, *const c_void, *mut CUjit_option, *mut *mut c_void, c_uint,
            *mut c_uint, *mut *mut c_void, c_uint
        );
        cuLibraryGetModule(*mut CUmodule, *mut c_void);
        cuStreamGetId(CUstream, *mut u64);
        cuStreamGetGreenCtx(CUstream, *mut *mut c_void);
        cuGreenCtxGetDevResource(*mut c_void, *mut abi::Resource, c_uint);
        cuLaunchKernelEx(*const abi::Config, CUfunction, *mut *mut c_void, *mut *mut c_void);
        cuOccupancyMaxActiveClusters(*mut c_int, CUfunction, *const abi::Config);
        cuTensorMapEncodeTiled(
            *mut abi::TensorMap, c_uint, u32, *mut c_void, *const u64, *const u64, *const u32, *const u32,
            c_uint, c_uint, c_uint, c_uint
        );
    }
}

/// Calls a driver function and checks its result. It must stand in an `unsafe` block.
macro_rules! call {
    ($driver:expr, $function:ident($($argument:expr),* $(,)?)) => {
        $driver.check(stringify!($function), ($driver.$function)($($argument),*))
    };
}
pub(super) use call;

impl Driver {
    /// The driver, initialised. A failure is not remembered, so a later call tries again.
    pub fn get() -> Result<&'static Self> {
        static DRIVER: OnceLock<Driver> = OnceLock::new();
        if let Some(driver) = DRIVER.get() {
            return Ok(driver);
        }
        let library = library()?;
        // The version comes first, because an old driver also lacks functions.
        check_version(library)?;
        let driver = Self::resolve(library)?;
        // SAFETY: it takes only flags.
        match unsafe { call!(driver, cuInit(0)) } {
            Ok(()) => Ok(DRIVER.get_or_init(|| driver)),
            Err(Error::Cuda { code: abi::ERROR_NO_DEVICE, .. }) => Err(Error::NoGpu(
                "the driver sees no GPU; check `nvidia-smi` and CUDA_VISIBLE_DEVICES".into(),
            )),
            Err(error) => Err(Error::Driver(format!(
                "{error}; check that `nvidia-smi` works (a driver update needs a reboot)"
            ))),
        }
    }

    /// Turns a result code into a `Result`.
    #[inline]
    pub fn check(&self, call: &'static str, code: i32) -> Result<()> {
        if code == 0 { Ok(()) } else { Err(self.error(call, code)) }
    }

    #[cold]
    fn error(&self, call: &'static str, code: i32) -> Error {
        let mut text = std::ptr::null();
        // SAFETY: the driver leaves null or a static C string in `text`.
        let description = unsafe {
            (self.cuGetErrorString)(code, &mut text);
            if text.is_null() { c"unknown error" } else { CStr::from_ptr(text) }
        };
        let advice = match code {
            abi::ERROR_OUT_OF_MEMORY => "; free some of the GPU's memory",
            700 | 716 => "; check the pointers, strides and sizes of raw launches, and restart the process",
            900..=908 => "; call `prepare` first, and only `launch` while a stream is being captured",
            _ => "",
        };
        Error::Cuda { call, code, message: format!("{}{advice}", description.to_string_lossy()) }
    }
}

/// The driver's library, which stays open for good.
pub fn library() -> Result<&'static Library> {
    static OPENED: OnceLock<Library> = OnceLock::new();
    if let Some(library) = OPENED.get() {
        return Ok(library);
    }
    let library = open(LIBRARY, Path::new("/dev/nvidiactl").exists())?;
    Ok(OPENED.get_or_init(|| library))
}

fn open(name: &str, has_gpu: bool) -> Result<Library> {
    // SAFETY: the driver's initialisers are sound to run.
    unsafe { Library::new(name) }.map_err(|error| {
        let reason = error.to_string();
        // The loader names the file that it missed, which may be one that the driver depends on.
        let absent = reason.contains(&format!("{name}: ")) && reason.contains("No such file");
        if absent && !has_gpu {
            Error::NoGpu(format!("{name} was not found; {UPDATE}"))
        } else {
            Error::Driver(format!("{reason}; {UPDATE}"))
        }
    })
}

/// # Safety
/// `F` is the symbol's function pointer type.
pub unsafe fn symbol<F: Copy>(library: &'static Library, name: &str) -> Result<F> {
    // SAFETY: the caller's promise, and the library is never closed.
    match unsafe { library.get::<F>(name.as_bytes()) } {
        Ok(function) => Ok(*function),
        Err(_) => Err(Error::Driver(format!("{LIBRARY} has no {name}; {UPDATE}"))),
    }
}

fn check_version(library: &'static Library) -> Result<()> {
    let mut version = 0;
    // SAFETY: this is the function's type, and it works before `cuInit`.
    let code = unsafe {
        symbol::<unsafe extern "C" fn(*mut c_int) -> i32>(library, "cuDriverGetVersion")?(&mut version)
    };
    let problem = match code {
        0 if version >= OLDEST_VERSION => return Ok(()),
        0 => format!(
            "it supports CUDA {}.{}, and lowbit needs 12.4; {UPDATE}",
            version / 1000,
            version % 1000 / 10
        ),
        abi::ERROR_STUB_LIBRARY => {
            format!("{LIBRARY} is the toolkit's stub; take its `stubs` folder out of LD_LIBRARY_PATH")
        }
        _ => format!("cuDriverGetVersion failed with CUDA error {code}; {UPDATE}"),
    };
    Err(Error::Driver(problem))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missing_driver_is_broken_only_where_there_is_a_gpu() {
        let error = open("libcuda-absent.so.1", false).unwrap_err();
        assert!(matches!(error, Error::NoGpu(_)) && error.to_string().contains("R550"), "{error}");
        assert!(matches!(open("libcuda-absent.so.1", true), Err(Error::Driver(_))));
    }
}
