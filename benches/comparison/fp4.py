"""MXFP4 and NVFP4 weights, which are run and checked as int4's are."""

from .case import Case
from .integer import WeightOnly
from .matrices import Fp4Matrix


class Fp4(WeightOnly):
    def random_matrix(self, case: Case) -> Fp4Matrix:
        return Fp4Matrix.random(case.op, self.n, self.k, 1, self.device)
