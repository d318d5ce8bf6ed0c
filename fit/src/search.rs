//! Finds the costs that lose least against the timings.
//!
//! Regret jumps as one plan overtakes another, so the search minimises its expected value when each plan is picked
//! with a chance that falls with its cost. That is smooth, and Adam descends it in the coefficients' logarithms.

use lowbit::backend::{Coefficients, Tiled};
use rayon::prelude::*;

use crate::replay::Race;

/// A cost that is higher by this share makes a plan e times less likely, at the start and at the end.
const TEMPERATURES: [f64; 2] = [0.04, 0.008];
/// The most that a step changes a coefficient by, as a share, at the start and at the end.
const RATES: [f64; 2] = [0.08, 0.008];
/// A regret of this size counts double, so that the worst cases matter more than their share.
const DOUBLED_REGRET: f64 = 0.05;
/// The extra weight of what a choice loses against the committed costs' own, so that a refit seldom slows a product.
const SETBACK_WEIGHT: f64 = 30.0;
/// A loss of this share may be noise.
const NOISE: f64 = 0.01;
/// The weight of the error of costs as times. It keeps coefficients near what their names say.
const ERROR_WEIGHT: f64 = 0.05;
/// The change in a logarithm by which a slope is measured.
const NUDGE: f64 = 1e-4;

/// Starts from `costs`. The same races and start give the same result.
pub fn fit<B: Tiled<Plan: Sync> + Coefficients>(mut costs: B, races: &[&Race<B>], steps: usize) -> B {
    let count = costs.named().len();
    let (mut mean, mut variance) = (vec![0.0; count], vec![0.0; count]);
    for step in 1..=steps {
        let between = |[first, last]: [f64; 2]| first * (last / first).powf(step as f64 / steps as f64);
        let loss = |costs: &B| races.iter().map(|race| loss(costs, race, between(TEMPERATURES))).sum::<f64>();
        let here = loss(&costs);
        let slope = |index: usize| {
            let mut nudged = costs;
            *nudged.named()[index].1 *= NUDGE.exp();
            (loss(&nudged) - here) / NUDGE
        };
        let slopes: Vec<f64> = (0..count).into_par_iter().map(slope).collect();
        for (index, (_, value)) in costs.named().into_iter().enumerate() {
            let average = |kept: &mut f64, new: f64, decay: f64| {
                *kept = decay * *kept + (1.0 - decay) * new;
                *kept / (1.0 - decay.powi(step as i32))
            };
            let direction = average(&mut mean[index], slopes[index], 0.8);
            let size = average(&mut variance[index], slopes[index].powi(2), 0.95).sqrt();
            *value *= (-between(RATES) * direction / (size + 1e-6)).exp();
        }
    }
    costs
}

fn loss<B: Tiled>(costs: &B, race: &Race<B>, temperature: f64) -> f64 {
    let predicted: Vec<f64> =
        race.runners.iter().map(|runner| costs.cost(&race.task, &runner.plan)).collect();
    let least = predicted.iter().copied().fold(f64::INFINITY, f64::min);
    let (mut chances, mut expected, mut error) = (0.0, 0.0, 0.0);
    for (runner, cost) in race.runners.iter().zip(predicted) {
        let chance = ((1.0 - cost / least) / temperature).exp();
        let regret = runner.us / race.fastest_us - 1.0;
        chances += chance;
        let setback = (runner.us / race.committed_us - 1.0 - NOISE).max(0.0);
        expected += chance * (regret * (1.0 + regret / DOUBLED_REGRET) + SETBACK_WEIGHT * setback);
        error += (cost / runner.us).ln().powi(2);
    }
    expected / chances + ERROR_WEIGHT * error / race.runners.len() as f64
}
