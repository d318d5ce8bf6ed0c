//! Checks that some work does nothing that a graph could not capture, and leaves the heap alone.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::ffi::CStr;
use std::fmt::Display;

use crate::mock;

const FORBIDDEN: [&CStr; 8] = [
    c"cuMem",
    c"cuLibrary",
    c"cuModule",
    c"cuStreamCreate",
    c"cuEventCreate",
    c"cuOccupancy",
    c"cuStreamSynchronize",
    c"cuEventSynchronize",
];

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

struct Counting;

// SAFETY: it passes everything on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// Gives the number of kernels that it launched.
pub fn only_launches(what: &dyn Display, work: impl FnOnce()) -> usize {
    let before = (FORBIDDEN.map(mock::calls), mock::calls(c"cuLaunch"), ALLOCATIONS.get());
    work();
    assert_eq!(ALLOCATIONS.get(), before.2, "{what} used the heap");
    assert_eq!(FORBIDDEN.map(mock::calls), before.0, "{what}");
    mock::calls(c"cuLaunch") - before.1
}
