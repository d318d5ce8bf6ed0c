"""A layer's packed weights, and how a call reaches the C library."""

import ctypes
import dataclasses
import functools
import math
from typing import Any, NamedTuple, Self

import torch

from . import _operands, _ops, _tensors
from ._dense import DenseCalls
from ._library import Handle, Launch, LayerSizes, LowbitError, Options, library, pointers
from ._module import Engine
from ._stored import Kept
from ._tensors import ACTIVATIONS, BLOCK, Activation, Scaling
from .weights import Weights


class Settings(NamedTuple):
    activation: Activation | None = None
    alpha: float = 1.0
    beta: float = 0.0
    out_scale: float = 1.0
    x_scaling: Scaling | float | None = None
    fast_accumulation: bool = False
    dependent_launch: bool = True

    def options(self) -> Options:
        return Options(
            self.alpha,
            self.beta,
            self.out_scale,
            _tensors.constant("activation", ACTIVATIONS, self.activation),
            *_tensors.scaling_arguments(self.x_scaling),
            self.fast_accumulation,
            self.dependent_launch,
        )


@dataclasses.dataclass(eq=False, kw_only=True)
class LayerEngine(Engine):
    """`ups` and any `gates` have one entry, or with `experts` that many."""

    ups: list[Kept[Weights]]
    gates: list[Kept[Weights]] | None = None
    n: int
    k: int
    experts: int = 0
    fp8_prompts: int | None = None
    settings: Settings = dataclasses.field(default_factory=Settings)

    def _pack(self) -> Handle:
        c, on = library(), _tensors.device_handle(self.device)
        ups = [each.get()._handle for each in self.ups]
        gates = [each.get()._handle for each in self.gates or []]
        if not self.experts:
            gate = gates[0] if gates else None
            return Handle(c.lowbit_layer_new, c.lowbit_layer_free, on, ups[0], gate)
        stacks = pointers(ups), pointers(gates) if gates else None
        return Handle(c.lowbit_layer_experts, c.lowbit_layer_free, on, self.experts, *stacks)

    def _configure(self) -> Handle:
        c, options = library(), ctypes.byref(self.settings.options())
        layer = Handle(c.lowbit_layer_with_options, c.lowbit_layer_free, self.packed, options)
        if self.fp8_prompts is not None:
            layer = Handle(c.lowbit_layer_fp8_prompts, c.lowbit_layer_free, layer, self.fp8_prompts)
        if self.batch_invariant:
            layer = Handle(c.lowbit_layer_batch_invariant, c.lowbit_layer_free, layer, True)
        if self.norm is not None:
            c.lowbit_layer_rms_norm(layer, *self.norm.arguments())
        return layer

    def _named(self, name: str, layers: list[Kept[Weights]] | None) -> dict[str, Kept[Weights]]:
        if layers is None:
            return {}
        if not self.experts:
            return {name: layers[0]}
        return {f"{name}_{at}": layer for at, layer in enumerate(layers)}

    def entries(self) -> dict[str, Any]:
        return self._named("weight", self.ups) | self._named("gate", self.gates)

    def with_entries(self, entries: dict[str, torch.Tensor]) -> Self:
        def load(name: str, old: Kept[Weights]) -> Kept[Weights]:
            if name not in entries:
                return old
            weights = Weights.from_bytes(entries[name])
            if weights.shape != (self.n, self.k):
                raise LowbitError(
                    f"{name} is {list(weights.shape)}, but must be {[self.n, self.k]}"
                )
            return Kept(weights)

        ups = [load(*entry) for entry in self._named("weight", self.ups).items()]
        gates = [load(*entry) for entry in self._named("gate", self.gates).items()]
        return dataclasses.replace(self, ups=ups, gates=gates or None)

    def device_bytes(self) -> int:
        sizes = LayerSizes()
        library().lowbit_layer_sizes(self.handle, ctypes.byref(sizes))
        return sizes.device_bytes

    @functools.cached_property
    def dense(self) -> DenseCalls:
        return DenseCalls(self.handle, self.device, self.n, self.k)

    def run(self, x: torch.Tensor, out: torch.Tensor, *others: torch.Tensor | None) -> torch.Tensor:
        """`others` are as for `operands`."""
        library().lowbit_layer_launch(self.handle, ctypes.byref(self.operands(x, out, *others)))
        return out

    @functools.cached_property
    def block_scaled(self) -> Handle:
        """The same layer, with block scales for its output."""
        c = library()
        return Handle(c.lowbit_layer_block_scaled_output, c.lowbit_layer_free, self.handle)

    def run_scaled(
        self,
        x: torch.Tensor,
        x_scales: torch.Tensor | None,
        out: torch.Tensor,
        out_scales: torch.Tensor,
    ) -> None:
        layer = self.block_scaled
        launch = self.operands(x, out, x_scales, layer=layer)
        shape = scales_shape(launch.m, self.n)
        _tensors.check_device("the tensor of scales", out_scales, self.device)
        if (out_scales.dtype, tuple(out_scales.shape)) != (torch.float32, shape):
            raise LowbitError(
                f"out's scales are {out_scales.dtype} {list(out_scales.shape)}, "
                f"but must be {torch.float32} {list(shape)}"
            )
        if not out_scales.is_contiguous():
            raise LowbitError("out's scales must be contiguous")
        library().lowbit_layer_launch_scaled(layer, ctypes.byref(launch), out_scales.data_ptr())

    def operands(
        self,
        x: torch.Tensor,
        out: torch.Tensor,
        x_scales: torch.Tensor | None = None,
        c: torch.Tensor | None = None,
        prefix_sums: torch.Tensor | None = None,
        counts: torch.Tensor | None = None,
        *,
        layer: Handle | None = None,
    ) -> Launch:
        """Checks what the C library cannot: each tensor's device and size."""
        _operands.check_width(x, self.k)
        launch = Launch()
        _operands.set_matrices(launch, self.device, self.n, x, out, c)
        for name, tensor, dtype, length in (
            ("x_scales", x_scales, torch.float32, None),
            ("prefix_sums", prefix_sums, torch.int32, self.experts + 1),
            ("counts", counts, torch.int32, self.experts),
        ):
            if tensor is None:
                continue
            _tensors.check_device(name, tensor, self.device)
            if tensor.dtype != dtype:
                raise LowbitError(f"{name} is {tensor.dtype}, but must be {dtype}")
            if self.experts and length not in (None, tensor.numel()):
                raise LowbitError(f"{name} has {tensor.numel()} elements, but needs {length}")
            _operands.set_array(launch, name, tensor)
        if x_scales is not None:
            launch.x_scaling = _tensors.scaling_of(x_scales, launch.m, scales_shape(launch.m, self.k))
        sizer = library().lowbit_layer_workspace_bytes
        _operands.set_workspace(launch, self.device, sizer, layer or self.handle, launch.m)
        return launch


def scales_shape(m: int, width: int) -> tuple[int, int]:
    return m, -(-width // BLOCK)


def output(x: torch.Tensor, initial: torch.Tensor | None, n: int) -> torch.Tensor:
    dtype = torch.float16 if x.dtype == torch.float16 else torch.bfloat16
    return _ops.fresh_output(x, initial, n, dtype)


def _real(
    key: str,
    n: int,
    x: torch.Tensor,
    initial: torch.Tensor | None,
    x_scales: torch.Tensor | None,
    c: torch.Tensor | None,
    prefix_sums: torch.Tensor | None,
    counts: torch.Tensor | None,
) -> torch.Tensor:
    engine = _ops.engine_of(key)
    is_dense = initial is None and x_scales is None and prefix_sums is None and counts is None
    if is_dense and (y := engine.dense.run(x, c)) is not None:
        return y
    return engine.run(x, output(x, initial, n), x_scales, c, prefix_sums, counts)


operator = _ops.define(
    "linear(str key, int n, Tensor x, Tensor? initial, Tensor? x_scales, Tensor? c, "
    "Tensor? prefix_sums, Tensor? counts) -> Tensor",
    _real,
    lambda key, n, x, initial, *others: output(x, initial, n),
)


def scaled_output(x: torch.Tensor, n: int) -> tuple[torch.Tensor, torch.Tensor]:
    scales = x.new_empty(scales_shape(math.prod(x.shape[:-1]), n), dtype=torch.float32)
    return _ops.fresh_output(x, None, n, torch.float8_e4m3fn), scales


def _real_scaled(
    key: str, n: int, x: torch.Tensor, x_scales: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    outputs = scaled_output(x, n)
    _ops.engine_of(key).run_scaled(x, x_scales, *outputs)
    return outputs


scaled_operator = _ops.define(
    "linear_scaled(str key, int n, Tensor x, Tensor? x_scales) -> (Tensor, Tensor)",
    _real_scaled,
    lambda key, n, x, x_scales: scaled_output(x, n),
)
