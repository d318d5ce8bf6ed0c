//! Picks the plan for a call, quickly enough for every launch.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use lowbit_kernels::catalog::Method;
use lowbit_kernels::params::MOST_TURN_TOKENS;

use super::choice::Choice;
use super::cost;
use super::plan::Plan;
use super::task::{Machine, Request, Shape, Task};
use super::tune::Stored;
use crate::{Error, Result};

const REMEMBERED: usize = 128;
const PLACES: usize = 8;

/// One layer's plans. Each depends only on the call, so the same call gives the same bits.
pub struct Planner {
    machine: Machine,
    shape: Shape,
    /// What the tuner had found when the layer was built.
    tuned: Stored,
    /// A request and its choice in one word, so that a launch neither locks nor allocates.
    remembered: [AtomicU64; REMEMBERED],
}

impl Planner {
    pub fn new(machine: Machine, shape: Shape, tuned: Stored) -> Self {
        Self { machine, shape, tuned, remembered: [const { AtomicU64::new(0) }; REMEMBERED] }
    }

    pub fn task(&self, request: Request) -> Task {
        // Block scales for x alone come with one record, of ones.
        let mut shape = self.shape;
        if request.method == Method::BlockScaled && shape.record.float_bytes == 0 {
            shape.record = super::UNIT_RECORD;
        }
        Task { machine: self.machine, shape, request }
    }

    /// Every plan that fits, the most promising first.
    pub fn plans(&self, request: Request) -> Vec<Plan> {
        let (task, rounded) = (self.task(request), self.task(request.rounded()));
        let mut plans = Vec::new();
        Choice::for_each(&task, |choice| {
            let cost =
                Plan::new(&rounded, choice).map_or(f64::INFINITY, |plan| cost::predict(&rounded, &plan));
            plans.extend(Plan::new(&task, choice).map(|plan| (cost, plan)));
        });
        plans.sort_by(|a, b| a.0.total_cmp(&b.0));
        plans.into_iter().map(|(_, plan)| plan).collect()
    }

    pub fn plan(&self, request: Request, forced: Option<Choice>) -> Result<Plan> {
        let task = self.task(request);
        let choice = match forced {
            Some(choice) => task.accepts(choice.product()).then_some(choice),
            None => self.choose(&self.task(request.rounded())),
        };
        choice.and_then(|choice| Plan::new(&task, choice)).ok_or_else(|| {
            Error::Unsupported(format!(
                "no kernel of this layer fits this card for {} tokens; use fewer tokens a call",
                request.m
            ))
        })
    }

    fn choose(&self, task: &Task) -> Option<Choice> {
        let key = task.request.to_bits();
        // A few places for each request, so that two which alternate do not evict each other.
        let first = (key.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 57) as usize;
        let mut slots = (first..first + PLACES).map(|place| &self.remembered[place % REMEMBERED]);
        let mut words = slots.clone().map(|slot| slot.load(Relaxed));
        if let Some(word) = words.find(|word| word & ((1 << Request::BITS) - 1) == key) {
            return Some(Choice::from_bits((word >> Request::BITS) as u32));
        }
        let choice = self.best(task)?;
        let slot = slots.find(|slot| slot.load(Relaxed) == 0).unwrap_or(&self.remembered[first % REMEMBERED]);
        slot.store(u64::from(choice.to_bits()) << Request::BITS | key, Relaxed);
        Some(choice)
    }

    /// The tuner's choice, or else the cost model's. The tuner's was timed at a power of two, which fills wide
    /// tiles that a smaller M may not.
    fn best(&self, task: &Task) -> Option<Choice> {
        let Some(winner) = self.tuned.choice(task) else { return cheapest(task) };
        if task.request.m.is_power_of_two() || winner.product().tokens <= MOST_TURN_TOKENS {
            return Some(winner);
        }
        let padded = |choice: Choice| task.expert_tokens().next_multiple_of(choice.product().tokens);
        cheapest(task).filter(|&untuned| padded(untuned) < padded(winner)).or(Some(winner))
    }
}

fn cheapest(task: &Task) -> Option<Choice> {
    let mut best: Option<(f64, Choice)> = None;
    Choice::for_each(task, |choice| {
        let time = Plan::new(task, choice).map(|plan| cost::predict(task, &plan));
        if let Some(time) = time.filter(|&time| best.is_none_or(|(least, _)| time < least)) {
            best = Some((time, choice));
        }
    });
    best.map(|(_, choice)| choice)
}

#[cfg(all(test, feature = "emulator"))]
mod tests {
    use lowbit_kernels::layout::{Codes, Record};
    use lowbit_kernels::params::Number;

    use super::*;
    use crate::gpu::Gpu;

    fn fp8_planner(gpu: &Gpu, row_tiles: u32) -> Planner {
        let record = Record::default();
        let shape = Shape { codes: Codes::Fp8, record, experts: 1, gated: false, row_tiles, steps: 8 };
        Planner::new(Machine::of(gpu).unwrap(), shape, Stored::default())
    }

    fn request(m: u32) -> Request {
        let (x, method) = (Number::Byte, Method::Promoted);
        Request { m, x, method, may_quantize: false, byte_output: false, routed: false }
    }

    #[test]
    fn a_last_wave_is_cut_only_if_its_row_tiles_fit_the_card() {
        let gpu = Gpu::emulator(lowbit_emulator::Profile::HOPPER);
        assert_eq!(gpu.facts().sm_count, 4);
        let whole_tiles = |tiles: u32| {
            let planner = fp8_planner(&gpu, 2 * tiles);
            let is_plain = |plan: &&Plan| {
                let split = plan.split;
                (plan.choice.product().tokens, split.row_tiles, split.cluster()) == (256, 2, 1)
            };
            planner.plans(request(256)).iter().find(is_plain).unwrap().split.whole_tiles
        };
        assert_eq!([2, 8, 9, 10, 11].map(whole_tiles), [u32::MAX, u32::MAX, 8, 8, u32::MAX]);
    }

    #[test]
    fn only_a_long_slice_beside_another_kernel_is_paced() {
        let planner = fp8_planner(&Gpu::emulator(lowbit_emulator::Profile::HOPPER), 1);
        let stages = |k_blocks: u8, occupancy: u8| {
            let is_wanted = |plan: &&Plan| {
                (plan.choice.k_shift, plan.choice.k_blocks, plan.choice.occupancy) == (0, k_blocks, occupancy)
            };
            planner.plans(request(1)).iter().find(is_wanted).unwrap().paced_stages
        };
        assert_eq!([stages(1, 2), stages(1, 1), stages(2, 2)], [6, 8, 4]);
    }

    #[test]
    fn every_decode_size_is_remembered_at_once() {
        let gpu = Gpu::emulator(lowbit_emulator::Profile::HOPPER);
        let planner = fp8_planner(&gpu, 8);
        let requests = (1..=256).map(request);
        requests.clone().for_each(|request| assert!(planner.plan(request, None).is_ok()));
        for request in requests {
            let key = request.rounded().to_bits();
            let holds = |slot: &AtomicU64| slot.load(Relaxed) & ((1 << Request::BITS) - 1) == key;
            assert!(planner.remembered.iter().any(holds), "M = {} was evicted", request.m);
        }
    }
}
