"""The layer, and how it replaces a model's own."""

import copy
import ctypes
import warnings
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch._C import _is_any_autocast_enabled

from . import _layer_engine, _lookup, _operands, _ops, _tensors
from ._layer_engine import LayerEngine, Settings
from ._library import Handle, Launch, LowbitError, NoSuchTensor, described, library, size
from ._module import Module
from ._stored import Kept
from ._tensors import ACTIVATIONS, Activation, Scaling  # noqa: F401 (a released name)
from .weights import Scheme, Weights


def unpacked_engine(
    weights: Weights | Sequence[Weights],
    device: torch.device | str,
    gate: Weights | Sequence[Weights] | None = None,
) -> LayerEngine:
    ups: Sequence[Weights]
    gates: Sequence[Weights] | None
    if isinstance(weights, Weights) and (gate is None or isinstance(gate, Weights)):
        experts, ups, gates = 0, [weights], None if gate is None else [gate]
    elif isinstance(weights, Weights) or isinstance(gate, Weights):
        raise LowbitError("give weights and gate both as lists of experts, or neither")
    elif gate is not None and len(gate) != len(weights):
        raise LowbitError(f"there are {len(weights)} experts, but {len(gate)} gates")
    elif not weights:
        raise LowbitError("there are no experts, but a stack needs at least one")
    else:
        experts, ups, gates = len(weights), weights, gate
    return LayerEngine(
        device=_tensors.resolve(device),
        ups=[Kept(each) for each in ups],
        gates=None if gates is None else [Kept(each) for each in gates],
        n=ups[0].shape[0],
        k=ups[0].shape[1],
        experts=experts,
    )


class Linear(Module[LayerEngine]):
    """A linear layer for inference; with `gate`, `up * silu(gate)`; with lists, a stack of experts.

    It runs on the current stream, and a CUDA graph can capture it after `prepare` or a warm-up.
    A backward pass through it is an error. It keeps its `Weights`, to be saved or moved.
    """

    def __init__(
        self,
        weights: Weights | Sequence[Weights],
        device: torch.device | str,
        *,
        gate: Weights | Sequence[Weights] | None = None,
    ) -> None:
        super().__init__(unpacked_engine(weights, device, gate).ready())

    def __getattr__(self, name: str) -> Any:
        if name == "weight":
            raise NoSuchTensor(
                "a lowbit layer has no `weight` tensor; if the model reads one, start from a plain "
                "checkpoint and put the layer in skip"
            )
        return super().__getattr__(name)

    @property
    def in_features(self) -> int:
        return self._engine.k

    @property
    def out_features(self) -> int:
        return self._engine.n

    @property
    def experts(self) -> int:
        return self._engine.experts

    @property
    def device_bytes(self) -> int:
        return self._engine.device_bytes() if self._engine.is_packed() else 0

    @property
    def _handle(self) -> Handle:
        return self._engine.handle

    @classmethod
    def from_linear(
        cls, linear: torch.nn.Linear, scheme: Scheme, *, group_size: int | None = None
    ) -> "Linear":
        """Quantises a layer, for the device that it is on."""
        weights = Weights.quantize(linear.weight, scheme, group_size=group_size, bias=linear.bias)
        return cls(weights, linear.weight.device)

    def with_options(
        self,
        *,
        activation: Activation | None = None,
        alpha: float = 1.0,
        beta: float = 0.0,
        out_scale: float = 1.0,
        x_scaling: Scaling | float | None = None,
        fast_accumulation: bool = False,
        dependent_launch: bool = True,
    ) -> "Linear":
        """A layer with these packed weights and any norm. Each option left out has its default."""
        settings = Settings(
            activation, alpha, beta, out_scale, x_scaling, fast_accumulation, dependent_launch
        )
        layer = copy.deepcopy(self)
        layer._engine = self._engine.with_settings(settings=settings)
        return layer

    def rms_norm(self, weight: torch.Tensor, epsilon: float, *, one_plus: bool = False) -> "Linear":
        """Makes this layer apply RMSNorm to x, in place of any earlier norm, and returns it.

        The `[K]` weight is copied. With `one_plus` the factor is `1 + weight`, as in Gemma.
        Call it before `prepare`, and before any graph captures the layer.
        """
        norm = _operands.norm(weight, self.in_features, epsilon, one_plus)
        self._engine = self._engine.with_settings(norm=norm)
        return self

    def fp8_prompts(self, tokens: int | None) -> "Linear":
        """Rounds x to e4m3 from this many tokens, or never, and returns this int4 or MXFP4 layer.

        That adds an error of about 3% of y's norm. Call it before `prepare` and any capture.
        """
        least = None if tokens is None else size("tokens", tokens)
        self._engine = self._engine.with_settings(fp8_prompts=least)
        return self

    def prepare(self, max_tokens: int) -> None:
        """Loads every kernel that up to `max_tokens` need."""
        library().lowbit_layer_prepare(self._handle, size("max_tokens", max_tokens))

    def describe(self, tokens: int) -> str:
        """Which kernel runs this many tokens."""
        return described(library().lowbit_layer_describe, self._handle, size("tokens", tokens))

    def take_routing_fault(self) -> bool:
        """Whether a finished call had bad prefix sums or counts. It clears the mark."""
        fault = ctypes.c_bool()
        library().lowbit_layer_take_routing_fault(self._handle, ctypes.byref(fault))
        return fault.value

    def forward(
        self,
        x: torch.Tensor,
        *,
        x_scales: torch.Tensor | None = None,
        c: torch.Tensor | None = None,
        prefix_sums: torch.Tensor | None = None,
        counts: torch.Tensor | None = None,
        out: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """`[..., K]` to `[..., N]`, in the type of `out`, else of a 16-bit x, else bf16.

        An f32 x is computed as bf16, and gives f32. An e4m3 or int8 x takes f32 `x_scales`.
        Experts take int32 `prefix_sums` over packed rows, or `counts` over `[E, P, K]`.
        """
        engine = self._engine
        is_dense = out is None and x_scales is None and prefix_sums is None and counts is None
        if is_dense and not _ops.is_watched(x, c):
            y = engine.dense.run(_tensors.autocast(x) if _is_any_autocast_enabled() else x, c)
            if y is not None:
                return y
        is_watched = _ops.is_watched(x, x_scales, c, prefix_sums, counts, out)
        if out is None:
            x = _tensors.autocast(x)
        if x_scales is None and engine.experts and x.dtype == torch.float8_e4m3fn:
            # Any other layer refuses this, but the release's own tests call experts so.
            warnings.warn("x is e4m3 with no x_scales, so its scale is taken to be 1", stacklevel=2)
            x_scales = torch.ones(1, dtype=torch.float32, device=engine.device)
        widen = x.dtype == torch.float32 and out is None
        x = x.bfloat16() if x.dtype == torch.float32 else x
        others = x_scales, c, prefix_sums, counts
        if is_watched:
            y = _layer_engine.operator(engine.key, engine.n, x, out, *others)
            y = y if out is None else out.copy_(y)
        elif out is None:
            _operands.check_width(x, engine.k)
            y = engine.run(x, _layer_engine.output(x, None, engine.n), *others)
        else:
            y = _ops.mark_written(engine.run(x, out, *others))
        return y.float() if widen else y

    def forward_quantized(
        self,
        x: torch.Tensor,
        *,
        x_scales: torch.Tensor | None = None,
        out: tuple[torch.Tensor, torch.Tensor] | None = None,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """A gated FP8 layer's output as e4m3 `[..., N]`, and its f32 scales `[M, ceil(N / 128)]`.

        They are the bits of a bf16 output that is quantised by blocks, and a down projection takes
        them as x and `x_scales`. Warm it up before a graph captures it.
        """
        engine = self._engine
        x = _tensors.autocast(x)
        x = x.bfloat16() if x.dtype == torch.float32 else x
        if _ops.is_watched(x, x_scales, *out or ()):
            values, scales = _layer_engine.scaled_operator(engine.key, engine.n, x, x_scales)
            return (values, scales) if out is None else (out[0].copy_(values), out[1].copy_(scales))
        _operands.check_width(x, engine.k)
        values, scales = out or _layer_engine.scaled_output(x, engine.n)
        engine.run_scaled(x, x_scales, values, scales)
        return _ops.mark_written(values), _ops.mark_written(scales)

    def embed(self, ids: torch.Tensor, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
        """The rows of the weights that `[...]` ids name, as `[..., K]`, with no bias.

        So one layer serves as embeddings and as a tied head. On a GPU a bad id gives NaN.
        """
        rows: torch.Tensor = _lookup.operator(self._engine.key, self._engine.k, ids, dtype)
        return rows

    def _operands(
        self, x: torch.Tensor, out: torch.Tensor, **others: torch.Tensor | None
    ) -> Launch:
        return self._engine.operands(x, out, **others)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, {self.device}"


def replace_linears(
    model: torch.nn.Module,
    scheme: Scheme,
    *,
    group_size: int | None = None,
    skip: Collection[str] = ("lm_head",),
) -> list[str]:
    """Quantises each `nn.Linear` inside the model, and gives the names of those it replaced.

    `skip` holds full names or their last parts. Subclasses stay, since they may do more. If one
    layer fails, none is replaced. It warns of experts that it leaves, and of hooks that it drops.
    """
    found = {
        name: module
        for name, module in model.named_modules(remove_duplicate=False)
        if name and type(module) is torch.nn.Linear and not is_skipped(name, skip)
    }
    _warn_of_experts(model, skip)
    if hooked := [name for name, module in found.items() if has_hooks(module)]:
        warnings.warn(f"the new layers lack the hooks of {', '.join(hooked)}", stacklevel=2)
    layers = {
        module: Linear.from_linear(module, scheme, group_size=group_size)
        for module in set(found.values())
    }
    for name, module in found.items():
        parent, _, child = name.rpartition(".")
        setattr(model.get_submodule(parent), child, layers[module])
    return list(found)


def is_skipped(name: str, skip: Collection[str]) -> bool:
    names = {skip} if isinstance(skip, str) else skip
    return name in names or name.rpartition(".")[2] in names


def has_hooks(module: torch.nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def is_expert_stack(name: str, tensor: torch.Tensor) -> bool:
    """Convolutions have three dimensions too, so the name decides."""
    return tensor.dim() == 3 and any(word in name.lower() for word in ("expert", "moe"))


def _warn_of_experts(model: torch.nn.Module, skip: Collection[str]) -> None:
    parameters = dict(model.named_parameters())
    stacks = {
        name: value.nbytes
        for name, value in parameters.items()
        if is_expert_stack(name, value) and not is_skipped(name.rpartition(".")[0], skip)
    }
    if stacks:
        share = sum(stacks.values()) / sum(value.nbytes for value in parameters.values())
        warnings.warn(
            f"{share:.0%} of the model's bytes are experts such as `{next(iter(stacks))}`, which "
            "are not nn.Linear and stay unquantised; lowbit.from_pretrained replaces whole blocks",
            stacklevel=3,
        )
