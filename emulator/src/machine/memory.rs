//! The checks on every access to global and shared memory.

use std::ops::Range;

use super::shared::{ASYNC_PROXY, RANK_SHIFT};
use super::{Cluster, Wait, previous};
use crate::error::{Checked, fault, require};

const WITHIN_BLOCK: u32 = (1 << RANK_SHIFT) - 1;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Access {
    Read,
    Write,
    /// Moves no data that the kernel can see, so it cannot race.
    Prefetch,
}

impl Cluster<'_> {
    /// Global memory as the running thread may use it now.
    #[inline]
    pub(super) fn global(
        &mut self,
        address: u64,
        size: usize,
        align: u64,
        access: Access,
    ) -> Checked<&mut [u8]> {
        require!(
            address & (align - 1) == 0,
            Misaligned,
            "global address {address:#x} must be a multiple of {align}"
        );
        let ordered = !self.shape.dependent || self.threads[self.current].after_grid_wait;
        let trusts = self.threads[self.current].trusts_earlier_kernels;
        let (bytes, immutable) = self
            .global
            .find(address, size)
            .map_err(|miss| crate::error::violation(crate::FaultKind::OutOfBounds, format_args!("{miss}")))?;
        if immutable {
            require!(
                access != Access::Write,
                Immutable,
                "writes {address:#x}, which the host marked immutable"
            );
        } else if !ordered && access == Access::Read && trusts {
            previous::check_early_read(address, size)?;
        } else if !ordered && access != Access::Prefetch {
            fault!(
                MissingGridWait,
                "touches {address:#x}, which is not immutable, with no griddepcontrol.wait ordered before"
            );
        } else if access == Access::Write {
            previous::record_write(address, size);
        }
        Ok(bytes)
    }

    /// Global memory for work that [`Self::global`] passed at its issue.
    pub(super) fn checked_global(global: &mut crate::global::Global, address: u64, size: usize) -> &mut [u8] {
        global.find(address, size).expect("nothing is freed during a launch").0
    }

    #[inline]
    pub fn load_global(&mut self, address: u64, to: &mut [u8]) -> Checked {
        to.copy_from_slice(self.global(address, to.len(), to.len() as u64, Access::Read)?);
        Ok(())
    }

    #[inline]
    pub fn store_global(&mut self, address: u64, from: &[u8]) -> Checked {
        self.global(address, from.len(), from.len() as u64, Access::Write)?.copy_from_slice(from);
        Ok(())
    }

    /// Gives what the word held before, and has whoever waits for a count look again.
    pub fn add_global(&mut self, address: u64, value: u32) -> Checked<u32> {
        let mut before = [0; 4];
        self.load_global(address, &mut before)?;
        let before = u32::from_le_bytes(before);
        self.store_global(address, &before.wrapping_add(value).to_le_bytes())?;
        self.schedule.wake_all(&mut self.counting);
        Ok(before)
    }

    /// Only this cluster can still raise it, since no other is running.
    pub fn wait_for_count(&mut self, address: u64, count: u32) -> Checked<Option<()>> {
        let mut seen = [0; 4];
        self.load_global(address, &mut seen)?;
        if u32::from_le_bytes(seen) >= count {
            return Ok(Some(()));
        }
        self.counting.push(self.current);
        self.block_on(Wait::Count { address, count })
    }

    pub fn raise_flag(&mut self, address: u64, value: u64) -> Checked {
        self.schedule.wake_all(&mut self.counting);
        self.store_global(address, &value.to_le_bytes())
    }

    /// A flag that no earlier cluster has raised, and this one does not, is a deadlock.
    pub fn wait_for_flag(&mut self, address: u64, value: u64) -> Checked<Option<()>> {
        let mut seen = [0; 8];
        self.load_global(address, &mut seen)?;
        if u64::from_le_bytes(seen) == value {
            return Ok(Some(()));
        }
        self.counting.push(self.current);
        self.block_on(Wait::Flag { address })
    }

    /// `mapa`: the same place in another block of the cluster.
    pub fn map_to_rank(&self, address: u32, rank: u32) -> Checked<u32> {
        self.require_hopper()?;
        let blocks = self.blocks.len();
        require!((rank as usize) < blocks, OutOfBounds, "rank {rank} is outside the cluster of {blocks}");
        Ok(address & WITHIN_BLOCK | rank << RANK_SHIFT)
    }

    /// Refuses an address in another block, for instructions that take only `.shared::cta`.
    #[inline]
    pub fn own(&self, address: u32) -> Checked<u32> {
        require!(
            (address >> RANK_SHIFT) as usize == self.rank,
            OutOfBounds,
            "{address:#x} is not in this block's shared memory, whose addresses start at {:#x}",
            self.shared_base()
        );
        Ok(address)
    }

    pub fn shared_base(&self) -> u32 {
        (self.rank as u32) << RANK_SHIFT | super::shared::BASE
    }

    /// The block and the offsets that a `.shared::cluster` address names.
    #[inline]
    pub(super) fn locate(&self, address: u32, size: usize, alignment: u32) -> Checked<(usize, Range<usize>)> {
        let rank = (address >> RANK_SHIFT) as usize;
        if rank != self.rank {
            require!(rank < self.blocks.len(), OutOfBounds, "{address:#x} is in no block's shared memory");
            require!(
                self.barrier.phases > 0,
                InvalidInstruction,
                "addresses rank {rank} before any cluster barrier has shown that it has started"
            );
            require!(
                self.blocks[rank].live_threads > 0,
                EarlyExit,
                "addresses rank {rank}, which has exited"
            );
        }
        Ok((rank, self.blocks[rank].shared.range(address & WITHIN_BLOCK, size, alignment)?))
    }

    #[inline]
    pub fn load_shared(&self, address: u32, to: &mut [u8]) -> Checked {
        let (rank, range) = self.locate(self.own(address)?, to.len(), to.len() as u32)?;
        to.copy_from_slice(self.blocks[rank].shared.read(range)?);
        Ok(())
    }

    #[inline]
    pub fn store_shared(&mut self, address: u32, from: &[u8]) -> Checked {
        self.store_shared_as(self.current, address, from)
    }

    /// Stores for a thread of the running block.
    #[inline]
    pub fn store_shared_as(&mut self, thread: usize, address: u32, from: &[u8]) -> Checked {
        let (rank, range) = self.locate(self.own(address)?, from.len(), from.len() as u32)?;
        self.blocks[rank].shared.write(range, thread as u16, self.clock)?.copy_from_slice(from);
        Ok(())
    }

    /// Checks the start of a granule that the running thread hands to wgmma or TMA. Whoever stored it, or else the
    /// running thread, must have fenced since.
    #[inline]
    pub(super) fn check_async_source(&self, offset: usize, size: usize) -> Checked {
        let shared = &self.blocks[self.rank].shared;
        shared.read(offset..offset + size)?;
        let granule = shared.granule(offset);
        let fenced = |thread: usize| self.threads[thread].fenced_at > granule.changed_at;
        require!(
            granule.writer == ASYNC_PROXY || fenced(granule.writer.into()) || fenced(self.current),
            MissingProxyFence,
            "reads offset {offset} of shared memory, which {} stored with no fence.proxy.async after",
            self.name(granule.writer.into())
        );
        Ok(())
    }
}
