"""Tiny random models of any family that transformers has, from its default config."""

import torch
from transformers import (
    CONFIG_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedConfig,
    PreTrainedModel,
)

LAYERS, EXPERTS, VOCABULARY = 2, 4, 96
# Each is set where a config has the key. Every expert gets every token, so that all are checked,
# and no rounding can change a route.
SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input",
    LAYERS: "num_hidden_layers num_layers n_layer n_layers depth decoder_layers encoder_layers",
    128: "hidden_size d_model n_embd embed_dim out_hidden_size projector_output_dim",
    # 128 does not divide it, so that a model has two sizes of group.
    192: "intermediate_size intermediate_size_mlp ffn_dim ffn_hidden_size decoder_ffn_dim",
    64: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size",
    32: "head_dim kv_lora_rank q_lora_rank v_head_dim",
    16: "qk_rope_head_dim qk_nope_head_dim rotary_dim",
    EXPERTS: "num_experts num_local_experts n_routed_experts num_experts_per_tok "
    "num_attention_heads num_key_value_heads num_heads n_head n_heads decoder_attention_heads",
    1: "n_group topk_group first_k_dense_replace",
    0: "pad_token_id bos_token_id eos_token_id",
}
SMALL = {key: size for size, keys in SIZES.items() for key in keys.split()}
# What those leave too large, or at odds.
OWN: dict[str, dict[str, object]] = {
    "mamba2": {"head_dim": 64, "n_groups": 1},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "siglip_vision_model": {"image_size": 32},
    "llama4_vision_model": {"image_size": 28},
}


def small_settings(default: PreTrainedConfig) -> dict[str, object]:
    stored = default.to_dict()
    settings: dict[str, object] = {key: size for key, size in SMALL.items() if key in stored}
    if "head_dim" in settings and stored.get("qk_rope_head_dim"):
        settings["head_dim"] = SMALL["qk_rope_head_dim"]
    for key in default.sub_configs:
        if isinstance(inner := getattr(default, key, None), PreTrainedConfig):
            settings[key] = small_settings(inner) | {"model_type": inner.model_type}
    return settings | OWN.get(default.model_type, {})


def small_config(model_type: str, **settings: object) -> PreTrainedConfig:
    kind = CONFIG_MAPPING[model_type]
    return kind(**small_settings(kind()) | settings)


def auto_class(config: PreTrainedConfig) -> type[AutoModelForCausalLM | AutoModelForImageTextToText]:
    has_images = getattr(config, "vision_config", None) is not None
    return AutoModelForImageTextToText if has_images else AutoModelForCausalLM


@torch.no_grad()
def random_model(config: PreTrainedConfig) -> PreTrainedModel:
    torch.manual_seed(0)
    model = auto_class(config).from_config(config, dtype=torch.float32).eval()
    for name, parameter in model.named_parameters():
        if (parameter.dim() > 1 and "A_log" not in name) or name.endswith("bias"):
            parameter.normal_(std=0.04)
    return model
