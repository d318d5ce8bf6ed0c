//! `mbarrier`: phases that end when both their arrivals and their bytes are in.

use std::fmt;

use super::barriers::GridOrder;
use super::copies::Load;
use super::{Cluster, Event, Wait, step, suspend};
use crate::error::{Checked, Origin, Site, fault, require};

/// The bound on the arrival count, and on the transaction count either side of zero.
const LIMIT: u32 = (1 << 20) - 1;
/// With the barrier's index, fills its 8 bytes of shared memory, so that a store over them shows.
const SIGNATURE: u64 = 0xba55_1e55 << 32;

#[derive(Default)]
pub(super) struct Mbarrier {
    offset: usize,
    arrivals: u32,
    pending: u32,
    bytes: i64,
    phases: u32,
    order: GridOrder,
    loads: Vec<Load>,
    /// Arrivals that follow a thread's `cp.async` copies, each with the count of those.
    deferred: Vec<(Origin, usize)>,
    /// The thread that initialised the barrier, until it fences.
    unfenced_by: Option<usize>,
    /// Whether the schedule holds an event to land the copies.
    landing: bool,
    waiters: Vec<usize>,
    /// The latest arrival from another block, until this block has waited for its phase.
    remote: Option<RemoteArrival>,
    /// The latest phase that counted the bytes of an `st.async`.
    sent_in: Option<u32>,
}

/// Whose writes a wait acquires.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Scope {
    Block,
    Cluster,
}

struct RemoteArrival {
    origin: Origin,
    phase: u32,
    /// The sender's arrivals at the cluster barrier before it.
    cluster_phase: u32,
}

impl Mbarrier {
    /// The arrivals that no thread has yet made or deferred.
    fn unpromised(&self) -> u32 {
        self.pending - self.deferred.len() as u32
    }
}

impl fmt::Display for Mbarrier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { offset, phases, arrivals, bytes, .. } = self;
        let pending = self.unpromised();
        write!(
            f,
            "the mbarrier at offset {offset}, whose phase {phases} lacks {pending} of {arrivals} arrivals"
        )?;
        write!(
            f,
            " and {bytes} bytes, with {} bytes in flight",
            self.loads.iter().map(Load::bytes).sum::<usize>()
        )
    }
}

/// `mbarrier.arrive` at a `.shared::cluster` address, after expecting `bytes` more.
pub(crate) fn arrive(site: Site, address: impl FnOnce(&Cluster<'_>) -> Checked<u32>, bytes: u32) {
    // Letting a waiter in at once exposes whatever the arriving warp still does to the memory that it released.
    let preempted = step(site, |cluster| {
        let woke = cluster.arrive_mbarrier(address(cluster)?, bytes)?;
        Ok(woke && cluster.schedule.preempt(cluster.current))
    });
    if preempted {
        suspend();
    }
}

impl Cluster<'_> {
    pub fn init_mbarrier(&mut self, address: u32, arrivals: u32) -> Checked {
        require!(
            (1..=LIMIT).contains(&arrivals),
            InvalidInstruction,
            "an mbarrier counts 1 to {LIMIT} arrivals, not {arrivals}"
        );
        let (rank, range) = self.locate(self.own(address)?, 8, 8)?;
        require!(
            self.mbarrier_at(rank, range.start).is_none(),
            InvalidInstruction,
            "initialises the mbarrier at offset {} a second time",
            range.start
        );
        let mbarriers = &mut self.blocks[rank].mbarriers;
        let index = mbarriers.len() as u64;
        let (offset, unfenced_by) = (range.start, Some(self.current));
        mbarriers.push(Mbarrier { offset, arrivals, pending: arrivals, unfenced_by, ..Mbarrier::default() });
        self.store_shared(address, &(SIGNATURE | index).to_le_bytes())
    }

    pub fn fence_mbarrier_init(&mut self) -> Checked {
        for barrier in &mut self.blocks[self.rank].mbarriers {
            barrier.unfenced_by.take_if(|thread| *thread == self.current);
        }
        self.require_hopper()
    }

    #[inline]
    fn mbarrier_at(&self, rank: usize, offset: usize) -> Option<usize> {
        let block = &self.blocks[rank];
        let index =
            (bytemuck::pod_read_unaligned::<u64>(block.shared.peek(offset..offset + 8)) ^ SIGNATURE) as usize;
        (block.mbarriers.get(index)?.offset == offset).then_some(index)
    }

    /// The rank and index of the barrier at a `.shared::cluster` address.
    #[inline]
    pub(super) fn find_mbarrier(&self, address: u32) -> Checked<(usize, usize)> {
        let (rank, range) = self.locate(address, 8, 8)?;
        match self.mbarrier_at(rank, range.start) {
            Some(index) if rank == self.rank || self.blocks[rank].mbarriers[index].unfenced_by.is_none() => {
                Ok((rank, index))
            }
            Some(_) => fault!(
                MissingProxyFence,
                "no fence.mbarrier_init followed the set-up of the mbarrier at offset {} of rank {rank}",
                range.start
            ),
            None => fault!(
                Unwritten,
                "offset {} of rank {rank} holds no mbarrier: it is not yet initialised, or was overwritten",
                range.start
            ),
        }
    }

    /// Says whether the arrival woke any thread.
    fn arrive_mbarrier(&mut self, address: u32, bytes: u32) -> Checked<bool> {
        let (rank, index) = self.find_mbarrier(address)?;
        let (origin, thread) = (self.origin(), &self.threads[self.current]);
        let barrier = &mut self.blocks[rank].mbarriers[index];
        require!(barrier.unpromised() > 0, InvalidInstruction, "one arrival too many at {barrier}");
        barrier.bytes += i64::from(bytes);
        require!(
            barrier.bytes <= LIMIT.into(),
            InvalidInstruction,
            "expects over {LIMIT} bytes at {barrier}"
        );
        barrier.pending -= 1;
        barrier.order.arrived |= thread.after_grid_wait;
        if rank != self.rank {
            let cluster_phase = thread.cluster_arrivals;
            barrier.remote = Some(RemoteArrival { origin, phase: barrier.phases, cluster_phase });
        }
        self.advance_mbarrier(rank, index)
    }

    /// `cp.async.mbarrier.arrive.noinc`.
    pub fn defer_arrival(&mut self, address: u32) -> Checked {
        let (rank, index) = self.find_mbarrier(self.own(address)?)?;
        let arrival = (self.origin(), self.track_small_copies());
        let barrier = &mut self.blocks[rank].mbarriers[index];
        require!(barrier.unpromised() > 0, InvalidInstruction, "one arrival too many at {barrier}");
        barrier.deferred.push(arrival);
        barrier.order.arrived |= self.threads[self.current].after_grid_wait;
        self.advance_mbarrier(rank, index).map(drop)
    }

    /// Polls `mbarrier.try_wait.parity`. A thread that falls two phases behind waits on, as on the hardware.
    #[inline]
    pub fn wait_mbarrier(&mut self, address: u32, parity: u32, scope: Scope) -> Checked<Option<()>> {
        require!(parity < 2, InvalidInstruction, "a phase's parity is 0 or 1, not {parity}");
        let (rank, index) = self.find_mbarrier(self.own(address)?)?;
        let barrier = &mut self.blocks[rank].mbarriers[index];
        if barrier.phases % 2 == parity {
            barrier.waiters.push(self.current);
            self.advance_mbarrier(rank, index)?;
            return self.block_on(Wait::Mbarrier { index, parity });
        }
        require!(
            scope == Scope::Cluster || barrier.sent_in.is_none_or(|phase| phase + 1 != barrier.phases),
            AsyncRace,
            "waits for another block's st.async without acquiring at the cluster's scope"
        );
        barrier.remote.take_if(|remote| remote.phase < barrier.phases);
        self.threads[self.current].after_grid_wait |= barrier.order.released;
        Ok(Some(()))
    }

    /// Hands a barrier a copy that will count its bytes there.
    pub(super) fn attach_load(&mut self, rank: usize, index: usize, load: Load) -> Checked {
        let barrier = &mut self.blocks[rank].mbarriers[index];
        barrier.order.arrived |= self.threads[self.current].after_grid_wait;
        barrier.loads.push(load);
        self.advance_mbarrier(rank, index).map(drop)
    }

    pub(super) fn land_loads(&mut self, rank: usize, index: usize) -> Checked {
        let barrier = &mut self.blocks[rank].mbarriers[index];
        barrier.landing = false;
        barrier.pending = barrier.unpromised();
        let (deferred, loads) = (std::mem::take(&mut barrier.deferred), std::mem::take(&mut barrier.loads));
        for (origin, count) in deferred {
            self.land_small_copies(origin.thread, count);
        }
        for load in loads {
            let barrier = &mut self.blocks[rank].mbarriers[index];
            barrier.bytes -= load.bytes() as i64;
            if load.is_sent() {
                barrier.sent_in = Some(barrier.phases);
            }
            if barrier.bytes < 0 {
                let bytes = load.bytes();
                fault!(by load.origin, AsyncRace, "copies {bytes} bytes, more than expected by {barrier}");
            }
            self.land_load(rank, &load);
        }
        self.advance_mbarrier(rank, index).map(drop)
    }

    /// Ends the phase if it can, or lets its copies land once they are all that a waiter lacks.
    /// Says whether that woke any thread.
    #[inline]
    fn advance_mbarrier(&mut self, rank: usize, index: usize) -> Checked<bool> {
        let barrier = &mut self.blocks[rank].mbarriers[index];
        if barrier.unpromised() > 0 {
            return Ok(false);
        }
        let awaited = !barrier.waiters.is_empty();
        if barrier.pending == 0 && barrier.bytes == 0 {
            require!(
                barrier.loads.is_empty(),
                AsyncRace,
                "no bytes were expected for the copies at {barrier}"
            );
            barrier.pending = barrier.arrivals;
            barrier.phases += 1;
            barrier.order.release();
            self.schedule.wake_all(&mut barrier.waiters);
            return Ok(awaited);
        }
        if awaited && !(barrier.loads.is_empty() && barrier.deferred.is_empty()) && !barrier.landing {
            barrier.landing = true;
            self.schedule.events.push(Event::Loads { rank, mbarrier: index });
        }
        Ok(false)
    }

    /// Checks that nothing can reach the barriers of a block that is exiting.
    pub(super) fn check_mbarriers_ended(&self) -> Checked {
        let (block, rank) = (&self.blocks[self.rank], self.rank);
        for barrier in &block.mbarriers {
            let load = barrier.loads.first().map(|load| load.origin);
            if let Some(origin) = load.or(barrier.deferred.first().map(|(origin, _)| *origin)) {
                fault!(by origin, EarlyExit, "rank {rank} exits without waiting for this copy at {barrier}");
            }
            if let Some(remote) = &barrier.remote
                && remote.cluster_phase >= block.cluster_phases_seen
            {
                fault!(by remote.origin,
                    EarlyExit,
                    "rank {rank} may exit before this arrival: it waits neither for the cluster nor at {barrier}"
                );
            }
        }
        Ok(())
    }
}
