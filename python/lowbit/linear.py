"""The layer, and how it replaces a model's own."""

import copy
import ctypes
import warnings
from collections.abc import Collection, Sequence
from typing import Any, Literal

import torch

from . import _operands, _tensors
from ._library import (
    Handle,
    Launch,
    LayerSizes,
    LowbitError,
    Options,
    described,
    library,
    pointers,
    size,
)
from ._tensors import BLOCK, Scaling
from .weights import Scheme, Weights

Activation = Literal["identity", "relu", "gelu", "silu", "relu_squared"]
ACTIVATIONS = {None: 0, "identity": 1, "relu": 2, "gelu": 3, "silu": 4, "relu_squared": 5}


def _pointers(experts: Sequence[Weights]) -> Any:
    return pointers([each._handle for each in experts])


def _options(
    activation: Activation | None = None,
    alpha: float = 1.0,
    beta: float = 0.0,
    out_scale: float = 1.0,
    x_scaling: Scaling | float | None = None,
    fast_accumulation: bool = False,
    dependent_launch: bool = True,
) -> Options:
    return Options(
        alpha,
        beta,
        out_scale,
        _tensors.constant("activation", ACTIVATIONS, activation),
        *_tensors.scaling_arguments(x_scaling),
        fast_accumulation,
        dependent_launch,
    )


def _derived(layer: Handle, options: Options) -> Handle:
    c = library()
    return Handle(c.lowbit_layer_with_options, c.lowbit_layer_free, layer, ctypes.byref(options))


class Linear(torch.nn.Module):
    """A linear layer for inference; with `gate`, `up * silu(gate)`; with lists, a stack of experts.

    It stays on the device for which it was made, has no gradient, and is not in `state_dict`.
    It runs on the current stream, and a CUDA graph can capture it after `prepare` or a warm-up.
    """

    def __init__(
        self,
        weights: Weights | Sequence[Weights],
        device: torch.device | str,
        *,
        gate: Weights | Sequence[Weights] | None = None,
    ) -> None:
        super().__init__()
        self.device = _tensors.resolve(device)
        c, on = library(), _tensors.device_handle(self.device)
        arguments: list[Any]
        if isinstance(weights, Weights) and (gate is None or isinstance(gate, Weights)):
            self.experts = 0
            create, arguments = c.lowbit_layer_new, [weights._handle, gate and gate._handle]
        elif isinstance(weights, Weights) or isinstance(gate, Weights):
            raise LowbitError("give weights and gate both as lists of experts, or neither")
        elif gate is not None and len(gate) != len(weights):
            raise LowbitError(f"there are {len(weights)} experts, but {len(gate)} gates")
        else:
            self.experts = len(weights)
            gates = None if gate is None else _pointers(gate)
            create, arguments = c.lowbit_layer_experts, [self.experts, _pointers(weights), gates]
        self._packed = self._handle = Handle(create, c.lowbit_layer_free, on, *arguments)
        self._options = _options()
        sizes = self._sizes()
        self.out_features: int = sizes.n
        self.in_features: int = sizes.k
        self.device_bytes: int = sizes.device_bytes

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
        layer = copy.deepcopy(self)
        layer._options = _options(
            activation, alpha, beta, out_scale, x_scaling, fast_accumulation, dependent_launch
        )
        layer._handle = _derived(self._packed, layer._options)
        return layer

    def rms_norm(self, weight: torch.Tensor, epsilon: float, *, one_plus: bool = False) -> "Linear":
        """Makes this layer apply RMSNorm to x, in place of any earlier norm, and returns it.

        The `[K]` weight is copied. With `one_plus` the factor is `1 + weight`, as in Gemma.
        Call it before `prepare`, and before any graph captures the layer.
        """
        values = _operands.norm_weight(weight, self.in_features)
        # Copies of this layer share its handles, so a new one gets the norm.
        packed = _derived(self._packed, _options())
        library().lowbit_layer_rms_norm(packed, values.data_ptr(), len(values), epsilon, one_plus)
        self._packed, self._handle = packed, _derived(packed, self._options)
        self.device_bytes = self._sizes().device_bytes
        return self

    def _sizes(self) -> LayerSizes:
        sizes = LayerSizes()
        library().lowbit_layer_sizes(self._handle, ctypes.byref(sizes))
        return sizes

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

    # Dynamo would trace into ctypes, and pass it symbolic sizes.
    @torch.compiler.disable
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
        _operands.check_width(x, self.in_features)
        if x_scales is None and self.experts and x.dtype == torch.float8_e4m3fn:
            # Any other layer refuses this, but the release's own tests call experts so.
            warnings.warn("x is e4m3 with no x_scales, so its scale is taken to be 1", stacklevel=2)
            x_scales = torch.ones(1, dtype=torch.float32, device=self.device)
        widen = x.dtype == torch.float32 and out is None
        x = x.bfloat16() if x.dtype == torch.float32 else x
        if out is None:
            dtype = torch.float16 if x.dtype == torch.float16 else torch.bfloat16
            out = torch.empty((*x.shape[:-1], self.out_features), dtype=dtype, device=self.device)
        launch = self._operands(x, out, x_scales, c, prefix_sums, counts)
        library().lowbit_layer_launch(self._handle, ctypes.byref(launch))
        return out.float() if widen else out

    def _operands(
        self,
        x: torch.Tensor,
        out: torch.Tensor,
        x_scales: torch.Tensor | None = None,
        c: torch.Tensor | None = None,
        prefix_sums: torch.Tensor | None = None,
        counts: torch.Tensor | None = None,
    ) -> Launch:
        """Checks what the C library cannot: each tensor's device and size."""
        launch = Launch()
        _operands.set_matrices(launch, self.device, self.out_features, x, out, c)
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
            blocks = (launch.m, -(-self.in_features // BLOCK))
            launch.x_scaling = _tensors.scaling_of(x_scales, launch.m, blocks)
        sizer = library().lowbit_layer_workspace_bytes
        _operands.set_workspace(launch, self.device, sizer, self._handle, launch.m)
        return launch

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
    layer fails, none is replaced.
    """
    found = {
        name: module
        for name, module in model.named_modules(remove_duplicate=False)
        if name
        and type(module) is torch.nn.Linear
        and not {name, name.rpartition(".")[2]} & ({skip} if isinstance(skip, str) else set(skip))
    }
    layers = {
        module: Linear.from_linear(module, scheme, group_size=group_size)
        for module in set(found.values())
    }
    for name, module in found.items():
        parent, _, child = name.rpartition(".")
        setattr(model.get_submodule(parent), child, layers[module])
    return list(found)
