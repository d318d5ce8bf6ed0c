"""Quantised embeddings, which stay packed, and an output head that is tied to them."""

from typing import Any

import torch

from ..linear import Linear
from .families import class_name

SCALED = "Gemma3TextScaledWordEmbedding"


def is_lookup(module: Any) -> bool:
    """Whether it does nothing but look rows up, and perhaps scale them."""
    is_known = type(module) is torch.nn.Embedding or class_name(module) == SCALED
    return is_known and module.max_norm is None


class Embedding(Linear):
    """A layer whose rows are looked up by token."""

    def imitate(self, original: Any, dtype: torch.dtype) -> None:
        self.num_embeddings, self.embedding_dim = self.out_features, self.in_features
        self.padding_idx = original.padding_idx
        self.is_scaled = class_name(original) == SCALED
        scale = original.scalar_embed_scale if self.is_scaled else 1.0
        # As a buffer it follows the model's casts, and so gives the rows their type.
        scale = torch.tensor(scale, dtype=dtype, device=self.device)
        self.register_buffer("embed_scale", scale, persistent=False)

    def forward(self, x: torch.Tensor, **operands: Any) -> torch.Tensor:
        rows = self.embed(x, self.embed_scale.dtype, **operands)
        return rows * self.embed_scale if self.is_scaled else rows

    def project(self, hidden: torch.Tensor) -> torch.Tensor:
        return super().forward(hidden)

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}, {self.device}"


class TiedHead(torch.nn.Module):
    """It has no state of its own, so the weights are packed, moved and saved once."""

    def __init__(self, embedding: Embedding) -> None:
        super().__init__()
        self.out_features, self.in_features = embedding.out_features, embedding.in_features
        # In a tuple it is not a submodule.
        self._tied_to = (embedding,)

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return self._tied_to[0].project(hidden)

    def _get_name(self) -> str:
        return "lowbit.TiedHead"


def untie(model: Any, name: str) -> None:
    """So that transformers' `tie_weights` does not look for a tensor in the module `name`."""
    for attribute in ("_tied_weights_keys", "all_tied_weights_keys"):
        pairs = (getattr(model, attribute) or {}).items()
        setattr(model, attribute, dict(pair for pair in pairs if f"{name}.weight" not in pair))
