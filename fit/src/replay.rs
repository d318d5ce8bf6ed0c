//! Replays timings against a table of costs: how much slower is the planner's choice than the fastest that was timed?

use std::collections::HashMap;
use std::fmt;

use anyhow::{Context, Result, ensure};
use lowbit::backend::{Task, Tiled};
use lowbit_kernels::catalog::PRODUCTS;

use crate::models::MODELS;
use crate::timings::Timed;

/// One product, with the choices of one back end that were timed and that the planner still has.
pub struct Race<B: Tiled> {
    pub name: String,
    pub held_out: bool,
    /// As the planner sees it.
    pub task: Task,
    pub runners: Vec<Runner<B>>,
    pub fastest_us: f64,
    /// The time of the committed costs' choice, or infinity if that was not timed.
    pub committed_us: f64,
}

pub struct Runner<B: Tiled> {
    pub choice: B::Choice,
    pub plan: B::Plan,
    pub us: f64,
}

impl<B: Tiled> Race<B> {
    pub fn of(timed: &Timed) -> Result<Self> {
        let name = format!("{}, {}, {}, M = {}", timed.model, timed.layer, timed.form, timed.task.m);
        let model = MODELS.iter().find(|model| model.name == timed.model);
        let held_out =
            model.with_context(|| format!("{} is not in the list of models", timed.model))?.held_out;
        let task = timed.task.task(B::SKELETON)?.rounded();
        let is_foreign = |text: &str| {
            let kernel = text.split(' ').next();
            PRODUCTS.iter().any(|product| Some(product.name) == kernel && product.skeleton != B::SKELETON)
        };
        let times = timed.times.iter().filter(|(text, _)| !is_foreign(text));
        let times: HashMap<&str, f64> = times.map(|(text, us)| (&**text, f64::from(*us))).collect();
        ensure!(times.values().all(|&us| us > 0.0), "{name} has a time that is not above zero");
        let mut runners = Vec::new();
        B::FITTED.for_each_choice(&task, |choice| {
            if let Some(&us) = times.get(&*choice.to_string()) {
                runners.extend(B::FITTED.plan(&task, choice).map(|plan| Runner { choice, plan, us }));
            }
        });
        ensure!(!runners.is_empty(), "none of the timed choices of {name} exists any more; measure again");
        let fastest_us = times.into_values().fold(f64::INFINITY, f64::min);
        let race = Self { name, held_out, task, runners, fastest_us, committed_us: f64::INFINITY };
        Ok(Self { committed_us: race.chosen_us(&B::FITTED).unwrap_or(f64::INFINITY), ..race })
    }

    /// The time of the choice that these costs lead to, if it was timed.
    pub fn chosen_us(&self, costs: &B) -> Option<f64> {
        let choice = costs.cheapest(&self.task, |_| true)?;
        self.runners.iter().find(|runner| runner.choice == choice).map(|runner| runner.us)
    }
}

/// The share by which the planner's choices are slower than the fastest.
#[derive(Debug)]
pub struct Regret {
    /// Each product's, with its name, the worst first.
    pub each: Vec<(f64, String)>,
    /// The products whose choice was not timed. Each counts as the slowest choice that was.
    pub untimed: usize,
}

impl Regret {
    pub fn of<B: Tiled>(costs: &B, races: &[Race<B>], held_out: bool) -> Self {
        let mut regret = Self { each: Vec::new(), untimed: 0 };
        for race in races.iter().filter(|race| race.held_out == held_out) {
            let us = race.chosen_us(costs).unwrap_or_else(|| {
                regret.untimed += 1;
                race.runners.iter().map(|runner| runner.us).fold(0.0, f64::max)
            });
            regret.each.push((us / race.fastest_us - 1.0, race.name.clone()));
        }
        regret.each.sort_by(|a, b| b.0.total_cmp(&a.0));
        regret
    }

    pub fn mean(&self) -> f64 {
        self.each.iter().map(|(regret, _)| regret).sum::<f64>() / self.each.len() as f64
    }

    pub fn worst(&self) -> f64 {
        self.each.first().map_or(0.0, |(regret, _)| *regret)
    }

    pub fn count_over(&self, bound: f64) -> usize {
        self.each.partition_point(|(regret, _)| *regret > bound)
    }
}

impl fmt::Display for Regret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some((_, name)) = self.each.first() else { return f.write_str("no products") };
        write!(
            f,
            "{} products, mean {:.1}%, {} over 10%, {} not timed, worst {:.1}% at {name}",
            self.each.len(),
            100.0 * self.mean(),
            self.count_over(0.1),
            self.untimed,
            100.0 * self.worst()
        )
    }
}
