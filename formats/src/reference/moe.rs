//! A whole expert block in f64.

use std::collections::BTreeMap;

use rayon::prelude::*;

use super::definitions::definition;
use super::estimate::Estimate;
use super::hidden::{gated, token_for_down};
use super::independent::IndependentSum;
use super::numbers::{elements_of, half_step};
use super::router::{Decision, ExpectedChoices, given_choices, logits, sigmoid_of};
use super::tokens::{Outcome, Token};
use super::{Expected, Reference, sampled};
use crate::moe::{Expert, SharedExpert};
use crate::op::{Chooser, MoeOperation, Operation};
use crate::{DType, Error, Result, Weights, threads};

/// The expected output of an expert block.
///
/// Each of an expert's layers has the errors that it has alone. Beyond those, a device may round the input of down,
/// and each expert's output, to x's type. It may quantise down's input before or after that rounding.
///
/// A token's row is not checked if it is not finite, if it overflows x's type on the way, or if the router's choice is
/// [undecided](ExpectedChoices::undecided). To check an undecided one, give the call the device's own choices.
#[derive(Debug, Clone, Copy)]
pub struct MoeReference<'a> {
    operation: &'a MoeOperation<'a>,
    output: DType,
    most: [usize; 2],
}

/// A token's choices of one expert.
struct Visit {
    /// Its place among the checked tokens.
    token: usize,
    /// One for each time that the token names the expert.
    weights: Vec<Estimate>,
}

/// The checked part of y, so far.
struct Totals {
    rows: Vec<usize>,
    channels: Vec<usize>,
    /// For each of `rows`, its channels. `None` once it is known to have no one correct result.
    sums: Vec<Option<Vec<IndependentSum>>>,
    largest_x: f64,
    largest_weight: f64,
}

impl<'a> MoeReference<'a> {
    /// For an output of the type `output`.
    pub fn new(operation: &'a MoeOperation<'a>, output: DType) -> Self {
        Self { operation, output, most: [usize::MAX; 2] }
    }

    /// Checks at most this many tokens and channels of y, as [`Reference::sample`] does. Only those tokens' experts
    /// are read.
    pub fn sample(self, tokens: usize, channels: usize) -> Self {
        Self { most: [tokens, channels], ..self }
    }

    /// Computes the expected output.
    ///
    /// # Errors
    /// As the CPU back end, and if undecided tokens leave nothing to check.
    pub fn run(self) -> Result<Expected> {
        let MoeOperation { block, x, norm, .. } = *self.operation;
        let chooser = self.operation.validate(self.output)?;
        let rows = sampled(0..x.shape()[0], self.most[0]);
        let decisions = match chooser {
            Chooser::Caller(choices) => {
                Vec::from_iter(rows.iter().map(|&row| Decision::Made(given_choices(choices, row))))
            }
            Chooser::Router(router) => {
                let expected = ExpectedChoices::new(router, x, norm, &rows);
                (0..rows.len()).map(|token| expected.decision(token)).collect()
            }
        };
        let is_made = |decision: &Decision| matches!(decision, Decision::Made(_));
        if decisions.iter().any(|decision| matches!(decision, Decision::Open))
            && !decisions.iter().any(is_made)
        {
            return Err(Error::Invalid(
                "rounding may decide every token's experts, so there is no one output to expect; give the call the \
                 device's own choices, or use other data"
                    .into(),
            ));
        }

        let channels = sampled(0..block.hidden, self.most[1]);
        let zeros = |decision| is_made(decision).then(|| vec![IndependentSum::default(); channels.len()]);
        let sums = decisions.iter().map(zeros).collect();
        let mut totals = Totals { rows, channels, sums, largest_x: 0.0, largest_weight: 0.0 };
        for (id, visits) in visits_by_expert(decisions).range(block.held.clone()) {
            self.add_outputs(&*block.expert(*id)?, visits, &mut totals);
        }
        if let Some(shared) = &block.shared {
            let visits = self.visits_of_shared(shared, &totals.rows);
            self.add_outputs(&shared.expert, &visits, &mut totals);
        }
        Ok(self.with_residual(totals))
    }

    fn visits_of_shared(&self, shared: &SharedExpert, rows: &[usize]) -> Vec<Visit> {
        let weights = match &shared.gate {
            None => vec![Estimate::exactly(1.0); rows.len()],
            Some(gate) => logits(gate, self.operation.x, self.operation.norm, rows)
                .into_iter()
                .map(|logit| logit.map_or(Estimate::exactly(f64::NAN), |logit| sigmoid_of(logit[0])))
                .collect(),
        };
        weights
            .into_iter()
            .enumerate()
            .map(|(token, weight)| Visit { token, weights: vec![weight] })
            .collect()
    }

    fn add_outputs(&self, expert: &Expert, visits: &[Visit], totals: &mut Totals) {
        let dtype = self.operation.x.dtype();
        let rows = Vec::from_iter(visits.iter().map(|visit| totals.rows[visit.token]));
        let tokens = self.inputs_of_down(expert, &rows, totals);
        // The tokens are ready, so the operation's x gives only its type.
        let down = self.layer_alone(&expert.down);
        let (largest, outputs) = Reference::new(&down, DType::F32).linear_outputs(&totals.channels, &tokens);
        totals.largest_weight = totals.largest_weight.max(largest);
        for ((visit, token), outputs) in visits.iter().zip(&tokens).zip(outputs) {
            let terms = Vec::from_iter(outputs.iter().map(|&output| weighted(output, &visit.weights, dtype)));
            let is_defined = matches!(token.outcome, Outcome::Computed)
                && outputs.iter().chain(&terms).all(|value| value.fits(dtype));
            match &mut totals.sums[visit.token] {
                Some(sums) if is_defined => sums.iter_mut().zip(terms).for_each(|(sum, term)| sum.add(term)),
                sums => *sums = None,
            }
        }
    }

    fn inputs_of_down(&self, expert: &Expert, rows: &[usize], totals: &mut Totals) -> Vec<Token> {
        let MoeOperation { block, x, norm, .. } = *self.operation;
        let channels = Vec::from_iter(0..expert.gate.n());
        let [gates, ups] = [&expert.gate, &expert.up].map(|weights| {
            let layer = self.layer_alone(weights);
            // An expert has no scale for all of x, which is what the last argument would be.
            let token = |&row: &usize| Token::new(&layer, norm, row, 1.0);
            let tokens: Vec<Token> = threads::run(|| rows.par_iter().map(token).collect());
            let (largest, mut outputs) =
                Reference::new(&layer, DType::F32).linear_outputs(&channels, &tokens);
            totals.largest_weight = totals.largest_weight.max(largest);
            for (token, outputs) in tokens.iter().zip(&mut outputs) {
                match token.outcome {
                    Outcome::Computed => totals.largest_x = totals.largest_x.max(token.x.largest()),
                    Outcome::AllNan | Outcome::Undefined => outputs.fill(Estimate::exactly(f64::NAN)),
                }
            }
            outputs
        });
        // All of a token's outputs share these errors, so it is among the inner values that they have to average out.
        let values = rows.len() * channels.len();
        let token = |((&row, gates), ups): ((&usize, Vec<Estimate>), Vec<Estimate>)| {
            let inner =
                gates.into_iter().zip(ups).map(|(gate, up)| gated(block.gating, gate, up).one_of(values));
            token_for_down(row, inner.collect(), definition(&expert.down).product(x.dtype()), x.dtype())
        };
        rows.iter().zip(gates).zip(ups).map(token).collect()
    }

    fn layer_alone<'w>(&'w self, weights: &'w Weights) -> Operation<'w> {
        Operation { accumulation: self.operation.accumulation, ..Operation::new(weights, self.operation.x) }
    }

    fn with_residual(&self, totals: Totals) -> Expected {
        let MoeOperation { x, c, beta, .. } = *self.operation;
        let mut expected = Expected::new(x.shape(), self.output, totals.channels.clone());
        expected.note_inputs(totals.largest_x, totals.largest_weight);
        for (row, sums) in totals.rows.into_iter().zip(totals.sums) {
            let Some(sums) = sums else { continue };
            let c = c.filter(|_| beta != 0.0).map(|c| elements_of(c, row));
            let element = |(sum, &channel): (IndependentSum, &usize)| {
                let c = c.as_ref().map_or(0.0, |c| f64::from(beta) * f64::from(c[channel]));
                sum.added_in_f32().plus([c, 0.0], false)
            };
            expected.push_row(row, sums.into_iter().zip(&totals.channels).map(element));
        }
        expected
    }
}

fn visits_by_expert(decisions: Vec<Decision>) -> BTreeMap<usize, Vec<Visit>> {
    let mut by_expert = BTreeMap::<usize, Vec<Visit>>::new();
    for (token, decision) in decisions.into_iter().enumerate() {
        let Decision::Made(choices) = decision else { continue };
        for (id, weight) in choices {
            let visits = by_expert.entry(id).or_default();
            match visits.last_mut() {
                Some(visit) if visit.token == token => visit.weights.push(weight),
                Some(_) | None => visits.push(Visit { token, weights: vec![weight] }),
            }
        }
    }
    by_expert
}

/// An expert's output, times each of its weights. A repeated expert repeats its errors too, so they add in full.
fn weighted(output: Estimate, weights: &[Estimate], x: DType) -> Estimate {
    weights.iter().fold(Estimate::exactly(0.0), |sum, &weight| {
        let term = output.times_independent(weight);
        let rounded_before = half_step(output.greatest_size(), x) * weight.greatest_size();
        let rounded_after = half_step(term.greatest_size(), x);
        let Estimate { value, bound, typical } = term.with_rounding(rounded_before.max(rounded_after));
        Estimate { bound: sum.bound + bound, typical: sum.typical + typical, ..sum }.plus([value, 0.0], false)
    })
}
