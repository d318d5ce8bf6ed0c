"""Writes tiny random models, each as a folder and as GGUF, with the logits of transformers.

Usage: python make_models.py LLAMA_CPP_FOLDER
"""

import importlib
import sys
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

TOKENS, CHECKED = 524, 8
SIZES = {
    "vocab_size": 48,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 1024,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "norm_topk_prob": True,
}
MODELS: dict[str, dict[str, Any]] = {
    "llama": {"model_type": "llama", "rope_parameters": LLAMA3_ROPE},
    "qwen3": {"model_type": "qwen3", "tie_word_embeddings": True},
    "qwen3-moe": {"model_type": "qwen3_moe", **EXPERTS},
}


def randomize(parameter: torch.Tensor) -> None:
    """Matrices are exact in Q8_0 and in bf16, so that both files have the same logits."""
    if parameter.ndim == 1:
        parameter.copy_((1 + 0.2 * torch.randn_like(parameter)).bfloat16())
        return
    codes = torch.randint(-127, 128, parameter.shape).view(-1, 32)
    rows = torch.arange(len(codes))
    codes[rows, torch.randint(32, rows.shape)] = 127 - 254 * torch.randint(2, rows.shape)
    parameter.copy_(codes.view_as(parameter) / 512)


def convert(folder: Path, architecture: str) -> None:
    """With llama.cpp's own converter, but for the tokenizer, which these models lack."""
    converter, gguf = importlib.import_module("conversion"), importlib.import_module("gguf")
    model = converter.get_model_class(architecture)(
        folder, gguf.LlamaFileType.MOSTLY_Q8_0, folder / "model.gguf"
    )
    model.set_vocab = model._set_vocab_none
    model.write()


def main() -> None:
    sys.path[:0] = [sys.argv[1], f"{sys.argv[1]}/gguf-py"]
    torch.set_grad_enabled(False)
    for name, settings in MODELS.items():
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**SIZES, **settings)).eval()
        for parameter in model.parameters():
            randomize(parameter)
        tokens = torch.randint(SIZES["vocab_size"], (TOKENS,))
        expected = {"tokens": tokens, "logits": model(tokens[None]).logits[0, -CHECKED:].clone()}

        folder = Path(__file__).with_name(name)
        model.bfloat16().save_pretrained(folder)
        (folder / "generation_config.json").unlink()
        convert(folder, type(model).__name__)
        save_file(expected, folder / "logits.safetensors")


if __name__ == "__main__":
    main()
