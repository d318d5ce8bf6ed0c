"""A model's whole expert block, from ids or from its router to the summed output."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from lowbit import Clamped, Expert, Moe, MoeWeights, Router

from . import peers, traffic
from .case import ROUTER, Case
from .decode import unit_gain
from .matrices import RANGE, Fp4Matrix, Fp8Matrix, Matrix, random_e4m3, random_scales
from .models import CLAMP_ALPHA, CLAMP_LIMIT, EXPERT_MODELS
from .peers import Routed
from .problem import PEER_TOLERANCE, Problem, side_by_side
from .reference import gated
from .timing import Contender, copies_for

BLOCK = 128
# The reference rounds neither x nor down's input, and e4m3 has three bits of mantissa.
TOLERANCES = {"int4-moe": 1e-2, "fp8-moe": 8e-2, "mxfp4-moe": 1e-2}
# Of MXFP4's gate and up, and of down. Enough values reach the clamp, and the biases are a large
# enough part of the sums, that the check fails without either.
MXFP4_GAINS = (4, 0.25)
# With the router, each copy of the weights meets this many sets of tokens, and each token is the
# most clearly decided of so many, so that no rounding changes its experts.
ROUTER_TURNS = 16
CANDIDATES = 32
# Small enough to leave the load even.
CORRECTION_DEVIATION = 0.02
# Of the peer's router, which for Mixtral is so small that 400 MB would take thousands of launches.
MOST_ROUTER_COPIES = 1024


def _random(op: str, n: int, k: int, mxfp4_gain: float, device: torch.device) -> Matrix:
    if op == "mxfp4-moe":
        matrix = Fp4Matrix.random("mxfp4", n, k, mxfp4_gain, device)
        matrix.bias = torch.randn(n, device=device).bfloat16()
        return matrix
    if op == "int4-moe":
        return unit_gain("int4", n, k, device)
    scales = random_scales(k**-0.5, (n // BLOCK, k // BLOCK), device) / RANGE
    return Fp8Matrix(random_e4m3((n, k), device), scales)


def _product(matrix: Matrix, x: torch.Tensor) -> torch.Tensor:
    y = x @ matrix.logical().T
    return y + matrix.bias if isinstance(matrix, Fp4Matrix) else y


class ExpertBlock(Problem):
    """Launches take turns at other tokens or experts, and only then at copies of the weights.

    So even one token's few experts come from memory, with no more than three copies to pack.
    """

    def __init__(self, case: Case, device: torch.device) -> None:
        super().__init__(case, device)
        self.model = model = EXPERT_MODELS[case.model]
        self.matrices = [
            _random(case.op, model.experts * n, k, gain, device)
            for (n, k), gain in zip(model.products, MXFP4_GAINS, strict=True)
        ]
        gate_up, down = (matrix.chunks(model.experts) for matrix in self.matrices)
        self.experts: list[tuple[Matrix, Matrix]] = list(zip(gate_up, down, strict=True))
        self.expert_bytes = sum(matrix.nbytes for matrix in self.experts[0])
        self.router = (self.normal(model.experts, model.hidden) * model.hidden**-0.5).bfloat16()
        self.correction = (
            CORRECTION_DEVIATION * self.normal(model.experts) if model.groups else None
        )

    def start(self, case: Case) -> None:
        self.case = case
        self.turns = self._routers_turns() if case.routing == ROUTER else self._callers_turns()
        self.weight_bytes = len(self.turns[0].ids.unique()) * self.expert_bytes
        touched = len(torch.cat([turn.ids for turn in self.turns]).unique())
        self.copies = copies_for(touched * self.expert_bytes, self.device)
        # A chain's last launch is the one that is checked.
        self.expected = self.reference(self.turns[-1])

    def _callers_turns(self) -> list[Routed]:
        x = self.normal(self.case.m, self.model.hidden).bfloat16()
        ids, weights = traffic.drawn(self.model, self.case.m, self.case.routing)
        turns = traffic.moved(ids, self.model.experts)
        return [Routed(x, each.to(self.device), weights.to(self.device)) for each in turns]

    def _routers_turns(self) -> list[Routed]:
        count = ROUTER_TURNS * self.case.m
        x = self.normal(CANDIDATES * count, self.model.hidden).bfloat16()
        logits = x.float() @ self.router.float().T
        (ids, weights), gaps = traffic.routed(self.model, logits, self.correction)
        turns = gaps.topk(count).indices.chunk(ROUTER_TURNS)
        return [Routed(x[rows], ids[rows], weights[rows]) for rows in turns]

    def reference(self, tokens: Routed) -> torch.Tensor:
        y = torch.zeros_like(tokens.x, dtype=torch.float32)
        activation = "clamped" if self.model.clamped else "silu"
        for expert in tokens.ids.unique().tolist():
            rows, places = (tokens.ids == expert).nonzero(as_tuple=True)
            gate_up, down = self.experts[expert]
            output = _product(down, gated(_product(gate_up, tokens.x[rows].float()), activation))
            y.index_add_(0, rows, output * tokens.weights[rows, places, None])
        return y

    def contenders(self, name: str) -> list[Contender]:
        return [self._peer(name)] if name in peers.EXPERTS else super().contenders(name)

    def lowbit(self) -> Contender:
        return self._ours(with_router=self.case.routing == ROUTER)

    def routed(self) -> Contender:
        """lowbit's block, given the choices that its router would make."""
        return self._ours(with_router=False)

    def cublas_topk(self) -> Contender:
        """The peer's router alone."""
        route, model = peers.module("vllm_experts").route, self.model
        count = min(copies_for(self.router.nbytes, self.device), MOST_ROUTER_COPIES)
        copies = self.kept("routers", lambda: self.router.repeat(count, 1, 1).unbind())
        ids = None

        def run(launch: int) -> torch.Tensor:
            nonlocal ids
            ids, weights = route(
                model, self._turn(launch, count).x, copies[launch], self.correction
            )
            return weights

        def finish(weights: torch.Tensor) -> torch.Tensor:
            return traffic.by_expert((ids, weights), model.experts)

        expected = traffic.by_expert(self.turns[-1][1:], model.experts)
        return Contender(run, count, self.router.nbytes, expected, PEER_TOLERANCE, finish)

    def _turn(self, launch: int, launches: int) -> Routed:
        """The last launch has the last turn."""
        return self.turns[(launch - launches) % len(self.turns)]

    def _host_weights(self) -> MoeWeights:
        def expert(gate_up: Matrix, down: Matrix) -> Expert:
            gate, up = gate_up.chunks(2)
            return Expert(gate.for_lowbit(), up.for_lowbit(), down.for_lowbit())

        model = self.model
        router = Router(
            self.router,
            model.top_k,
            scoring="sigmoid" if model.groups else "softmax",
            scale=model.scale,
            correction=self.correction,
            groups=model.groups or 1,
            kept_groups=model.kept_groups or 1,
        )
        return MoeWeights.from_experts(
            [expert(*each) for each in self.experts],
            router=router,
            activation=Clamped(CLAMP_LIMIT, CLAMP_ALPHA) if model.clamped else "silu",
        )

    def _ours(self, with_router: bool) -> Contender:
        blocks: list[Moe] = self.kept("lowbit", list)
        make = functools.partial(Moe, self.kept("on the host", self._host_weights), self.device)
        blocks += side_by_side([make] * (self.copies - len(blocks)))
        out = torch.empty_like(self.turns[0].x)

        def launch(block: Moe, tokens: Routed) -> torch.Tensor:
            return (
                block(tokens.x, out=out) if with_router else block.forward_routed(*tokens, out=out)
            )

        notes: dict[str, Any] = {"kernel": blocks[0].describe(self.case.m)}
        notes["memory_ratio"] = blocks[0].device_bytes / (self.model.experts * self.expert_bytes)
        launches = [functools.partial(launch, block) for block in blocks[: self.copies]]
        return self._in_turn(launches, TOLERANCES[self.op], notes)

    def _peer(self, name: str) -> Contender:
        pack = functools.partial(
            getattr(peers.module(peers.EXPERTS[name]), name), self.model, *self.matrices
        )
        launches = [self.kept((name, copy), pack)(self.case.m) for copy in range(self.copies)]
        return self._in_turn(launches, max(TOLERANCES[self.op], PEER_TOLERANCE), {})

    def _in_turn(
        self,
        copies: Sequence[Callable[[Routed], torch.Tensor]],
        tolerance: float,
        notes: dict[str, Any],
    ) -> Contender:
        # The CPU times a single launch.
        turns = len(self.turns) if self.device.type == "cuda" else 1
        launches = turns * len(copies)

        def run(launch: int) -> torch.Tensor:
            return copies[launch // turns](self._turn(launch, launches))

        notes = notes | {"weight_bytes": self.weight_bytes}
        return Contender(run, launches, self.weight_bytes, self.expected, tolerance, notes=notes)
