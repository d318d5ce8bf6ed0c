"""Low-precision linear layers for PyTorch, over lowbit's C library."""

from ._library import LowbitError
from .activations import quantize_activations
from .linear import Linear, replace_linears
from .moe import Moe
from .moe_weights import Clamped, Expert, MoeWeights, Router
from .weights import Weights

__all__ = [
    "Clamped",
    "Expert",
    "Linear",
    "LowbitError",
    "Moe",
    "MoeWeights",
    "Router",
    "Weights",
    "quantize_activations",
    "replace_linears",
]
