"""An expert block's weights on the host, from which blocks are made."""

import ctypes
import os
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, NamedTuple

import torch

from . import _library
from ._library import Handle, LowbitError, c_text, library, pointers, size
from ._stored import Stored
from ._tensors import ACTIVATIONS, Activation, address, constant
from .weights import Scheme, Weights, _on_host

SCORINGS = {"softmax": 1, "sigmoid": 2}
CLAMPED_GATING = 1


class Expert(NamedTuple):
    """`down(up(x) * silu(gate(x)))`. Each has its own format, scales and bias."""

    gate: Weights
    up: Weights
    down: Weights


@dataclass(frozen=True)
class Clamped:
    """gpt-oss's `(clamp(up, -limit, limit) + 1) g sigmoid(alpha g)`, with `g = min(gate, limit)`."""

    limit: float = 7.0
    alpha: float = 1.702


@dataclass(frozen=True, eq=False)
class Router:
    """Takes each token's `top_k` best scores of the logits `x @ weight.T + bias`.

    With `normalize` they are divided by their sum, and `scale` multiplies last. Only sigmoid
    scores take the rest: `correction`, `[E]`, is added for ranking alone, and experts come from
    the best `kept_groups` of `groups` equal runs.
    """

    weight: torch.Tensor
    top_k: int
    _: KW_ONLY
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    normalize: bool = True
    scale: float = 1.0
    bias: torch.Tensor | None = None
    correction: torch.Tensor | None = None
    groups: int = 1
    kept_groups: int | None = None

    def _struct(self) -> _library.Router:
        logits = Weights.plain(self.weight, bias=self.bias)
        correction = _on_host("correction", self.correction, torch.float32, len(self.weight))
        kept_groups = self.groups if self.kept_groups is None else self.kept_groups
        # The C library would take 0 for a field that was left out.
        if min(self.groups, kept_groups) < 1:
            raise LowbitError(f"{kept_groups} of {self.groups} groups are kept, but 1 is the least")
        router = _library.Router(
            weights=logits._handle._as_parameter_,
            top_k=size("top_k", self.top_k),
            scoring=constant("scoring", SCORINGS, self.scoring),
            scale=self.scale,
            normalize=self.normalize,
            correction=address(correction),
            groups=size("groups", self.groups),
            kept_groups=size("kept_groups", kept_groups),
        )
        router.owners = logits, correction
        return router


def _layers(name: str, expert: Expert) -> list[Handle]:
    if not (
        isinstance(expert, Sequence)
        and len(expert) == len(Expert._fields)
        and all(isinstance(layer, Weights) for layer in expert)
    ):
        raise LowbitError(f"{name} must be three Weights: gate, up and down")
    return [layer._handle for layer in expert]


class MoeWeights(Stored):
    """`experts` gated MLPs of `hidden_size` and inner `width`, or one rank's part of them."""

    _PREFIX = "lowbit_moe_weights"

    def __init__(self, create: Callable[..., Any], *arguments: Any) -> None:
        self._handle = Handle(create, library().lowbit_moe_weights_free, *arguments)
        sizes = _library.MoeWeightsSizes()
        library().lowbit_moe_weights_sizes(self._handle, ctypes.byref(sizes))
        self.experts: int = sizes.experts
        self.hidden_size: int = sizes.hidden
        self.width: int = sizes.width

    @classmethod
    def load(cls, path: str | os.PathLike[str], name: str) -> "MoeWeights":
        """The block `name` of a Hugging Face model folder, with the routing that its config gives.

        Experts stay in the files, so those must not change until a `Moe` has read them, nor
        before it is saved or moved.
        """
        from .checkpoint import Checkpoint  # It imports this module.

        return Checkpoint(path).moe(name)

    @classmethod
    def from_experts(
        cls,
        experts: Sequence[Expert],
        *,
        router: Router | None = None,
        shared: Expert | None = None,
        shared_weighting: torch.Tensor | None = None,
        activation: Activation | Clamped = "silu",
    ) -> "MoeWeights":
        """Copies its parts. Without a router, a block has only `forward_routed`.

        Every token takes `shared`, with a weight of 1, or of `sigmoid(x @ shared_weighting.T)`.
        """
        layers = [_layers(f"expert {at}", expert) for at, expert in enumerate(experts)]
        gates, ups, downs = (pointers([each[at] for each in layers]) for at in range(3))
        chooser = None if router is None else router._struct()
        weighting = None if shared_weighting is None else Weights.plain(shared_weighting)
        parts = _library.MoeParts(
            experts=len(layers),
            gates=ctypes.addressof(gates),
            ups=ctypes.addressof(ups),
            downs=ctypes.addressof(downs),
            router=None if chooser is None else ctypes.addressof(chooser),
            shared_weighting=None if weighting is None else weighting._handle._as_parameter_,
        )
        if shared is not None:
            handles = pointers(_layers("shared", shared))
            parts.shared_gate, parts.shared_up, parts.shared_down = handles
        if isinstance(activation, Clamped):
            parts.gating = CLAMPED_GATING
            parts.limit, parts.alpha = activation.limit, activation.alpha
        else:
            parts.activation = constant("activation", ACTIVATIONS, activation)
        return cls(library().lowbit_moe_weights_new, ctypes.byref(parts))

    def slice_experts(self, start: int, end: int) -> "MoeWeights":
        """These experts, which keep their ids. The part with the first has the shared one too."""
        return self._derived("slice_experts", size("start", start), size("end", end))

    def slice_width(self, start: int, end: int) -> "MoeWeights":
        """These columns of each expert's inner width, and the same share of the shared one's."""
        return self._derived("slice_width", size("start", start), size("end", end))

    def width_multiple(self) -> int:
        """A cut of the width at a multiple of this leaves every group of scales whole."""
        multiple = ctypes.c_size_t()
        library().lowbit_moe_weights_width_multiple(self._readable(), ctypes.byref(multiple))
        return multiple.value

    def quantized(self, scheme: Scheme, *, group_size: int | None = None) -> "MoeWeights":
        """With each expert's plain layers quantised as it is read. The router stays as it is."""
        return self._derived("quantized", c_text(scheme), size("group_size", group_size or 0))

    def expert(self, index: int) -> Expert:
        """Reads a routed expert."""
        read, index = library().lowbit_moe_weights_layer, size("index", index)
        return Expert(*(Weights(read, self._readable(), index, at) for at in range(3)))
