//! The launches that may not have ended, which freeing has to wait for.
//!
//! `cuMemFree` only may wait, and waiting for the whole context would ruin any capture that is under way. A caller's
//! stream cannot be waited for later either, as it may be gone by then. So an event follows each stream's last launch.

use std::ptr::null_mut;
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::abi::{self, stream_of};
use super::context::{Context, cu};
use super::driver::call;
use crate::error::Result;
use crate::gpu::card::{Handle, RawStream};

/// Until more streams than this are busy at once, a launch makes no event.
const RESERVED: usize = 16;

#[derive(Default)]
pub struct InFlight(Mutex<Vec<Marker>>);

#[derive(Clone, Copy)]
struct Marker {
    /// The driver's number for the stream. A handle can be reused, and one names each thread's own default stream.
    stream: Option<u64>,
    event: Handle,
}

impl InFlight {
    pub fn reserve(&self, context: &Context) -> Result<()> {
        *self.markers() = (0..RESERVED).map(|_| Marker::new(context)).collect::<Result<_>>()?;
        Ok(())
    }

    /// Notes what has been queued on a stream that has been entered. What a capture takes does not run, and whoever
    /// replays the graph keeps its memory alive.
    pub fn note(&self, context: &Context, stream: RawStream) -> Result<()> {
        if context.is_capturing(stream)? {
            return Ok(());
        }
        let mut id = 0;
        // SAFETY: the stream is live, and it writes one integer.
        unsafe { call!(context.driver, cuStreamGetId(stream_of(stream), &mut id)) }?;
        let mut markers = self.markers();
        let index = match markers.iter().position(|marker| marker.stream == Some(id)) {
            Some(index) => index,
            None => spare(context, &mut markers)?,
        };
        markers[index].stream = Some(id);
        // SAFETY: the stream is live, and events are never destroyed.
        unsafe { call!(context.driver, cuEventRecord(markers[index].event as _, stream_of(stream))) }
    }

    /// Waits for all that has been noted.
    pub fn wait(&self, context: &Context) -> Result<()> {
        // A copy, so that other threads' launches go on meanwhile.
        let markers = self.markers().clone();
        let mut used = markers.iter().filter(|marker| marker.stream.is_some());
        context.beside_captures(|| {
            // SAFETY: events are never destroyed.
            used.try_for_each(|marker| unsafe {
                call!(context.driver, cuEventSynchronize(marker.event as _))
            })
        })
    }

    fn markers(&self) -> MutexGuard<'_, Vec<Marker>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A marker that is unused, or else one whose work has ended, or else a new one.
fn spare(context: &Context, markers: &mut Vec<Marker>) -> Result<usize> {
    if let Some(index) = markers.iter().position(|marker| marker.stream.is_none()) {
        return Ok(index);
    }
    for marker in markers.iter_mut() {
        if marker.has_ended(context)? {
            marker.stream = None;
        }
    }
    if let Some(index) = markers.iter().position(|marker| marker.stream.is_none()) {
        return Ok(index);
    }
    markers.push(Marker::new(context)?);
    Ok(markers.len() - 1)
}

impl Marker {
    fn new(context: &Context) -> Result<Self> {
        let mut event = null_mut();
        // SAFETY: it writes one handle.
        unsafe { cu!(context, cuEventCreate(&mut event, abi::EVENT_DISABLE_TIMING)) }?;
        Ok(Self { stream: None, event: event as Handle })
    }

    fn has_ended(&self, context: &Context) -> Result<bool> {
        // SAFETY: events are never destroyed.
        match context.beside_captures(|| Ok(unsafe { (context.driver.cuEventQuery)(self.event as _) }))? {
            abi::ERROR_NOT_READY => Ok(false),
            code => context.driver.check("cuEventQuery", code).map(|()| true),
        }
    }
}
