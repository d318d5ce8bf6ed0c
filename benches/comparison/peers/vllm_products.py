"""The products in vLLM's wheel, with the settings that it serves with."""

from typing import NamedTuple

import torch
import vllm._C_stable_libtorch  # noqa: F401 (it registers `torch.ops._C`)
from vllm.scalar_type import scalar_types

from ..matrices import E4M3, E4M3_LARGEST, Fp4Matrix, Fp8Matrix, IntMatrix, Matrix
from . import Product, Rows, copied
from .vllm_glue import quantise

SIXTEEN_BITS = {"f16": torch.float16, "bf16": torch.bfloat16}
# The group size that stands for a scale for each channel.
BY_CHANNEL = -1
MARLIN_LOCKS_PER_SM = 4
# CUTLASS's W4A8 keeps each code times its group's scale in e4m3, and the lowest code is -8.
W4A8_LARGEST_SCALE = E4M3_LARGEST / 8


class MarlinWeights(NamedTuple):
    """In the order in which Marlin's kernels take them."""

    codes: torch.Tensor
    bias: torch.Tensor | None
    scales: torch.Tensor
    global_scale: torch.Tensor | None
    zero_points: torch.Tensor | None


def scalar_type(matrix: Matrix) -> int:
    if isinstance(matrix, Fp8Matrix):
        return scalar_types.float8_e4m3fn.id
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


def marlin_packed(matrix: Matrix, dtype: str) -> MarlinWeights:
    """FP8 must have channel scales."""
    from vllm.model_executor.layers.quantization.utils.marlin_utils import (
        marlin_permute_scales,
        marlin_zero_points,
    )

    (n, k), bias, global_scale, zero_points = matrix.shape, None, None, None
    codes = torch.ops._C.gptq_marlin_repack(matrix.words().T.contiguous(), k, n, matrix.bits)
    scales = matrix.scales.to(SIXTEEN_BITS[dtype]).T.contiguous()
    group = None if isinstance(matrix, Fp8Matrix) else matrix.group
    scales = marlin_permute_scales(scales, k, n, group or BY_CHANNEL)
    if isinstance(matrix, Fp8Matrix):
        from vllm.model_executor.layers.quantization.utils.marlin_utils_fp8 import (
            fp8_fused_exponent_bias_into_scales,
        )

        scales = fp8_fused_exponent_bias_into_scales(scales)
    elif isinstance(matrix, Fp4Matrix):
        scales, global_scale = _marlin_fp4_scales(scales, matrix.global_scale)
        if matrix.bias is not None:
            # A bias has the order of channel scales.
            bias = marlin_permute_scales(matrix.bias, k, n, BY_CHANNEL).flatten()
    elif matrix.zero_points is not None:
        points = matrix.zero_points.T.int().contiguous()
        zero_points = marlin_zero_points(points, len(points), n, matrix.bits)
    return MarlinWeights(codes, bias, scales, global_scale, zero_points)


def marlin(matrix: Matrix, dtype: str, copies: int) -> Product:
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


def _by_token(x: Rows, dtype: torch.dtype) -> Rows:
    """Quantises an x that has no scales yet."""
    if x.scales is not None:
        return x
    scales = x.values.new_empty((len(x.values), 1), dtype=torch.float32)
    return quantise(x.values, Rows(torch.empty_like(x.values, dtype=dtype), scales))


def _cutlass_w4a8(matrix: IntMatrix, copies: int) -> Product:
    """Its group scales are e4m3, so each row has an f32 scale too."""
    by_row = matrix.scales.amax(1, keepdim=True) / W4A8_LARGEST_SCALE
    words, by_group = matrix.signed_words(), (matrix.scales / by_row).T.contiguous().to(E4M3)
    # These packers use the default stream, which neither waits for ours nor holds it up.
    torch.cuda.synchronize()
    codes = torch.ops._C.cutlass_encode_and_reorder_int4b(words.T)
    tables = torch.ops._C.cutlass_pack_scale_fp8(by_group)
    torch.cuda.synchronize()
    weights = list(zip(*(copied(part, copies) for part in (codes, tables, by_row)), strict=True))
    group = matrix.group

    def product(copy: int, x: Rows, out: torch.Tensor) -> torch.Tensor:
        (codes, tables, by_row), x = weights[copy], _by_token(x, E4M3)
        return torch.ops._C.cutlass_w4a8_mm(
            x.values, codes, tables, group, by_row, x.scales, None, None
        )

    return product


def cutlass(matrix: Fp8Matrix | IntMatrix, dtype: str, copies: int) -> Product:
    """x's block scales must be column-major. Integers must be symmetric."""
    if isinstance(matrix, IntMatrix) and matrix.bits == 4:
        return _cutlass_w4a8(matrix, copies)
    first = (
        matrix.values if isinstance(matrix, Fp8Matrix) else matrix.signed_words().view(torch.int8)
    )
    by_block = matrix.scales.shape[1] > 1
    values = [each.T for each in copied(first, copies)]
    scales = [each.T if by_block else each for each in copied(matrix.scales, copies)]

    def product(copy: int, x: Rows, out: torch.Tensor) -> torch.Tensor:
        x = _by_token(x, first.dtype)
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
