"""A GGUF model under Hugging Face's names, with the config that its keys stand for."""

import os
import re
from typing import Any

import torch
import transformers
from transformers.integrations.gguf import read_gguf_metadata
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from .._library import LowbitError
from ..checkpoint import Checkpoint

MODEL_TYPES = {"llama": "llama", "qwen2": "qwen2", "qwen3": "qwen3", "qwen3moe": "qwen3_moe"}
# A config's settings, by their keys after the architecture's name.
SETTINGS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "attention.head_count": "num_attention_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
}
OUTER_NAMES = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
NAMES_IN_A_LAYER = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "ffn_gate_inp": "mlp.gate",
}
STACK = re.compile(r"blk\.(\d+)\.ffn_(gate|up|down)_exps\.weight")
ROPE_FACTORS = "rope_freqs.weight"
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}


class Gguf(Checkpoint):
    """Whatever could change the model's result, and is not applied, is refused."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        super().__init__(path)
        self.keys: dict[str, Any] = {}
        self.stored_names: list[str] = []
        for file in self.files:
            keys, names = read_gguf_metadata(str(file))
            self.keys |= keys
            self.stored_names += names
        self.architecture = self.keys.get("general.architecture", "")
        if self.architecture not in MODEL_TYPES:
            self._refuse(f"is {self.architecture!r}, but must be one of {', '.join(MODEL_TYPES)}")
        self._tensors = self._renamed_tensors()

    def _refuse(self, cause: str) -> None:
        raise LowbitError(f"{self.path} cannot be a whole model, since it {cause}")

    def _key(self, name: str, default: Any = None) -> Any:
        value = self.keys.get(f"{self.architecture}.{name}", default)
        if value is None:
            self._refuse(f"lacks the key `{self.architecture}.{name}`")
        return value

    def _renamed_tensors(self) -> dict[str, torch.Tensor]:
        tensors = {}
        matrices = set(super().layer_names())
        for stored in self.stored_names:
            module, _, part = stored.rpartition(".")
            if stack := STACK.fullmatch(stored):
                count = self._key("expert_count")
                for expert in range(count):
                    name = f"model.layers.{stack[1]}.mlp.experts.{expert}.{stack[2]}_proj.weight"
                    tensors[name] = _unread(self._stored(stored).bytes // count)
            elif stored != ROPE_FACTORS:
                renamed = _renamed(module)
                # Of these architectures, only Qwen2's attention has a place for a bias.
                is_qkv = self.architecture == "qwen2" and module.endswith(("_q", "_k", "_v"))
                if renamed is None or not (part == "weight" or (part == "bias" and is_qkv)):
                    self._refuse(f"has the tensor `{stored}`, which lowbit would not apply")
                is_matrix = part == "weight" and module in matrices
                tensor = _unread(self._stored(stored).bytes) if is_matrix else self.tensor(stored)
                tensors[f"{renamed}.{part}"] = tensor
        return tensors

    def tensors(self) -> dict[str, torch.Tensor]:
        """A matrix is on the meta device, with its bytes in the file. `linear` reads it."""
        return self._tensors

    def layer_names(self) -> list[str]:
        return [key.removesuffix(".weight") for key, each in self._tensors.items() if each.is_meta]

    def moe_names(self) -> list[str]:
        return [f"model.layers.{name.removeprefix('blk.')}.mlp" for name in super().moe_names()]

    def config(self) -> Any:
        settings = {setting: self._key(key) for key, setting in SETTINGS.items()}
        heads = settings["num_attention_heads"]
        head_dim = self._key("attention.key_length", settings["hidden_size"] // max(heads, 1))
        for key, needed in [
            ("attention.value_length", head_dim),
            ("attention.sliding_window", 0),
            ("rope.dimension_count", head_dim),
            ("rope.scaling.type", "none"),
        ]:
            if (value := self._key(key, needed)) != needed:
                self._refuse(f"has a `{key}` of {value}, and lowbit applies only {needed}")
        settings |= {
            "head_dim": head_dim,
            "num_key_value_heads": self._key("attention.head_count_kv", heads),
            "rope_parameters": {"rope_theta": self._key("rope.freq_base", 10000.0)},
            "vocab_size": self._vocabulary(),
            "tie_word_embeddings": "output.weight" not in self.stored_names,
            "bos_token_id": self.keys.get("tokenizer.ggml.bos_token_id"),
            "eos_token_id": self._endings(),
        }
        model_type = MODEL_TYPES[self.architecture]
        if experts := self._key("expert_count", 0):
            settings["num_experts_per_tok"] = self._key("expert_used_count")
            settings["num_local_experts"] = experts
        if model_type == "qwen3_moe":
            settings["moe_intermediate_size"] = self._key("expert_feed_forward_length")
            settings["norm_topk_prob"] = True
        else:
            settings["intermediate_size"] = self._key("feed_forward_length")
            model_type = "mixtral" if experts and model_type == "llama" else model_type
        config = transformers.AutoConfig.for_model(model_type, **settings)
        if ROPE_FACTORS in self.stored_names:
            self._scale_rope(config)
        return config

    def _vocabulary(self) -> int:
        return self._stored("token_embd.weight").dimensions()[0]

    def _endings(self) -> list[int] | None:
        """A chat model ends its turn with one token, and its text with another."""
        found = {self.keys.get(f"tokenizer.ggml.{name}_token_id") for name in ("eos", "eot")}
        return sorted(each for each in found if each is not None) or None

    def _scale_rope(self, config: Any) -> None:
        """The file has only what each frequency is divided by, but a config needs the rule."""
        factors, rope = self.tensor(ROPE_FACTORS).float(), config.rope_parameters
        plain = rope["rope_theta"] ** (-torch.arange(0, config.head_dim, 2) / config.head_dim)
        rope |= LLAMA3_ROPE | {"factor": round(float(factors.max()), 4)}
        scaled = ROPE_INIT_FUNCTIONS["llama3"](config)[0]
        if factors.shape != plain.shape or not torch.allclose(scaled * factors, plain, 1e-4, 0):
            self._refuse(f"has a `{ROPE_FACTORS}` that does not follow Llama 3's rule")


def _unread(stored_bytes: int) -> torch.Tensor:
    return torch.empty(stored_bytes, dtype=torch.uint8, device="meta")


def _renamed(module: str) -> str | None:
    parts = module.split(".")
    if len(parts) == 3 and parts[0] == "blk" and parts[2] in NAMES_IN_A_LAYER:
        return f"model.layers.{parts[1]}.{NAMES_IN_A_LAYER[parts[2]]}"
    return OUTER_NAMES.get(module)
