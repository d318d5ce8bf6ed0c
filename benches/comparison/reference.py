"""The steps of a block that are not products, in f32."""

import torch

from .models import CLAMP_ALPHA, CLAMP_LIMIT

EPSILON = 1e-6


def rms_norm(x: torch.Tensor, factors: torch.Tensor) -> torch.Tensor:
    return x * (x.square().mean(-1, keepdim=True) + EPSILON).rsqrt() * factors


def gated(both: torch.Tensor, activation: str) -> torch.Tensor:
    gate, up = both.chunk(2, -1)
    if activation == "clamped":
        gate, up = gate.clamp(max=CLAMP_LIMIT), up.clamp(-CLAMP_LIMIT, CLAMP_LIMIT)
        return (up + 1) * gate * (CLAMP_ALPHA * gate).sigmoid()
    if activation == "gelu":
        return up * torch.nn.functional.gelu(gate, approximate="tanh")
    return up * torch.nn.functional.silu(gate)


def attended(queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """`[M, width]` queries over `[M, key heads, context, head]`. Neighbouring heads share keys."""
    m, key_heads, _, head = keys.shape
    scores = queries.view(m, key_heads, -1, head) @ keys.mT * head**-0.5
    return (scores.softmax(-1) @ values).view(m, -1)
