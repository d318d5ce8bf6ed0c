"""Dense, gated and sparse FP8 weights, and their peers.

Scales are per tensor, unless the operation says that they are by channel.
"""

import itertools
from collections.abc import Callable

import torch

from lowbit import Linear, Weights

from .case import Case
from .cases import EXPERTS
from .matrices import E4M3, RANGE, Fp8Matrix, random_e4m3
from .peers import Rows
from .problem import PEER_TOLERANCE, Problem
from .timing import Contender

# bf16 alone gives 1.7e-3. Fast sums add to that in step with K.
TOLERANCES = {"promoted": 2.5e-3, "fast": 8e-3}
# Three bits of mantissa alone give 2.7e-2.
E4M3_TOLERANCE = 3.5e-2
CUSPARSELT_ALGORITHMS = 6


def pruned(values: torch.Tensor) -> torch.Tensor:
    """Keeps two of each four columns, at random."""
    pairs = itertools.combinations(range(4), 2)
    masks = [sum(0xFF << 8 * at for at in pair) for pair in pairs]
    table = torch.tensor(masks, device=values.device).to(torch.int32)
    fours = values.view(torch.int32)
    return (fours & table[torch.randint_like(fours, len(masks))]).view(E4M3)


class Fp8(Problem):
    """One matrix or a stack of experts. Sparse ones meet cuBLASLt on their unpruned weights."""

    def __init__(self, case: Case, device: torch.device) -> None:
        super().__init__(case, device)
        self.sparse, self.routed = case.op.startswith("sparse"), case.op.endswith("experts")
        count = EXPERTS if self.routed else 2 if case.op == "swiglu" else 1
        self.unpruned = self.values(count, self.n, self.k)
        self.weights = pruned(self.unpruned) if self.sparse else self.unpruned
        self.w_scales = self.scales(self.k**-0.5, 1) / RANGE
        self.weight_bytes = self.weights.numel() * (5 if self.sparse else 8) // 8

    def values(self, *shape: int) -> torch.Tensor:
        return random_e4m3(shape, self.device)

    def start(self, case: Case) -> None:
        super().start(case)
        self.x, self.x_scales = self.values(case.m, self.k), self.scales(1 / RANGE, 1)
        self.bounds = [0, case.m]
        if self.routed:
            first = case.m * 4 // 5 if case.routing == "skewed" else case.m // EXPERTS
            rest = case.m - first
            self.bounds = [0] + [first + rest * at // (EXPERTS - 1) for at in range(EXPERTS)]
        self.expected = self.product(self.weights)

    def rows(self) -> list[slice]:
        return list(itertools.starmap(slice, itertools.pairwise(self.bounds)))

    def product(self, weights: torch.Tensor) -> torch.Tensor:
        parts = [
            self.x[rows].float() @ weights[at].float().T for at, rows in enumerate(self.rows())
        ]
        return torch.cat(parts).mul_(self.x_scales * self.w_scales)

    def matrices(self) -> list[Weights]:
        return [Weights.fp8(each, self.w_scales, sparse=self.sparse) for each in self.weights]

    def pack(self) -> Callable[[], Linear]:
        matrices = self.matrices()
        return lambda: Linear(matrices if self.routed else matrices[0], self.device)

    def lowbit(self) -> Contender:
        bounds = torch.tensor(self.bounds, dtype=torch.int32, device=self.device)
        return self.ours(
            self.x,
            self.output(torch.bfloat16),
            TOLERANCES[self.case.mode],
            {"fast_accumulation": self.case.mode == "fast"},
            x_scales=self.x_scales,
            prefix_sums=bounds if self.routed else None,
        )

    def scaled_mm(self, x: torch.Tensor, weights: torch.Tensor, out: torch.Tensor) -> None:
        fast = self.case.mode == "fast"
        x_scales, w_scales = self.x_scales, self.w_scales
        torch._scaled_mm(x, weights.T, x_scales, w_scales, None, None, out.dtype, fast, out=out)

    def cublaslt(self) -> Contender:
        copies, out = self.rotation("cublaslt", lambda: self.unpruned), self.output(torch.bfloat16)

        def run(copy: int) -> torch.Tensor:
            for weights, rows in zip(copies[copy], self.rows(), strict=True):
                self.scaled_mm(self.x[rows], weights, out[rows])
            return out

        expected = self.product(self.unpruned) if self.sparse else self.expected
        return Contender(run, len(copies), copies[0].nbytes, expected, PEER_TOLERANCE)

    def peer_operands(self) -> tuple[Fp8Matrix, Rows]:
        matrix = Fp8Matrix(self.weights[0], self.w_scales.view(1, 1))
        return matrix, Rows(self.x, self.x_scales.view(1, 1))

    def cutlass(self) -> Contender:
        return self.peer("cutlass", *self.peer_operands(), "e4m3")

    def cusparselt(self) -> list[Contender]:
        """It is spared the scales, and writes the transpose of y."""
        copies = self.rotation("cusparselt", lambda: torch._cslt_compress(self.weights[0]))

        def contender(algorithm: int) -> Contender:
            def run(copy: int) -> torch.Tensor:
                return torch._cslt_sparse_mm(
                    copies[copy], self.x.T, out_dtype=torch.bfloat16, alg_id=algorithm
                )

            def finish(result: torch.Tensor) -> torch.Tensor:
                return result.T.float() * (self.x_scales * self.w_scales)

            sizes, notes = (len(copies), self.weight_bytes), {"alg_id": algorithm}
            return Contender(run, *sizes, self.expected, PEER_TOLERANCE, finish, notes)

        return [contender(algorithm) for algorithm in range(CUSPARSELT_ALGORITHMS)]


class SwiGlu(Fp8):
    """`[up; gate]`, with e4m3 out."""

    OUT_SCALE = 8.0

    def product(self, weights: torch.Tensor) -> torch.Tensor:
        up, gate = (Fp8.product(self, weights[at:]) for at in range(2))
        return (self.OUT_SCALE * up * torch.nn.functional.silu(gate)).clamp_(-448, 448)

    def pack(self) -> Callable[[], Linear]:
        up, gate = self.matrices()
        return lambda: Linear(up, self.device, gate=gate)

    def lowbit(self) -> Contender:
        options = {"fast_accumulation": self.case.mode == "fast", "out_scale": self.OUT_SCALE}
        return self.ours(self.x, self.output(E4M3), E4M3_TOLERANCE, options, x_scales=self.x_scales)

    def cublaslt_pass(self) -> Contender:
        from .swiglu_pass import swiglu_pass

        copies = self.rotation("cublaslt", lambda: self.weights.view(2 * self.n, self.k))
        both = torch.empty((self.case.m, 2 * self.n), dtype=torch.bfloat16, device=self.device)
        out = self.output(E4M3)

        def run(copy: int) -> torch.Tensor:
            self.scaled_mm(self.x, copies[copy], both)
            swiglu_pass(both, out, self.OUT_SCALE)
            return out

        return Contender(run, len(copies), self.weight_bytes, self.expected, E4M3_TOLERANCE)


class ChannelScaled(Fp8):
    """Scales for each token of x and each channel of the weights."""

    def __init__(self, case: Case, device: torch.device) -> None:
        super().__init__(case, device)
        self.w_scales = self.scales(self.k**-0.5 / RANGE, self.n)

    def start(self, case: Case) -> None:
        self.case, self.bounds = case, [0, case.m]
        self.x, self.x_scales = self.values(case.m, self.k), self.scales(1 / RANGE, case.m, 1)
        self.expected = self.product(self.weights)

    def peer_operands(self) -> tuple[Fp8Matrix, Rows]:
        return Fp8Matrix(self.weights[0], self.w_scales[:, None]), Rows(self.x, self.x_scales)

    def cublaslt(self) -> Contender:
        return self.peer("cublaslt", *self.peer_operands(), "e4m3")

    def humming(self) -> Contender:
        return self.peer("humming", *self.peer_operands(), "e4m3")
