"""Models of real size with random weights, for `whole_model.py`."""

import json
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, LlamaConfig, Qwen3MoeConfig

GROUP = 128
# Random codes then have the spread of trained weights, about 0.02.
SCALE = 2**-8


def _sizes(layers: int, hidden: int, heads: int, kv_heads: int, vocabulary: int) -> dict[str, Any]:
    return {
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocabulary,
        "head_dim": 128,
        "dtype": "bfloat16",
    }


def _mixture(experts: int, top_k: int, width: int, sizes: dict[str, Any]) -> Any:
    routing = {"num_experts": experts, "num_experts_per_tok": top_k, "norm_topk_prob": True}
    return Qwen3MoeConfig(moe_intermediate_size=width, **routing, **sizes)


CONFIGS: dict[str, Callable[[], Any]] = {
    "llama-3.1-8b": lambda: LlamaConfig(intermediate_size=14336, **_sizes(32, 4096, 32, 8, 128256)),
    "qwen3-30b-a3b": lambda: _mixture(128, 8, 768, _sizes(48, 2048, 32, 4, 151936)),
    "tiny": lambda: LlamaConfig(intermediate_size=256, **_sizes(2, 256, 2, 1, 96)),
    "tiny-moe": lambda: _mixture(4, 2, 128, _sizes(2, 256, 2, 1, 96)),
}


def bf16_model(config: Any, device: str) -> Any:
    with torch.device(device):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


class TorchInt4(torch.nn.Module):
    """A layer on PyTorch's own int4 kernel."""

    def __init__(self, n: int, k: int, device: str) -> None:
        super().__init__()
        if device == "cuda":
            codes = torch.randint(256, (n, k // 2), dtype=torch.uint8, device=device)
            packed = torch._convert_weight_to_int4pack(codes, 8)
        else:
            codes = torch.randint(16, (n, k), dtype=torch.int32)
            packed = torch._convert_weight_to_int4pack_for_cpu(codes, 1)
        scales_and_zeros = torch.zeros(k // GROUP, n, 2, dtype=torch.bfloat16, device=device)
        scales_and_zeros[..., 0] = SCALE
        self.register_buffer("packed", packed)
        self.register_buffer("scales_and_zeros", scales_and_zeros)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        multiply = torch._weight_int4pack_mm if x.is_cuda else torch._weight_int4pack_mm_for_cpu
        y = multiply(x.reshape(-1, x.shape[-1]), self.packed, GROUP, self.scales_and_zeros)
        return y.view(*x.shape[:-1], -1)


def torch_int4_model(config: Any, device: str) -> Any:
    if config.model_type != "llama":
        raise SystemExit("PyTorch has no int4 kernel for experts")
    model = bf16_model(config, device)
    for name, module in list(model.model.named_modules()):
        if isinstance(module, torch.nn.Linear):
            model.model.set_submodule(
                name, TorchInt4(module.out_features, module.in_features, device)
            )
    return model


def _quantised(name: str, n: int, k: int, device: str) -> dict[str, torch.Tensor]:
    nibbles = torch.randint(1, 16, (2, n, k // 2), dtype=torch.uint8, device=device)
    return {
        f"{name}.weight_packed": (nibbles[0] | nibbles[1] << 4).view(torch.int32).cpu(),
        f"{name}.weight_scale": torch.full((n, k // GROUP), SCALE, dtype=torch.bfloat16),
        f"{name}.weight_shape": torch.tensor([n, k]),
    }


def _stored(name: str, shape: torch.Size, device: str) -> Iterator[dict[str, torch.Tensor]]:
    module, _, last = name.rpartition(".")
    if len(shape) == 3:
        parts = ["gate_proj", "up_proj"] if last == "gate_up_proj" else [last]
        for expert in range(shape[0]):
            for part in parts:
                yield _quantised(
                    f"{module}.{expert}.{part}", shape[1] // len(parts), shape[2], device
                )
    elif module.endswith("_proj"):
        yield _quantised(module, shape[0], shape[1], device)
    elif len(shape) == 2:
        yield {name: (0.02 * torch.randn(shape, device=device, dtype=torch.bfloat16)).cpu()}
    else:
        yield {name: torch.ones(shape, dtype=torch.bfloat16)}


def int4_folder(config: Any, folder: Path, device: str) -> Path:
    """A compressed-tensors checkpoint, written once. No unquantised form of it ever exists."""
    if folder.exists():
        return folder
    shards: dict[str, dict[str, torch.Size]] = {}
    for name, tensor in bf16_model(config, "meta").state_dict().items():
        layer = name.split(".")[2] if name.startswith("model.layers.") else "ends"
        shards.setdefault(f"model-{layer}.safetensors", {})[name] = tensor.shape
    weights = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group"}
    config.quantization_config = {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": "pack-quantized",
        "config_groups": {
            "all": {"targets": ["Linear"], "weights": weights | {"group_size": GROUP}}
        },
        "ignore": ["lm_head", r"re:.*\.gate$"],
    }
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        partial = Path(scratch) / "model"
        places: dict[str, str] = {}
        config.save_pretrained(partial)
        for file, shapes in shards.items():
            tensors: dict[str, torch.Tensor] = {}
            for name, shape in shapes.items():
                for part in _stored(name, shape, device):
                    tensors |= part
            save_file(tensors, partial / file, {"format": "pt"})
            places |= dict.fromkeys(tensors, file)
        index = {"metadata": {}, "weight_map": places}
        (partial / "model.safetensors.index.json").write_text(json.dumps(index))
        partial.rename(folder)
    return folder
