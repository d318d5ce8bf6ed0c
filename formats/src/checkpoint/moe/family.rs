//! What a model's config says of its expert blocks: the routing, and what the tensors are called.

use crate::checkpoint::config::{CONFIG_FILE, Config, INNER_CONFIGS};
use crate::checkpoint::error::{CheckpointError, Result};
use crate::checkpoint::json::Section;
use crate::moe::{Gating, Selection};

type Parser = fn(&Section) -> Result<Family>;

/// Each `model_type` whose routing lowbit knows. Others share these keys but not their meaning, so none is guessed.
const FAMILIES: [(&str, Parser); 6] = [
    ("mixtral", |keys| Family::softmax(keys, true)),
    ("qwen2_moe", |keys| Family::qwen(keys, false, Some(QWEN_SHARED))),
    ("qwen3_moe", |keys| Family::qwen(keys, false, None)),
    ("qwen3_next", |keys| Family::qwen(keys, true, Some(QWEN_SHARED))),
    ("deepseek_v3", Family::deepseek_v3),
    ("gpt_oss", Family::gpt_oss),
];

const EXPERT_COUNT: [&str; 3] = ["num_local_experts", "num_experts", "n_routed_experts"];
const QWEN_SHARED: SharedNames = SharedNames { expert: "shared_expert", gate: Some("shared_expert_gate") };
pub(in crate::checkpoint) const GPT_OSS_LIMIT: f32 = 7.0;
pub(in crate::checkpoint) const GPT_OSS_ALPHA: f32 = 1.702;

/// A model's blocks. Names are within a block.
pub(super) struct Family {
    pub experts: usize,
    /// Without its correction, which is a tensor.
    pub selection: Selection,
    pub gating: Gating,
    pub router: &'static str,
    pub correction: Option<&'static str>,
    pub shared: Option<SharedNames>,
}

#[derive(Clone, Copy)]
pub(super) struct SharedNames {
    pub expert: &'static str,
    pub gate: Option<&'static str>,
}

impl Family {
    pub fn of(config: &Config) -> Result<Self> {
        match &config.model {
            Some(model) => Self::of_language_model(model),
            None => Err(CheckpointError::not_found(
                &config.folder.join(CONFIG_FILE),
                "it is missing, and only it says how an expert block is routed",
            )),
        }
    }

    fn of_language_model(keys: &Section) -> Result<Self> {
        let model_type = keys.name(&["model_type"])?;
        if let Some((_, parse)) = FAMILIES.iter().find(|(name, _)| Some(*name) == model_type.as_deref()) {
            return parse(keys);
        }
        if let Some(inner) = INNER_CONFIGS.iter().find_map(|key| keys.section(key).transpose()) {
            return Self::of_language_model(&inner?);
        }
        let known = format!("the routing of {}", FAMILIES.map(|(name, _)| name).join(", "));
        Err(match model_type {
            Some(model_type) => keys.unsupported("model_type", model_type, &known),
            None => keys.malformed("model_type", format_args!("is missing; lowbit reads {known}")),
        })
    }

    /// What every family has, with the commonest names.
    fn basic(keys: &Section, selection: impl FnOnce(usize) -> Selection, gating: Gating) -> Result<Self> {
        let experts = keys.require(&EXPERT_COUNT)?;
        let selection = selection(keys.require(&["num_experts_per_tok"])?);
        Ok(Self { experts, selection, gating, router: "gate", correction: None, shared: None })
    }

    fn softmax(keys: &Section, normalize: bool) -> Result<Self> {
        keys.one_of(&["scoring_func"], &["softmax"])?;
        keys.one_of(&["topk_method"], &["greedy"])?;
        Self::basic(keys, |top_k| Selection::softmax(top_k, normalize), swiglu(keys)?)
    }

    fn qwen(keys: &Section, normalizes_by_default: bool, shared: Option<SharedNames>) -> Result<Self> {
        let normalize = keys.get(&["norm_topk_prob"])?.unwrap_or(normalizes_by_default);
        Ok(Self { shared, ..Self::softmax(keys, normalize)? })
    }

    fn deepseek_v3(keys: &Section) -> Result<Self> {
        keys.one_of(&["scoring_func"], &["sigmoid"])?;
        keys.one_of(&["topk_method"], &["noaux_tc"])?;
        let normalize = keys.require(&["norm_topk_prob"])?;
        let mut family = Self::basic(keys, |top_k| Selection::sigmoid(top_k, normalize), swiglu(keys)?)?;
        family.selection.scale = keys.require(&["routed_scaling_factor"])?;
        family.selection.groups = keys.require(&["n_group"])?;
        family.selection.kept_groups = keys.require(&["topk_group"])?;
        // Without the key, a shared expert's tensors are refused as unapplied, so none is lost.
        let has_shared = keys.get::<usize>(&["n_shared_experts"])?.is_some_and(|count| count > 0);
        Ok(Self {
            correction: Some("gate.e_score_correction_bias"),
            shared: has_shared.then_some(SharedNames { expert: "shared_experts", gate: None }),
            ..family
        })
    }

    /// Its softmax over the chosen logits is the normalised softmax over all. Its `hidden_act` is not what it computes.
    fn gpt_oss(keys: &Section) -> Result<Self> {
        let limit = keys.get(&["swiglu_limit"])?.unwrap_or(GPT_OSS_LIMIT);
        let alpha = keys.get(&["swiglu_alpha"])?.unwrap_or(GPT_OSS_ALPHA);
        let family =
            Self::basic(keys, |top_k| Selection::softmax(top_k, true), Gating::Clamped { limit, alpha })?;
        Ok(Self { router: "router", ..family })
    }
}

fn swiglu(keys: &Section) -> Result<Gating> {
    keys.one_of(&["hidden_act"], &["silu", "swish"]).map(|_| Gating::SWIGLU)
}
