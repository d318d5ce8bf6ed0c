"""FP8 with a scale for each 1 x 128 of x and each 128 x 128 of the weights, and its peers."""

import torch

from . import peers
from .case import Case
from .fp8 import TOLERANCES
from .layer import Layer
from .matrices import BLOCK, E4M3, E4M3_LARGEST, Fp8Matrix
from .peers import Rows
from .problem import Problem
from .timing import Contender

# A peer's quantiser may round x on another grid.
QUANTISING_PEER_TOLERANCE = 6e-2


def by_block(x: torch.Tensor) -> Rows:
    """As lowbit quantises. The scales are row-major."""
    blocks = x.float().unflatten(1, (-1, BLOCK))
    peaks = blocks.abs().amax(2)
    # On a GPU, PyTorch divides by a Python number inexactly, which would turn ties.
    scales = peaks / torch.full_like(peaks, E4M3_LARGEST)
    return Rows((blocks / scales[..., None]).flatten(1).to(E4M3), scales)


class BlockScaled(Layer[Fp8Matrix]):
    """An e4m3 x is ready. Every side quantises a bf16 x inside the time.

    Peers read x's scales as dense columns. M must be a multiple of 4, since cuBLASLt and DeepGEMM
    need each column on a 16-byte boundary.
    """

    def random_matrix(self, case: Case) -> Fp8Matrix:
        return Fp8Matrix.random_blocks(self.n, self.k, self.device)

    def start(self, case: Case) -> None:
        Problem.start(self, case)
        # Blocks of unlike sizes, so that misread scales fail the check.
        sizes = self.scales(1, case.m, self.k // BLOCK).repeat_interleave(BLOCK, 1)
        self.x = self.normal(case.m, self.k).mul_(sizes).bfloat16()
        self.quantised = by_block(self.x)
        self.expected = self.quantised.logical() @ self.logical().T

    def lowbit(self, invariant: bool = False) -> Contender:
        out, tolerance = self.output(torch.bfloat16), TOLERANCES["promoted"]
        if self.case.dtype == "bf16":
            return self.ours(self.x, out, tolerance, {"x_scaling": "block"}, invariant)
        x, scales = self.quantised
        return self.ours(x, out, tolerance, None, invariant, x_scales=scales)

    def deepgemm(self) -> Contender:
        return self._peer("deepgemm")

    def cublaslt(self) -> Contender:
        return self._peer("cublaslt")

    def cutlass(self) -> Contender:
        return self._peer("cutlass")

    def _peer(self, name: str) -> Contender:
        if self.case.dtype == "e4m3":
            return self.peer(name, self.matrix, self.quantised.with_column_scales(), "e4m3")
        quantise, x = peers.module("vllm_blocks").quantise, self.x
        return self.peer(name, self.matrix, lambda: quantise(x), "e4m3", QUANTISING_PEER_TOLERANCE)
