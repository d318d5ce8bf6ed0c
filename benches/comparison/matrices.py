"""Random weights as a checkpoint has them, from which lowbit and each peer pack their own."""

from dataclasses import dataclass

import torch

from lowbit import Weights

from .forms import Form

E4M3 = torch.float8_e4m3fn
# Normal values times this reach e4m3's largest at 5.6 deviations, as a quantiser would have it.
RANGE = 80
EVERY_ROW = slice(None)


def packed(codes: torch.Tensor, bits: int) -> torch.Tensor:
    """Fills each byte of a row from its lowest bit."""
    per_byte = 8 // bits
    bytes_ = codes[..., ::per_byte].clone(memory_format=torch.contiguous_format)
    for field in range(1, per_byte):
        bytes_ |= codes[..., field::per_byte] << (bits * field)
    return bytes_


def random_scales(
    size: float, shape: tuple[int, ...], device: torch.device, f16: bool = False
) -> torch.Tensor:
    """Near `size`, and exact in f16. Unless `f16`, in bf16 too, so every side has equal numbers."""
    scales = (torch.rand(shape, device=device) + 0.5) * size
    return (scales if f16 else scales.bfloat16()).half().float()


def random_e4m3(shape: tuple[int, ...], device: torch.device) -> torch.Tensor:
    return torch.randn(shape, device=device).mul_(RANGE).clamp_(-448, 448).to(E4M3)


@dataclass
class IntMatrix:
    """`(code - zero point) * scale`."""

    bits: int
    # `[N, K]`, a byte for each.
    codes: torch.Tensor
    # `[N, groups]`, as are the zero points.
    scales: torch.Tensor
    zero_points: torch.Tensor | None = None
    # Each column's group, for act-order.
    group_index: torch.Tensor | None = None

    @classmethod
    def random(cls, form: Form, n: int, k: int, size: float, device: torch.device) -> "IntMatrix":
        """With scales near `size`."""
        levels, group = 2**form.bits, form.group or k
        codes = torch.randint(levels, (n, k), dtype=torch.uint8, device=device)
        matrix = cls(
            form.bits, codes, random_scales(size, (n, k // group), device, form.f16_scales)
        )
        if form.zero_points:
            matrix.zero_points = torch.randint_like(matrix.scales, levels, dtype=torch.uint8)
        if form.act_order:
            matrix.group_index = (torch.randperm(k, device=device) // group).int()
        return matrix

    @property
    def shape(self) -> tuple[int, int]:
        return self.codes.shape[0], self.codes.shape[1]

    @property
    def group(self) -> int | None:
        groups = self.scales.shape[1]
        return self.shape[1] // groups if groups > 1 else None

    @property
    def nbytes(self) -> int:
        """As stored, with 16-bit scales."""
        fields = self.codes.numel() + (0 if self.zero_points is None else self.zero_points.numel())
        order = 0 if self.group_index is None else self.group_index.nbytes
        return fields * self.bits // 8 + 2 * self.scales.numel() + order

    def chunks(self, count: int) -> list["IntMatrix"]:
        """Equal runs of rows, as views. It must have no zero points and no act-order."""
        assert self.zero_points is None and self.group_index is None
        runs = zip(self.codes.chunk(count), self.scales.chunk(count), strict=True)
        return [IntMatrix(self.bits, codes, scales) for codes, scales in runs]

    def words(self) -> torch.Tensor:
        """The codes of each row, packed into int32."""
        return packed(self.codes, self.bits).view(torch.int32)

    def logical(self) -> torch.Tensor:
        columns = EVERY_ROW if self.group_index is None else self.group_index.long()
        scales = self.scales[:, columns, None]
        middle = (
            2 ** (self.bits - 1) if self.zero_points is None else self.zero_points[:, columns, None]
        )
        groups = self.codes.view(*scales.shape[:2], -1).float()
        return groups.sub_(middle).mul_(scales).view(self.shape)

    def for_lowbit(self, rows: slice = EVERY_ROW) -> Weights:
        return Weights.integer(
            packed(self.codes[rows], self.bits),
            self.scales[rows],
            bits=4 if self.bits == 4 else 8,
            k=self.shape[1],
            group_size=self.group,
            zero_points=None if self.zero_points is None else self.zero_points[rows],
            group_index=self.group_index,
        )


@dataclass
class Fp8Matrix:
    values: torch.Tensor
    # `[1, 1]` for the tensor, `[N, 1]` by channel, or one for each 128 x 128.
    scales: torch.Tensor

    @property
    def shape(self) -> tuple[int, int]:
        return self.values.shape[0], self.values.shape[1]

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + self.scales.nbytes

    def chunks(self, count: int) -> list["Fp8Matrix"]:
        """Equal runs of rows, as views. No scale may cover more than one."""
        runs = zip(self.values.chunk(count), self.scales.chunk(count), strict=True)
        return [Fp8Matrix(values, scales) for values, scales in runs]

    def logical(self) -> torch.Tensor:
        down, across = self.scales.shape
        blocks = self.values.float().view(down, self.shape[0] // down, across, -1)
        return blocks.mul_(self.scales[:, None, :, None]).view(self.shape)

    def for_lowbit(self, rows: slice = EVERY_ROW) -> Weights:
        """Only channel scales can be cut into rows."""
        return Weights.fp8(self.values[rows], self.scales[rows])


Matrix = IntMatrix | Fp8Matrix
