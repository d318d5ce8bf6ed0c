//! A `libcuda.so.1` for tests. It keeps memory on the host, runs no kernel, and insists on what the real one
//! insists on. `MOCK_CUDA` picks a fault. Struct offsets are those of `cuda.h` 12.4.
#![allow(non_snake_case, unsafe_op_in_unsafe_fn)]

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::ffi::{CStr, c_char};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

const MEMORY_BYTES: usize = 64 << 20;
const PRIMARY_CONTEXT: usize = 0xc0;
/// A green context, and its one stream besides the default.
const GREEN_CONTEXT: usize = 0x9e;
const GREEN_STREAM: usize = 0x6000;
const GREEN_SMS: u32 = 24;
const INVALID_VALUE: i32 = 1;
const RELAXED: i32 = 2;

static MEMORY: Mutex<BTreeMap<usize, Vec<u8>>> = Mutex::new(BTreeMap::new());
static CALLS: Mutex<BTreeMap<&str, usize>> = Mutex::new(BTreeMap::new());
static LAST_LAUNCH: Mutex<[usize; 7]> = Mutex::new([0; 7]);
static NEXT_HANDLE: AtomicUsize = AtomicUsize::new(0x1000);
/// Whether some other thread is capturing in global mode.
static CAPTURING_GLOBALLY: AtomicBool = AtomicBool::new(false);
/// For each stream, the launches queued and those waited for. A launch ends only once it is waited for.
static STREAMS: Mutex<BTreeMap<usize, [usize; 2]>> = Mutex::new(BTreeMap::new());
/// For each event, its stream and the launches before it.
static EVENTS: Mutex<BTreeMap<usize, [usize; 2]>> = Mutex::new(BTreeMap::new());

thread_local! {
    static CONTEXTS: RefCell<Vec<usize>> = const { RefCell::new(Vec::new()) };
    static CAPTURING: Cell<bool> = const { Cell::new(false) };
    static CAPTURE_MODE: Cell<i32> = const { Cell::new(0) };
}

fn fault(name: &str) -> bool {
    std::env::var("MOCK_CUDA").is_ok_and(|fault| fault == name)
}

fn current_context() -> usize {
    CONTEXTS.with_borrow(|stack| stack.last().copied().unwrap_or(0))
}

fn count(name: &'static str) {
    *CALLS.lock().unwrap().entry(name).or_default() += 1;
}

/// Whether a call that may wait is forbidden now, which ruins the capture.
fn ruins_a_capture() -> bool {
    let ruins = (CAPTURING.get() || CAPTURING_GLOBALLY.load(SeqCst)) && CAPTURE_MODE.get() != RELAXED;
    if ruins {
        count("ruined capture");
    }
    ruins
}

fn is_green(stream: usize) -> bool {
    stream == GREEN_STREAM || stream == 0 && current_context() == GREEN_CONTEXT
}

/// Ends a stream's launches up to this one.
fn finish(stream: usize, launches: usize) -> i32 {
    if let Some([queued, ended]) = STREAMS.lock().unwrap().get_mut(&stream) {
        *ended = launches.min(*queued).max(*ended);
    }
    0
}

fn free_bytes() -> usize {
    MEMORY_BYTES - MEMORY.lock().unwrap().values().map(Vec::len).sum::<usize>()
}

fn is_mapped(address: usize, bytes: usize) -> bool {
    let memory = MEMORY.lock().unwrap();
    let block = memory.range(..=address).next_back();
    block.is_some_and(|(start, block)| address + bytes <= start + block.len() - 256)
}

unsafe fn put<T>(to: *mut T, value: T) -> i32 {
    *to = value;
    0
}

unsafe fn new_handle(to: *mut usize) -> i32 {
    put(to, NEXT_HANDLE.fetch_add(8, SeqCst))
}

/// Defines functions that count their calls, and return `$code` while `$refused` holds.
macro_rules! functions {
    (refuse with $code:literal if $refused:expr; $($name:ident($($arg:tt: $type:ty),*) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($arg: $type),*) -> i32 {
            count(stringify!($name));
            if $refused { $code } else { $body }
        }
    )*};
}

functions! {
    refuse with 34 if fault("stub");
    cuDriverGetVersion(version: *mut i32) { put(version, if fault("old") { 12020 } else { 13000 }) }
    cuInit(_: u32) {
        let codes = [("no-device", 100), ("mismatch", 803), ("future-code", 4242)];
        codes.into_iter().find(|(name, _)| fault(name)).map_or(0, |(_, code)| code)
    }
    cuGetErrorString(code: i32, text: *mut *const c_char) {
        match code {
            803 => put(text, c"unsupported display driver / cuda driver combination".as_ptr()),
            _ => put(text, std::ptr::null()) + INVALID_VALUE,
        }
    }
    cuDeviceGetCount(count: *mut i32) { put(count, 1) }
    cuDeviceGet(device: *mut i32, ordinal: i32) { if ordinal == 0 { put(device, 0) } else { 101 } }
    cuDeviceGetName(name: *mut [u8; 9], _: i32, _: i32) { put(name, *b"Mock GPU\0") }
    cuDeviceGetAttribute(value: *mut i32, attribute: i32, _: i32) {
        let (major, minor) = if fault("turing") { (7, 5) } else if fault("ada") { (8, 9) } else { (9, 0) };
        let shared = if major == 9 { 227 << 10 } else { 99 << 10 };
        let facts = [(16, 132), (75, major), (76, minor), (81, shared + 1024), (97, shared)];
        facts.into_iter().find(|fact| fact.0 == attribute).map_or(INVALID_VALUE, |fact| put(value, fact.1))
    }
    cuDevicePrimaryCtxRetain(context: *mut usize, _: i32) { put(context, PRIMARY_CONTEXT) }
}

functions! {
    refuse with 0 if false;
    cuCtxGetCurrent(context: *mut usize) { put(context, current_context()) }
    cuCtxGetDevice(device: *mut i32) { put(device, 0) }
    cuThreadExchangeStreamCaptureMode(mode: *mut i32) { put(mode, CAPTURE_MODE.replace(*mode)) }
    cuCtxPushCurrent_v2(context: usize) { CONTEXTS.with_borrow_mut(|stack| stack.push(context)); 0 }
    cuCtxPopCurrent_v2(context: *mut usize) { CONTEXTS.with_borrow_mut(Vec::pop).map_or(201, |top| put(context, top)) }
}

// What needs our context, and is not allowed during a capture unless the thread is in relaxed mode.
functions! {
    refuse with 201 if current_context() != PRIMARY_CONTEXT || ruins_a_capture();
    cuMemAlloc_v2(address: *mut usize, bytes: usize) {
        if bytes == 0 { return INVALID_VALUE }
        if bytes.saturating_add(256) > free_bytes() { return 2 }
        let block = vec![0xff; bytes + 256];
        let start = (block.as_ptr() as usize).next_multiple_of(256);
        MEMORY.lock().unwrap().insert(start, block);
        put(address, start)
    }
    cuMemFree_v2(address: usize) {
        if STREAMS.lock().unwrap().values().any(|[queued, ended]| ended < queued) { count("early free") }
        MEMORY.lock().unwrap().remove(&address).map_or(INVALID_VALUE, |_| 0)
    }
    cuMemGetInfo_v2(free: *mut usize, total: *mut usize) { put(free, free_bytes()) + put(total, MEMORY_BYTES) }
    cuMemcpyHtoDAsync_v2(to: *mut u8, from: *const u8, bytes: usize, _: usize) {
        if is_mapped(to as usize, bytes) { to.copy_from(from, bytes); 0 } else { INVALID_VALUE }
    }
    cuMemcpyDtoHAsync_v2(to: *mut u8, from: *const u8, bytes: usize, _: usize) {
        if is_mapped(from as usize, bytes) { to.copy_from(from, bytes); 0 } else { INVALID_VALUE }
    }
    cuMemsetD8Async(to: *mut u8, value: u8, bytes: usize, _: usize) {
        if is_mapped(to as usize, bytes) { to.write_bytes(value, bytes); 0 } else { INVALID_VALUE }
    }
    cuLibraryLoadData(library: *mut *const c_char, ptx: *const c_char, options: *const [i32; 2], values: *const *mut [u8; 13], count: u32) {
        if count != 2 || *options != [5, 6] { return INVALID_VALUE }
        if fault("bad-ptx") { return put(*values, *b"ptxas fatal!\0") + 218 }
        put(library, CStr::from_ptr(ptx).to_owned().into_raw())
    }
    cuLibraryGetModule(module: *mut *const c_char, library: *const c_char) { put(module, library) }
    cuModuleGetFunction(function: *mut usize, ptx: *const c_char, name: *const c_char) {
        let entry = format!(".entry {}(", CStr::from_ptr(name).to_string_lossy());
        if !CStr::from_ptr(ptx).to_string_lossy().contains(&entry) { return 500 }
        // A function is its limit of dynamic shared memory.
        put(function, Box::into_raw(Box::new(48u32 << 10)) as usize)
    }
    cuStreamSynchronize(stream: usize) { finish(stream, usize::MAX) }
    cuEventSynchronize(event: usize) { let [stream, launches] = EVENTS.lock().unwrap()[&event]; finish(stream, launches) }
    cuEventQuery(event: usize) {
        let [stream, launches] = EVENTS.lock().unwrap()[&event];
        if STREAMS.lock().unwrap()[&stream][1] < launches { 600 } else { 0 }
    }
}

functions! {
    refuse with 201 if ![PRIMARY_CONTEXT, GREEN_CONTEXT].contains(&current_context());
    cuStreamGetId(stream: usize, id: *mut u64) { put(id, stream as u64) }
    cuStreamGetGreenCtx(stream: usize, green: *mut usize) { put(green, if is_green(stream) { GREEN_CONTEXT } else { 0 }) }
    cuGreenCtxGetDevResource(green: usize, resource: *mut [u32; 36], kind: u32) {
        if (green, kind) == (GREEN_CONTEXT, 1) { put(&mut (*resource)[24], GREEN_SMS) } else { INVALID_VALUE }
    }
    cuStreamBeginCapture_v2(_: usize, _: i32) { CAPTURING.set(true); 0 }
    cuStreamIsCapturing(_: usize, status: *mut i32) { put(status, CAPTURING.get().into()) }
    cuGraphLaunch(_: usize, stream: usize) { STREAMS.lock().unwrap().entry(stream).or_default()[0] += 1; 0 }
    cuFuncGetAttribute(value: *mut i32, attribute: i32, _: usize) { if attribute == 1 { put(value, 0) } else { INVALID_VALUE } }
    cuFuncSetAttribute(function: *mut i32, attribute: i32, value: i32) {
        match attribute { 8 if value <= 227 << 10 => put(function, value), 9 if value <= 100 => 0, _ => INVALID_VALUE }
    }
    cuOccupancyMaxActiveBlocksPerMultiprocessor(count: *mut i32, _: usize, _: i32, shared: usize) {
        put(count, if shared > 113 << 10 { 1 } else { 2 })
    }
    cuOccupancyMaxActiveClusters(count: *mut i32, _: usize, config: *const u8) {
        attribute(config, 4).map_or(912, |cluster| put(count, 128 / cluster as i32))
    }
    cuTensorMapEncodeTiled(
        map: *mut [u64; 16], data_type: u32, rank: u32, address: u64, sizes: *const [u64; 2], pitch: *const u64,
        box_sizes: *const [u32; 2], steps: *const [u32; 2], interleave: u32, swizzle: u32, promotion: u32, fill: u32
    ) {
        if map as usize % 64 != 0 || rank != 2 || *steps != [1, 1] || interleave != 0 || fill != 0 { return INVALID_VALUE }
        let (sizes, box_sizes) = (*sizes, (*box_sizes).map(u64::from));
        let fields = [data_type.into(), address, sizes[0], sizes[1], *pitch, box_sizes[0], box_sizes[1], swizzle.into(), promotion.into()];
        (&mut *map)[..9].copy_from_slice(&fields);
        0
    }
    cuLaunchKernelEx(config: *const u8, function: *const u32, params: *const *const u8, extra: usize) {
        let ([grid, grid_y, grid_z, block, block_y, block_z, shared], stream) = (field::<[u32; 7]>(config, 0), field(config, 32));
        let (cluster, dependent) = (attribute(config, 4).unwrap_or(1), attribute(config, 6).unwrap_or(0));
        let valid = grid * grid_y * grid_z > 0 && grid % cluster == 0 && (1..=1024).contains(&(block * block_y * block_z));
        if !valid || shared > *function || (*params).is_null() || extra != 0 { return INVALID_VALUE }
        if is_green(stream) && cluster > 2 { return 912 }
        if !CAPTURING.get() { STREAMS.lock().unwrap().entry(stream).or_default()[0] += 1 }
        let [grid, block, shared, cluster, dependent] = [grid, block, shared, cluster, dependent].map(|value| value as usize);
        *LAST_LAUNCH.lock().unwrap() = [grid, block, shared, cluster, dependent, stream, field::<u64>(*params, 0) as usize];
        0
    }
    cuStreamCreate(stream: *mut usize, flags: u32) { if flags == 1 { new_handle(stream) } else { INVALID_VALUE } }
    cuStreamDestroy_v2(_: usize) { 0 }
    cuEventCreate(event: *mut usize, _: u32) { new_handle(event) }
    cuEventDestroy_v2(_: usize) { 0 }
    cuEventRecord(event: usize, stream: usize) {
        let launches = STREAMS.lock().unwrap().entry(stream).or_default()[0];
        EVENTS.lock().unwrap().insert(event, [stream, launches]);
        0
    }
    cuEventElapsedTime(milliseconds: *mut f32, start: usize, end: usize) { put(milliseconds, if start < end { 0.5 } else { -0.5 }) }
    cuStreamEndCapture(_: usize, graph: *mut usize) { if CAPTURING.replace(false) { new_handle(graph) } else { 401 } }
    cuGraphInstantiateWithFlags(executable: *mut usize, _: usize, _: u64) { new_handle(executable) }
    cuGraphDestroy(_: usize) { 0 }
    cuGraphExecDestroy(_: usize) { 0 }
}

unsafe fn field<T>(base: *const u8, offset: usize) -> T {
    base.add(offset).cast::<T>().read_unaligned()
}

/// The first integer of a `CUlaunchConfig`'s attribute.
unsafe fn attribute(config: *const u8, id: u32) -> Option<u32> {
    let (list, count): (*const u8, u32) = (field(config, 40), field(config, 48));
    (0..count as usize).find(|i| field::<u32>(list, i * 72) == id).map(|i| field(list, i * 72 + 8))
}

#[unsafe(no_mangle)]
extern "C" fn mock_capture_globally(capturing: bool) {
    CAPTURING_GLOBALLY.store(capturing, SeqCst);
}

/// How many calls there were to functions whose names start so, or cases of "ruined capture" or "early free".
#[unsafe(no_mangle)]
unsafe extern "C" fn mock_calls(prefix: *const c_char) -> usize {
    let prefix = CStr::from_ptr(prefix).to_str().unwrap();
    CALLS.lock().unwrap().iter().filter(|(name, _)| name.starts_with(prefix)).map(|(_, count)| count).sum()
}

/// Grid, block, shared bytes, cluster, dependent, stream, and the first eight bytes of the parameters.
#[unsafe(no_mangle)]
unsafe extern "C" fn mock_last_launch(launch: *mut [usize; 7]) {
    *launch = *LAST_LAUNCH.lock().unwrap();
}
