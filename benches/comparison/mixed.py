"""Weights whose x has another type than their usual one: W8A8, W4A8, and FP8 with 16-bit x."""

import torch

from lowbit import Weights

from .case import MIXED_OPS, Case
from .forms import OP_FORMS
from .integer import WeightOnly
from .matrices import E4M3, E4M3_LARGEST, Fp8Matrix, IntMatrix
from .peers import Rows
from .problem import DTYPES
from .timing import Contender

# The code to which lowbit scales a token's largest magnitude.
TOP_CODES = {torch.int8: 127.5, E4M3: E4M3_LARGEST}
# A peer may round x on another grid. With e4m3, CUTLASS also rounds each scale and each weight.
PEER_TOLERANCES = {"int8": 3e-2, "e4m3": 6e-2}


class Mixed(WeightOnly):
    @property
    def product_dtype(self) -> str:
        return MIXED_OPS[self.op][1]

    def weights(self) -> Weights:
        return self.matrix.for_lowbit().with_x(DTYPES[self.product_dtype])


class Fp8WeightOnly(Mixed):
    def random_matrix(self, case: Case) -> Fp8Matrix:
        return Fp8Matrix.random(self.n, self.k, self.device)


class EightBitX(Mixed):
    """Every side gets bf16, and quantises it by token inside the time."""

    def random_matrix(self, case: Case) -> IntMatrix:
        return self.random_integers(OP_FORMS[MIXED_OPS[case.op][0]])

    def multiplied_x(self) -> torch.Tensor:
        x, dtype = self.x.float(), DTYPES[self.product_dtype]
        peak = x.abs().amax(1, keepdim=True)
        # On a GPU, PyTorch divides by a Python number inexactly, which would turn ties.
        scales = peak / torch.full_like(peak, TOP_CODES[dtype])
        codes = (x / scales).to(E4M3) if dtype == E4M3 else (x / scales).round().clamp(-128, 127)
        return Rows(codes, scales).logical()

    def humming(self) -> Contender:
        return self._quantising("humming")

    def cutlass(self) -> Contender:
        return self._quantising("cutlass")

    def _quantising(self, name: str) -> Contender:
        dtype = self.product_dtype
        return self.peer(name, self.matrix, Rows(self.x), dtype, PEER_TOLERANCES[dtype])
