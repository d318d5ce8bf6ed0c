"""A decoder layer's attention or MLP in few launches: norm, joined layers, and residual.

The modules stay where transformers put them, and hold the state. A half is made from them, and is
used only while they are unchanged and have no hooks.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn.modules import module as torch_module
from transformers.activations import ACT2FN

from .. import _operands
from .._layer_engine import LayerEngine, Settings
from .._library import STATUS_INVALID, LowbitError
from .._tensors import HALVES, Activation
from ..linear import Linear, unpacked_engine
from ..moe import Moe
from ..weights import Weights
from .families import Family, class_name
from .modules import Block, RowParallel

# lowbit's GELU is the tanh form.
ACTIVATIONS: dict[type, Activation] = {
    type(ACT2FN["silu"]): "silu",
    type(ACT2FN["swish"]): "silu",
    type(ACT2FN["gelu_pytorch_tanh"]): "gelu",
    type(ACT2FN["gelu_new"]): "gelu",
    type(ACT2FN["relu"]): "relu",
    type(ACT2FN["relu2"]): "relu_squared",
}


def _is_hooked(module: torch.nn.Module) -> bool:
    """transformers' own hooks record the attention's weights, which fusing does not change."""
    if module._forward_pre_hooks or "forward" in module.__dict__:
        return True
    for hook in module._forward_hooks.values():
        if not getattr(hook, "__module__", "").startswith("transformers."):
            return True
    return False


def _is_bare(layer: Any) -> bool:
    if type(layer) not in (Linear, RowParallel):
        return False
    engine = layer._engine
    return engine.settings == Settings() and not (engine.norm or engine.gates or engine.experts)


def _version(weight: torch.Tensor) -> tuple[int, int]:
    return weight.data_ptr(), 0 if weight.is_inference() else weight._version


class Half:
    """`norm`, then `body`, of which the modules `inner` and then `last` are passed over."""

    def __init__(
        self, layer: Any, family: Family, names: tuple[str, str], inner: Sequence[str | None]
    ) -> None:
        self.family = family
        self.norm_name, self.body_name = names
        self.norm, self.body = (layer._modules.get(name) for name in names)
        children = {} if self.body is None else self.body._modules
        self.inner = {name: children[name] for name in inner if name and name in children}
        self.members = [
            each for each in (self.norm, self.body, *self.inner.values()) if each is not None
        ]
        self.owners = [each for each in self.members if isinstance(each, Linear | Moe)]
        self.engines = [each._engine for each in self.owners]
        self.norms = [each for each in self.members if class_name(each).endswith("RMSNorm")]
        self.versions = [_version(each.weight) for each in self.norms]
        self.joined: LayerEngine | None = None
        self.first: Linear | None = None
        self.last: Any = None
        self.adds_residual = False
        self.ranks = None

    def has_same_modules(self, layer: Any) -> bool:
        modules = layer._modules
        if (
            modules.get(self.norm_name) is not self.norm
            or modules.get(self.body_name) is not self.body
        ):
            return False
        for name, module in self.inner.items():
            if self.body._modules.get(name) is not module:
                return False
        for owner, engine in zip(self.owners, self.engines, strict=True):
            if owner._engine is not engine:
                return False
        return True

    def is_current(self, layer: Any) -> bool:
        versions = [_version(each.weight) for each in self.norms]
        return self.has_same_modules(layer) and versions == self.versions

    def can_run(self, x: torch.Tensor) -> bool:
        if self.last is None or x.dtype not in HALVES:
            return False
        if torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks:
            return False
        # Autograd would not learn that the result depends on a norm, and so would not refuse.
        if torch.is_grad_enabled() and not x.requires_grad:
            for norm in self.norms:
                if norm.weight.requires_grad:
                    return False
        for module in self.members:
            if _is_hooked(module):
                return False
        return True

    def _norm_of(self, norm: Any) -> _operands.Norm:
        epsilon = norm.eps if self.family.one_plus else norm.variance_epsilon
        return _operands.norm(norm.weight, len(norm.weight), epsilon, self.family.one_plus)

    def _has_plain_norms(self, inside: str | None) -> bool:
        needed = [self.norm, *([self.inner.get(inside)] if inside else [])]
        return self.norms == needed and self.norm.weight.dtype != torch.float64

    def _fuse(
        self,
        previous: "Half | None",
        parts: Sequence[Any],
        join: Callable[[list[Weights], torch.device], LayerEngine],
        settings: Settings,
        last: Any,
        norms: tuple[str | None, str | None],
    ) -> None:
        inside, after = norms
        if not (all(map(_is_bare, [*parts, last])) and self._has_plain_norms(inside)):
            return
        if previous is not None and previous.joined and previous.engines == self.engines:
            self.joined = previous.joined
        else:
            weights = [part._engine.ups[0].get() for part in parts]
            try:
                self.joined = join(weights, last.device).ready()
            except LowbitError as error:
                # Their formats or groups differ, so they run one by one. The report counts it.
                if error.status != STATUS_INVALID:
                    raise
        if self.joined is None:
            return
        first = self.joined.with_settings(settings=settings, norm=self._norm_of(self.norm))
        self._note_ending(last, after)
        ending = last._engine.with_settings(
            settings=Settings(beta=float(self.adds_residual)),
            norm=self._norm_of(self.inner[inside]) if inside else None,
        )
        self.first, self.last = Linear._over(first), Linear._over(ending)

    def _note_ending(self, last: Any, after: str | None) -> None:
        self.ranks = getattr(last, "ranks", None)
        self.adds_residual = after is None and self.ranks is None

    def _summed(self, y: torch.Tensor) -> torch.Tensor:
        return y if self.ranks is None else self.ranks.sum(y)


@dataclasses.dataclass(frozen=True)
class _Columns:
    start: int
    end: int

    def __call__(self, joined: torch.Tensor) -> torch.Tensor:
        return joined[..., self.start : self.end]


def _unchanged(x: torch.Tensor) -> torch.Tensor:
    return x


@functools.cache
def _view_class(
    attention: type, widths: tuple[tuple[str, int], ...], after: tuple[str, ...]
) -> type:
    """An attention that takes its inputs' joined result, and stops short of the layers `after`."""
    members: dict[str, Any] = dict.fromkeys(after, staticmethod(_unchanged))
    start = 0
    for name, width in widths:
        members[name] = _Columns(start, start + width)
        start += width
    return type(attention.__name__, (attention,), members)


class Attention(Half):
    def __init__(self, layer: Any, family: Family, previous: Half | None) -> None:
        inner = (*family.inputs, family.inside_attention, "o_proj")
        super().__init__(layer, family, ("input_layernorm", "self_attn"), inner)
        if not class_name(self.body):
            return
        inputs = {name: self.inner[name] for name in family.inputs if name in self.inner}
        self._fuse(
            previous,
            list(inputs.values()),
            lambda weights, device: unpacked_engine(Weights.fuse(weights), device),
            Settings(),
            self.inner.get("o_proj"),
            (family.inside_attention, family.after_attention),
        )
        if self.last is not None:
            widths = tuple((name, each.out_features) for name, each in inputs.items())
            after = tuple(name for name in self.inner if name not in inputs)
            # It shares all of the attention's attributes, but its class's come before submodules.
            kind: type = type(self.body)
            self.view: Any = object.__new__(_view_class(kind, widths, after))
            object.__setattr__(self.view, "__dict__", self.body.__dict__)

    def run(self, x: torch.Tensor, options: dict[str, Any]) -> torch.Tensor:
        assert self.first is not None and self.last is not None
        mixed = self.view(hidden_states=self.first.forward(x), **options)[0]
        return self._summed(self.last.forward(mixed, c=x if self.adds_residual else None))


class Mlp(Half):
    def __init__(self, layer: Any, family: Family, previous: Half | None) -> None:
        inner = ("gate_proj", "up_proj", "act_fn", family.inside_mlp, "down_proj")
        super().__init__(layer, family, (family.before_mlp, "mlp"), inner)
        if type(self.body) is Block:
            engine = self.body._engine
            if self._has_plain_norms(None) and engine.norm is None:
                self._note_ending(self.body, family.after_mlp)
                self.last = Moe._over(engine.with_settings(norm=self._norm_of(self.norm), beta=1.0))
        elif class_name(self.body) and type(self.inner.get("act_fn")) in ACTIVATIONS:
            self._fuse(
                previous,
                [self.inner.get("up_proj"), self.inner.get("gate_proj")],
                lambda weights, device: unpacked_engine(weights[0], device, weights[1]),
                Settings(activation=ACTIVATIONS[type(self.inner["act_fn"])]),
                self.inner.get("down_proj"),
                (family.inside_mlp, family.after_mlp),
            )

    def run(self, x: torch.Tensor) -> torch.Tensor:
        last = self.last
        residual = x if self.adds_residual else None
        if self.first is None:
            return self._summed(last.forward(x, residual=residual))
        return self._summed(last.forward(self.first.forward(x), c=residual))
