"""vLLM's kernels for the steps between products, as `glue.py` describes them."""

import torch
import vllm._C_stable_libtorch  # noqa: F401 (it registers `torch.ops._C`)

from . import Rows

GATES = {"silu": "silu_and_mul", "gelu": "gelu_tanh_and_mul"}


def norm(
    x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, epsilon: float, out: Rows
) -> Rows:
    if out.scales is None:
        torch.ops._C.fused_add_rms_norm(x, residual, weight, epsilon)
        return Rows(x)
    torch.ops._C.rms_norm_dynamic_per_token_quant(
        out.values, x, weight, out.scales, epsilon, None, residual
    )
    return out


def gate(both: torch.Tensor, activation: str, out: Rows) -> Rows:
    """Two launches for e4m3: vLLM fuses a gate with static or block scales, but not a token's."""
    gated = out.values if out.scales is None else torch.empty_like(out.values, dtype=both.dtype)
    getattr(torch.ops._C, GATES[activation])(gated, both)
    return out if out.scales is None else quantise(gated, out)


def quantise(x: torch.Tensor, out: Rows) -> Rows:
    if out.values.dtype == torch.int8:
        torch.ops._C.dynamic_scaled_int8_quant(out.values, x, out.scales, None)
    else:
        torch.ops._C.dynamic_per_token_scaled_fp8_quant(out.values, x, out.scales, None)
    return out
