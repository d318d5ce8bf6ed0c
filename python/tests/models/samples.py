"""Tiny models on disk, and what transformers makes of the same weights."""

import copy

import torch
from tiny import VOCABULARY, random_model, small_config

import lowbit

DENSE = ["llama", "mistral", "qwen2", "qwen3", "gemma3_text", "gemma3", "bitnet"]
MIXTURES = ["mixtral", "qwen2_moe", "qwen3_moe", "qwen3_next", "deepseek_v3", "gpt_oss"]
SETTINGS = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "qwen3": {"tie_word_embeddings": True},
    "qwen3_next": {"layer_types": ["linear_attention", "full_attention"]},
    "deepseek_v3": {"n_group": 2, "topk_group": 1, "num_key_value_heads": 4},
}
TOKENS = torch.randint(3, VOCABULARY, (2, 9), generator=torch.Generator().manual_seed(0))
# Of the logits in f16, against f32. Each of about twenty roundings in a row adds up to 2^-11.
TOLERANCE = 4e-3


@torch.no_grad()
def plain_model(family, **settings):
    """Its values are exact in f16, it has grouped heads, and its routers and norms all matter."""
    if family in DENSE + MIXTURES and family != "gemma3":
        settings = {"num_key_value_heads": 2} | SETTINGS.get(family, {}) | settings
    if family in MIXTURES:
        settings["num_experts_per_tok"] = 2
    model = random_model(small_config(family, **settings))
    for name, value in model.state_dict().items():
        if "norm" in name and name.endswith("weight"):
            value.uniform_(0.5, 1.5)
        elif "correction" in name or "sinks" in name:
            value.normal_(std=0.2)
        if value.is_floating_point():
            value.copy_(value.half())
    return model


@torch.no_grad()
def rounded(model, replaced, scheme, group_size=None):
    """A copy in which the matrices of these modules have the values that quantising gives them."""
    model = copy.deepcopy(model)
    for owner in replaced:
        module = model.get_submodule(owner)
        for name, value in module.named_parameters():
            if value.dim() < 2 or "bias" in name or not (name == "weight" or "proj" in name):
                continue
            is_transposed = type(module).__name__ in ("Conv1D", "GptOssMLP")
            value = value.mT if is_transposed else value
            for matrix in value if value.dim() == 3 else [value]:
                weights = lowbit.Weights.quantize(matrix, scheme, group_size=group_size)
                matrix.copy_(weights.dequantize())
    return model


def load(folder, **options):
    defaults = {"device": "cpu", "dtype": torch.float16, "verbose": False}
    return lowbit.from_pretrained(folder, **defaults | options)


def replaced(model):
    return [entry.name for entry in model.lowbit_report.entries if entry.replaced]


@torch.no_grad()
def logits(model):
    return model(input_ids=TOKENS.to(model.device), use_cache=False).logits.float().cpu()


def distance(actual, expected):
    return float((actual - expected).norm() / expected.norm())
