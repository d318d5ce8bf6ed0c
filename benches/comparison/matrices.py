"""Random weights as a checkpoint has them, from which lowbit and each peer pack their own."""

import math
from dataclasses import dataclass, replace

import torch

from lowbit import Weights
from lowbit.weights import MXFP4_BLOCK, NVFP4_BLOCK

from .forms import Form

E4M3, E4M3_LARGEST = torch.float8_e4m3fn, 448
# Normal values times this reach e4m3's largest at 5.6 deviations, as a quantiser would have it.
RANGE = 80
# The side of FP8's blocks.
BLOCK = 128
EVERY_ROW = slice(None)
# The values of e2m1's codes, and their root mean square.
E2M1 = [sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]
E2M1_DEVIATION = 2.93
# The e8m0 byte that stands for 1.
E8M0_ONE = 127
# A quantiser puts NVFP4's block scales near the top of e4m3's range.
NVFP4_SCALE = 256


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
    return (
        torch.randn(shape, device=device).mul_(RANGE).clamp_(-E4M3_LARGEST, E4M3_LARGEST).to(E4M3)
    )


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

    def signed_words(self) -> torch.Tensor:
        """The same, in two's complement. It must have no zero points."""
        return packed(self.codes ^ 2 ** (self.bits - 1), self.bits).view(torch.int32)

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
    bits = 8

    @classmethod
    def random(cls, n: int, k: int, device: torch.device) -> "Fp8Matrix":
        """With channel scales, and a product that is about as large as x."""
        scales = random_scales(k**-0.5 / RANGE, (n, 1), device)
        return cls(random_e4m3((n, k), device), scales)

    @classmethod
    def random_blocks(cls, n: int, k: int, device: torch.device) -> "Fp8Matrix":
        """The same with block scales."""
        scales = random_scales(k**-0.5 / RANGE, (n // BLOCK, k // BLOCK), device)
        return cls(random_e4m3((n, k), device), scales)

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

    def words(self) -> torch.Tensor:
        """The values of each row, packed into int32."""
        return self.values.view(torch.int32)

    def logical(self) -> torch.Tensor:
        down, across = self.scales.shape
        blocks = self.values.float().view(down, self.shape[0] // down, across, -1)
        return blocks.mul_(self.scales[:, None, :, None]).view(self.shape)

    def for_lowbit(self, rows: slice = EVERY_ROW) -> Weights:
        """Only channel scales can be cut into rows."""
        return Weights.fp8(self.values[rows], self.scales[rows])


@dataclass
class Fp4Matrix:
    """MXFP4; or with a global scale, NVFP4."""

    # `[N, K / 2]`, two for each byte.
    codes: torch.Tensor
    # `[N, blocks]`, as uint8, since PyTorch does little with 8-bit floats.
    scale_bytes: torch.Tensor
    # `[1]`.
    global_scale: torch.Tensor | None = None
    # `[N]`, in bf16. It is no part of `logical`.
    bias: torch.Tensor | None = None
    bits = 4

    @classmethod
    def random(cls, op: str, n: int, k: int, gain: float, device: torch.device) -> "Fp4Matrix":
        """In the format `op`, with a product that is about `gain` times as large as x."""
        codes = torch.randint(256, (n, k // 2), dtype=torch.uint8, device=device)
        size = gain / k**0.5 / E2M1_DEVIATION
        if op == "nvfp4":
            scales = random_scales(NVFP4_SCALE, (n, k // NVFP4_BLOCK), device).to(E4M3)
            global_scale = torch.tensor([size / NVFP4_SCALE], device=device)
            return cls(codes, scales.view(torch.uint8), global_scale)
        middle, shape = E8M0_ONE + round(math.log2(size)), (n, k // MXFP4_BLOCK)
        return cls(
            codes, torch.randint(middle - 1, middle + 2, shape, dtype=torch.uint8, device=device)
        )

    @property
    def op(self) -> str:
        return "mxfp4" if self.global_scale is None else "nvfp4"

    @property
    def shape(self) -> tuple[int, int]:
        return self.codes.shape[0], 2 * self.codes.shape[1]

    @property
    def group(self) -> int:
        return self.shape[1] // self.scale_bytes.shape[1]

    @property
    def scales(self) -> torch.Tensor:
        return self.scale_bytes.view(torch.float8_e8m0fnu if self.global_scale is None else E4M3)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in vars(self).values() if tensor is not None)

    def rows(self, rows: slice | torch.Tensor) -> "Fp4Matrix":
        bias = None if self.bias is None else self.bias[rows]
        return replace(self, codes=self.codes[rows], scale_bytes=self.scale_bytes[rows], bias=bias)

    def chunks(self, count: int) -> list["Fp4Matrix"]:
        """Equal runs of rows, as views."""
        length = self.shape[0] // count
        return [self.rows(slice(at * length, (at + 1) * length)) for at in range(count)]

    def interleaved(self, experts: int) -> "Fp4Matrix":
        """From each expert's gate above its up, to gpt-oss's order: gates in the even rows."""
        rows = torch.arange(self.shape[0], device=self.codes.device)
        return self.rows(rows.view(experts, 2, -1).mT.flatten())

    def padded(self, n: int, k: int) -> "Fp4Matrix":
        """With zeros below and to the right."""
        pad, below, right = torch.nn.functional.pad, n - self.shape[0], k - self.shape[1]
        return replace(
            self,
            codes=pad(self.codes, (0, right // 2, 0, below)),
            scale_bytes=pad(self.scale_bytes, (0, right // self.group, 0, below)),
            bias=None if self.bias is None else pad(self.bias, (0, below)),
        )

    def words(self) -> torch.Tensor:
        """The codes of each row, packed into int32."""
        return self.codes.view(torch.int32)

    def logical(self) -> torch.Tensor:
        pairs = torch.tensor([(low, high) for high in E2M1 for low in E2M1])
        blocks = pairs.to(self.codes.device)[self.codes.int()].view(*self.scale_bytes.shape, -1)
        values = blocks.mul_(self.scales.float()[..., None]).view(self.shape)
        return values if self.global_scale is None else values.mul_(self.global_scale)

    def for_lowbit(self, rows: slice = EVERY_ROW) -> Weights:
        part, k = self.rows(rows), self.shape[1]
        if part.global_scale is None:
            return Weights.mxfp4(part.codes, part.scale_bytes, k=k, bias=part.bias)
        return Weights.nvfp4(part.codes, part.scales, part.global_scale, k=k, bias=part.bias)


# Those whose x usually stays in 16 bits.
WeightOnlyMatrix = IntMatrix | Fp4Matrix
Matrix = WeightOnlyMatrix | Fp8Matrix
