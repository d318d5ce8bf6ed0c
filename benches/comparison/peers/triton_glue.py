"""One small Triton kernel for each step that `glue.py` describes."""

import torch
import triton
import triton.language as tl

from . import Rows

# For each block of a gate that needs no maximum of its row.
GATE_COLUMNS = 1024


@triton.jit
def _store(
    values: tl.tensor, out: tl.tensor, scales: tl.tensor, at: tl.tensor, inside: tl.tensor
) -> None:
    """Values outside the row must be zero."""
    if scales is not None:
        scale = tl.maximum(tl.max(tl.abs(values), 0), 1e-4) / 448
        tl.store(scales + tl.program_id(0), scale)
        values = values * (1 / scale)
    tl.store(out + at, values.to(out.dtype.element_ty), mask=inside)


@triton.jit
def _norm(
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    width: int,
    epsilon: float,
    COLUMNS: tl.constexpr,
) -> None:
    columns = tl.arange(0, COLUMNS)
    at, inside = tl.program_id(0) * width + columns, columns < width
    factors = tl.load(weight + columns, mask=inside, other=0.0).to(tl.float32)
    total = tl.load(x + at, mask=inside, other=0.0).to(tl.float32)
    total += tl.load(residual + at, mask=inside, other=0.0).to(tl.float32)
    tl.store(residual + at, total.to(residual.dtype.element_ty), mask=inside)
    normed = total * tl.rsqrt(tl.sum(total * total, 0) / width + epsilon) * factors
    _store(normed, out, scales, at, inside)


@triton.jit
def _gate(
    both: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    width: int,
    GELU: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    start, columns = tl.program_id(0) * width, tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = columns < width
    gates = tl.load(both + 2 * start + columns, mask=inside, other=0.0).to(tl.float32)
    ups = tl.load(both + 2 * start + width + columns, mask=inside, other=0.0).to(tl.float32)
    steep = gates
    if GELU:
        # Its tanh, written as a sigmoid.
        steep = gates * (1.5957691 + 0.07135482 * gates * gates)
    _store(ups * gates * tl.sigmoid(steep), out, scales, start + columns, inside)


@triton.jit
def _quantise(
    x: tl.tensor, out: tl.tensor, scales: tl.tensor, width: int, COLUMNS: tl.constexpr
) -> None:
    columns = tl.arange(0, COLUMNS)
    at, inside = tl.program_id(0) * width + columns, columns < width
    _store(tl.load(x + at, mask=inside, other=0.0).to(tl.float32), out, scales, at, inside)


def _block(columns: int) -> dict[str, int]:
    """One 16-byte load for each thread, while there are threads enough."""
    columns = triton.next_power_of_2(columns)
    return {"COLUMNS": columns, "num_warps": min(max(columns // 256, 1), 32)}


def norm(
    x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, epsilon: float, out: Rows
) -> Rows:
    m, width = x.shape
    _norm[(m,)](x, residual, weight, *out, width, epsilon, **_block(width))
    return out


def gate(both: torch.Tensor, activation: str, out: Rows) -> Rows:
    m, width = out.values.shape
    columns = GATE_COLUMNS if out.scales is None else width
    grid = (m, triton.cdiv(width, columns))
    _gate[grid](both, *out, width, GELU=activation == "gelu", **_block(columns))
    return out


def quantise(x: torch.Tensor, out: Rows) -> Rows:
    m, width = x.shape
    _quantise[(m,)](x, *out, width, **_block(width))
    return out
