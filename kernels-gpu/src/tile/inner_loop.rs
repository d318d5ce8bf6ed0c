//! What distinguishes one Hopper product from another: its inner loop.

use super::fragment::Seat;
use super::number::Sum;
use super::ring::Arrival;
use super::shared::{Shared, XTile};
use crate::layout::Format;
use crate::method::Method;
use crate::params::{burst_steps, Number, RecordForm, Split, TileClass};

/// Where one warpgroup finds the operands of its next few steps.
#[derive(Clone, Copy)]
pub struct Burst {
    /// x, from the first step on.
    pub x: XTile,
    /// The first step's codes.
    pub codes: Shared,
    /// The record that covers the first step.
    pub record: Shared,
    /// The first step's token scales, for block scaling.
    pub token_scales: Shared,
    /// The calling thread's place.
    pub seat: Seat,
    /// What a loop that [`InnerLoop::WAITS_AHEAD`] must wait for, if anything.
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
pub trait InnerLoop {
    type Sum: Sum;
    const FORMAT: Format;
    const METHOD: Method;
    /// The type of x.
    const X: Number;
    /// Whether it calls [`Burst::wait_ahead`], which hides the time that asking for the next stage takes.
    const WAITS_AHEAD: bool = false;
    /// Whether [`Self::multiply`] commits its products and returns, which leaves the wait to its caller.
    const ONLY_STARTS: bool = false;

    /// The registers that a thread keeps from one burst to the next.
    fn new(seat: Seat) -> Self;

    /// Adds `burst_steps` steps to `sums`. When it returns, the warp has finished reading them.
    unsafe fn multiply<const R: usize>(
        &mut self,
        sums: &mut [Self::Sum; R],
        burst: Burst,
        record: &RecordForm,
    );

    /// The true value of a finished sum of one of the thread's two rows.
    #[inline(always)]
    fn settle(sum: Self::Sum, _row: usize) -> Self::Sum {
        sum
    }
}

/// What the loaders and the schedule know of their kernel. It is always a constant.
#[derive(Clone, Copy)]
pub struct Kind {
    pub format: Format,
    pub method: Method,
    /// The tokens of its tile.
    pub tokens: u32,
    /// Whether its launch has gangs and shortcuts.
    pub is_hopper: bool,
}

impl Kind {
    #[inline(always)]
    pub fn of<L: InnerLoop, const R: usize>() -> Self {
        Kind { format: L::FORMAT, method: L::METHOD, tokens: 2 * R as u32, is_hopper: true }
    }

    /// Whether its warpgroups never take turns, so that every stage is one whole burst.
    #[inline(always)]
    pub fn has_fixed_stages(self) -> bool {
        TileClass::of(self.tokens).is_wide() && !matches!(self.method, Method::SingleSwapped)
    }

    /// The split's, but a constant where it can be. A loop's own instructions are what limits a block of one row tile.
    #[inline(always)]
    pub fn stage_steps(self, split: &Split) -> u32 {
        if self.has_fixed_stages() {
            burst_steps(self.format, self.tokens)
        } else {
            split.stage_steps
        }
    }

    /// The steps of the stage that starts with this many of a tile's left.
    #[inline(always)]
    pub fn steps_of_stage(self, split: &Split, left: u32) -> u32 {
        if self.has_fixed_stages() {
            self.stage_steps(split)
        } else {
            split.stage_steps.min(left)
        }
    }
}
