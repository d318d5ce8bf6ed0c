//! Judges the keys and tensors that no reader asked for, so that nothing that could change a layer's arithmetic is
//! passed over.
//!
//! A tensor under a layer is refused unless it is known to be harmless. Configs are full of notes on calibration, so
//! a key is refused only if it is set and its name speaks of arithmetic.

use serde_json::Value;

use super::fp8::INPUT_SCALES;
use super::scaled_activation::SECOND_LAYERS;
use crate::checkpoint::error::{CheckpointError, Result};
use crate::checkpoint::json::Section;
use crate::checkpoint::layer::{Layer, exemption, last_part};
use crate::checkpoint::tensor::StoredTensor;

/// How the words begin that tell of another step before, after or beside the product.
#[rustfmt::skip]
const EXTRA_STEPS: [&str; 12] = [
    "adapter", "eora", "hadamard", "lora", "lowrank", "quarot", "rotat", "spinquant", "svd", "transform", "permut",
    "reorder",
];

/// Words for how x, y or the stored numbers are treated.
#[rustfmt::skip]
const ARITHMETIC: [&str; 32] = [
    "abits", "act", "activation", "activations", "clamp", "codebook", "input", "inputs", "interleave", "interleaved",
    "layout", "lut", "offset", "outlier", "outliers", "output", "outputs", "pack", "packing", "residual", "scale",
    "scales", "scaling", "shift", "shuffle", "swizzle", "swizzled", "transpose", "transposed", "zero", "zeros", "zp",
];

/// Words that make a key one about the attention, or about how the weights were found.
#[rustfmt::skip]
const ELSEWHERE: [&str; 13] = [
    "attention", "calib", "calibration", "data", "dataset", "dir", "kv", "length", "lr", "observer", "path", "search",
    "tuning",
];

/// Keys with a word of arithmetic that describe calibration, or what the tensors or `act_bits` show anyway.
#[rustfmt::skip]
const HARMLESS_KEYS: &[&str] = &[
    "act_dynamic", "act_group_aware", "act_group_size", "act_sym", "cache_block_outputs", "desc_act",
    "double_quant_scale_dtype", "duo_scaling", "enable_quanted_input", "hyb_act", "pack_impl", "parallel_packing",
    "scale_dtype", "scale_fmt", "use_quant_input", "weight_scale_method", "zero_point", "zp_dtype",
];

/// The attention cache's scales, which writers keep under the projections that feed it.
#[rustfmt::skip]
const CACHE_PARTS: [&str; 11] = [
    "k_bias", "k_scale", "k_zero_point", "kv_scale", "output_scale", "output_zero_point", "q_scale", "q_zero_point",
    "v_bias", "v_scale", "v_zero_point",
];

/// A shape, what kernels and calibration leave behind, and a router's preferences among experts.
#[rustfmt::skip]
const HARMLESS_PARTS: &[&str] = &[
    "weight_shape", "workspace", "wf", "wf_unsqueeze_zero", "wf_unsqueeze_neg_one", "_extra_state", "_amax",
    "e_score_correction_bias", "expert_bias",
];

/// A step that the config adds to layers, whether or not they were quantised.
#[derive(Debug)]
pub(in crate::checkpoint) struct ExtraStep {
    refusal: CheckpointError,
    only_down_proj: bool,
}

impl ExtraStep {
    pub fn find(settings: &Section) -> Option<Self> {
        // GPTQModel keeps a growing share of its settings under `meta`.
        let notes = settings.section("meta").ok().flatten();
        [settings].into_iter().chain(&notes).flat_map(Self::all_in).min_by_key(|step| step.only_down_proj)
    }

    fn all_in(section: &Section) -> impl Iterator<Item = Self> {
        let steps =
            section.unasked().into_iter().filter(|(key, value)| is_set(key, value) && is_extra_step(key));
        steps.map(|(key, value)| Self {
            refusal: section.unapplied(key, value),
            only_down_proj: is_folded_rotation(key, value),
        })
    }

    pub(super) fn check(&self, layer: &Layer) -> Result<()> {
        let reaches = match self.only_down_proj {
            true => SECOND_LAYERS.contains(&last_part(layer.name)),
            false => !layer.is_plain() || exemption(layer.name).is_none(),
        };
        if reaches { Err(self.refusal.clone().in_tensor(layer.matrix.name)) } else { Ok(()) }
    }
}

/// GPTQModel folds its rotations into the weights, but for a Hadamard transform before each `down_proj`.
fn is_folded_rotation(key: &str, value: &Value) -> bool {
    key == "rotation" && matches!(value.as_str(), Some("hadamard" | "random"))
}

/// Call it once the section has been read.
pub(super) fn check_keys(section: &Section) -> Result<()> {
    let matters = |(key, value): &(&str, &Value)| {
        is_set(key, value) && !is_folded_rotation(key, value) && (is_extra_step(key) || is_arithmetic(key))
    };
    section
        .unasked()
        .into_iter()
        .find(matters)
        .map_or(Ok(()), |(key, value)| Err(section.unapplied(key, value)))
}

fn has_word(name: &str, test: impl Fn(&str) -> bool) -> bool {
    name.to_lowercase().split(|character: char| !character.is_alphanumeric()).any(test)
}

fn is_extra_step(name: &str) -> bool {
    let tells = |word: &str| {
        !word.starts_with("transformer") && EXTRA_STEPS.iter().any(|step| word.starts_with(step))
    };
    has_word(name, tells) && !has_word(name, |word| word == "kv")
}

fn is_arithmetic(key: &str) -> bool {
    has_word(key, |word| ARITHMETIC.contains(&word))
        && !has_word(key, |word| ELSEWHERE.contains(&word))
        && !HARMLESS_KEYS.contains(&key)
}

/// Writers record every option that they have, mostly as off.
fn is_set(key: &str, value: &Value) -> bool {
    match value {
        Value::Null | Value::Bool(false) => false,
        Value::Bool(true) => true,
        Value::Number(number) => {
            number.as_f64().is_some_and(|number| number != 0.0 && !(key.ends_with("bits") && number >= 16.0))
        }
        Value::String(text) => !["", "none", "null", "false"].contains(&text.trim().to_lowercase().as_str()),
        Value::Array(items) => !items.is_empty(),
        Value::Object(entries) => !entries.is_empty(),
    }
}

/// Call it once the layer has been read. `config_scales_x` says that the config, which has been applied, decides
/// whether x has a calibrated scale.
pub(super) fn check_tensors(layer: &Layer, config_scales_x: bool) -> Result<()> {
    let matters = |&(part, tensor): &(&str, StoredTensor)| {
        let is_idle_scale = config_scales_x && INPUT_SCALES.contains(&part) && tensor.is_scalar();
        !is_idle_scale && !is_harmless(layer, part, tensor)
    };
    match layer.unused().find(matters) {
        Some((_, tensor)) => Err(tensor.unsupported(format_args!(
            "it could change the result of `{}`, and lowbit does not apply it",
            layer.name
        ))),
        None => Ok(()),
    }
}

fn is_harmless(layer: &Layer, part: &str, tensor: StoredTensor) -> bool {
    let all_are = |value: u8| tensor.bytes.iter().all(|&byte| byte == value);
    // A router's module holds its rules for choosing experts, and an embedding's may hold a norm.
    let is_models_own = matches!(exemption(layer.name), Some("router" | "embedding"))
        && layer.is_plain()
        && !is_quantisers(part)
        && !is_extra_step(part);
    tensor.bytes.is_empty()
        || HARMLESS_PARTS.contains(&last_part(part))
        || (feeds_cache(layer) && CACHE_PARTS.contains(&part))
        || (part.ends_with("zero_point") && all_are(0))
        || (part.ends_with("g_idx") && (all_are(0) || all_are(0xff)))
        || is_models_own
}

/// Whether a quantiser left this tensor. A `weight_1` is the model's own second matrix.
fn is_quantisers(part: &str) -> bool {
    part.strip_prefix("weight_").is_some_and(|rest| rest.parse::<u32>().is_err())
        || has_word(part, |word| word.starts_with("quant") || word.starts_with("smooth"))
}

/// Whether the layer gives the attention's queries, keys or values.
pub(super) fn feeds_cache(layer: &Layer) -> bool {
    const FUSED: [&str; 4] = ["c_attn", "query_key_value", "w_pack", "wqkv"];
    let own = last_part(layer.name).to_lowercase();
    FUSED.contains(&own.as_str())
        || has_word(&own, |word| ["q", "k", "v", "kv", "qkv", "wq", "wk", "wv", "wkv"].contains(&word))
}
