"""bf16 weights as they are."""

from dataclasses import dataclass

import torch

from lowbit import Weights

from .case import Case
from .layer import Layer


@dataclass
class PlainMatrix:
    values: torch.Tensor

    @property
    def nbytes(self) -> int:
        return self.values.nbytes

    def logical(self) -> torch.Tensor:
        return self.values.float()

    def for_lowbit(self) -> Weights:
        return Weights.plain(self.values)


class Plain(Layer[PlainMatrix]):
    def random_matrix(self, case: Case) -> PlainMatrix:
        return PlainMatrix(self.normal(self.n, self.k).mul_(self.k**-0.5).bfloat16())
