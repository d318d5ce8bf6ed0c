"""Low-precision linear layers for PyTorch, over lowbit's C library."""

from ._library import LowbitError
from .activations import quantize_activations
from .checkpoint import Checkpoint
from .linear import Linear, replace_linears
from .moe import Moe
from .moe_weights import Clamped, Expert, MoeWeights, Router
from .pretrained import from_pretrained
from .weights import Weights

__all__ = [
    "Checkpoint",
    "Clamped",
    "Expert",
    "Linear",
    "LowbitError",
    "Moe",
    "MoeWeights",
    "Router",
    "Weights",
    "from_pretrained",
    "quantize_activations",
    "replace_linears",
]
