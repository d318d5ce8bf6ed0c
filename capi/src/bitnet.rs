//! BitNet's own call, and one like it that takes parts of any size.

use std::ffi::{CStr, c_int, c_void};
use std::io::Write;
use std::sync::{Mutex, OnceLock, PoisonError};

use libloading::Library;
use lowbit::backend::Backend;
use lowbit::backend::bitnet::{Bitnet, Task};
use lowbit::{Device, Error, RawStream, Result};
use lowbit_kernels::bitnet::{BitnetParams, MAX_K, MAX_PARTS, TILE_COLUMNS, TILE_ROWS, TOKENS};

use crate::device::LowbitDevice;
use crate::pointer::{array, borrow, checked_address};
use crate::status::{LowbitStatus, guard, lowbit_last_error};

/// The shapes that BitNet cuts into equal parts with a scale each. Every other has one scale.
const FUSED_SHAPES: [([c_int; 2], c_int); 4] =
    [([3840, 2560], 3), ([13824, 2560], 2), ([4800, 3200], 6), ([20480, 3200], 2)];

/// `y = bf16(x w^T / s * ws)` on BitNet's packed weights. The matrices are dense, and on the device.
#[repr(C)]
pub struct LowbitBitnet {
    /// `[M, K]`, at a multiple of 16 bytes.
    pub x: *const i8,
    /// BitNet's `[N, K / 4]` bytes, at a multiple of 16.
    pub w: *const i8,
    /// bf16 `[M, N]`.
    pub y: *mut c_void,
    /// bf16 `[M]`.
    pub s: *const c_void,
    /// A bf16 for each part.
    pub ws: *const c_void,
    /// Tokens, from 0.
    pub m: c_int,
    /// A multiple of 16.
    pub n: c_int,
    /// A multiple of 32, up to 2^19.
    pub k: c_int,
    /// From 1 to 8.
    pub parts: usize,
    /// In host memory: each part's rows, which add up to N.
    pub part_rows: *const c_int,
    /// A `cudaStream_t`.
    pub stream: *mut c_void,
}

impl LowbitBitnet {
    /// `None` where there are no tokens.
    unsafe fn params(&self) -> Result<Option<BitnetParams>> {
        let Self { m, n, k, parts, .. } = *self;
        let fits = |size: c_int, step: u32| size > 0 && (size as u32).is_multiple_of(step);
        if m < 0 || !fits(n, TILE_ROWS) || !fits(k, TILE_COLUMNS) || k as u32 > MAX_K {
            return Err(Error::Invalid(format!(
                "M, N and K are {m}, {n} and {k}; BitNet's packing needs M from 0, N a multiple of {TILE_ROWS}, and K \
                 a multiple of {TILE_COLUMNS} up to {MAX_K}. A ternary layer takes any shape"
            )));
        }
        if !(1..=MAX_PARTS).contains(&parts) {
            return Err(Error::Invalid(format!(
                "there are {parts} parts, but must be from 1 to {MAX_PARTS}"
            )));
        }
        // SAFETY: the crate's rule.
        let rows = unsafe { array("part_rows", self.part_rows, parts) }?;
        if rows.iter().any(|&rows| rows <= 0)
            || rows.iter().copied().map(i64::from).sum::<i64>() != i64::from(n)
        {
            return Err(Error::Invalid(format!(
                "the parts have {rows:?} rows, but must each have some, {n} in all"
            )));
        }
        if m == 0 {
            return Ok(None);
        }
        Ok(Some(BitnetParams {
            x: checked_address("x", self.x, 16)?,
            weights: checked_address("w", self.w, 16)?,
            y: checked_address("y", self.y, 2)?,
            x_scales: checked_address("s", self.s, 2)?,
            weight_scales: checked_address("ws", self.ws, 2)?,
            m: m as u32,
            n: n as u32,
            k: k as u32,
            token_tiles: (m as u32).div_ceil(TOKENS),
            part_ends: std::array::from_fn(|part| rows.iter().take(part + 1).sum::<c_int>() as u32),
        }))
    }
}

unsafe fn launch(device: &LowbitDevice, params: &BitnetParams, stream: *mut c_void) -> Result<()> {
    let gpu = device.gpu("BitNet's packing")?;
    let task = Task { target: gpu.target(), m: params.m, n: params.n };
    // SAFETY: the task is that of the parameters, and the crate's rule covers the stream and the memory.
    unsafe { gpu.queue(RawStream::from_ptr(stream), true, |queue| Bitnet.run(&task, (queue, params))) }
}

/// Queues a product on BitNet's packed weights, whose parts may differ in size. The first call loads a kernel.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lowbit_bitnet_launch(
    device: *const LowbitDevice,
    operands: *const LowbitBitnet,
) -> LowbitStatus {
    // SAFETY: the crate's rule.
    guard(|| unsafe {
        let (device, operands) = (borrow("device", device)?, borrow("operands", operands)?);
        operands.params()?.map_or(Ok(()), |params| launch(device, &params, operands.stream))
    })
}

/// BitNet's own call: `lowbit_bitnet_launch` on the GPU that holds x. As in BitNet, N is cut into equal parts on
/// four shapes: 3840 x 2560 (3), 13824 x 2560 (2), 4800 x 3200 (6) and 20480 x 3200 (2). That gives the wrong scales
/// to a QKV matrix of 2560 + 640 + 640 rows. A failure is printed, and is left in `lowbit_last_error`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bitlinear_int8xint2(
    x: *mut i8,
    w: *mut i8,
    y: *mut c_void,
    s: *mut c_void,
    ws: *mut c_void,
    m: c_int,
    n: c_int,
    k: c_int,
    stream: *mut c_void,
) {
    // SAFETY: the crate's rule, and `rows` has at least `parts` elements.
    let status = guard(|| unsafe {
        let parts = equal_parts(n, k);
        let rows = [n / parts; MAX_PARTS];
        let operands =
            LowbitBitnet { x, w, y, s, ws, m, n, k, parts: parts as usize, part_rows: rows.as_ptr(), stream };
        operands.params()?.map_or(Ok(()), |params| launch(&device_holding(params.x)?, &params, stream))
    });
    if status != LowbitStatus::Ok {
        // SAFETY: the message is a C string until the next failure.
        let message = unsafe { CStr::from_ptr(lowbit_last_error()) }.to_string_lossy();
        // `eprintln!` would panic on a closed pipe.
        writeln!(std::io::stderr(), "lowbit: bitlinear_int8xint2 did not run: {message}").ok();
    }
}

fn equal_parts(n: c_int, k: c_int) -> c_int {
    FUSED_SHAPES.iter().find(|(shape, _)| *shape == [n, k]).map_or(1, |(_, parts)| *parts)
}

/// The call has no handle, so each GPU that it meets stays open.
fn device_holding(address: u64) -> Result<LowbitDevice> {
    static OPEN: Mutex<Vec<(usize, Device)>> = Mutex::new(Vec::new());
    let ordinal = ordinal_holding(address)?;
    let mut open = OPEN.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some((_, device)) = open.iter().find(|(known, _)| *known == ordinal) {
        return Ok(LowbitDevice(device.clone()));
    }
    let device = Device::cuda(ordinal)?;
    open.push((ordinal, device.clone()));
    Ok(LowbitDevice(device))
}

fn ordinal_holding(address: u64) -> Result<usize> {
    type GetAttribute = unsafe extern "C" fn(*mut c_int, c_int, u64) -> c_int;
    const CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL: c_int = 9;
    static DRIVER: OnceLock<Option<(GetAttribute, Library)>> = OnceLock::new();

    // SAFETY: this is the driver's signature, and the library stays loaded beside the pointer.
    let driver = DRIVER.get_or_init(|| unsafe {
        let library = Library::new("libcuda.so.1").ok()?;
        Some((*library.get::<GetAttribute>(b"cuPointerGetAttribute\0").ok()?, library))
    });
    let Some((get_attribute, _)) = driver else {
        return Err(Error::NoGpu("libcuda.so.1 cannot be loaded; install the NVIDIA driver".into()));
    };
    let mut ordinal = 0;
    // SAFETY: this attribute is one int, and the driver only looks the address up.
    match unsafe { get_attribute(&mut ordinal, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, address) } {
        0 if ordinal >= 0 => Ok(ordinal as usize),
        code => Err(Error::Invalid(format!(
            "x is not in a GPU's memory (CUDA result {code}); copy it there first"
        ))),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn equal_parts_are_bitnets_on_its_ten_shapes_and_one_elsewhere() {
        let n = [3840, 2560, 13824, 2560, 4800, 3200, 20480, 3200, 5120, 55296, 3840];
        let k = [2560, 2560, 2560, 6912, 3200, 3200, 3200, 10240, 27648, 5120, 3200];
        let parts: Vec<_> = n.into_iter().zip(k).map(|(n, k)| super::equal_parts(n, k)).collect();
        assert_eq!(parts, [3, 1, 2, 1, 6, 1, 2, 1, 1, 1, 1]);
    }
}
