//! The benchmarks' yardstick: a kernel that only reads.

use lowbit_kernels::catalog::Job;
use lowbit_kernels::read_limit::{BLOCKS_PER_SM, CHUNK_BYTES, ReadParams, THREADS, WARPS};

use crate::error::Result;
use crate::gpu::{Grid, Queue};

/// Queues the kernel, and says how many sums it writes. `capacity` is the room for them, at least [`WARPS`].
///
/// # Safety
/// The memory that `params` names is valid until the work ends, and no work in flight writes what it reads.
pub unsafe fn launch(queue: &Queue, params: &ReadParams, capacity: usize) -> Result<usize> {
    let kernel =
        Job::ReadLimit.kernel(queue.gpu.target()).ok_or_else(|| queue.gpu.no_kernel_for("the read limit"))?;
    let resident = u64::from(queue.sm_count * BLOCKS_PER_SM);
    let blocks =
        params.bytes.div_ceil(CHUNK_BYTES).min(resident).min(capacity as u64 / u64::from(WARPS)) as u32;
    // SAFETY: the caller's promise, and the grid writes at most `capacity` sums.
    unsafe { queue.launch(kernel, Grid { blocks, threads: THREADS, cluster: 1, shared_bytes: 0 }, params) }?;
    Ok((blocks * WARPS) as usize)
}
