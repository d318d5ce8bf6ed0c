//! A block's router, and the rule by which its logits choose and weigh experts.

use super::check_expert_count;
use crate::error::{check_finite, check_length};
use crate::limits::check_range;
use crate::{Error, PlainWeights, Result, Weights};

/// What turns a token's logits into scores.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Scoring {
    /// Over all the experts. They are ranked by their logits, so scores that underflow do not tie.
    Softmax,
    /// Of each logit alone.
    Sigmoid,
}

/// A routing scheme. The `top_k` best experts are chosen, and their scores become their weights. Of experts or
/// groups that tie, the lower-numbered one is the better.
///
/// | Family | Scheme |
/// |---|---|
/// | Mixtral, gpt-oss | [`softmax`](Self::softmax), normalised |
/// | Qwen2-MoE, Qwen3-MoE, Qwen3-Next | The same, normalised if `norm_topk_prob` |
/// | DeepSeek-V3 | [`sigmoid`](Self::sigmoid), with a correction, groups and a scale |
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Selection {
    /// The experts that a token takes.
    pub top_k: usize,
    /// Softmax or sigmoid.
    pub scoring: Scoring,
    /// Whether the chosen scores are divided by their sum, to which sigmoids add 1e-20.
    pub normalize: bool,
    /// Multiplies the weights, last.
    pub scale: f32,
    /// Sigmoid only: `[E]`, added to the scores for ranking, but not for weighing.
    pub correction: Option<Vec<f32>>,
    /// Sigmoid only: the equal runs that the experts are cut into. Each ranks by the sum of its two best corrected
    /// scores.
    pub groups: usize,
    /// Experts come from this many of the best groups.
    pub kept_groups: usize,
}

impl Selection {
    /// Softmax scores, with a scale of 1.
    pub fn softmax(top_k: usize, normalize: bool) -> Self {
        let scoring = Scoring::Softmax;
        Self { top_k, scoring, normalize, scale: 1.0, correction: None, groups: 1, kept_groups: 1 }
    }

    /// Sigmoid scores, with a scale of 1, no correction and one group. Set the fields for more.
    pub fn sigmoid(top_k: usize, normalize: bool) -> Self {
        Self { scoring: Scoring::Sigmoid, ..Self::softmax(top_k, normalize) }
    }

    fn validate(&self, experts: usize) -> Result<()> {
        let &Self { top_k, scoring, scale, groups, kept_groups, .. } = self;
        let refuse = |cause: String| Err(Error::Invalid(cause));
        check_range("top_k (the experts of each token)", top_k as u64, 1, experts as u64)?;
        if !(scale.is_normal() && scale > 0.0) {
            return refuse(format!(
                "the routing scale is {scale}, but must be finite and above zero, and not subnormal"
            ));
        }
        if scoring == Scoring::Softmax && (self.correction.is_some() || groups != 1) {
            return refuse(
                "softmax routing takes no correction and no groups; only sigmoid routing does".into(),
            );
        }
        if let Some(correction) = &self.correction {
            check_length("the router's correction", correction.len(), experts)?;
            check_finite("the router's correction", correction.iter().copied())?;
        }
        if !experts.is_multiple_of(groups) {
            return refuse(format!("{experts} experts cannot be cut into {groups} equal groups"));
        }
        check_range("the number of groups that are kept", kept_groups as u64, 1, groups as u64)?;
        let group_size = experts / groups;
        if kept_groups < groups && group_size < 2 {
            return refuse(format!(
                "each of the {groups} groups has one expert, but a group is ranked by its best two"
            ));
        }
        if top_k > kept_groups * group_size {
            return refuse(format!(
                "top_k is {top_k}, but the groups that are kept hold only {} experts",
                kept_groups * group_size
            ));
        }
        Ok(())
    }
}

/// Chooses each token's experts from the logits `weights · x + bias`, which are f32.
#[derive(Debug, Clone, PartialEq)]
pub struct Router {
    pub(crate) logits: Weights,
    pub(crate) selection: Selection,
}

impl Router {
    /// `weights` are `[E, H]`, with any bias of the logits.
    pub fn new(weights: PlainWeights, selection: Selection) -> Result<Self> {
        let experts = weights.shape()[0];
        check_expert_count(experts)?;
        selection.validate(experts)?;
        Ok(Self { logits: finite_matrix("the router's weights", weights)?, selection })
    }

    /// The matrix and its bias, which are always [`Weights::Plain`].
    pub fn weights(&self) -> &Weights {
        &self.logits
    }

    /// The routing scheme.
    pub fn selection(&self) -> &Selection {
        &self.selection
    }
}

/// Plain weights may hold anything, but here one NaN would spoil every token.
pub(super) fn finite_matrix(what: &'static str, weights: PlainWeights) -> Result<Weights> {
    check_finite(what, (0..weights.shape()[0]).flat_map(|row| weights.row_values(row)))?;
    Ok(weights.into())
}
