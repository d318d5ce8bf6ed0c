//! A router's logits and weights in f64, and the check of what a device chose.

use rayon::prelude::*;

use super::Reference;
use super::compare::{Mismatch, unusable};
use super::estimate::{Estimate, F32_ERROR};
use super::normed::Leeway;
use super::ranking::{Rank, Ranking};
use super::tokens::{Outcome, Token};
use crate::moe::{Router, Scoring, Selection};
use crate::op::{Choices, Ids, Matrix, Operation, RmsNorm, check_block_input};
use crate::{DType, Result, Weights, threads};

/// What the definition adds to a sum of sigmoids.
const ADDED_TO_SIGMOIDS: f64 = 1e-20;
/// f32 may flush anything smaller to zero.
const LEAST_F32: f64 = f32::MIN_POSITIVE as f64;

/// What a router must do with `[M, H]` tokens, after any norm.
pub fn routing(router: &Router, x: Matrix, norm: Option<&RmsNorm>) -> Result<ExpectedChoices> {
    check_block_input(x, norm, router.logits.shape()[1])?;
    Ok(ExpectedChoices::new(router, x, norm, &Vec::from_iter(0..x.shape()[0])))
}

/// Each token's logits with their bounds, and so the choices and weights that are correct.
#[derive(Debug, Clone)]
pub struct ExpectedChoices {
    selection: Selection,
    experts: usize,
    /// `None` where a token's logits are not finite in f32.
    tokens: Vec<Option<(Vec<Estimate>, Ranking)>>,
}

/// What the reference knows of one token's experts.
pub(super) enum Decision {
    /// These, with their weights.
    Made(Vec<(usize, Estimate)>),
    /// Two are so close that rounding may choose either.
    Open,
    /// The token is not finite.
    Undefined,
}

impl ExpectedChoices {
    /// For these rows of a valid x.
    pub(super) fn new(router: &Router, x: Matrix, norm: Option<&RmsNorm>, rows: &[usize]) -> Self {
        let selection = router.selection.clone();
        let ranked = |logits: Option<Vec<Estimate>>| {
            let logits = logits?;
            let ranks = logits.iter().enumerate().map(|(expert, &logit)| rank(&selection, expert, logit));
            let ranking = Ranking::new(ranks.collect(), &selection);
            Some((logits, ranking))
        };
        let tokens = logits(&router.logits, x, norm, rows).into_iter().map(ranked).collect();
        Self { selection, experts: router.logits.n(), tokens }
    }

    /// The tokens for which more than one set of experts is correct, since their ranks differ by less than rounding.
    pub fn undecided(&self) -> Vec<usize> {
        let is_open = |&token: &usize| matches!(self.decision(token), Decision::Open);
        threads::run(|| (0..self.tokens.len()).into_par_iter().filter(is_open).collect())
    }

    pub(super) fn decision(&self, token: usize) -> Decision {
        let Some((logits, ranking)) = &self.tokens[token] else { return Decision::Undefined };
        let Some(chosen) = ranking.only_choice() else { return Decision::Open };
        Decision::Made(chosen.iter().map(|&id| (id, weight(&self.selection, logits, &chosen, id))).collect())
    }

    /// Checks a device's ids, in any order within a token, and their weights. An [undecided](Self::undecided) token
    /// may have any set that rounding allows, and one that is not finite any ids that are in range.
    pub fn check(&self, actual: Choices) -> Result<(), Mismatch> {
        let top_k = self.selection.top_k;
        if actual.top_k != top_k {
            return Err(unusable(format!(
                "each token has {} experts, but should have {top_k}",
                actual.top_k
            )));
        }
        actual.validate(self.tokens.len(), self.experts).map_err(unusable)?;
        for (token, expected) in self.tokens.iter().enumerate() {
            let Some((logits, ranking)) = expected else { continue };
            let (chosen, weights): (Vec<_>, Vec<_>) = given_choices(actual, token).into_iter().unzip();
            let wrong =
                |cause: String| unusable(format!("token {token} has the experts {chosen:?}, but {cause}"));
            if chosen.len() < top_k || (1..top_k).any(|at| chosen[..at].contains(&chosen[at])) {
                return Err(wrong(format!("should have {top_k} different ones")));
            }
            if let Some(objection) = ranking.objection(&chosen) {
                return Err(wrong(objection));
            }
            for (&id, actual) in chosen.iter().zip(weights) {
                let Estimate { value, bound, .. } = weight(&self.selection, logits, &chosen, id);
                if !(value - bound..=value + bound).contains(&actual.value) {
                    return Err(wrong(format!(
                        "the weight of expert {id} is {:e}, and should be within {bound:.1e} of {value:e}",
                        actual.value
                    )));
                }
            }
        }
        Ok(())
    }
}

/// One token's experts and weights, from choices that are valid.
pub(super) fn given_choices(choices: Choices, token: usize) -> Vec<(usize, Estimate)> {
    let choice = |place: usize| {
        let id = match choices.ids {
            Ids::I32(ids) => i64::from(ids[place]),
            Ids::U32(ids) => i64::from(ids[place].cast_signed()),
            Ids::I64(ids) => ids[place],
        };
        (id != -1).then(|| (id as usize, Estimate::exactly(choices.weights[place].into())))
    };
    (token * choices.top_k..(token + 1) * choices.top_k).filter_map(choice).collect()
}

/// The product of plain weights with some rows of x. A row is `None` if it is not finite in f32.
pub(super) fn logits(
    weights: &Weights,
    x: Matrix,
    norm: Option<&RmsNorm>,
    rows: &[usize],
) -> Vec<Option<Vec<Estimate>>> {
    /// Each token is H values of f64, so a long x goes in batches.
    const BATCH: usize = 256;
    let operation = Operation::new(weights, x);
    let token = |&row: &usize| {
        // A tensor core takes the normalised values in 16 bits.
        let leeway =
            norm.map(|norm| Leeway::of_halves(x.dtype(), norm.gains.iter().map(|&gain| gain.into())));
        Token { leeway, ..Token::new(&operation, norm, row, 1.0) }
    };
    let (reference, channels) = (Reference::new(&operation, DType::F32), Vec::from_iter(0..weights.n()));
    let batch = |rows: &[usize]| {
        let tokens = Vec::from_iter(rows.iter().map(token));
        let (_, sums) = reference.linear_outputs(&channels, &tokens);
        let if_defined = |(token, sums): (Token, Vec<Estimate>)| {
            let fits = sums.iter().all(|sum| sum.fits(DType::F32));
            (fits && matches!(token.outcome, Outcome::Computed)).then_some(sums)
        };
        tokens.into_iter().zip(sums).map(if_defined)
    };
    rows.chunks(BATCH).flat_map(batch).collect()
}

fn logistic(value: f64) -> f64 {
    (1.0 + (-value).exp()).recip()
}

/// The relative error of an exponential in f32, and of a few steps around it. `ex2.approx` is off by two last places,
/// and its argument is rounded first.
fn exponential_error(argument: f64) -> f64 {
    /// Beyond this the result has underflowed, or no longer matters.
    const LARGEST_ARGUMENT: f64 = 128.0;
    (8.0 + 2.0 * argument.abs().min(LARGEST_ARGUMENT)) * F32_ERROR
}

/// The range of `function(shift, error)`, which moves each of its inputs by `shift * error(input)` in the direction
/// that raises it.
fn between_extremes(function: impl Fn(f64, fn(&Estimate) -> f64) -> f64) -> Estimate {
    let value = function(0.0, |_| 0.0);
    let reach = |error| (function(1.0, error) - value).max(value - function(-1.0, error));
    Estimate { value, bound: reach(|input| input.bound), typical: reach(|input| input.typical) }
}

pub(super) fn sigmoid_of(logit: Estimate) -> Estimate {
    let score = between_extremes(|shift, error| logistic(logit.value + shift * error(&logit)));
    // For a positive logit the exponential is the small term, and its own error fades.
    score.widened(exponential_error(logit.value.min(0.0)) * (score.value + score.bound) + LEAST_F32)
}

fn rank(selection: &Selection, expert: usize, logit: Estimate) -> Rank {
    let correction = selection.correction.as_ref().map_or(0.0, |correction| correction[expert].into());
    let Estimate { value, bound, .. } = match selection.scoring {
        Scoring::Softmax => logit,
        Scoring::Sigmoid => sigmoid_of(logit).plus([correction, 0.0], false),
    };
    Rank { number: expert, low: value - bound, high: value + bound }
}

/// The weight of `own`, one of `chosen`. It rises with its own logit, and falls with any other.
fn weight(selection: &Selection, logits: &[Estimate], chosen: &[usize], own: usize) -> Estimate {
    let divisors = match (selection.normalize, selection.scoring) {
        (true, Scoring::Softmax | Scoring::Sigmoid) => chosen.to_vec(),
        (false, Scoring::Softmax) => (0..logits.len()).collect(),
        (false, Scoring::Sigmoid) => Vec::new(),
    };
    let share = between_extremes(|shift, error| {
        let moved =
            |id: usize| logits[id].value + error(&logits[id]) * if id == own { shift } else { -shift };
        match selection.scoring {
            Scoring::Softmax => {
                divisors.iter().map(|&id| (moved(id) - moved(own)).exp()).sum::<f64>().recip()
            }
            Scoring::Sigmoid if divisors.is_empty() => logistic(moved(own)),
            Scoring::Sigmoid => {
                let sum: f64 = divisors.iter().map(|&id| logistic(moved(id))).sum();
                logistic(moved(own)) / (sum + ADDED_TO_SIGMOIDS)
            }
        }
    });
    let largest = logits.iter().fold(0.0, |largest, logit| logit.value.abs().max(largest));
    // A softmax subtracts one logit from another. The score and its divisor both err, and so does each addition.
    let relative = 2.0 * exponential_error(2.0 * largest) + divisors.len() as f64 * F32_ERROR;
    let underflow = match selection.scoring {
        Scoring::Softmax => LEAST_F32 * logits.len() as f64,
        Scoring::Sigmoid => LEAST_F32 / ADDED_TO_SIGMOIDS,
    };
    share.widened(relative * (share.value + share.bound) + underflow).scaled(selection.scale.into())
}
