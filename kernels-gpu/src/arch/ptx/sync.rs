//! Barriers and fences. Before Hopper there are only `sync_warp`, `sync_threads`, and an mbarrier's `init`, `arrive`
//! and `poll`.

use core::arch::asm;

/// Waits for the rest of the warp, and orders its memory accesses.
///
/// # Safety
/// The whole warp calls it.
#[inline(always)]
pub unsafe fn sync_warp() {
    asm!("bar.warp.sync -1;");
}

/// Waits until `threads` threads of the block have reached named barrier `id`.
///
/// # Safety
/// Whole warps call it together, all with the same `threads`; `id` is below 16.
#[inline(always)]
pub unsafe fn sync_threads(id: u32, threads: u32) {
    asm!("bar.sync {}, {};", in(reg32) id, in(reg32) threads);
}

/// Waits for every thread of the cluster. It orders no ordinary stores, only [`fence_mbarrier_init`].
///
/// # Safety
/// Every thread of the cluster calls it, whole warps together.
#[inline(always)]
pub unsafe fn sync_cluster() {
    asm!("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;");
}

/// Waits until the stream's previous kernel has ended and its writes are visible.
#[inline(always)]
pub fn wait_for_previous_kernel() {
    // SAFETY: only waits.
    unsafe { asm!("griddepcontrol.wait;") };
}

/// Says that this thread may read what the previous kernel does not write, without waiting for it. That holds where the
/// previous kernel waited for its own before it let this one start. The emulator checks both. On the GPU it is nothing.
#[inline(always)]
pub fn trust_earlier_kernels() {}

/// Says that this block may wait for blocks with lower numbers, which a card starts first. Every thread calls it before it
/// touches global memory, and the emulator then keeps to that order. On the GPU it is nothing.
#[inline(always)]
pub fn rely_on_block_order() {}

/// Lets the stream's next kernel start, once every block has called this or ended.
#[inline(always)]
pub fn allow_next_kernel() {
    // SAFETY: the next kernel still waits for this one before it reads what this one writes.
    unsafe { asm!("griddepcontrol.launch_dependents;") };
}

/// Makes this thread's earlier shared stores visible to wgmma and to TMA stores.
#[inline(always)]
pub fn fence_async_proxy() {
    // SAFETY: only orders accesses.
    unsafe { asm!("fence.proxy.async.shared::cta;") };
}

/// Makes this thread's earlier [`mbarrier_init`] calls visible after the next block or cluster barrier.
#[inline(always)]
pub fn fence_mbarrier_init() {
    // SAFETY: only orders accesses.
    unsafe { asm!("fence.mbarrier_init.release.cluster;") };
}

/// Sets up an mbarrier whose phases each take `arrivals` arrivals.
///
/// # Safety
/// `barrier` is 8 aligned bytes of this block's shared memory that nothing else uses.
#[inline(always)]
pub unsafe fn mbarrier_init(barrier: u32, arrivals: u32) {
    asm!("mbarrier.init.shared::cta.b64 [{}], {};", in(reg32) barrier, in(reg32) arrivals);
}

/// Waits for the end of the phase with this parity. On a new mbarrier, parity 1 returns at once.
///
/// # Safety
/// `barrier` is an mbarrier of this block.
#[inline(always)]
pub unsafe fn mbarrier_wait(barrier: u32, parity: u32) {
    asm!(
        "{{ .reg .pred p; L: mbarrier.try_wait.parity.shared::cta.b64 p, [{}], {}; @!p bra L; }}",
        in(reg32) barrier, in(reg32) parity,
    );
}

/// [`mbarrier_wait`] for any card. It keeps asking, where that one sleeps.
///
/// # Safety
/// `barrier` is an mbarrier of this block.
#[inline(always)]
pub unsafe fn mbarrier_poll(barrier: u32, parity: u32) {
    asm!(
        "{{ .reg .pred p; L: mbarrier.test_wait.parity.shared::cta.b64 p, [{}], {}; @!p bra L; }}",
        in(reg32) barrier, in(reg32) parity,
    );
}

/// [`mbarrier_wait`] for a phase that counts other blocks' `send_u32x4`. Those complete at the cluster's scope, so
/// a wait at the block's would not order their bytes before this thread's loads.
///
/// # Safety
/// `barrier` is an mbarrier of this block.
#[inline(always)]
pub unsafe fn mbarrier_wait_for_sends(barrier: u32, parity: u32) {
    asm!(
        "{{ .reg .pred p; L: mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 p, [{}], {}; @!p bra L; }}",
        in(reg32) barrier, in(reg32) parity,
    );
}

/// Arrives once.
///
/// # Safety
/// `barrier` is an mbarrier of this block.
#[inline(always)]
pub unsafe fn mbarrier_arrive(barrier: u32) {
    asm!("mbarrier.arrive.shared::cta.b64 _, [{}];", in(reg32) barrier);
}

/// Arrives once, and keeps the phase open until `bytes` more bytes have been copied.
///
/// # Safety
/// `barrier` is an mbarrier of this block, and a phase expects under 2^20 bytes.
#[inline(always)]
pub unsafe fn mbarrier_arrive_expecting(barrier: u32, bytes: u32) {
    asm!("mbarrier.arrive.expect_tx.shared::cta.b64 _, [{}], {};", in(reg32) barrier, in(reg32) bytes);
}

/// Arrives once on the mbarrier at the same address in block `rank` of the cluster.
///
/// # Safety
/// That block is running and has set the mbarrier up.
#[inline(always)]
pub unsafe fn mbarrier_arrive_at(barrier: u32, rank: u32) {
    asm!(
        "{{ .reg .b32 r; mapa.shared::cluster.u32 r, {}, {}; mbarrier.arrive.shared::cluster.b64 _, [r]; }}",
        in(reg32) barrier, in(reg32) rank,
    );
}
