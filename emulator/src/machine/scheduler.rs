//! Runs a grid one cluster at a time, in an order that depends only on the seed.

use std::any::Any;
use std::panic::{self, AssertUnwindSafe};
use std::ptr;

use corosensei::{Coroutine, CoroutineResult, Yielder};
use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

use super::stacks::StaggeredStack;
use super::{Block, CLUSTER, Cluster, Shape, Stacks, WARP, WARPGROUP, Wait, YIELDER, previous, shared, warp};
use crate::error::{Checked, Origin, Violation, violation};
use crate::global::Global;
use crate::{Fault, FaultKind, Launch, Profile};

/// Asynchronous work that some thread is waiting for, and that may therefore complete.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Event {
    Loads { rank: usize, mbarrier: usize },
    Wgmma { warpgroup: usize },
    Stores { thread: usize },
}

pub(super) struct Schedule {
    random: SmallRng,
    /// For each warp, the lanes that can run.
    ready: Vec<u32>,
    /// The warps that have such lanes.
    ready_warps: Vec<usize>,
    pub events: Vec<Event>,
    /// The chance, in 256ths, that an event completes although threads could still run.
    eagerness: u8,
    /// The chance, in 256ths, that a warp runs on. A high one lets a warp get far ahead of the others.
    stickiness: u8,
    latest_warp: Option<usize>,
}

enum Next {
    Event(Event),
    Warp(usize),
}

impl Schedule {
    fn new(seed: u64, warps: usize) -> Self {
        let mut random = SmallRng::seed_from_u64(seed);
        let mut one_of = |chances: &[u8]| chances.choose(&mut random).copied().unwrap_or_default();
        let (eagerness, stickiness) = (one_of(&[0, 0, 32, 224]), one_of(&[0, 192, 255]));
        let (ready, ready_warps, events) = (vec![0; warps], Vec::new(), Vec::new());
        Self { random, ready, ready_warps, events, eagerness, stickiness, latest_warp: None }
    }

    #[inline]
    pub fn wake(&mut self, thread: usize) {
        self.wake_lanes(thread / WARP, 1 << (thread % WARP));
    }

    #[inline]
    pub fn wake_lanes(&mut self, warp: usize, lanes: u32) {
        if self.ready[warp] == 0 && lanes != 0 {
            self.ready_warps.push(warp);
        }
        self.ready[warp] |= lanes;
    }

    pub fn wake_all(&mut self, threads: &mut Vec<usize>) {
        threads.drain(..).for_each(|thread| self.wake(thread));
    }

    /// Decides whether the running thread and its warp give way. If so, the thread must suspend.
    pub fn preempt(&mut self, thread: usize) -> bool {
        let preempted = self.chance(128);
        if preempted {
            self.latest_warp = None;
            self.wake(thread);
        }
        preempted
    }

    fn chance(&mut self, in_256: u8) -> bool {
        self.random.random::<u8>() < in_256
    }

    fn next(&mut self) -> Option<Next> {
        if !self.events.is_empty() && (self.ready_warps.is_empty() || self.chance(self.eagerness)) {
            let index = self.random.random_range(0..self.events.len());
            return Some(Next::Event(self.events.swap_remove(index)));
        }
        let warp = match self.latest_warp.take() {
            Some(warp) if self.ready[warp] != 0 && self.chance(self.stickiness) => warp,
            _ => *self.ready_warps.choose(&mut self.random)?,
        };
        self.latest_warp = Some(warp);
        Some(Next::Warp(warp))
    }

    fn take_lane(&mut self, warp: usize, lane: usize) -> bool {
        let was_ready = self.ready[warp] & 1 << lane != 0;
        self.ready[warp] &= !(1 << lane);
        if was_ready && self.ready[warp] == 0 {
            self.ready_warps.retain(|&other| other != warp);
        }
        was_ready
    }
}

#[derive(Clone, Copy)]
#[repr(C, align(64))]
struct Aligned([u8; 64]);

/// Runs every cluster of a launch.
///
/// # Safety
/// As for [`crate::Card::launch`], which has validated the launch.
#[allow(clippy::result_large_err, reason = "returned once a launch")]
pub(crate) unsafe fn run(
    launch: &Launch<'_>,
    profile: Profile,
    global: &mut Global,
    mut stacks: Stacks,
) -> Result<(), Fault> {
    let mut parameters = vec![Aligned([0; 64]); launch.parameters.len().div_ceil(64)];
    for (to, from) in parameters.iter_mut().zip(launch.parameters.chunks(64)) {
        to.0[..from.len()].copy_from_slice(from);
    }
    let Launch { grid, cluster, block, shared_bytes, dependent, .. } = *launch;
    let bounds = [0, launch.parameters.len()].map(|offset| parameters.as_ptr().addr() + offset);
    let mut shape =
        Shape { grid, cluster, block, shared_bytes, parameters: bounds, dependent, in_order: false, profile };
    let clusters = [0, 1, 2].map(|axis| grid[axis] / cluster[axis]);
    let count: u64 = clusters.iter().map(|&side| u64::from(side)).product();

    previous::begin_launch();
    // Unless the kernel relies on the order of clusters, start anywhere and go either way.
    let mut random = SmallRng::seed_from_u64(launch.seed);
    let (first, backwards) = (random.random_range(0..count), random.random::<bool>());
    let mut turn = 0;
    while turn < count {
        let shuffled = (first + if backwards { count - turn } else { turn }) % count;
        let position = coordinates(if shape.in_order { turn } else { shuffled }, clusters);
        let mut cluster = Cluster::new(shape, position, global, random.random());
        // SAFETY: the caller vouches for the kernel, and the parameters outlive its threads.
        let result =
            unsafe { run_cluster(&mut cluster, launch.entry, parameters.as_ptr().cast(), &mut stacks) };
        if cluster.wants_order && turn == 0 {
            shape.in_order = true;
            continue;
        }
        result.map_err(|violation| cluster.report(*violation, launch))?;
        turn += 1;
    }
    Ok(())
}

/// The position of item `index` in a box, with x fastest.
fn coordinates(index: u64, sides: [u32; 3]) -> [u32; 3] {
    let [x, y, _] = sides.map(u64::from);
    [index % x, index / x % y, index / x / y].map(|coordinate| coordinate as u32)
}

type GpuThread<'a> = Coroutine<(), (), (), &'a mut StaggeredStack>;

/// # Safety
/// `entry` must be safe to call with `parameters`, and need no destructor to run.
unsafe fn run_cluster(
    cluster: &mut Cluster<'_>,
    entry: unsafe fn(*const u8),
    parameters: *const u8,
    stacks: &mut Stacks,
) -> Checked {
    let body = move |yielder: &Yielder<(), ()>, ()| {
        YIELDER.set(yielder);
        // SAFETY: this function's own rule.
        unsafe { entry(parameters) }
    };
    let mut stacks = stacks.stacks.iter_mut();
    let mut threads: Vec<Option<GpuThread<'_>>> = (0..cluster.threads.len())
        .map(|thread| {
            let exists = thread % cluster.stride < cluster.shape.block as usize;
            let stack = exists.then(|| stacks.next().expect("a stack for each thread"))?;
            // SAFETY: every coroutine is ended or reset below, while its stack is still borrowed.
            Some(unsafe { Coroutine::with_stack_unchecked(stack, body) })
        })
        .collect();

    let cluster = ptr::from_mut(cluster);
    CLUSTER.set(cluster.cast());
    // SAFETY: the pointer comes from a borrow that this function no longer uses.
    let result = panic::catch_unwind(AssertUnwindSafe(|| unsafe { interleave(cluster, &mut threads) }));
    CLUSTER.set(ptr::null_mut());
    for thread in threads.iter_mut().flatten() {
        // SAFETY: neither a kernel nor a suspended instruction holds anything that needs dropping.
        unsafe { thread.force_reset() };
    }
    result.unwrap_or_else(|panic| Err(violation(FaultKind::Panic, format_args!("{}", panic_text(&*panic)))))
}

/// # Safety
/// `pointer` must be the cluster in `CLUSTER`, with no borrow outstanding.
unsafe fn interleave(pointer: *mut Cluster<'_>, threads: &mut [Option<GpuThread<'_>>]) -> Checked {
    // SAFETY: each borrow is last used before a thread resumes, and taken afresh after.
    let borrow = || unsafe { &mut *pointer };
    while let Some(next) = borrow().schedule.next() {
        let warp = match next {
            Next::Warp(warp) => warp,
            Next::Event(event) => {
                borrow().complete(event)?;
                continue;
            }
        };
        let (rank, order) = (warp * WARP / borrow().stride, borrow().schedule.random.random_range(0..WARP));
        for lane in (0..WARP).map(|turn| turn ^ order) {
            let (cluster, thread) = (borrow(), warp * WARP + lane);
            if !cluster.schedule.take_lane(warp, lane) {
                continue;
            }
            (cluster.current, cluster.rank) = (thread, rank);
            cluster.thread().wait = Wait::Nothing;
            let outcome = threads[thread].as_mut().expect("only real threads are woken").resume(());
            let cluster = borrow();
            if let Some(violation) = cluster.violation.take() {
                return Err(violation);
            }
            if outcome == CoroutineResult::Return(()) {
                cluster.exit_thread()?;
            }
            if cluster.schedule.latest_warp.is_none() {
                break;
            }
        }
    }
    borrow().check_all_exited()
}

fn panic_text(panic: &(dyn Any + Send)) -> &str {
    let owned = || panic.downcast_ref::<String>().map(String::as_str);
    panic.downcast_ref::<&str>().copied().or_else(owned).unwrap_or("the kernel panicked")
}

impl<'a> Cluster<'a> {
    fn new(shape: Shape, position: [u32; 3], global: &'a mut Global, seed: u64) -> Self {
        let block_threads = shape.block as usize;
        let stride = block_threads.next_multiple_of(WARPGROUP);
        let blocks: Vec<Block> = (0..shape.cluster.iter().product::<u32>())
            .map(|rank| {
                let within = coordinates(rank.into(), shape.cluster);
                Block {
                    index: [0, 1, 2].map(|axis| position[axis] * shape.cluster[axis] + within[axis]),
                    shared: shared::Shared::new(shape.shared_bytes),
                    mbarriers: Vec::new(),
                    barriers: Default::default(),
                    live_threads: block_threads,
                    waited_for_grid: false,
                    cluster_phases_seen: 0,
                }
            })
            .collect();
        let slots = blocks.len() * stride;
        let mut schedule = Schedule::new(seed, slots / WARP);
        let warps = (0..slots / WARP)
            .map(|warp| {
                let lanes = block_threads.saturating_sub(warp * WARP % stride).min(WARP);
                let live = ((1u64 << lanes) - 1) as u32;
                schedule.wake_lanes(warp, live);
                warp::Warp::new(live)
            })
            .collect();
        Self {
            shape,
            global,
            barrier: super::barriers::ClusterBarrier::new(blocks.len() * block_threads),
            blocks,
            threads: (0..slots).map(|_| Default::default()).collect(),
            stride,
            warps,
            warpgroups: (0..slots / WARPGROUP).map(|_| Default::default()).collect(),
            elected_lane: schedule.random.random_range(0..WARP),
            schedule,
            counting: Vec::new(),
            wants_order: false,
            scratch: Default::default(),
            clock: 0,
            current: 0,
            rank: 0,
            violation: None,
        }
    }

    fn complete(&mut self, event: Event) -> Checked {
        match event {
            Event::Loads { rank, mbarrier } => self.land_loads(rank, mbarrier),
            Event::Wgmma { warpgroup } => self.retire_wgmma(warpgroup),
            Event::Stores { thread } => self.retire_stores(thread),
        }
    }

    fn report(&self, violation: Violation, launch: &Launch<'_>) -> Fault {
        let Origin { thread, site } = violation.origin.unwrap_or(self.origin());
        Fault {
            kind: violation.kind,
            kernel: launch.name.into(),
            block: Some(self.blocks[thread / self.stride].index),
            thread: Some((thread % self.stride) as u32),
            location: site,
            detail: violation.detail,
            seed: launch.seed,
        }
    }
}
