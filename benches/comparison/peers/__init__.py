"""Other libraries' kernels. Each library is imported at its first use, so any may be missing."""

import importlib
from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple

import torch

from ..matrices import Matrix


class Rows(NamedTuple):
    """An x, with the scales that multiply it if it has 8 bits."""

    values: torch.Tensor
    scales: torch.Tensor | None = None

    def logical(self) -> torch.Tensor:
        if self.scales is None:
            return self.values.float()
        blocks = self.values.float().unflatten(-1, (self.scales.shape[-1], -1))
        return (blocks * self.scales[..., None]).flatten(-2)

    def with_column_scales(self) -> "Rows":
        assert self.scales is not None
        return Rows(self.values, self.scales.T.contiguous().T)


# Takes a copy's index, x, and a buffer for y. It gives y, which some peers allocate themselves.
Product = Callable[[int, Rows, torch.Tensor], torch.Tensor]

# The module in which each peer is a function of its name.
PRODUCTS = {
    "humming": "humming_products",
    "marlin": "vllm_products",
    "machete": "vllm_products",
    "cutlass": "vllm_products",
    "deepgemm": "vllm_products",
    "torch-int4": "torch_products",
    "cublaslt": "torch_products",
}


class Routed(NamedTuple):
    """The tokens of an expert block, with their `[M, top_k]` int32 ids and f32 weights."""

    x: torch.Tensor
    ids: torch.Tensor
    weights: torch.Tensor


# One copy of a block's packed experts. For M tokens, it makes its buffers and gives a launch.
Experts = Callable[[int], Callable[[Routed], torch.Tensor]]

# The module in which each peer of an expert block is a function of its name. That takes the model,
# and two matrices: every expert's gate above its up, and every down.
EXPERTS = {
    "humming": "humming_experts",
    "marlin": "vllm_experts",
    "triton": "vllm_experts",
    "deepgemm": "vllm_experts",
}


def module(name: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{name.replace('-', '_')}")


def pack(peer: str, matrix: Matrix, dtype: str, copies: int) -> Product:
    """Packs copies of the weights as the peer wants them, for an x of `dtype`.

    With integer weights and an 8-bit `dtype`, Humming and CUTLASS quantise a 16-bit x themselves.
    """
    return getattr(module(PRODUCTS[peer]), peer.replace("-", "_"))(matrix, dtype, copies)


def copied(first: torch.Tensor, copies: int) -> list[torch.Tensor]:
    return [first] + [first.clone() for _ in range(1, copies)]
