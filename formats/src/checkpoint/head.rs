//! Finds the output head, which a file may hold under another prefix, or share with the embeddings.

use std::collections::BTreeSet;

use super::config::Config;
use super::error::{CheckpointError, Result};
use super::folder::Folder;
use super::layer::{Layer, last_part};

pub(super) const HEAD: &str = "lm_head";

/// The modules that lie between a multimodal model and its language model's head or embeddings.
const WRAPPERS: [&str; 8] =
    ["backbone", "decoder", "language_model", "llm", "model", "text_model", "thinker", "transformer"];

/// What models call the embeddings of their tokens. Where a file has several of these, the first counts.
#[rustfmt::skip]
const EMBEDDINGS: [&str; 9] = [
    "shared", "embed_tokens", "wte", "word_embeddings", "tok_embeddings", "embed_in", "tokens_embed", "embeddings",
    "embedding",
];

/// The types of generating model for which `transformers` 5.27 takes a missing `tie_word_embeddings` as true.
#[rustfmt::skip]
const TIED_BY_DEFAULT: &[&str] = &[
    "aya_vision", "bart", "bigbird_pegasus", "biogpt", "blenderbot", "blenderbot-small", "bloom", "canary", "cohere",
    "cohere2", "cohere2_moe", "cohere2_vision", "cohere_asr_v2", "cpmant", "ctrl", "deepseek_vl", "deepseek_vl_hybrid",
    "diffusion_gemma", "diffusion_gemma_text", "ernie4_5", "ernie4_5_moe", "ernie4_5_vl_moe", "ernie4_5_vl_moe_text",
    "falcon", "falcon_mamba", "florence2", "fun_asr_nano", "gemma", "gemma2", "gemma3", "gemma3_text", "gemma3n",
    "gemma3n_text", "gemma4", "gemma4_assistant", "gemma4_text", "gemma4_unified", "gemma4_unified_assistant",
    "gemma4_unified_text", "glmasr", "got_ocr2", "gpt2", "gpt_bigcode", "gpt_neo", "gpt_neox_japanese",
    "granite_docling", "granite_docling_text", "granite_speech", "granite_speech_plus", "granite_swa", "hunyuan_vl",
    "hunyuan_vl_text", "hyperclovax_vision_v2", "internvl", "janus", "jetmoe", "kimi_k25", "kosmos-2", "kosmos-2.5",
    "lara_mini", "led", "lfm2", "lfm2_moe", "lfm2_vl", "lfm3", "lfm3_vl", "lighton_ocr", "longt5", "m2m_100", "mamba",
    "marian", "mbart", "minicpm3", "minicpm_ocr", "mistral3", "modernbert-decoder", "moonshine",
    "moss_transcribe_diarize", "mpt", "mt5", "mvp", "nllb-moe", "openai-gpt", "opt", "ovis2", "paddleocr_vl",
    "paddleocr_vl_text", "paligemma", "param2moe", "pegasus", "pegasus_x", "plbart", "pop2piano", "pp_chart2table",
    "prophetnet", "qwen3_asr", "recurrent_gemma", "seamless_m4t", "seamless_m4t_v2", "smollm3", "speech_to_text",
    "speecht5", "starcoder2", "switch_transformers", "t5", "t5gemma", "t5gemma2", "trocr", "udop", "umt5", "vaultgemma",
    "voxtral_realtime", "whisper", "xglm", "youtu", "zamba", "zamba2", "zaya",
];

/// Whether `module` is a name that the model's own head may have.
pub(super) fn is_named(module: &str) -> bool {
    last_part(module) == HEAD && is_outermost(module)
}

impl Folder {
    /// The head, for a `module` that [is named](is_named) so and under which no matrix is stored.
    pub(super) fn head(&self, module: &str) -> Result<Layer<'_>> {
        let stored: BTreeSet<_> = self.shards.under("").filter_map(|tensor| head_of(tensor.name)).collect();
        let is_only_bias = |head: &str| {
            let prefix = format!("{head}.");
            self.shards.under(&prefix).all(|tensor| &tensor.name[prefix.len()..] == "bias")
        };
        let (biases, heads): (Vec<_>, Vec<_>) = stored.into_iter().partition(|head| is_only_bias(head));
        if let Some(head) = self.only_one(module, heads)? {
            return Layer::find(&self.shards, head).ok_or_else(|| self.no_such_layer(head));
        }
        if !ties_embeddings(&self.config) {
            return Err(self
                .lacks_head(module, "the config does not tie it to the embeddings (`tie_word_embeddings`)"));
        }
        // Numbered modules, such as a block that drafts further tokens, may have embeddings of their own.
        let mut layers = self.layer_names();
        layers.retain(|name| name.split('.').all(|part| part.parse::<u64>().is_err()));
        let named =
            |kind: &&str| layers.iter().copied().filter(|name| last_part(name) == *kind).collect::<Vec<_>>();
        let candidates = EMBEDDINGS.iter().map(named).find(|names| !names.is_empty()).unwrap_or_default();
        let embeddings = self.only_one(module, candidates)?.and_then(|name| Layer::find(&self.shards, name));
        let mut embeddings = embeddings
            .ok_or_else(|| self.lacks_head(module, "neither are the embeddings that it is tied to"))?;
        embeddings.is_tied_head = true;
        Ok(match self.only_one(module, biases)? {
            Some(head) => embeddings.with_parts_of(&self.shards, head),
            None => embeddings,
        })
    }

    /// The one of `candidates` that is the language model's.
    fn only_one<'a>(&self, module: &str, candidates: Vec<&'a str>) -> Result<Option<&'a str>> {
        let outermost: Vec<_> = candidates.iter().copied().filter(|name| is_outermost(name)).collect();
        match (&candidates[..], &outermost[..]) {
            ([], _) => Ok(None),
            ([only], _) | (_, [only]) => Ok(Some(only)),
            _ => Err(CheckpointError::not_found(
                &self.path,
                format_args!(
                    "`{module}` could be any of `{}`; ask for one by its name",
                    candidates.join("`, `")
                ),
            )),
        }
    }

    fn lacks_head(&self, module: &str, reason: &str) -> CheckpointError {
        CheckpointError::not_found(
            &self.path,
            format_args!("no layer is named `{module}`: no head is stored, and {reason}"),
        )
    }
}

/// The head that a tensor lies under.
fn head_of(tensor: &str) -> Option<&str> {
    let mut modules = tensor.match_indices('.').map(|(end, _)| &tensor[..end]);
    modules.find(|module| last_part(module) == HEAD)
}

fn is_outermost(module: &str) -> bool {
    module.split('.').rev().skip(1).all(|part| WRAPPERS.contains(&part))
}

/// Multimodal configs have the key outside, inside or both, and either one ties.
fn ties_embeddings(config: &Config) -> bool {
    let stated = config.levels().filter_map(|level| level.get("tie_word_embeddings")?.as_bool());
    stated.max().unwrap_or_else(|| config.is_one_of(TIED_BY_DEFAULT))
}
