//! What layers are called: an expert of a stack, and a layer that is asked for by Hugging Face's name.

use std::collections::BTreeMap;

use super::keys::Keys;
use super::{Layer, Tensor};
use crate::checkpoint::error::Result;
use crate::checkpoint::layer::{Rows, last_part};
use crate::checkpoint::stacks::Share;

pub(super) const HEAD: &str = "output";
pub(super) const TOKEN_EMBEDDINGS: &str = "token_embd";

/// Beyond any real model. It bounds the names that a small file can call for.
const MOST_STACKED_LAYERS: usize = 1 << 18;

const STACKS: [(&str, &[&str]); 4] = [
    ("ffn_gate_exps", &["gate_proj"]),
    ("ffn_up_exps", &["up_proj"]),
    ("ffn_down_exps", &["down_proj"]),
    ("ffn_gate_up_exps", &["gate_proj", "up_proj"]),
];

/// Hugging Face's names within a block, and GGUF's.
const IN_A_BLOCK: [(&str, &str); 16] = [
    ("self_attn.q_proj", "attn_q"),
    ("self_attn.k_proj", "attn_k"),
    ("self_attn.v_proj", "attn_v"),
    ("self_attn.o_proj", "attn_output"),
    ("mlp.gate_proj", "ffn_gate"),
    ("mlp.up_proj", "ffn_up"),
    ("mlp.down_proj", "ffn_down"),
    ("mlp.gate", "ffn_gate_inp"),
    ("mlp.router", "ffn_gate_inp"),
    ("mlp.shared_expert_gate", "ffn_gate_inp_shexp"),
    ("mlp.shared_expert.gate_proj", "ffn_gate_shexp"),
    ("mlp.shared_expert.up_proj", "ffn_up_shexp"),
    ("mlp.shared_expert.down_proj", "ffn_down_shexp"),
    ("mlp.shared_experts.gate_proj", "ffn_gate_shexp"),
    ("mlp.shared_experts.up_proj", "ffn_up_shexp"),
    ("mlp.shared_experts.down_proj", "ffn_down_shexp"),
];

/// The architectures whose queries and keys are stored in Hugging Face's order.
const UNPERMUTED: [&str; 6] = ["qwen2", "qwen2moe", "qwen3", "qwen3moe", "qwen3next", "gpt-oss"];

/// Where one projection of one expert lies.
#[derive(Debug)]
pub(super) struct Place {
    /// The name of the stored tensor.
    pub stack: String,
    pub expert: usize,
    share: Share,
}

impl Place {
    pub fn layer<'a>(&self, stack: Tensor<'a>) -> Result<Layer<'a>> {
        let each = stack.entry.shape[1];
        if self.share != Share::Whole && each % 2 == 1 {
            return Err(stack.malformed(format_args!(
                "each expert has {each} outputs, which gate and up cannot share evenly"
            )));
        }
        let own = self.share.of(each);
        let rows = Rows { start: self.expert * each + own.start, ..own };
        Ok(Layer { matrix: stack, module: stack.module(), rows, head_rows: None })
    }
}

/// For a stack of experts, its block and the projections that it holds.
pub(super) fn stack_of(tensor: Tensor<'_>) -> Option<(&str, &'static [&'static str])> {
    let (block, own) = tensor.entry.name.strip_suffix(".weight")?.rsplit_once('.')?;
    let (_, projections) = STACKS.iter().find(|(name, _)| *name == own)?;
    (tensor.entry.shape.len() == 3).then_some((block, projections))
}

/// Each stacked expert's layers, named as in `blk.3.experts.7.down_proj`.
pub(super) fn stacked_experts<'a>(
    tensors: impl Iterator<Item = Tensor<'a>>,
) -> Result<BTreeMap<String, Place>> {
    let mut places = BTreeMap::new();
    for tensor in tensors {
        let Some((block, projections)) = stack_of(tensor) else { continue };
        let count = tensor.entry.shape[0];
        if count > (MOST_STACKED_LAYERS - places.len()) / projections.len() {
            return Err(tensor.malformed(format_args!(
                "its {count} experts take the model past {MOST_STACKED_LAYERS} layers"
            )));
        }
        for (which, projection) in projections.iter().enumerate() {
            let share = if projections.len() == 1 { Share::Whole } else { Share::Half(which) };
            for expert in 0..count {
                let place = Place { stack: tensor.entry.name.clone(), expert, share };
                if let Some(other) = places.insert(format!("{block}.experts.{expert}.{projection}"), place) {
                    return Err(tensor.malformed(format_args!(
                        "`{}` holds these experts too, so they are ambiguous",
                        other.stack
                    )));
                }
            }
        }
    }
    Ok(places)
}

/// GGUF's name for a layer, an expert block or its experts, given Hugging Face's.
pub(super) fn in_gguf(name: &str) -> Option<String> {
    match name {
        "lm_head" => return Some(HEAD.into()),
        "model.embed_tokens" => return Some(TOKEN_EMBEDDINGS.into()),
        _ => {}
    }
    let (number, part) = name.strip_prefix("model.layers.")?.split_once('.')?;
    if ["mlp", "block_sparse_moe"].contains(&part) {
        return Some(format!("blk.{number}"));
    }
    let expert = part.strip_prefix("mlp.").filter(|rest| rest.starts_with("experts"));
    let own = expert.or_else(|| Some(IN_A_BLOCK.iter().find(|(theirs, _)| *theirs == part)?.1))?;
    Some(format!("blk.{number}.{own}"))
}

/// For a layer that was asked for by Hugging Face's name: the rows of each head, if the file permutes them.
pub(super) fn permuted_head_rows(keys: &Keys, layer: &Layer) -> Result<Option<usize>> {
    const HEADS: &str = "llama.attention.head_count";
    const KEY_HEADS: &str = "llama.attention.head_count_kv";
    let own = last_part(layer.module);
    if !["attn_q", "attn_k"].contains(&own) {
        return Ok(None);
    }
    let key = match keys.architecture()? {
        "llama" if own == "attn_k" && keys.size(KEY_HEADS)?.is_some() => KEY_HEADS,
        "llama" => HEADS,
        known if UNPERMUTED.contains(&known) => return Ok(None),
        other => {
            return Err(layer.matrix.unsupported(format_args!(
                "lowbit does not know whether the architecture `{other}` stores its rows in Hugging Face's order; ask for \
                 `{}`, which has the file's order",
                layer.module
            )));
        }
    };
    let (heads, rows) = (keys.required_size(key)?, layer.rows.count);
    match rows.checked_div(heads) {
        Some(each) if each * heads == rows && each % 2 == 0 => Ok(Some(each)),
        _ => Err(keys.malformed(
            key,
            format_args!(
                "is {heads}, but the {rows} rows of `{}` are not that many even heads",
                layer.module
            ),
        )),
    }
}
