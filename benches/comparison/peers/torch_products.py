"""PyTorch's own products."""

import torch

from ..matrices import Fp8Matrix, IntMatrix
from . import Product, Rows, copied

INNER_K_TILES = 8
# cuBLASLt reads a row of block scales as if it had a multiple of this many.
SCALES_IN_A_ROW = 4


def torch_int4(matrix: IntMatrix, dtype: str, copies: int) -> Product:
    """Symmetric groups, and bf16 x only."""
    pairs, group = matrix.codes[:, ::2] << 4 | matrix.codes[:, 1::2], matrix.group
    tiles = copied(torch._convert_weight_to_int4pack(pairs, INNER_K_TILES), copies)
    scales = matrix.scales.T.bfloat16()
    tables = copied(torch.stack([scales, torch.zeros_like(scales)], 2).contiguous(), copies)

    def product(copy: int, x: Rows, out: torch.Tensor) -> torch.Tensor:
        return torch._weight_int4pack_mm(x.values, tiles[copy], group, tables[copy])

    return product


def _cublaslt_blocks(matrix: Fp8Matrix, copies: int) -> Product:
    """`torch._scaled_mm` refuses padded scales, and without them it is wrong for a K such as 5376."""
    from torch.nn.functional import ScalingType, pad, scaled_mm

    padded = pad(matrix.scales, (0, -matrix.scales.shape[1] % SCALES_IN_A_ROW))
    values, scales = ([each.T for each in copied(part, copies)] for part in (matrix.values, padded))

    def product(copy: int, x: Rows, out: torch.Tensor) -> torch.Tensor:
        return scaled_mm(
            *(x.values, values[copy]),
            *(x.scales, ScalingType.BlockWise1x128),
            *(scales[copy], ScalingType.BlockWise128x128),
            output_dtype=out.dtype,
        )

    return product


def cublaslt(matrix: Fp8Matrix, dtype: str, copies: int) -> Product:
    """Channel scales, with fast sums; or block scales, with x's column-major."""
    if matrix.scales.shape[1] > 1:
        return _cublaslt_blocks(matrix, copies)
    values = [each.T for each in copied(matrix.values, copies)]
    scales = copied(matrix.scales.view(1, -1), copies)

    def product(copy: int, x: Rows, out: torch.Tensor) -> torch.Tensor:
        return torch._scaled_mm(
            x.values, values[copy], x.scales, scales[copy], None, None, out.dtype, True, out=out
        )

    return product
