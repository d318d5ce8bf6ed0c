//! The state of the running cluster, and the way from an instruction into it.
//!
//! One host thread runs all of a cluster's GPU threads as coroutines. An instruction borrows the [`Cluster`]
//! for one [`step`], and never across a switch.

pub(crate) mod barriers;
mod copies;
mod deadlock;
mod descriptor;
pub(crate) mod mbarrier;
mod memory;
mod previous;
pub(crate) mod product;
mod scheduler;
mod shared;
mod stacks;
pub(crate) mod tile;
pub(crate) mod warp;
pub(crate) mod wgmma;

use std::cell::Cell;
use std::ptr;

use corosensei::Yielder;

use crate::Profile;
use crate::error::{Checked, Origin, Site, Violation, require};
use crate::global::Global;
pub(crate) use scheduler::run;
use scheduler::{Event, Schedule};
pub(crate) use stacks::Stacks;

pub(crate) const WARP: usize = 32;
pub(crate) const WARPGROUP: usize = 128;

/// What a blocked thread waits for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Wait {
    #[default]
    Nothing,
    Warp(&'static str),
    Barrier(u32),
    ClusterBarrier,
    Mbarrier {
        index: usize,
        parity: u32,
    },
    Wgmma,
    BulkStores,
    Count {
        address: u64,
        count: u32,
    },
    Flag {
        address: u64,
    },
}

#[derive(Default)]
pub(crate) struct Thread {
    site: Option<Site>,
    wait: Wait,
    /// Whether a `griddepcontrol.wait` is ordered before this thread's next instruction.
    after_grid_wait: bool,
    /// Whether it may read what the previous kernel did not write, even so.
    trusts_earlier_kernels: bool,
    /// The clock at the latest proxy fence.
    fenced_at: u32,
    cluster_arrivals: u32,
    wgmma: wgmma::Progress,
    copies: copies::Outstanding,
}

pub(crate) struct Block {
    pub index: [u32; 3],
    shared: shared::Shared,
    mbarriers: Vec<mbarrier::Mbarrier>,
    barriers: [barriers::Named; barriers::NAMED],
    live_threads: usize,
    waited_for_grid: bool,
    /// The phases of the cluster barrier that some thread has seen end.
    cluster_phases_seen: u32,
}

/// The launch's facts that a kernel can read.
#[derive(Clone, Copy)]
pub(crate) struct Shape {
    pub grid: [u32; 3],
    pub cluster: [u32; 3],
    pub block: u32,
    shared_bytes: u32,
    /// The host addresses at which the parameters start and end.
    parameters: [usize; 2],
    dependent: bool,
    /// Whether the clusters run in the order of their numbers.
    in_order: bool,
    profile: Profile,
}

pub(crate) struct Cluster<'a> {
    pub shape: Shape,
    global: &'a mut Global,
    pub blocks: Vec<Block>,
    /// Thread `t` of the block of rank `r` is at `r * stride + t`.
    threads: Vec<Thread>,
    stride: usize,
    warps: Vec<warp::Warp>,
    warpgroups: Vec<wgmma::Warpgroup>,
    barrier: barriers::ClusterBarrier,
    schedule: Schedule,
    /// The threads that wait for a count or a flag in global memory.
    counting: Vec<usize>,
    /// Whether it has stopped because the kernel needs the clusters in order.
    wants_order: bool,
    pub scratch: product::Scratch,
    pub elected_lane: usize,
    /// Advances at each fence and each issue of asynchronous work, to order writes against them.
    clock: u32,
    /// The running thread, and its block's rank.
    current: usize,
    pub rank: usize,
    violation: Option<Box<Violation>>,
}

impl Cluster<'_> {
    pub fn thread_index(&self) -> u32 {
        (self.current - self.rank * self.stride) as u32
    }

    pub fn require_hopper(&self) -> Checked {
        require!(self.shape.profile.is_hopper(), InvalidInstruction, "this instruction needs sm_90");
        Ok(())
    }

    pub fn require_e4m3(&self) -> Checked {
        let has_it = self.shape.profile.compute_capability >= (8, 9);
        require!(has_it, InvalidInstruction, "this instruction needs sm_89");
        Ok(())
    }

    pub fn wait_for_grid(&mut self) -> Checked {
        self.thread().after_grid_wait = true;
        self.blocks[self.rank].waited_for_grid = true;
        Ok(())
    }

    pub fn release_next_grid(&mut self) {
        if self.shape.dependent && !self.blocks[self.rank].waited_for_grid {
            previous::record_early_release();
        }
    }

    pub fn trust_earlier_kernels(&mut self) {
        self.thread().trusts_earlier_kernels = true;
    }

    /// Stops a launch that is in any other order. If this is its first cluster, it then starts afresh.
    pub fn rely_on_block_order(&mut self) -> Checked {
        self.wants_order = !self.shape.in_order;
        require!(self.shape.in_order, InvalidInstruction, "only some blocks rely on their order");
        Ok(())
    }

    pub fn fence_proxy(&mut self) -> Checked {
        self.thread().fenced_at = self.tick();
        self.require_hopper()
    }

    fn thread(&mut self) -> &mut Thread {
        &mut self.threads[self.current]
    }

    fn origin(&self) -> Origin {
        Origin { thread: self.current, site: self.threads[self.current].site }
    }

    fn tick(&mut self) -> u32 {
        self.clock += 1;
        self.clock
    }

    /// Names a thread of the cluster in a message.
    fn name(&self, thread: usize) -> String {
        match self.blocks.len() {
            1 => format!("thread {thread}"),
            _ => format!("thread {} of rank {}", thread % self.stride, thread / self.stride),
        }
    }

    /// Records why the running thread is about to be suspended.
    fn block_on<T>(&mut self, wait: Wait) -> Checked<Option<T>> {
        self.thread().wait = wait;
        Ok(None)
    }

    fn exit_thread(&mut self) -> Checked {
        self.check_copies_ended()?;
        self.check_wgmma_ended()?;
        self.blocks[self.rank].live_threads -= 1;
        self.leave_warp();
        self.leave_cluster_barrier();
        let block = &self.blocks[self.rank];
        if block.live_threads == 0 {
            require!(
                block.waited_for_grid || !self.shape.dependent,
                MissingGridWait,
                "the block exits with no griddepcontrol.wait, so the next kernel may overtake the one ahead"
            );
            self.check_mbarriers_ended()?;
        }
        Ok(())
    }
}

thread_local! {
    static CLUSTER: Cell<*mut Cluster<'static>> = const { Cell::new(ptr::null_mut()) };
    static YIELDER: Cell<*const Yielder<(), ()>> = const { Cell::new(ptr::null()) };
}

/// Runs an instruction that cannot block. On a violation, the thread never resumes.
#[inline]
pub(crate) fn step<T>(site: Site, work: impl FnOnce(&mut Cluster<'_>) -> Checked<T>) -> T {
    let cluster = CLUSTER.get();
    assert!(!cluster.is_null(), "a GPU instruction ran outside Card::launch");
    // SAFETY: the scheduler keeps the cluster alive, and holds no borrow of it while a thread runs.
    // Steps do not nest, and this borrow ends before any switch.
    let cluster = unsafe { &mut *cluster };
    cluster.thread().site = Some(site);
    match work(cluster) {
        Ok(value) => value,
        Err(violation) => {
            cluster.violation = Some(violation);
            suspend();
            unreachable!("a thread was resumed after its fault")
        }
    }
}

/// Checks that the card has an instruction of pure arithmetic. Outside a launch there is no card to refuse it.
#[inline]
pub(crate) fn require_of_card(site: Site, check: impl FnOnce(&Cluster<'_>) -> Checked) {
    if !CLUSTER.get().is_null() {
        step(site, |cluster| check(cluster));
    }
}

/// Runs `poll` until it gives a value. When it gives none, it must have arranged for the thread to be woken.
#[inline]
pub(crate) fn until<T>(site: Site, mut poll: impl FnMut(&mut Cluster<'_>) -> Checked<Option<T>>) -> T {
    loop {
        match step(site, &mut poll) {
            Some(value) => return value,
            None => suspend(),
        }
    }
}

/// Switches to the scheduler. Only for a thread that has just made a [`step`].
#[inline]
fn suspend() {
    let yielder = YIELDER.get();
    // SAFETY: a thread sets the yielder when it starts and whenever it resumes, and its stack holds it.
    unsafe { &*yielder }.suspend(());
    YIELDER.set(yielder);
}
