"""vLLM's kernels that write e4m3 with a scale for each 1 x 128, in dense columns.

A pass multiplies each row's second half by the SiLU of its first, and quantises that into `out`.
Each function of that name gives the pass's launch.
"""

from collections.abc import Callable

import torch
import vllm._C_stable_libtorch  # noqa: F401 (it registers `torch.ops._C`)
from vllm.model_executor.layers.quantization.utils.fp8_utils import per_token_group_quant_fp8

from ..matrices import BLOCK, E4M3_LARGEST
from . import Rows

# The rows that one of the Triton pass's programs takes, as in vLLM.
TRITON_ROWS = 8


def quantise(x: torch.Tensor) -> Rows:
    return Rows(*per_token_group_quant_fp8(x, BLOCK, column_major_scales=True, use_ue8m0=False))


def cuda_pass(both: torch.Tensor, out: Rows) -> Callable[[], None]:
    """The one that vLLM's dense models use."""
    return lambda: torch.ops._C.silu_and_mul_per_block_quant(
        out.values, both, out.scales, BLOCK, None, True
    )


def triton_pass(both: torch.Tensor, out: Rows) -> Callable[[], None]:
    """That of DeepGEMM's experts. Its wrapper takes only multiples of 128 rows, but it takes any."""
    from vllm.model_executor.layers.quantization.utils.fp8_utils import (
        _silu_mul_per_token_group_quant_fp8_colmajor as kernel,
    )

    m, width = both.shape
    # It masks the rows past the end only for experts, so a ragged M runs as one expert.
    ends = both.new_full((1,), m, dtype=torch.int32) if m % TRITON_ROWS else None
    grid = (-(-m // TRITON_ROWS), width // 2 // BLOCK, 1)

    def launch() -> None:
        kernel[grid](
            *(both, out.values, out.scales, ends, m, width),
            y_s_col_stride=m,
            eps=1e-10,
            clamp_limit=0.0,
            alpha=1.0,
            beta=0.0,
            fp8_min=-float(E4M3_LARGEST),
            fp8_max=float(E4M3_LARGEST),
            use_ue8m0=False,
            HAS_CLAMP=False,
            GROUP_SIZE=BLOCK,
            BLOCK_M=TRITON_ROWS,
            BLOCK_N=BLOCK,
            EXPERT_ALIGNMENT=0 if ends is None else BLOCK,
        )

    return launch


def persistent_pass(both: torch.Tensor, out: Rows) -> Callable[[], None]:
    """That of DeepGEMM's masked experts, with one expert."""
    assert out.scales is not None
    counts = both.new_full((1,), len(both), dtype=torch.int32)
    operands = both[None], counts, out.values[None], out.scales.T[None].mT
    return lambda: torch.ops._C.persistent_masked_m_silu_mul_quant(*operands, False, None)
