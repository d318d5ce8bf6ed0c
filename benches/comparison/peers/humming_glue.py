"""Humming's input processing, for the steps that `glue.py` describes. It has no norm."""

import torch
from humming.ops import process_input

from . import Rows

# CUDA expressions of the gate `a` and the value `b`. GELU's tanh is written as a sigmoid.
GATES = {
    "silu": "b * __fdividef(a, 1.f + __expf(-a))",
    "gelu": "b * __fdividef(a, 1.f + __expf(-a * (1.5957691f + 0.07135482f * a * a)))",
}


def _process(x: torch.Tensor, out: Rows, **options: str) -> Rows:
    if out.scales is not None:
        options |= {"quant_mode": "dynamic_token", "quant_dtype": "float8e4m3"}
    process_input(x, outputs=out.values, token_scales=out.scales, **options)
    return out


def gate(both: torch.Tensor, activation: str, out: Rows) -> Rows:
    return _process(both, out, activation_type="binary_split", activation_impl=GATES[activation])


def quantise(x: torch.Tensor, out: Rows) -> Rows:
    return _process(x, out)
