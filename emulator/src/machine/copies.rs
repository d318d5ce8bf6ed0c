//! Asynchronous copies: bulk and tensor loads, tensor stores, `st.async` and `cp.async`.
//!
//! Each is checked when it is issued, and moves its bytes only when it is waited for.

use std::collections::VecDeque;
use std::ops::Range;

use super::memory::Access;
use super::shared::{ASYNC_PROXY, GRANULE};
use super::tile::Tile;
use super::{Cluster, Event, Wait};
use crate::error::{Checked, Origin, blame, fault, require};

/// A copy to shared memory that will count its bytes at an mbarrier.
pub(super) struct Load {
    pub origin: Origin,
    source: Source,
    offset: usize,
}

enum Source {
    Global(Tile),
    Registers([u32; 4]),
}

impl Source {
    fn bytes(&self) -> usize {
        match self {
            Self::Global(tile) => tile.bytes(),
            Self::Registers(_) => GRANULE,
        }
    }
}

impl Load {
    /// Whether it is another block's `st.async`.
    pub fn is_sent(&self) -> bool {
        matches!(self.source, Source::Registers(_))
    }

    pub fn bytes(&self) -> usize {
        self.source.bytes()
    }
}

struct Store {
    origin: Origin,
    tile: Tile,
    offset: usize,
    issued_at: u32,
}

/// One `cp.async`: `source_bytes` from `address`, and zeros to the end of `to`.
struct SmallCopy {
    origin: Origin,
    to: Range<usize>,
    address: u64,
    source_bytes: usize,
}

/// A thread's copies of one kind, in the groups that it commits and waits for.
struct Groups<T> {
    /// Each with the number of commits before it.
    copies: VecDeque<(u32, T)>,
    commits: u32,
    /// The groups that the latest wait requires.
    due: u32,
}

impl<T> Default for Groups<T> {
    fn default() -> Self {
        Self { copies: VecDeque::new(), commits: 0, due: 0 }
    }
}

impl<T> Groups<T> {
    fn push(&mut self, copy: T) {
        self.copies.push_back((self.commits, copy));
    }

    /// Makes all but the latest `pending` groups due, and says whether they hold any copy.
    fn wait(&mut self, pending: u32) -> bool {
        self.due = self.commits.saturating_sub(pending);
        self.copies.front().is_some_and(|(group, _)| *group < self.due)
    }

    fn pop_due(&mut self) -> Option<T> {
        self.copies.pop_front_if(|(group, _)| *group < self.due).map(|(_, copy)| copy)
    }
}

#[derive(Default)]
pub(super) struct Outstanding {
    stores: Groups<Store>,
    small: Groups<SmallCopy>,
    /// The counts of small copies that have landed, and that some mbarrier's arrival waits for.
    landed: usize,
    tracked: usize,
}

impl Cluster<'_> {
    fn check_tile(&mut self, tile: &Tile, access: Access) -> Checked {
        self.require_hopper()?;
        tile.span().map_or(Ok(()), |span| self.global(tile.address, span, 16, access).map(drop))
    }

    pub fn prefetch(&mut self, tile: &Tile) -> Checked {
        self.check_tile(tile, Access::Prefetch)
    }

    /// Starts a copy to `to`, which counts its bytes at `mbarrier` in the same block.
    pub fn start_load(&mut self, to: u32, tile: Tile, mbarrier: u32) -> Checked {
        self.check_tile(&tile, Access::Read)?;
        self.promise_load(to, tile.shared_alignment, Source::Global(tile), mbarrier)
    }

    /// `st.async`.
    pub fn start_send(&mut self, rank: u32, to: u32, words: [u32; 4], mbarrier: u32) -> Checked {
        require!(rank as usize != self.rank, InvalidInstruction, "st.async must go to another block");
        let (to, mbarrier) = (self.map_to_rank(to, rank)?, self.map_to_rank(mbarrier, rank)?);
        self.promise_load(to, GRANULE as u32, Source::Registers(words), mbarrier)
    }

    fn promise_load(&mut self, to: u32, alignment: u32, source: Source, mbarrier: u32) -> Checked {
        let (rank, range) = self.locate(to, source.bytes(), alignment)?;
        let (barrier_rank, index) = self.find_mbarrier(mbarrier)?;
        require!(rank == barrier_rank, InvalidInstruction, "a copy and its mbarrier must be in one block");
        self.blocks[rank].shared.promise(range.clone(), self.clock)?;
        self.attach_load(rank, index, Load { origin: self.origin(), source, offset: range.start })
    }

    /// Starts the same copy to each block in the mask `ranks`.
    pub fn start_multicast(&mut self, to: u32, tile: &Tile, mbarrier: u32, ranks: u16) -> Checked {
        require!(ranks != 0, InvalidInstruction, "a multicast names no block");
        for rank in (0..u16::BITS).filter(|rank| ranks & 1 << rank != 0) {
            self.start_load(self.map_to_rank(to, rank)?, tile.clone(), self.map_to_rank(mbarrier, rank)?)?;
        }
        Ok(())
    }

    pub(super) fn land_load(&mut self, rank: usize, load: &Load) {
        let Load { source, offset, .. } = load;
        let to = self.blocks[rank].shared.land(*offset..offset + source.bytes(), ASYNC_PROXY, self.clock);
        let tile = match source {
            Source::Global(tile) => tile,
            Source::Registers(words) => return to.copy_from_slice(bytemuck::bytes_of(words)),
        };
        if tile.inside_rows.len() * tile.inside_bytes.len() < to.len() {
            to.fill(0);
        }
        let Some(span) = tile.span() else { return };
        let from = Self::checked_global(self.global, tile.address, span);
        if tile.swizzle == 0 && tile.rows == 1 {
            to[tile.inside_bytes.clone()].copy_from_slice(from);
        } else {
            tile.for_each_piece(*offset, |at, piece| {
                to[at - offset..][..piece.len()].copy_from_slice(&from[piece])
            });
        }
    }

    /// Starts a tensor store, as a group of its own.
    pub fn start_store(&mut self, from: u32, tile: Tile) -> Checked {
        self.check_tile(&tile, Access::Write)?;
        let offset = self.locate(self.own(from)?, tile.bytes(), tile.shared_alignment)?.1.start;
        let mut result = Ok(());
        tile.for_each_piece(offset, |at, piece| {
            if result.is_ok() {
                result = self.check_async_source(at, piece.len());
            }
        });
        let store = Store { origin: self.origin(), tile, offset, issued_at: self.tick() };
        let stores = &mut self.thread().copies.stores;
        stores.push(store);
        stores.commits += 1;
        result
    }

    /// Polls `cp.async.bulk.wait_group`.
    pub fn wait_stores(&mut self, pending: u32) -> Checked<Option<()>> {
        if !self.thread().copies.stores.wait(pending) {
            return Ok(Some(()));
        }
        self.schedule.events.push(Event::Stores { thread: self.current });
        self.block_on(Wait::BulkStores)
    }

    pub(super) fn retire_stores(&mut self, thread: usize) -> Checked {
        let shared = &self.blocks[thread / self.stride].shared;
        while let Some(Store { origin, tile, offset, issued_at }) =
            self.threads[thread].copies.stores.pop_due()
        {
            let Some(span) = tile.span() else { continue };
            let to = Self::checked_global(self.global, tile.address, span);
            let mut result = Ok(());
            tile.for_each_piece(offset, |at, piece| {
                match shared.read_unchanged(at, issued_at, "bulk store") {
                    Ok(granule) => to[piece.clone()].copy_from_slice(&granule[..piece.len()]),
                    Err(violation) => result = Err(violation),
                }
            });
            blame(origin, result)?;
        }
        self.schedule.wake(thread);
        Ok(())
    }

    /// `cp.async` of `bytes`, of which the first `source_bytes` come from `address`.
    pub fn start_small_copy(&mut self, to: u32, address: u64, bytes: u32, source_bytes: u32) -> Checked {
        require!(source_bytes <= bytes, InvalidInstruction, "cp.async of {bytes} bytes reads {source_bytes}");
        let source_bytes = source_bytes as usize;
        if source_bytes > 0 {
            self.global(address, source_bytes, bytes.into(), Access::Read)?;
        }
        let (rank, to) = self.locate(self.own(to)?, bytes as usize, bytes)?;
        self.blocks[rank].shared.promise(to.clone(), self.clock)?;
        let copy = SmallCopy { origin: self.origin(), to, address, source_bytes };
        self.thread().copies.small.push(copy);
        Ok(())
    }

    pub fn commit_small_copies(&mut self) -> Checked {
        self.thread().copies.small.commits += 1;
        Ok(())
    }

    /// `cp.async.wait_group`.
    pub fn wait_small_copies(&mut self, pending: u32) -> Checked {
        self.thread().copies.small.wait(pending);
        while let Some(copy) = self.thread().copies.small.pop_due() {
            self.land_small_copy(self.current, copy);
        }
        Ok(())
    }

    /// Leaves the running thread's small copies to an mbarrier, and returns how many it has ever started.
    pub(super) fn track_small_copies(&mut self) -> usize {
        let copies = &mut self.thread().copies;
        copies.tracked = copies.landed + copies.small.copies.len();
        copies.tracked
    }

    /// Lands what is left of a thread's first `count` small copies.
    pub(super) fn land_small_copies(&mut self, thread: usize, count: usize) {
        while self.threads[thread].copies.landed < count
            && let Some((_, copy)) = self.threads[thread].copies.small.copies.pop_front()
        {
            self.land_small_copy(thread, copy);
        }
    }

    fn land_small_copy(&mut self, thread: usize, SmallCopy { to, address, source_bytes, .. }: SmallCopy) {
        self.threads[thread].copies.landed += 1;
        let to = self.blocks[thread / self.stride].shared.land(to, thread as u16, self.clock);
        let (copied, rest) = to.split_at_mut(source_bytes);
        if source_bytes > 0 {
            copied.copy_from_slice(Self::checked_global(self.global, address, source_bytes));
        }
        rest.fill(0);
    }

    pub(super) fn check_copies_ended(&self) -> Checked {
        let Outstanding { stores, small, landed, tracked } = &self.threads[self.current].copies;
        let store = stores.copies.front().map(|(_, store)| store.origin);
        let untracked = small.copies.get(tracked.saturating_sub(*landed)).map(|(_, copy)| copy.origin);
        match store.or(untracked) {
            Some(origin) => {
                fault!(by origin, EarlyExit, "exits without committing and waiting for this copy")
            }
            None => Ok(()),
        }
    }
}
