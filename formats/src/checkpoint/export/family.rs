//! What `transformers` 5.27 can load quantised, by `model_type`. A file does not record its modules' classes.
//!
//! A type that is not listed is taken to have an ordinary `Linear` module for each of its matrices.

use crate::checkpoint::config::Config;
use crate::checkpoint::layer::{ends_with_parts, exemption, last_part};

/// Their initialisers use a layer's `weight`, which a packed layer lacks. Or their layers are renamed as they
/// load, or are not all `Linear`, so that `targets` and `ignore` would miss.
#[rustfmt::skip]
const DEQUANTISED_ON_LOAD: &[&str] = &[
    "axk2", "bailing_hybrid", "blt", "clip", "cosmos3_edge", "cosmos3_omni", "ctrl", "deepseek_v4", "dory", "ergo",
    "ernie4_5_vl_moe", "exaone", "falcon", "falcon_mamba", "gpt_bigcode", "hy_v4", "hy_v4_vl",
    "hyperclovax_vision_v2", "inkling2", "inkling2_loop", "inkling2_loop_text", "inkling2_text", "kosmos-2", "lfm3",
    "lfm3_vl", "longcat_flash", "longt5", "mamba", "mamba2", "minicpm5_moe", "minimax_m3_vl", "mistral_large4",
    "modernbert-decoder", "molmo2", "molmo3", "mt5", "nanochat", "nemo_speechlm", "nemotron_h_omni", "param2moe",
    "pi05", "pix2struct", "qianfan_ocr", "recurrent_gemma", "rwkv", "sarvam_moe", "siglip", "step3p7",
    "switch_transformers", "t5", "udop", "umt5", "unlimited_ocr", "video_llava", "vision-encoder-decoder", "xlstm",
    "zamba", "zamba2",
];

/// Their experts are merged from `experts.E.{gate,up,down}_proj`.
#[rustfmt::skip]
const MERGED_FROM_PROJECTIONS: &[&str] = &[
    "afmoe", "axk1", "axk2", "bailing_hybrid", "beam", "cohere2_moe", "deepseek_ocr2", "deepseek_v2", "deepseek_v3",
    "deepseek_v32", "dots1", "dots3_note", "dots3_note_text", "ernie4_5_moe", "exaone_moe", "flex_olmo", "flint",
    "glm4_moe", "glm4_moe_lite", "glm4v_moe", "glm5_next", "glm5_next_text", "glm_moe_dsa", "hunyuan_v1_moe", "hy_v3",
    "jamba", "kimi_k25", "kolibri1", "kolibri1_1", "laguna", "longcat_flash", "mellum", "mimo_v2_flash",
    "minicpm5_moe", "nemotron_h", "olmoe", "param2moe", "qwen2_moe", "qwen3_5_moe", "qwen3_5_moe_text", "qwen3_moe",
    "qwen3_next", "qwen3_omni_moe", "qwen3_omni_moe_thinker", "qwen4_exp_text", "qwen4_moe_text", "sarvam_mla",
    "sarvam_moe", "solar_open", "unlimited_ocr",
];

/// Their experts are merged from `experts.E.{w1,w3,w2}`.
#[rustfmt::skip]
const MERGED_FROM_NUMBERS: &[&str] = &[
    "deepseek_v4", "kimi_linear", "lfm2_moe", "minimax", "minimax_m2", "minimax_m3_vl", "mistral_large4", "mixtral",
    "phimoe",
];

#[rustfmt::skip]
const ONLY_STACKED: &[&str] = &[
    "aria", "aria_text", "diffusion_gemma", "ergo", "gemma4", "gemma4_text", "gpt_oss", "granitemoe", "granitemoe_swa",
    "granitemoehybrid", "granitemoeshared", "hy_v4", "hy_v4_vl", "inkling_text", "lara_mini", "minimax_m3_vl_text",
    "mistral4", "muse_spark", "openai_privacy_filter", "qwen3_vl_moe", "qwen3_vl_moe_text", "zaya",
];

/// Layers that are cut up, joined or transposed as they load, which only a plain matrix can be.
const RESHAPED_ON_LOAD: &[(&[&str], &[&str])] = &[
    (&["hrm_text"], &["gqkv_proj", "gate_up_proj"]),
    (&["lara_mini"], &["linear_attn.in_proj"]),
    (&["minimax_m3_vl"], &["gate_proj", "up_proj"]),
    (&["molmo2", "molmo3"], &["att_proj", "ff_proj"]),
    (&["nemo_speechlm"], &["w_qkv"]),
    (&["ovis2_5"], &["vte"]),
    (&["param2moe", "sarvam_moe"], &["query_key_value"]),
];

/// How the names of modules that a file may lack, or have under another name, end: tied heads, and routers.
pub(super) const UNSTORED: &[&str] = &[
    "lm_head",
    "lm_head.decoder",
    "lm_head.out_proj",
    "predictions.decoder",
    "embed_out",
    "generator_lm_head",
    "lm_loss",
    "output_projection",
    "pred_layer.proj",
    "proj_out",
    "router",
];

/// An expert's gate, up and down projections, as lowbit names those of a stack.
pub(super) const PROJECTIONS: [&str; 3] = ["gate_proj", "up_proj", "down_proj"];

/// How a family's routed experts load.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum ExpertLoading {
    /// As they are stored.
    AsStored,
    /// Those that are stored alone, under these names for [`PROJECTIONS`], are merged into stacks.
    Merged([&'static str; 3]),
    /// In a compressed-tensors model each is a module, even if it is not quantised.
    Split,
    /// Only as plain stacks.
    OnlyStacked,
}

pub(super) struct Family {
    pub experts: ExpertLoading,
    /// It loads only if the config asks for dense weights. All but its experts are then read by one scheme.
    pub dequantised_on_load: bool,
    /// Layers that the model does not call, but whose `weight` it multiplies by.
    pub used_as_matrix: &'static [&'static str],
    reshaped: &'static [&'static str],
}

impl Family {
    pub fn of(config: &Config) -> Self {
        let experts = [
            (&["llama4", "llama4_text"][..], ExpertLoading::Split),
            (MERGED_FROM_PROJECTIONS, ExpertLoading::Merged(PROJECTIONS)),
            (MERGED_FROM_NUMBERS, ExpertLoading::Merged(["w1", "w3", "w2"])),
            (ONLY_STACKED, ExpertLoading::OnlyStacked),
        ];
        let experts = experts.into_iter().find(|(types, _)| config.is_one_of(types));
        let reshaped = RESHAPED_ON_LOAD.iter().find(|(types, _)| config.is_one_of(types));
        Self {
            experts: experts.map_or(ExpertLoading::AsStored, |(_, loading)| loading),
            dequantised_on_load: config.is_one_of(DEQUANTISED_ON_LOAD),
            used_as_matrix: if config.is_one_of(&["mamba"]) { &["dt_proj"] } else { &[] },
            reshaped: reshaped.map_or(&[], |(_, layers)| layers),
        }
    }

    /// A family with no limits.
    pub fn unlimited() -> Self {
        Self {
            experts: ExpertLoading::AsStored,
            dequantised_on_load: false,
            used_as_matrix: &[],
            reshaped: &[],
        }
    }

    pub fn reshapes(&self, layer: &str) -> bool {
        self.reshaped.iter().any(|ending| ends_with_parts(layer, ending))
    }
}

/// What a matrix is, if it is of a kind that is never quantised.
pub(super) fn role(name: &str) -> Option<&'static str> {
    let mut parents = name.split('.').rev().skip(1);
    exemption(name).or(match (parents.next(), last_part(name)) {
        (Some("router"), _) | (Some("gate"), "wg" | "linear") => Some("router"),
        (Some("lm_head"), _) | (Some("predictions"), "decoder") => Some("output head"),
        (_, last) if last.ends_with("_emb") => Some("embedding"),
        _ => None,
    })
}

/// The module of a multimodal model, such as `vision_tower`, that holds this layer and deals in images or sound.
pub(super) fn tower_of(name: &str) -> Option<&str> {
    const WORDS: [&str; 6] = ["vision", "visual", "image", "audio", "multi_modal_projector", "mm_projector"];
    name.split('.').find(|part| WORDS.iter().any(|word| part.contains(word)))
}

/// A routed expert's layer, in three parts: `mlp.experts`, 7 and `down_proj`.
pub(super) fn expert_parts(name: &str) -> Option<(&str, usize, &str)> {
    let (module, projection) = name.rsplit_once('.')?;
    let (experts, number) = module.rsplit_once('.')?;
    Some((experts, number.parse().ok()?, projection)).filter(|_| last_part(experts) == "experts")
}
