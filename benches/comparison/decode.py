"""One decode step of a model's transformer block, and its parts alone."""

import functools
from typing import Any

import torch

from lowbit import Linear

from . import peers
from .attention import Attention
from .blocks import Block, FusedBlock, PeerBlock
from .case import BLOCK_OPS, Case
from .forms import OP_FORMS
from .glue import Glue
from .matrices import Fp8Matrix, IntMatrix, Matrix
from .models import MODELS
from .problem import Problem, side_by_side
from .reference import EPSILON, gated, rms_norm
from .timing import Contender, Feedback, copies_for

# Of one block, and of a chain, in which errors add up. e4m3 x has three bits of mantissa.
TOLERANCES = {"bf16": (1.5e-2, 0.15), "e4m3": (8e-2, 0.3)}
READ_RATE_BYTES = 2_000_000_000


def unit_gain(op: str, n: int, k: int, device: torch.device) -> Matrix:
    """Weights that keep the size of x, in any direction."""
    if op not in OP_FORMS:
        return Fp8Matrix.random(n, k, device)
    levels = 2 ** OP_FORMS[op].bits
    matrix = IntMatrix.random(OP_FORMS[op], n, k, (12 / k) ** 0.5 / levels, device)
    # The lowest code has no opposite, and the mean that it causes would swamp a chain. One column
    # keeps it, as checkpoints do: Humming has another kernel for weights that never use it.
    rest = matrix.codes[:, 1:]
    rest.masked_fill_(rest == 0, levels // 2)
    return matrix


def _checked(hidden: torch.Tensor, qkv: torch.Tensor) -> torch.Tensor:
    """The hidden state grows along a chain, and must not hide QKV."""
    return torch.cat([hidden / hidden.std(), qkv.float()], 1)


class Decode(Problem):
    """Norm, QKV, attention, O, norm, gate and up, down. Every block has the same weights."""

    def __init__(self, case: Case, device: torch.device) -> None:
        super().__init__(case, device)
        self.model, (op, self.x_dtype) = MODELS[case.model], BLOCK_OPS[case.op]
        self.matrices = [unit_gain(op, n, k, device) for n, k in self.model.layers]
        self.logical = [matrix.logical() for matrix in self.matrices]
        self.weight_bytes = sum(matrix.nbytes for matrix in self.matrices)
        self.copies = copies_for(self.weight_bytes, device)
        # One less than any of these is exact in bf16 too, so `1 + w` gives every side the same.
        self.norms = [self.scales(1, self.model.hidden).bfloat16() for _ in range(2)]

    def start(self, case: Case) -> None:
        super().start(case)
        self.x = self.normal(case.m, self.model.hidden).bfloat16()
        self.middle = Attention(self.model, case.m, self.device, self.fastest)
        # The hidden state and QKV after each block of the chain.
        self.chain: list[tuple[torch.Tensor, torch.Tensor]] = []

    def contenders(self, name: str) -> list[Contender]:
        return [self._peer(name)] if name in peers.PRODUCTS else super().contenders(name)

    def expected_after(self, blocks: int) -> torch.Tensor:
        qkv, o, gate_up, down = self.logical
        while len(self.chain) < blocks:
            hidden = self.chain[-1][0] if self.chain else self.x.float()
            projected = rms_norm(hidden, self.norms[0]) @ qkv.T
            hidden = hidden + self.middle.reference(projected) @ o.T
            both = rms_norm(hidden, self.norms[1]) @ gate_up.T
            self.chain.append((hidden + gated(both, self.model.activation) @ down.T, projected))
        return _checked(*self.chain[blocks - 1])

    def lowbit(self) -> Contender:
        def with_norms() -> list[list[Linear]]:
            copies, one_plus = self._layers(), self.model.one_plus
            weights = [factors - 1 if one_plus else factors for factors in self.norms]
            for qkv, _, gate_up, _ in copies:
                qkv.rms_norm(weights[0], EPSILON, one_plus=one_plus)
                gate_up.rms_norm(weights[1], EPSILON, one_plus=one_plus)
            return copies

        copies = self.kept("with norms", with_norms)
        block = FusedBlock(self.model, self.x, self.middle.kernels(self.middle.back_end), copies)
        return self._chained(block, {"kernels": [each.describe(self.case.m) for each in copies[0]]})

    def four_layers(self) -> Contender:
        """lowbit's, with the gate and the residual. With no norms they cannot chain."""
        copies, m, x = self.kept("without norms", self._layers), self.case.m, self.x
        inputs = [self.normal(m, layer.in_features).bfloat16() for layer in copies[0]]
        outputs = [x.new_empty((m, layer.out_features)) for layer in copies[0]]
        qkv, o, both, down = (a.float() @ w.T for a, w in zip(inputs, self.logical, strict=True))
        expected = torch.cat([qkv, o + x, gated(both, self.model.activation), down + x], 1)

        def run(copy: int) -> torch.Tensor:
            for layer, a, c, out in zip(copies[copy], inputs, [None, x] * 2, outputs, strict=True):
                layer(a, c=c, out=out)
            return outputs[-1]

        def finish(last: torch.Tensor) -> torch.Tensor:
            return torch.cat(outputs, 1).float()

        tolerance, _ = TOLERANCES[self.x_dtype]
        notes = {"weight_bytes": self.weight_bytes}
        return Contender(run, self.copies, self.weight_bytes, expected, tolerance, finish, notes)

    def attention(self) -> Contender:
        return self.middle.alone(self.middle.back_end)

    def read_rate(self) -> Contender:
        return self.reader(READ_RATE_BYTES)

    def _layers(self) -> list[list[Linear]]:
        """New layers for each copy, over weights that are packed once."""

        def pack() -> list[Linear]:
            qkv, o, gate_up, down = self.matrices
            mlp = self.model.mlp
            gate, up = (gate_up.for_lowbit(slice(start, start + mlp)) for start in (0, mlp))
            makers = [
                functools.partial(Linear, qkv.for_lowbit(), self.device),
                functools.partial(Linear, o.for_lowbit(), self.device),
                functools.partial(Linear, up, self.device, gate=gate),
                functools.partial(Linear, down.for_lowbit(), self.device),
            ]
            return side_by_side(makers * self.copies)

        layers, residual = self.kept("lowbit", pack), {"beta": 1.0}
        options: list[dict[str, Any]] = [
            {},
            residual,
            {"activation": self.model.activation},
            residual,
        ]
        return [
            [layers[4 * copy + at].with_options(**each) for at, each in enumerate(options)]
            for copy in range(self.copies)
        ]

    def _peer(self, name: str) -> Contender:
        products = self.kept(
            name,
            lambda: [peers.pack(name, each, self.x_dtype, self.copies) for each in self.matrices],
        )
        glue = Glue(self.model, self.case.m, self.x_dtype == "e4m3", self.device, self.fastest)
        attend = self.middle.kernels(self.middle.back_end)
        block = PeerBlock(self.model, self.x, attend, products, glue, self.norms)
        return self._chained(block, glue.choices)

    def _chained(self, block: Block, notes: dict[str, Any]) -> Contender:
        single, chained = TOLERANCES[self.x_dtype]
        return Contender(
            block.launch,
            self.copies,
            self.weight_bytes,
            self.expected_after(1),
            single,
            lambda result: _checked(block.hidden(result), block.qkv),
            notes | {"attention": self.middle.back_end},
            Feedback(block.reset, self.expected_after, chained),
        )
