//! What distinguishes one Hopper product from another: its inner loop.

use super::number::Sum;
use super::ring::Arrival;
use super::Seat;
use crate::layout::Codes;
use crate::params::RecordForm;

/// Where one warpgroup finds the operands of its next few steps, in shared memory.
#[derive(Clone, Copy)]
pub struct Burst {
    /// The first step's x.
    pub x: u32,
    /// The first step's codes.
    pub codes: u32,
    /// The record that covers the first step.
    pub record: u32,
    /// The first step's token scales, for block scaling.
    pub token_scales: u32,
    /// Which of the block's row tiles the warpgroup has.
    pub member: u32,
    /// The calling thread's place.
    pub seat: Seat,
    /// What a format that [`Format::WAITS_AHEAD`] must wait for, if anything.
    pub next: Option<Arrival>,
}

impl Burst {
    /// Call it while the burst's last products run.
    #[inline(always)]
    pub unsafe fn wait_ahead(&self) {
        if let Some(next) = self.next {
            next.wait();
        }
    }
}

/// The inner loop of a product. `R` is the sums in each thread, which is half the tile's tokens.
pub trait Format {
    type Sum: Sum;
    const CODES: Codes;
    /// Whether the inner loop reads records.
    const HAS_RECORDS: bool;
    /// Whether the inner loop reads token scales.
    const HAS_BLOCK_SCALES: bool = false;
    /// Whether it calls [`Burst::wait_ahead`], which hides the time that asking for the next stage takes.
    const WAITS_AHEAD: bool = false;
    /// Whether its registers have room for a finished tile's outputs as well.
    const HAS_SPARE_REGISTERS: bool = false;

    /// The registers that it keeps from one burst to the next.
    fn new() -> Self;

    /// Adds `burst_steps` steps to `sums`. When it returns, the warp has finished reading them.
    unsafe fn multiply<const R: usize>(
        &mut self,
        sums: &mut [Self::Sum; R],
        burst: Burst,
        record: &RecordForm,
    );

    /// Brings the sums into wgmma's layout with weights as A, through `buffer`. All multiplying warps call it.
    #[inline(always)]
    unsafe fn rearrange<const R: usize>(_sums: &mut [Self::Sum; R], _buffer: u32, _member: u32, _seat: Seat) {
    }

    /// The true value of a finished sum.
    #[inline(always)]
    fn settle(sum: Self::Sum) -> Self::Sum {
        sum
    }
}

/// Describes a swizzled K-major tile to wgmma.
#[derive(Clone, Copy)]
pub struct Descriptor {
    start: u32,
    row_bytes: u32,
}

impl Descriptor {
    /// The tile at `address`, whose rows are 64 or 128 bytes wide.
    #[inline(always)]
    pub fn new(address: u32, row_bytes: u32) -> Self {
        // In a cluster, the bits above these hold the block's rank.
        Descriptor { start: (address & 0x3ffff) >> 4, row_bytes }
    }

    /// The operand that starts `offset` bytes into the tile.
    #[inline(always)]
    pub fn at(self, offset: u32) -> u64 {
        let swizzle: u32 = if self.row_bytes == 128 { 1 } else { 2 };
        let eight_rows = 8 * self.row_bytes;
        ((swizzle << 30 | eight_rows >> 4) as u64) << 32 | (self.start + (offset >> 4)) as u64
    }
}
