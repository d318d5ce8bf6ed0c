"""Humming's products, with the kernels that its own heuristics choose."""

import functools

import torch
from humming.forward import humming_forward

from .. import humming_jit
from ..matrices import Fp4Matrix, IntMatrix, Matrix, packed
from . import Product, Rows


def humming(matrix: Matrix, dtype: str, copies: int) -> Product:
    if isinstance(matrix, IntMatrix):
        op, tensors = f"int{matrix.bits}", {"weight": matrix.words()}
        if matrix.bits == 2:
            op = "ternary"
        elif matrix.zero_points is not None:
            op += "-zeros"
            tensors["zero_point"] = packed(matrix.zero_points.T, matrix.bits).view(torch.int32).T
    elif isinstance(matrix, Fp4Matrix):
        op, tensors = matrix.op, {"weight": matrix.words()}
        if matrix.global_scale is not None:
            tensors["weight_scale_2"] = matrix.global_scale
    else:
        op, tensors = "fp8-channel", {"weight": matrix.words()}
    layer = humming_jit.empty_layer(op, *matrix.shape, dtype)
    tensors["weight_scale"] = matrix.scales.to(layer.weight_scale.dtype)
    for name, tensor in tensors.items():
        setattr(layer, name, torch.nn.Parameter(tensor.contiguous(), requires_grad=False))
    layer.transform()
    config = layer.humming_config
    weights = [
        {name: tensor.detach().clone() for name, tensor in layer.named_parameters()}
        | {"locks": layer.locks.clone()}
        for _ in range(copies)
    ]
    tuning = functools.cache(functools.partial(humming_jit.tuning, config))

    def product(copy: int, x: Rows, out: torch.Tensor) -> torch.Tensor:
        return humming_forward(
            config,
            x.values,
            outputs=out,
            input_scale=x.scales,
            tuning_config=tuning(len(out)),
            **weights[copy],
        )

    return product
