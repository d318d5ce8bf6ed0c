//! What a kernel leaves for the next one's early reads to be checked against.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::ops::RangeInclusive;

use crate::error::{Checked, require};

/// Writes are recorded by lines of this many bytes.
const LINE: u64 = 256;

#[derive(Default)]
struct Footprint {
    written_lines: BTreeSet<u64>,
    /// Whether a block let the next kernel start while still earlier ones could be running.
    released_early: bool,
}

thread_local! {
    /// The previous launch's and the running one's. A host thread makes all of a call's launches, whatever others do.
    static FOOTPRINTS: RefCell<[Footprint; 2]> = RefCell::default();
}

fn lines(address: u64, size: usize) -> RangeInclusive<u64> {
    address / LINE..=(address + size.max(1) as u64 - 1) / LINE
}

pub(super) fn begin_launch() {
    FOOTPRINTS.with_borrow_mut(|[previous, running]| *previous = std::mem::take(running));
}

pub(super) fn record_write(address: u64, size: usize) {
    FOOTPRINTS.with_borrow_mut(|[_, running]| running.written_lines.extend(lines(address, size)));
}

pub(super) fn record_early_release() {
    FOOTPRINTS.with_borrow_mut(|[_, running]| running.released_early = true);
}

pub(super) fn check_early_read(address: u64, size: usize) -> Checked {
    FOOTPRINTS.with_borrow(|[previous, _]| {
        require!(
            !previous.released_early,
            MissingGridWait,
            "reads {address:#x} early, but the previous kernel let this one start before its own wait"
        );
        require!(
            previous.written_lines.range(lines(address, size)).next().is_none(),
            MissingGridWait,
            "reads {address:#x} early, but the previous kernel wrote within {LINE} bytes of it"
        );
        Ok(())
    })
}
