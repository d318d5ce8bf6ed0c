"""The products in vLLM's wheel, with the settings that it serves with."""

from typing import NamedTuple

import torch
import vllm._C_stable_libtorch  # noqa: F401 (it registers `torch.ops._C`)
from vllm.scalar_type import scalar_types

from ..matrices import Fp4Matrix, Fp8Matrix, IntMatrix, WeightOnlyMatrix
from . import Product, Rows, copied

SIXTEEN_BITS = {"f16": torch.float16, "bf16": torch.bfloat16}
# The group size that stands for a scale for each channel.
BY_CHANNEL = -1
MARLIN_LOCKS_PER_SM = 4


class MarlinWeights(NamedTuple):
    """In the order in which Marlin's kernels take them."""

    codes: torch.Tensor
    bias: torch.Tensor | None
    scales: torch.Tensor
    global_scale: torch.Tensor | None
    zero_points: torch.Tensor | None


def scalar_type(matrix: WeightOnlyMatrix) -> int:
    if isinstance(matrix, Fp4Matrix):
        return scalar_types.float4_e2m1f.id
    bias = f"b{2 ** (matrix.bits - 1)}" if matrix.zero_points is None else ""
    return getattr(scalar_types, f"uint{matrix.bits}{bias}").id


def _marlin_fp4_scales(
    permuted: torch.Tensor, global_scale: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Back from 16 bits to Marlin's own 8, and NVFP4's global scale to match."""
    from vllm.model_executor.layers.quantization.utils.marlin_utils_fp4 import (
        mxfp4_marlin_process_scales,
        nvfp4_marlin_process_global_scale,
        nvfp4_marlin_process_scales,
    )

    if global_scale is None:
        return mxfp4_marlin_process_scales(permuted), None
    scales, factor = nvfp4_marlin_process_scales(permuted, a_dtype=permuted.dtype)
    return scales, nvfp4_marlin_process_global_scale(global_scale, permuted.dtype) / factor


def marlin_packed(matrix: WeightOnlyMatrix, dtype: str) -> MarlinWeights:
    from vllm.model_executor.layers.quantization.utils.marlin_utils import (
        marlin_permute_scales,
        marlin_zero_points,
    )

    (n, k), bias, global_scale, zero_points = matrix.shape, None, None, None
    codes = torch.ops._C.gptq_marlin_repack(matrix.words().T.contiguous(), k, n, matrix.bits)
    scales = matrix.scales.to(SIXTEEN_BITS[dtype]).T.contiguous()
    scales = marlin_permute_scales(scales, k, n, matrix.group or BY_CHANNEL)
    if isinstance(matrix, Fp4Matrix):
        scales, global_scale = _marlin_fp4_scales(scales, matrix.global_scale)
        if matrix.bias is not None:
            # A bias has the order of channel scales.
            bias = marlin_permute_scales(matrix.bias, k, n, BY_CHANNEL).flatten()
    elif matrix.zero_points is not None:
        points = matrix.zero_points.T.int().contiguous()
        zero_points = marlin_zero_points(points, len(points), n, matrix.bits)
    return MarlinWeights(codes, bias, scales, global_scale, zero_points)


def marlin(matrix: WeightOnlyMatrix, dtype: str, copies: int) -> Product:
    from vllm.model_executor.layers.quantization.utils.marlin_utils import marlin_make_workspace_new

    (n, k), code_type, packed = matrix.shape, scalar_type(matrix), marlin_packed(matrix, dtype)
    parts = ([None] * copies if part is None else copied(part, copies) for part in packed)
    weights = list(zip(*parts, strict=True))
    locks = marlin_make_workspace_new(packed.codes.device, MARLIN_LOCKS_PER_SM)
    settings = {"use_atomic_add": False, "use_fp32_reduce": True, "is_zp_float": False}

    def product(copy: int, x: Rows, out: torch.Tensor) -> torch.Tensor:
        operands = (x.values, out, *weights[copy], locks)
        return torch.ops._C.marlin_gemm(*operands, code_type, len(out), n, k, **settings)

    return product


def machete(matrix: IntMatrix, dtype: str, copies: int) -> Product:
    real, code_type, group = SIXTEEN_BITS[dtype], scalar_type(matrix), matrix.group or BY_CHANNEL
    codes = torch.ops._C.machete_prepack_B(matrix.words().T, real, code_type, real)
    scales = matrix.scales.T.to(real).contiguous()
    addends = [None] * copies
    if matrix.zero_points is not None:
        addends = copied((-matrix.scales * matrix.zero_points).T.to(real).contiguous(), copies)
    weights = list(zip(copied(codes, copies), copied(scales, copies), addends, strict=True))

    def product(copy: int, x: Rows, out: torch.Tensor) -> torch.Tensor:
        codes, scales, addends = weights[copy]
        return torch.ops._C.machete_mm(
            x.values, codes, code_type, None, scales, addends, group, None, None, None
        )

    return product


def cutlass(matrix: Fp8Matrix, dtype: str, copies: int) -> Product:
    """x's block scales must be column-major."""
    by_block = matrix.scales.shape[1] > 1
    values = [each.T for each in copied(matrix.values, copies)]
    scales = [each.T if by_block else each for each in copied(matrix.scales, copies)]

    def product(copy: int, x: Rows, out: torch.Tensor) -> torch.Tensor:
        torch.ops._C.cutlass_scaled_mm(out, x.values, values[copy], x.scales, scales[copy], None)
        return out

    return product


def deepgemm(matrix: Fp8Matrix, dtype: str, copies: int) -> Product:
    """Block scales only. Unless x's are column-major, it spends a launch on making them so."""
    from vllm.third_party import deep_gemm

    deep_gemm.set_pdl(True)
    weights = list(zip(copied(matrix.values, copies), copied(matrix.scales, copies), strict=True))

    def product(copy: int, x: Rows, out: torch.Tensor) -> torch.Tensor:
        deep_gemm.fp8_gemm_nt(tuple(x), weights[copy], out, disable_ue8m0_cast=True)
        return out

    return product
