"""What a peer's block runs between its products: for each step, the fastest library's kernel.

A library is a module of `peers` with these functions. Each gives the next product's x, in `out` or
in place, and quantises it by token if `out` has scales.

- `norm` adds x to the residual, in place, and takes the RMSNorm of the sum.
- `gate` multiplies a row's second half by the activation of its first.
- `quantise` does nothing else.
"""

import functools
from collections.abc import Callable

import torch

from . import peers
from .matrices import E4M3
from .models import Model
from .peers import Rows
from .reference import EPSILON, gated, rms_norm
from .timing import Contender, Fastest

NORMS = ("vllm-glue", "triton-glue")
GATES = QUANTISERS = (*NORMS, "humming-glue")
# Three bits of mantissa alone give 2.7e-2.
TOLERANCES = {torch.bfloat16: 8e-3, E4M3: 4e-2}


def empty_rows(m: int, width: int, quantised: bool, device: torch.device) -> Rows:
    if not quantised:
        return Rows(torch.empty((m, width), dtype=torch.bfloat16, device=device))
    # Humming's own scales have room for a multiple of four tokens.
    scales = torch.ones((m + 3, 1), device=device)[:m]
    return Rows(torch.empty((m, width), dtype=E4M3, device=device), scales)


class Glue:
    def __init__(
        self, model: Model, m: int, quantised: bool, device: torch.device, fastest: Fastest
    ) -> None:
        self.m, self.device, self.activation = m, device, model.activation
        self.normed, self.attended, self.gated = (
            empty_rows(m, width, quantised, device)
            for width in (model.hidden, model.query_width, model.mlp)
        )
        steps = {"norm": (NORMS, self._norm_trial), "gate": (GATES, self._gate_trial)}
        if quantised:
            steps["quantise"] = (QUANTISERS, self._quantise_trial)
        self.choices = {
            step: fastest(
                (step, model, m, quantised),
                {name: functools.partial(trial, name) for name in names},
            )
            for step, (names, trial) in steps.items()
        }
        self._kernels = {
            step: getattr(peers.module(name), step) for step, name in self.choices.items()
        }

    def norm(self, x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor) -> Rows:
        return self._kernels["norm"](x, residual, weight, EPSILON, self.normed)

    def gate(self, both: torch.Tensor) -> Rows:
        return self._kernels["gate"](both, self.activation, self.gated)

    def quantise(self, x: torch.Tensor) -> Rows:
        """A 16-bit product takes x as it is."""
        kernel = self._kernels.get("quantise")
        return kernel(x, self.attended) if kernel else Rows(x)

    def _normal(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, device=self.device).bfloat16()

    def _norm_trial(self, name: str) -> Contender:
        kernel, width = peers.module(name).norm, self.normed.values.shape[1]
        start, weight = self._normal(2, self.m, width), self._normal(width)
        return _trial(
            lambda pair: kernel(*pair, weight, EPSILON, self.normed),
            start,
            rms_norm(start.float().sum(0), weight),
            self.normed,
        )

    def _gate_trial(self, name: str) -> Contender:
        kernel = peers.module(name).gate
        start = self._normal(self.m, 2 * self.gated.values.shape[1])
        expected = gated(start.float(), self.activation)
        return _trial(lambda x: kernel(x, self.activation, self.gated), start, expected, self.gated)

    def _quantise_trial(self, name: str) -> Contender:
        kernel, start = peers.module(name).quantise, self._normal(*self.attended.values.shape)
        return _trial(lambda x: kernel(x, self.attended), start, start.float(), self.attended)


def _trial(
    kernel: Callable[[torch.Tensor], Rows], start: torch.Tensor, expected: torch.Tensor, out: Rows
) -> Contender:
    """A copy renews the operands before each launch, as a product would."""
    operands = torch.empty_like(start)

    def launch(copy: int) -> torch.Tensor:
        return kernel(operands.copy_(start)).values

    def finish(values: torch.Tensor) -> torch.Tensor:
        return Rows(values, out.scales).logical()

    return Contender(launch, 1, 0, expected, TOLERANCES[out.values.dtype], finish)
