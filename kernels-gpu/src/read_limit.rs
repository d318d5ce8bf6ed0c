//! A kernel that only reads: the yardstick for products whose time is a read of their weights.

/// Threads a block.
pub const THREADS: u32 = 256;
/// Warps a block, each of which writes one sum.
pub const WARPS: u32 = THREADS / 32;
/// The 16-byte loads that a thread keeps in flight.
const DEPTH: usize = 4;
/// What a block reads at a time.
pub const CHUNK_BYTES: u64 = 16 * THREADS as u64 * DEPTH as u64;
/// These keep 64 KB in flight, and leave half of an SM's threads to the next launch.
pub const BLOCKS_PER_SM: u32 = 4;

/// The kernel's parameters.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct ReadParams {
    /// Memory that no kernel in flight writes, at a multiple of 16.
    pub address: u64,
    /// A multiple of 16, above 0.
    pub bytes: u64,
    /// Receives each warp's wrapping sum of the words that it read.
    pub sums: u64,
}

/// Blocks take chunks in turn. Every load comes before the wait, as a product's first loads of weights do.
#[cfg(any(target_os = "cuda", feature = "emulator"))]
#[cfg_attr(target_os = "cuda", inline(always))]
pub(crate) unsafe fn read<C: crate::target::Card>(params: &ReadParams) {
    use crate::arch;
    use crate::tile::{unroll, zeros};

    if C::TARGET.dependent_launch {
        arch::allow_next_kernel();
    }
    let thread = arch::thread_index();
    let mut first = arch::block_index() as u64 * CHUNK_BYTES + 16 * thread as u64;
    let mut sum = 0u32;
    while first < params.bytes {
        let offset = |i: usize| first + i as u64 * 16 * THREADS as u64;
        let mut parts: [u32; DEPTH] = zeros();
        // Loads past the end repeat the last one, so that none waits behind a branch.
        unroll!(for i in DEPTH => {
            let [a, b, c, d] = arch::load_global_u32x4(params.address + offset(i).min(params.bytes - 16));
            parts[i] = a.wrapping_add(b).wrapping_add(c).wrapping_add(d);
        });
        unroll!(for i in DEPTH => {
            sum = sum.wrapping_add(if offset(i) < params.bytes { parts[i] } else { 0 });
        });
        first += arch::block_count() as u64 * CHUNK_BYTES;
    }
    unroll!(for level in 5 => {
        sum = sum.wrapping_add(arch::shuffle(sum, (thread % 32) ^ (1 << level)));
    });

    if C::TARGET.dependent_launch {
        arch::wait_for_previous_kernel();
    }
    if thread % 32 == 0 {
        arch::store_global_u32(params.sums + 4 * (arch::block_index() * WARPS + thread / 32) as u64, sum);
    }
}
