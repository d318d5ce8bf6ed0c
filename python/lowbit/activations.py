"""The activation quantiser, for an x that several layers share."""

import ctypes
import math

import torch

from . import _ops, _tensors
from ._library import Quantize, library
from ._tensors import BLOCK, SCALINGS, Scaling


def quantize_activations(
    x: torch.Tensor, dtype: torch.dtype, scaling: Scaling | float = "token"
) -> tuple[torch.Tensor, torch.Tensor]:
    """f16 or bf16 x as `float8_e4m3fn` or `int8`, and the `x_scales` that a layer takes with it.

    A number for `scaling` is a static scale. int8 is scaled only by token.
    """
    _tensors.resolve(x.device)
    run = _operator if _ops.is_watched(x) else _quantize
    return run(x, dtype, *_tensors.scaling_arguments(scaling))


def _outputs(
    x: torch.Tensor, dtype: torch.dtype, scaling: int, static_scale: float
) -> tuple[torch.Tensor, torch.Tensor]:
    # `Size.numel` would fix a symbolic number of tokens.
    m, k = math.prod(x.shape[:-1]), x.shape[-1]
    shapes = {SCALINGS["token"]: (m,), SCALINGS["block"]: (m, (k + BLOCK - 1) // BLOCK)}
    scales = x.new_empty(shapes.get(scaling, (1,)), dtype=torch.float32)
    return x.new_empty(x.shape, dtype=dtype), scales


def _quantize(
    x: torch.Tensor, dtype: torch.dtype, scaling: int, static_scale: float
) -> tuple[torch.Tensor, torch.Tensor]:
    device, rows = _tensors.resolve(x.device), _tensors.as_rows(x)
    values, scales = _outputs(x, dtype, scaling, static_scale)
    operands = Quantize(
        *rows.shape,
        _tensors.matrix("x", rows),
        _tensors.matrix("the result", values.view(rows.shape)),
        scales.data_ptr(),
        scaling,
        static_scale,
        _tensors.current_stream(device),
    )
    library().lowbit_quantize(_tensors.device_handle(device), ctypes.byref(operands))
    return values, scales


_operator = _ops.define(
    "quantize(Tensor x, ScalarType dtype, int scaling, float static_scale) -> (Tensor, Tensor)",
    _quantize,
    _outputs,
)
