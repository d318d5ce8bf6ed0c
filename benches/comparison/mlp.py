"""A SwiGLU MLP in FP8 with block scales, from bf16 x to bf16 y. N and K are those of its gate."""

import functools
from collections.abc import Callable

import torch

from lowbit import Linear

from . import glue, peers
from .block_fp8 import QUANTISING_PEER_TOLERANCE, by_block
from .case import Case
from .matrices import BLOCK, E4M3, Fp8Matrix
from .peers import Rows
from .problem import Problem, side_by_side
from .reference import gated
from .timing import Contender, copies_for

# The reference does not round the inner values to e4m3, which alone gives 2.7e-2.
TOLERANCE = 3.5e-2
# The functions of `peers.vllm_blocks` that gate and quantise in one launch.
PASSES = ("cuda-pass", "triton-pass", "persistent-pass")


class Mlp(Problem):
    def __init__(self, case: Case, device: torch.device) -> None:
        super().__init__(case, device)
        self.gate_up = Fp8Matrix.random_blocks(2 * self.n, self.k, device)
        self.down = Fp8Matrix.random_blocks(self.k, self.n, device)
        self.weight_bytes = self.gate_up.nbytes + self.down.nbytes
        self.copies = copies_for(self.weight_bytes, device)

    def start(self, case: Case) -> None:
        super().start(case)
        self.x = self.normal(case.m, self.k).bfloat16()
        self.both = by_block(self.x).logical() @ self.kept("gate and up", self.gate_up.logical).T
        self.inner = gated(self.both, "silu")
        self.expected = self.inner @ self.kept("down", self.down.logical).T

    def _layers(self) -> list[tuple[Linear, Linear]]:
        gate, up, down = (each.for_lowbit() for each in (*self.gate_up.chunks(2), self.down))
        makers: list[Callable[[], Linear]] = [
            lambda: Linear(up, self.device, gate=gate).with_options(x_scaling="block"),
            lambda: Linear(down, self.device),
        ]
        layers = side_by_side(makers * self.copies)
        return list(zip(layers[::2], layers[1::2], strict=True))

    def lowbit(self) -> Contender:
        layers, m, x = self.kept("lowbit", self._layers), self.case.m, self.x
        inner, out = self.output(E4M3), torch.empty_like(x)
        scales = torch.empty((m, self.n // BLOCK), device=self.device)

        def run(copy: int) -> torch.Tensor:
            gate_up, down = layers[copy]
            gate_up.forward_quantized(x, out=(inner, scales))
            return down(inner, x_scales=scales, out=out)

        notes = {"kernels": [layer.describe(m) for layer in layers[0]]}
        return Contender(run, self.copies, self.weight_bytes, self.expected, TOLERANCE, notes=notes)

    def deepgemm(self) -> Contender:
        gate_up, down = self.kept(
            "deepgemm",
            lambda: [
                peers.pack("deepgemm", matrix, "e4m3", self.copies)
                for matrix in (self.gate_up, self.down)
            ],
        )
        x, both, out = self.x, self.both.bfloat16(), torch.empty_like(self.x)
        choice = self.fastest(
            ("block pass", *both.shape),
            {name: functools.partial(self._pass_trial, name, both) for name in PASSES},
        )
        quantise, (gate, inner) = peers.module("vllm_blocks").quantise, self._pass(choice, both)

        def run(copy: int) -> torch.Tensor:
            gate_up(copy, quantise(x), both)
            gate()
            return down(copy, inner, out)

        sizes, notes = (self.copies, self.weight_bytes), {"pass": choice}
        return Contender(run, *sizes, self.expected, QUANTISING_PEER_TOLERANCE, notes=notes)

    def _pass(self, name: str, both: torch.Tensor) -> tuple[Callable[[], None], Rows]:
        """A launch, and what it writes."""
        scales = torch.zeros((self.n // BLOCK, self.case.m), device=self.device).T
        out = Rows(self.output(E4M3), scales)
        return getattr(peers.module("vllm_blocks"), name.replace("-", "_"))(both, out), out

    def _pass_trial(self, name: str, both: torch.Tensor) -> Contender:
        gate, out = self._pass(name, both)

        def run(copy: int) -> torch.Tensor:
            gate()
            return out.values

        return Contender(
            run, 1, both.nbytes, self.inner, glue.TOLERANCES[E4M3], lambda _: out.logical()
        )
