//! Where parallel work runs. `fork` copies no thread but the caller, so a child that used rayon's global pool
//! would wait for ever for its parent's workers. A child gets a pool of its own.
//!
//! Nothing here takes a lock, since another thread of the parent could hold it during the fork.

use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, AtomicPtr, Ordering};

use rayon::{ThreadPool, ThreadPoolBuilder};

static FORKED: AtomicBool = AtomicBool::new(false);
/// Null until this child needs it, and never freed.
static CHILD_POOL: AtomicPtr<ThreadPool> = AtomicPtr::new(null_mut());

/// Runs `work`, whose parallel iterators then use the caller's pool if it is in one, or else rayon's global
/// pool, or in a forked child the child's own. Every use of rayon goes inside this. It may nest.
#[inline]
pub fn run<R: Send>(work: impl FnOnce() -> R + Send) -> R {
    match pool_to_enter() {
        Some(pool) => pool.install(work),
        None => work(),
    }
}

fn pool_to_enter() -> Option<&'static ThreadPool> {
    if !FORKED.load(Ordering::Relaxed) || rayon::current_thread_index().is_some() {
        return None;
    }
    if CHILD_POOL.load(Ordering::Acquire).is_null() {
        let pool = ThreadPoolBuilder::new().build().expect("a forked child cannot start its threads");
        let pool = Box::into_raw(Box::new(pool));
        if CHILD_POOL.compare_exchange(null_mut(), pool, Ordering::AcqRel, Ordering::Acquire).is_err() {
            // SAFETY: another thread was first, so nothing else has this pointer.
            drop(unsafe { Box::from_raw(pool) });
        }
    }
    // SAFETY: a pool that was stored is never freed.
    unsafe { CHILD_POOL.load(Ordering::Acquire).as_ref() }
}

/// Runs when the program or library loads. At first use would be too late: the parent may have started the
/// global pool for work of its own.
#[cfg(unix)]
#[used]
// SAFETY: the loader calls each entry of this section as a C function, and this one needs no Rust runtime.
#[cfg_attr(target_vendor = "apple", unsafe(link_section = "__DATA,__mod_init_func"))]
#[cfg_attr(not(target_vendor = "apple"), unsafe(link_section = ".init_array"))]
static WATCH_FOR_FORKS: extern "C" fn() = {
    extern "C" fn in_child() {
        FORKED.store(true, Ordering::Relaxed);
        CHILD_POOL.store(null_mut(), Ordering::Relaxed);
    }
    extern "C" fn watch() {
        // SAFETY: the handler only stores to atomics, which a child may do straight after `fork`.
        unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
    }
    watch
};
