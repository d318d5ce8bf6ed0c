"""One matrix as a layer, whatever its format."""

from collections.abc import Callable
from typing import Generic, Protocol, TypeVar

import torch

from lowbit import Linear, Weights

from .case import Case
from .problem import DTYPES, Problem
from .timing import Contender

# A rounding of each weight and one of the output, with a margin of a half.
TOLERANCES = {torch.float16: 5e-4, torch.bfloat16: 4e-3}


class StoredMatrix(Protocol):
    @property
    def nbytes(self) -> int: ...

    def logical(self) -> torch.Tensor: ...

    def for_lowbit(self) -> Weights: ...


Held = TypeVar("Held", bound=StoredMatrix)


class OneMatrix(Problem, Generic[Held]):
    matrix: Held
    x: torch.Tensor

    def logical(self) -> torch.Tensor:
        return self.kept("logical", self.matrix.logical)


class Layer(OneMatrix[Held]):
    """Takes a 16-bit x, and gives y in its type."""

    def __init__(self, case: Case, device: torch.device) -> None:
        super().__init__(case, device)
        self.matrix = self.random_matrix(case)
        self.weight_bytes = self.matrix.nbytes

    def random_matrix(self, case: Case) -> Held:
        raise NotImplementedError

    def weights(self) -> Weights:
        return self.matrix.for_lowbit()

    def multiplied_x(self) -> torch.Tensor:
        """The f32 values that meet the weights."""
        return self.x.float()

    def start(self, case: Case) -> None:
        super().start(case)
        self.x = self.normal(case.m, self.k).to(DTYPES[case.dtype])
        self.expected = self.multiplied_x() @ self.logical().T

    def pack(self) -> Callable[[], Linear]:
        weights = self.weights()
        return lambda: Linear(weights, self.device)

    def lowbit(self, invariant: bool = False) -> Contender:
        out = self.output(self.x.dtype)
        return self.ours(self.x, out, TOLERANCES[out.dtype], invariant=invariant)

    def invariant(self) -> Contender:
        return self.lowbit(invariant=True)

    def cublas(self) -> Contender:
        return self.dense(self.x, self.logical)
