//! Picks the plan for a call, quickly enough for every launch.

use std::collections::HashMap;
use std::sync::{PoisonError, RwLock};

use lowbit_kernels::params::TileClass;

use super::choice::Choice;
use super::interface::Tiled;
use super::machine::Machine;
use super::task::{Request, Shape, Task};
use super::winners::Winners;
use crate::error::{Error, Result};

/// Room for the calls that `prepare` cannot foresee, which are those on a share of the card.
const SPARE_ROOM: usize = 128;

/// The plans of all layers of one shape. Each depends only on the call, so the same call gives the same bits.
pub struct Planner<B: Tiled> {
    machine: Machine,
    shape: Shape,
    /// What the tuner had found when this was made.
    winners: Winners,
    /// The choice for each rounded request and count of SMs.
    remembered: RwLock<HashMap<(Request, u32), B::Choice>>,
}

impl<B: Tiled> Planner<B> {
    pub fn new(machine: Machine, shape: Shape, winners: Winners) -> Self {
        Self { machine, shape, winners, remembered: RwLock::new(HashMap::with_capacity(SPARE_ROOM)) }
    }

    /// The scratch memory that the back end's kernels need for up to `max_m` tokens.
    pub fn workspace_bytes(&self, max_m: u32) -> u64 {
        B::workspace_bytes(&self.machine, &self.shape, max_m)
    }

    pub fn machine(&self) -> &Machine {
        &self.machine
    }

    /// A call on the whole card.
    pub fn task(&self, request: Request) -> Task {
        Task { machine: self.machine, shape: self.shape, request }
    }

    /// Every choice that fits, the most promising first.
    pub fn ranked(&self, task: &Task) -> Vec<B::Choice> {
        let (backend, rounded) = (B::FITTED, task.rounded());
        let mut choices = Vec::new();
        backend.for_each_choice(task, |choice| {
            if backend.plan(task, choice).is_some() {
                let cost = backend.plan(&rounded, choice).map(|plan| backend.cost(&rounded, &plan));
                choices.push((cost.unwrap_or(f64::INFINITY), choice));
            }
        });
        choices.sort_by(|a, b| a.0.total_cmp(&b.0));
        choices.into_iter().map(|(_, choice)| choice).collect()
    }

    /// The plan for a call on `sm_count` SMs.
    pub fn plan(
        &self,
        request: Request,
        sm_count: u32,
        forced: Option<Choice>,
    ) -> Result<(B::Choice, B::Plan)>
    where
        B::Choice: Into<Choice>,
    {
        let task = Task { machine: self.machine.share(sm_count), ..self.task(request) };
        let choice = match forced {
            Some(forced) => find_choice::<B>(&task, |choice| choice.into() == forced),
            None => self.choose(&task.rounded()),
        };
        let planned = choice.and_then(|choice| Some((choice, B::FITTED.plan(&task, choice)?)));
        planned.ok_or_else(|| match forced {
            Some(forced) => Error::Invalid(format!(
                "the layer is forced to run as `{forced}`, which is not among the choices for this launch of {} tokens",
                request.m
            )),
            None => Error::Unsupported(format!(
                "no kernel of this layer fits this card for {} tokens; use fewer tokens a call",
                request.m
            )),
        })
    }

    /// Finds and remembers the choice for a call on the whole card, if it has one.
    pub fn foresee(&self, request: Request) -> Option<B::Choice> {
        let choice = self.choose(&self.task(request.rounded()));
        self.remembered.write().unwrap_or_else(PoisonError::into_inner).reserve(SPARE_ROOM);
        choice
    }

    fn choose(&self, task: &Task) -> Option<B::Choice> {
        let key = (task.request, task.machine.sm_count());
        if let Some(&choice) = self.remembered.read().unwrap_or_else(PoisonError::into_inner).get(&key) {
            return Some(choice);
        }
        let choice = if task.machine == self.machine { self.best(task) } else { self.best_on_a_share(task) }?;
        self.remembered.write().unwrap_or_else(PoisonError::into_inner).insert(key, choice);
        Some(choice)
    }

    /// The tuner's choice, or else the cost model's. The tuner's was timed at a power of two, which fills wide
    /// tiles that a smaller M may not.
    fn best(&self, task: &Task) -> Option<B::Choice> {
        let cheapest = || B::FITTED.cheapest(task, |_| true);
        let Some(winner) = self.winner(task) else { return cheapest() };
        if task.request.m.is_power_of_two() || !TileClass::of(B::product(winner).tokens).is_wide() {
            return Some(winner);
        }
        let padded = |choice| task.expert_tokens().next_multiple_of(B::product(choice).tokens);
        cheapest().filter(|&untuned| padded(untuned) < padded(winner)).or(Some(winner))
    }

    /// A share divides the work in its own way, but keeps a kernel that `prepare` has loaded: the whole card's, or else
    /// the one that the whole card runs after a prologue.
    fn best_on_a_share(&self, task: &Task) -> Option<B::Choice> {
        let with_kernel_of = |request: Request| {
            let kernel = B::product(self.choose(&self.task(request))?);
            B::FITTED.cheapest(task, |choice| B::product(choice) == kernel)
        };
        let after_prologue = Request { may_normalize: false, may_gather: false, ..task.request };
        let loaded = [task.request, after_prologue].into_iter().find_map(with_kernel_of);
        loaded.or_else(|| B::FITTED.cheapest(task, |_| true))
    }

    /// The stored winner, if it is one of the task's own choices.
    fn winner(&self, task: &Task) -> Option<B::Choice> {
        let winner = self.winners.get(task.request)?;
        let found = find_choice::<B>(task, |choice| winner.is(B::product(choice), choice));
        found.filter(|&choice| B::FITTED.plan(task, choice).is_some())
    }
}

fn find_choice<B: Tiled>(task: &Task, is_wanted: impl Fn(B::Choice) -> bool) -> Option<B::Choice> {
    let mut found = None;
    B::FITTED.for_each_choice(task, |choice| found = found.or_else(|| is_wanted(choice).then_some(choice)));
    found
}
