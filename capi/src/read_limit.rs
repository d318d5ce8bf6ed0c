//! The benchmarks' yardstick.

use std::ffi::c_void;

use lowbit::backend::read_limit;
use lowbit::{Error, RawStream};
use lowbit_kernels::read_limit::{ReadParams, WARPS};

use crate::device::LowbitDevice;
use crate::pointer::{answer, borrow, checked_address};
use crate::status::LowbitStatus;

/// For benchmarks: queues a kernel that only reads `bytes`, a multiple of 16, which no work in flight may write.
/// It writes `*out` words to `sums` on the device, at most `capacity`, which add up to those it read, modulo 2^32.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lowbit_bench_read(
    device: *const LowbitDevice,
    data: *const c_void,
    bytes: usize,
    sums: *mut u32,
    capacity: usize,
    stream: *mut c_void,
    out: *mut usize,
) -> LowbitStatus {
    // SAFETY: the crate's rule, which covers device memory too. The grid writes at most `capacity` sums.
    unsafe {
        answer(out, || {
            let gpu = borrow("device", device)?.gpu("the read limit")?;
            if bytes == 0 || !bytes.is_multiple_of(16) || capacity < WARPS as usize {
                return Err(Error::Invalid(format!(
                    "`bytes` must be a multiple of 16 above 0, and `capacity` at least {WARPS}"
                )));
            }
            let (address, sums) = (checked_address("data", data, 16)?, checked_address("sums", sums, 4)?);
            let params = ReadParams { address, bytes: bytes as u64, sums };
            gpu.queue(RawStream::from_ptr(stream), true, |queue| read_limit::launch(queue, &params, capacity))
        })
    }
}
