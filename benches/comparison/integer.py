"""int4, int8 and ternary weights, and their peers."""

from collections.abc import Callable
from dataclasses import replace

import torch

from lowbit import Linear, Weights, _library, _tensors

from .case import Case
from .cases import BITNET
from .forms import INT4_FORMS, OP_FORMS, Form
from .layer import TOLERANCES, Layer, OneMatrix
from .matrices import IntMatrix, Matrix, packed
from .peers import Rows
from .timing import Contender


def bitnet_packed(codes: torch.Tensor) -> torch.Tensor:
    """BitNet's tiles of 16 x 32, which docs/linking.md describes."""
    n, k = codes.shape
    # Strip, its half, row; tile, its half, field, byte.
    split = codes.view(n // 16, 2, 8, k // 32, 2, 4, 4)
    return packed(split.permute(0, 3, 1, 4, 2, 6, 5).reshape(n, k), 2)


class WeightOnly(Layer[Matrix]):
    """int4 or int8, in the case's form or else in its operation's."""

    def random_matrix(self, case: Case) -> Matrix:
        return self.random_integers(INT4_FORMS[case.form] if case.form else OP_FORMS[case.op])

    def random_integers(self, form: Form) -> IntMatrix:
        return IntMatrix.random(form, self.n, self.k, 0.1 / 2**form.bits, self.device)

    def f16_zeros(self) -> Contender:
        return self._in_form("g128-f16-zeros")

    def act_order(self) -> Contender:
        return self._in_form("g128-f16-act-order")

    def _in_form(self, form: str) -> Contender:
        """lowbit on other weights of this shape. As a contender, it takes turns with these."""
        case = replace(self.case, form=form)
        other = self.kept(form, lambda: WeightOnly(case, self.device))
        other.start(case)
        return other.lowbit()

    def humming(self) -> Contender:
        return self.peer("humming", self.matrix, Rows(self.x), self.case.dtype)

    def marlin(self) -> Contender:
        return self.peer("marlin", self.matrix, Rows(self.x), self.case.dtype)

    def machete(self) -> Contender:
        return self.peer("machete", self.matrix, Rows(self.x), self.case.dtype)

    def torch_int4(self) -> Contender:
        """It has no f16 form, so it runs in bf16 in the f16 cases too."""
        return self.peer("torch-int4", self.matrix, Rows(self.x.bfloat16()), "bf16")


class Ternary(OneMatrix[IntMatrix]):
    """Weights of -1, 0 and 1, with a different scale for each of BitNet's parts."""

    def __init__(self, case: Case, device: torch.device) -> None:
        super().__init__(case, device)
        parts, _ = BITNET.get((self.n, self.k), (1, None))
        codes = torch.randint(1, 4, (self.n, self.k), dtype=torch.uint8, device=device)
        self.part_scales = self.scales(0.02, parts)
        self.matrix = IntMatrix(
            2, codes, self.part_scales.repeat_interleave(self.n // parts)[:, None]
        )
        self.weight_bytes = self.n * self.k // 4 + 2 * parts

    def start(self, case: Case) -> None:
        super().start(case)
        real = self.normal(case.m, self.k).bfloat16()
        peak = real.float().abs().amax(1, keepdim=True)
        self.s = torch.full_like(peak, 127) / peak
        if case.dtype == "int8":
            self.s = self.s.bfloat16().float()  # BitNet's call takes bf16.
        levels = (real.float() * self.s).round().clamp(-128, 127)
        self.x = levels.to(torch.int8) if case.dtype == "int8" else real
        self.rounded_x = levels / self.s
        self.expected = self.rounded_x @ self.logical().T

    def pack(self) -> Callable[[], Linear]:
        weights = Weights.ternary(packed(self.matrix.codes, 2), self.matrix.scales, k=self.k)
        return lambda: Linear(weights, self.device)

    def lowbit(self) -> Contender:
        x_scales = self.s if self.x.dtype == torch.int8 else None
        out = self.output(torch.bfloat16)
        return self.ours(self.x, out, TOLERANCES[out.dtype], x_scales=x_scales)

    def humming(self) -> Contender:
        return self.peer("humming", self.matrix, Rows(self.x, 1 / self.s), self.case.dtype)

    def cublas(self) -> Contender:
        return self.dense(self.rounded_x.bfloat16(), self.logical)

    def drop_in(self) -> Contender:
        copies = self.rotation("drop-in", lambda: bitnet_packed(self.matrix.codes))
        out = self.output(torch.bfloat16)
        x, s, ws = self.x, self.s.bfloat16(), self.part_scales.bfloat16()
        rest = (self.case.m, self.n, self.k, _tensors.current_stream(self.device))
        call = _library.library().bitlinear_int8xint2

        def run(copy: int) -> torch.Tensor:
            call(*(tensor.data_ptr() for tensor in (x, copies[copy], out, s, ws)), *rest)
            return out

        return Contender(run, len(copies), self.weight_bytes, self.expected, TOLERANCES[out.dtype])
