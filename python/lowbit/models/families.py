"""The architectures whose structure lowbit knows, by the names of transformers' classes."""

from dataclasses import dataclass, replace

import torch


@dataclass(frozen=True)
class Family:
    """A decoder layer: attention and then an MLP, each after an RMSNorm and added to a residual."""

    # The attention's layers that take its input, of which a model may lack some.
    inputs: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")
    # Those whose rows go by head.
    by_head: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")
    before_mlp: str = "post_attention_layernorm"
    # Norms of a half's result, which keep the residual from being fused.
    after_attention: str | None = None
    after_mlp: str | None = None
    # Norms of the input of `o_proj` and of `down_proj`.
    inside_attention: str | None = None
    inside_mlp: str | None = None
    one_plus: bool = False


LLAMA = Family()
FAMILIES = {
    "LlamaDecoderLayer": LLAMA,
    "MistralDecoderLayer": LLAMA,
    "MixtralDecoderLayer": LLAMA,
    "Qwen2DecoderLayer": LLAMA,
    "Qwen3DecoderLayer": LLAMA,
    "Qwen2MoeDecoderLayer": LLAMA,
    "Qwen3MoeDecoderLayer": LLAMA,
    "Qwen3NextDecoderLayer": replace(LLAMA, one_plus=True),
    "GptOssDecoderLayer": LLAMA,
    "Gemma3DecoderLayer": Family(
        before_mlp="pre_feedforward_layernorm",
        after_attention="post_attention_layernorm",
        after_mlp="post_feedforward_layernorm",
        one_plus=True,
    ),
    "DeepseekV3DecoderLayer": Family(
        inputs=("q_proj", "q_a_proj", "kv_a_proj_with_mqa"),
        by_head=("q_proj", "q_b_proj", "kv_b_proj"),
    ),
    "BitNetDecoderLayer": Family(inside_attention="attn_sub_norm", inside_mlp="ffn_sub_norm"),
}

# The expert blocks that a checkpoint's routing stands for, and whether each gives a pair.
BLOCKS = {
    "MixtralSparseMoeBlock": False,
    "Qwen2MoeSparseMoeBlock": False,
    "Qwen3MoeSparseMoeBlock": False,
    "Qwen3NextSparseMoeBlock": False,
    "DeepseekV3MoE": False,
    "GptOssMLP": True,
}


def class_name(module: torch.nn.Module | None) -> str:
    """Empty unless the class is transformers' own, since another of that name may differ."""
    kind = type(module)
    return kind.__name__ if kind.__module__.startswith("transformers.") else ""
