//! Reads a GGUF model's mixture of experts, whose architecture decides its routing.

use super::keys::Keys;
use super::{Gguf, names};
use crate::checkpoint::error::{CheckpointError, CheckpointErrorKind, Result, suggest};
use crate::checkpoint::moe::{GPT_OSS_ALPHA, GPT_OSS_LIMIT, USUAL_PROJECTIONS};
use crate::checkpoint::slices::{Part, StoredExperts};
use crate::moe::{Expert, Gating, MoeWeights, Router, Scoring, Selection, SharedExpert};
use crate::{PlainWeights, Slice, Weights};

const ARCHITECTURES: &str = "llama, qwen2moe, qwen3moe, qwen3next, deepseek2, gpt-oss";

const ROUTER: &str = "ffn_gate_inp";
const CORRECTION: &str = "exp_probs_b";
const SHARED: [&str; 3] = ["ffn_gate_shexp", "ffn_up_shexp", "ffn_down_shexp"];
const SHARED_GATE: &str = "ffn_gate_inp_shexp";

/// What the keys say of a model's blocks.
struct Family {
    experts: usize,
    /// Without its correction, which is a tensor.
    selection: Selection,
    gating: Gating,
    shared: Shared,
}

#[derive(Clone, Copy, PartialEq)]
enum Shared {
    None,
    Added,
    Gated,
}

impl Family {
    fn of(keys: &Keys) -> Result<Self> {
        let architecture = keys.architecture()?;
        let key = |name: &str| format!("{architecture}.{name}");
        let (normalize, shared) = match architecture {
            "llama" | "qwen3moe" | "gpt-oss" => (true, Shared::None),
            "qwen2moe" => (false, Shared::Gated),
            "qwen3next" => (true, Shared::Gated),
            "deepseek2" if keys.size(&key("expert_shared_count"))?.unwrap_or(0) == 0 => (false, Shared::None),
            "deepseek2" => (false, Shared::Added),
            other => {
                return Err(keys.unsupported(
                    "general.architecture",
                    other,
                    format_args!("the routing of {ARCHITECTURES}"),
                ));
            }
        };
        let usual = Selection::softmax(keys.required_size(&key("expert_used_count"))?, normalize);
        let selection = as_stated(keys, architecture, &usual)?;
        if architecture != "deepseek2" && selection != usual {
            let cause = "keys for the experts' gating function, weights or groups are not this architecture's routing";
            return Err(keys.malformed(&key("expert_*"), cause));
        }
        let gating = match architecture {
            "gpt-oss" => Gating::Clamped { limit: GPT_OSS_LIMIT, alpha: GPT_OSS_ALPHA },
            _ => Gating::SWIGLU,
        };
        Ok(Self { experts: keys.required_size(&key("expert_count"))?, selection, gating, shared })
    }
}

/// `usual`, with what the keys change. Writers give 0 for a number that is not set.
fn as_stated(keys: &Keys, architecture: &str, usual: &Selection) -> Result<Selection> {
    let key = |name: &str| format!("{architecture}.expert_{name}");
    let mut selection = usual.clone();
    selection.scoring = match keys.size(&key("gating_func"))? {
        None | Some(0 | 1) => Scoring::Softmax,
        Some(2) => Scoring::Sigmoid,
        Some(other) => {
            return Err(keys.unsupported(&key("gating_func"), other, "1 (softmax) and 2 (sigmoid)"));
        }
    };
    selection.normalize = keys.flag(&key("weights_norm"))?.unwrap_or(usual.normalize);
    selection.scale = keys.float(&key("weights_scale"))?.filter(|&scale| scale != 0.0).unwrap_or(1.0);
    if let Some(groups @ 2..) = keys.size(&key("group_count"))? {
        (selection.groups, selection.kept_groups) = (groups, keys.required_size(&key("group_used_count"))?);
    }
    Ok(selection)
}

impl Gguf {
    /// The shared expert goes with expert 0, so it is left out unless that is `first`.
    pub fn moe(&self, name: &str, first: usize, known: Vec<&str>) -> Result<MoeWeights<'_>> {
        let block = Block { model: self, name: names::in_gguf(name).unwrap_or_else(|| name.to_owned()) };
        if !known.contains(&block.name.as_str()) {
            let advice = suggest(name, known.into_iter());
            return Err(CheckpointError::not_found(
                self.path(),
                format_args!("no expert block is named `{name}`; {advice}"),
            ));
        }
        let family = Family::of(self.keys())?;
        let router = block.router(&family)?;
        block.check_tensors(&family)?;
        let shared = if first == 0 { block.shared(family.shared)? } else { None };
        block
            .lazy(family.experts, first)?
            .with_router(router)
            .and_then(|weights| weights.with_gating(family.gating))
            .and_then(|weights| shared.into_iter().try_fold(weights, MoeWeights::with_shared))
            .map_err(|error| block.refused(error))
    }
}

/// One block of a model. Its methods take names within it.
#[derive(Clone)]
struct Block<'a> {
    model: &'a Gguf,
    name: String,
}

impl StoredExperts for Block<'_> {
    fn part(&self, id: usize, projection: usize, wanted: Option<&Slice>) -> Result<Part> {
        self.model.part(&self.full(&format!("experts.{id}.{}", USUAL_PROJECTIONS[projection])), wanted)
    }

    fn blame(&self, _: Option<usize>, error: crate::Error) -> CheckpointError {
        self.refused(error)
    }
}

impl Block<'_> {
    fn full(&self, part: &str) -> String {
        format!("{}.{part}", self.name)
    }

    fn refused(&self, error: crate::Error) -> CheckpointError {
        let context = format!("`{}`: ", self.name);
        CheckpointError::from_weights(CheckpointErrorKind::Malformed, self.model.path(), &context, error)
    }

    fn unquantised(&self, part: &str) -> Result<PlainWeights> {
        let matrix = self.model.layer(&self.full(part))?.matrix;
        match self.model.linear(&self.full(part))? {
            Weights::Plain(weights) => Ok(weights),
            _ => Err(matrix.unsupported(format_args!(
                "it is {}, but lowbit routes only by unquantised weights",
                matrix.kind()?.name
            ))),
        }
    }

    fn router(&self, family: &Family) -> Result<Router> {
        let mut selection = family.selection.clone();
        // A model that was trained without a correction has none.
        if let (Some(tensor), Scoring::Sigmoid) =
            (self.model.get(&self.full(&format!("{CORRECTION}.bias"))), selection.scoring)
        {
            selection.correction =
                Some(tensor.stored()?.shaped(&[family.experts], "the number of experts")?.finite()?);
        }
        Router::new(self.unquantised(ROUTER)?, selection).map_err(|error| self.refused(error))
    }

    fn mlp(&self, parts: [&str; 3]) -> Result<Expert> {
        let layer = |which: usize| self.model.linear(&self.full(parts[which]));
        Expert::new(layer(0)?, layer(1)?, layer(2)?).map_err(|error| self.refused(error))
    }

    fn shared(&self, shared: Shared) -> Result<Option<SharedExpert>> {
        Ok(Some(match shared {
            Shared::None => return Ok(None),
            Shared::Added => SharedExpert::new(self.mlp(SHARED)?),
            Shared::Gated => SharedExpert::gated(self.mlp(SHARED)?, self.unquantised(SHARED_GATE)?)
                .map_err(|error| self.refused(error))?,
        }))
    }

    /// Checks that each stack has every expert, and that the block's MLP holds nothing that is not applied.
    fn check_tensors(&self, family: &Family) -> Result<()> {
        let prefix = self.full("");
        for tensor in self.model.tensors_under(&prefix) {
            let (own, count) = (&tensor.entry.name[prefix.len()..], family.experts);
            if names::stack_of(tensor).is_some() && tensor.entry.shape[0] != count {
                let cause =
                    format_args!("it holds {} experts, but `expert_count` is {count}", tensor.entry.shape[0]);
                return Err(tensor.malformed(cause));
            }
            // Reading a layer checks the tensors under it.
            let module = own.split('.').next().unwrap_or(own);
            let is_stack =
                self.model.get(&self.full(&format!("{module}.weight"))).and_then(names::stack_of).is_some();
            let is_applied = match module {
                ROUTER => true,
                CORRECTION => own.ends_with(".bias") && family.selection.scoring == Scoring::Sigmoid,
                SHARED_GATE => family.shared == Shared::Gated,
                _ if SHARED.contains(&module) => family.shared != Shared::None,
                _ => is_stack || module == "ffn_norm" || !module.starts_with("ffn_"),
            };
            if !is_applied {
                return Err(tensor.unsupported(format_args!(
                    "it could change the result of `{}`, and this model's routing scheme does not apply it",
                    self.name
                )));
            }
        }
        Ok(())
    }
}
