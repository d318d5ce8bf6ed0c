//! Chooses and weighs each token's experts, in f32.

use rayon::prelude::*;

use super::{normalize, product_in_f32};
use crate::moe::{Router, Scoring, Selection};
use crate::op::{Choices, Ids, Matrix, RmsNorm, check_block_input};
use crate::{Result, buffer, threads};

/// Fewer logits than this are not worth waking a thread for.
const LOGITS_PER_TASK: usize = 1 << 12;
/// DeepSeek adds this to a sum of sigmoids, all of which may have underflowed.
const SIGMOID_SUM_FLOOR: f32 = 1e-20;

/// What a router chose.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Routed {
    /// `[M, top_k]`, each token's best first.
    pub ids: Vec<i32>,
    /// The weight of each.
    pub weights: Vec<f32>,
    /// The experts of each token.
    pub top_k: usize,
}

impl Routed {
    /// As a call takes them.
    pub fn as_choices(&self) -> Choices<'_> {
        Choices::new(Ids::I32(&self.ids), &self.weights, self.top_k)
    }
}

/// Routes `[M, H]` tokens, after any norm.
///
/// A token with a logit that is not finite takes the first `top_k` experts with weights of NaN, so that its output
/// shows the fault.
pub fn route(router: &Router, x: Matrix, norm: Option<&RmsNorm>) -> Result<Routed> {
    check_block_input(x, norm, router.logits.k())?;
    match norm {
        Some(norm) => route_normalized(router, Matrix::new(&normalize(x, norm)?, x.shape())?),
        None => route_normalized(router, x),
    }
}

/// For an x that is valid, and has had any norm.
pub(super) fn route_normalized(router: &Router, x: Matrix) -> Result<Routed> {
    let (experts, top_k) = (router.logits.n(), router.selection.top_k);
    let logits = product_in_f32(&router.logits, x)?;
    let mut ids = buffer::try_zeroed::<i32>(x.shape()[0] * top_k)?;
    let mut weights = buffer::try_zeroed::<f32>(ids.len())?;
    let tokens = (logits.par_chunks(experts), ids.par_chunks_mut(top_k), weights.par_chunks_mut(top_k));
    let tokens = tokens.into_par_iter().with_min_len(LOGITS_PER_TASK.div_ceil(experts));
    threads::run(|| {
        tokens.for_each(|(logits, ids, weights)| {
            if logits.iter().all(|logit| logit.is_finite()) {
                let chosen = choose(&router.selection, logits);
                weigh(&router.selection, logits, &chosen, weights);
                ids.iter_mut().zip(chosen).for_each(|(id, expert)| *id = expert as i32);
            } else {
                ids.iter_mut().zip(0..).for_each(|(id, expert)| *id = expert);
                weights.fill(f32::NAN);
            }
        });
    });
    Ok(Routed { ids, weights, top_k })
}

pub(super) fn sigmoid(value: f32) -> f32 {
    1.0 / (1.0 + (-value).exp())
}

fn choose(selection: &Selection, logits: &[f32]) -> Vec<usize> {
    let correction = |expert: usize| selection.correction.as_ref().map_or(0.0, |values| values[expert]);
    let rank = |(expert, &logit): (usize, &f32)| match selection.scoring {
        Scoring::Softmax => logit,
        Scoring::Sigmoid => sigmoid(logit) + correction(expert),
    };
    let ranks: Vec<f32> = logits.iter().enumerate().map(rank).collect();
    if selection.kept_groups == selection.groups {
        return best_of(0..ranks.len(), &ranks, selection.top_k);
    }
    let size = ranks.len() / selection.groups;
    let best_two = |group: &[f32]| best_of(0..size, group, 2).iter().map(|&at| group[at]).sum();
    let group_ranks: Vec<f32> = ranks.chunks(size).map(best_two).collect();
    let kept = best_of(0..selection.groups, &group_ranks, selection.kept_groups);
    best_of(kept.iter().flat_map(|group| group * size..(group + 1) * size), &ranks, selection.top_k)
}

/// The `count` candidates of the highest ranks, best first. Ties go to the lower number.
fn best_of(candidates: impl Iterator<Item = usize>, ranks: &[f32], count: usize) -> Vec<usize> {
    // Adding zero turns -0.0 into 0.0, which `total_cmp` would otherwise put above it.
    let order = |a: &usize, b: &usize| (ranks[*b] + 0.0).total_cmp(&(ranks[*a] + 0.0)).then(a.cmp(b));
    let mut candidates: Vec<usize> = candidates.collect();
    candidates.select_nth_unstable_by(count - 1, order);
    candidates.truncate(count);
    candidates.sort_unstable_by(order);
    candidates
}

fn weigh(selection: &Selection, logits: &[f32], chosen: &[usize], weights: &mut [f32]) {
    let largest = logits.iter().copied().fold(f32::MIN, f32::max);
    let score = |logit: f32| match selection.scoring {
        Scoring::Softmax => (logit - largest).exp(),
        Scoring::Sigmoid => sigmoid(logit),
    };
    weights.iter_mut().zip(chosen).for_each(|(weight, &expert)| *weight = score(logits[expert]));
    let divisor: f32 = match (selection.scoring, selection.normalize) {
        // Softmax's own divisor cancels.
        (Scoring::Softmax, true) => weights.iter().sum(),
        (Scoring::Softmax, false) => logits.iter().map(|&logit| score(logit)).sum(),
        (Scoring::Sigmoid, true) => weights.iter().sum::<f32>() + SIGMOID_SUM_FLOOR,
        (Scoring::Sigmoid, false) => 1.0,
    };
    weights.iter_mut().for_each(|weight| *weight = *weight / divisor * selection.scale);
}
