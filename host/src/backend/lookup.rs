//! Launches the kernel that writes rows of a layer's weights as real numbers.

use lowbit_kernels::catalog::Job;
use lowbit_kernels::params::{LOOKUP_THREADS, LookupParams, Stored};

use super::call::LookupCall;
use super::prologue::kernel_for;
use super::weights::DeviceWeights;
use crate::error::Result;
use crate::gpu::{Gpu, Grid, Queue};

/// Enough that every SM stays full.
const BLOCKS_PER_SM: u32 = 8;

/// # Safety
/// As for `Linear::launch_lookup`. The weights are one matrix, with no gate.
pub unsafe fn launch(gpu: &Gpu, weights: &DeviceWeights, call: &LookupCall) -> Result<()> {
    let format = weights.shape.format;
    let (ids, id_shift) = call.ids.map_or((0, 0), |(address, dtype)| (address, dtype.size().ilog2()));
    let params = LookupParams {
        packed: weights.packed(),
        y: call.y.reals(weights.k)?,
        ids,
        columns: weights.columns.address(),
        id_shift,
        m: call.m as u32,
        n: weights.n,
        packed_columns: weights.packed_k,
        stretches: weights.packed_k.div_ceil(LOOKUP_THREADS),
        stored: Stored::of(format).ok_or_else(|| gpu.no_kernel_for(format.name))?,
    };
    let work = |queue: &Queue| {
        let blocks =
            params.m.min((BLOCKS_PER_SM * queue.sm_count).div_ceil(params.stretches)) * params.stretches;
        let grid = Grid { blocks, threads: LOOKUP_THREADS, cluster: 1, shared_bytes: 0 };
        // SAFETY: the caller's promise, and the grid has whole rows.
        unsafe { queue.launch(kernel_for(gpu, Job::Lookup)?, grid, &params) }
    };
    // SAFETY: the caller's promise.
    unsafe { gpu.queue(call.stream, true, work) }
}
