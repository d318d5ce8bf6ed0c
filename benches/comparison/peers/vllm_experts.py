"""The expert blocks in vLLM's wheel, from ids to the summed output, with the launches that it makes."""

import functools
from collections.abc import Callable, Sequence

import torch
import vllm._moe_C_stable_libtorch  # noqa: F401 (it registers `torch.ops._moe_C`)

from ..matrices import BLOCK, E4M3, Fp4Matrix, Fp8Matrix, WeightOnlyMatrix
from ..models import CLAMP_ALPHA, CLAMP_LIMIT, ExpertModel
from . import Experts, Routed
from .vllm_products import MARLIN_LOCKS_PER_SM, MarlinWeights, marlin_packed, scalar_type

# Marlin takes the narrowest tile that an expert's mean load leaves a tenth of.
MARLIN_TILES, MARLIN_WIDEST_TILE, MARLIN_LOAD = (8, 16, 32, 48), 64, 0.9
# For Marlin, vLLM pads an MXFP4 block's sizes to multiples of these.
MARLIN_MXFP4_HIDDEN, MARLIN_MXFP4_WIDTH = 256, 128
# `grouped_topk`'s number for a sigmoid.
SIGMOID = 1

Pair = tuple[torch.Tensor, torch.Tensor]


def _allocator(device: torch.device) -> Callable[..., torch.Tensor]:
    def empty(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device=device)

    return empty


def _stacked(matrix: Fp8Matrix, experts: int) -> Pair:
    """A copy, with an axis for the experts."""
    values, scales = (each.unflatten(0, (experts, -1)) for each in (matrix.values, matrix.scales))
    return values.clone(), scales.clone()


def _by_block(x: torch.Tensor) -> Pair:
    from vllm.model_executor.layers.quantization.utils.fp8_utils import per_token_group_quant_fp8

    return per_token_group_quant_fp8(x, BLOCK, use_ue8m0=False)


def _marlin_experts(matrix: WeightOnlyMatrix, experts: int, n: int, k: int) -> MarlinWeights:
    """With an axis for the experts. MXFP4's are padded to `[n, k]`."""

    def stacked(parts: Sequence[torch.Tensor]) -> torch.Tensor:
        # As bytes, since PyTorch does little with 8-bit floats.
        return torch.stack([part.view(torch.uint8) for part in parts]).view(parts[0].dtype)

    packed = [
        marlin_packed(each.padded(n, k) if isinstance(each, Fp4Matrix) else each, "bf16")
        for each in matrix.chunks(experts)
    ]
    return MarlinWeights._make(
        None if parts[0] is None else stacked(parts) for parts in zip(*packed, strict=True)
    )


def marlin(model: ExpertModel, gate_up: WeightOnlyMatrix, down: WeightOnlyMatrix) -> Experts:
    from vllm.model_executor.layers.fused_moe.moe_align_block_size import moe_align_block_size
    from vllm.model_executor.layers.quantization.utils.marlin_utils import marlin_make_workspace_new

    hidden, width = model.hidden, model.width
    if isinstance(gate_up, Fp4Matrix):
        gate_up = gate_up.interleaved(model.experts)
        hidden += -hidden % MARLIN_MXFP4_HIDDEN
        width += -width % MARLIN_MXFP4_WIDTH
    first = _marlin_experts(gate_up, model.experts, 2 * width, hidden)
    second = _marlin_experts(down, model.experts, hidden, width)
    code_type, empty = scalar_type(down), _allocator(down.codes.device)
    locks = marlin_make_workspace_new(down.codes.device, MARLIN_LOCKS_PER_SM)
    # No atomics, f32 sums, integer zero points, and the kernel's own choice of launch shape.
    settings = (False, True, False, -1, -1, -1)

    def for_tokens(m: int) -> Callable[[Routed], torch.Tensor]:
        rows = m * model.top_k
        fitting = (tile for tile in MARLIN_TILES if rows / model.experts / tile < MARLIN_LOAD)
        tile = next(fitting, MARLIN_WIDEST_TILE)
        both, gated = empty(rows, 2 * width), empty(rows, width)
        each, out = empty(rows, hidden), empty(m, hidden)

        # Only the warm-up pads x, as a compiled model may fold that into the kernel before.
        @functools.cache
        def padded(x: torch.Tensor) -> torch.Tensor:
            return torch.nn.functional.pad(x, (0, hidden - model.hidden))

        def launch(tokens: Routed) -> torch.Tensor:
            aligned = moe_align_block_size(
                tokens.ids, tile, model.experts, None, ignore_invalid_experts=True
            )

            def product(
                x: torch.Tensor, y: torch.Tensor, w: MarlinWeights, top_k: int, last: bool
            ) -> None:
                torch.ops._moe_C.moe_wna16_marlin_gemm(
                    *(x, y, *w, locks, *aligned, tokens.weights),
                    *(tile, top_k, last, code_type, len(x), y.shape[1], x.shape[1], *settings),
                )

            product(padded(tokens.x), both, first, model.top_k, False)
            if model.clamped:
                torch.ops._C.swigluoai_and_mul(gated, both, CLAMP_ALPHA, CLAMP_LIMIT)
            else:
                torch.ops._C.silu_and_mul(gated, both)
            product(gated, each, second, 1, True)
            torch.ops._moe_C.moe_sum(each.view(m, model.top_k, -1), out, None, None)
            return out[:, : model.hidden]

        return launch

    return for_tokens


def triton(model: ExpertModel, gate_up: Fp8Matrix, down: Fp8Matrix) -> Experts:
    """With the settings that vLLM ships for this card and shape, or else its defaults."""
    import triton.language as tl
    from vllm.model_executor.layers.fused_moe.fused_moe import (
        _prepare_expert_assignment,
        invoke_fused_moe_triton_kernel,
        try_get_optimal_moe_config,
    )

    first, second = _stacked(gate_up, model.experts), _stacked(down, model.experts)
    empty, top_k, blocks = _allocator(down.values.device), model.top_k, [BLOCK, BLOCK]
    unused = ["use_int8_w8a8", "use_int8_w8a16", "use_int4_w4a16"]
    settings = dict.fromkeys([*unused, "per_channel_quant", "per_out_ch_quant"], False)

    def for_tokens(m: int) -> Callable[[Routed], torch.Tensor]:
        shapes = first[0].shape, second[0].shape
        config = try_get_optimal_moe_config(*shapes, top_k, "fp8_w8a8", m, block_shape=blocks)
        both, each = empty(m, top_k, 2 * model.width), empty(m, top_k, model.hidden)
        gated = empty(m * top_k, model.width, dtype=E4M3)
        scales = empty(m * top_k, model.width // BLOCK, dtype=torch.float32)
        out = empty(m, model.hidden)

        def launch(tokens: Routed) -> torch.Tensor:
            x = _by_block(tokens.x)
            aligned = _prepare_expert_assignment(
                tokens.ids, config, m, top_k, model.experts, None, block_shape=blocks
            )

            def product(x: Pair, y: torch.Tensor, w: Pair, top_k: int, last: bool) -> None:
                invoke_fused_moe_triton_kernel(
                    *(x[0], w[0], y, x[1], w[1], tokens.weights if last else None),
                    *(*aligned, last, top_k, config),
                    compute_type=tl.bfloat16,
                    use_fp8_w8a8=True,
                    block_shape=blocks,
                    **settings,
                )

            product(x, both, first, top_k, False)
            rows = both.flatten(0, 1)
            torch.ops._C.silu_and_mul_per_block_quant(gated, rows, scales, BLOCK, None, False)
            product((gated, scales), each, second, 1, True)
            torch.ops._moe_C.moe_sum(each, out, None, None)
            return out

        return launch

    return for_tokens


def deepgemm(model: ExpertModel, gate_up: Fp8Matrix, down: Fp8Matrix) -> Experts:
    from vllm.model_executor.layers.fused_moe.deep_gemm_utils import (
        compute_aligned_M_and_alignment,
        deepgemm_moe_permute,
        deepgemm_unpermute_and_reduce,
    )
    from vllm.model_executor.layers.quantization.utils.fp8_utils import (
        silu_mul_per_token_group_quant_fp8_colmajor,
    )
    from vllm.third_party import deep_gemm

    deep_gemm.set_pdl(True)
    first, second = _stacked(gate_up, model.experts), _stacked(down, model.experts)
    empty = _allocator(down.values.device)

    def product(x: Pair, y: torch.Tensor, w: Pair, ends: torch.Tensor) -> None:
        deep_gemm.m_grouped_fp8_gemm_nt_contiguous(
            x, w, y, ends, disable_ue8m0_cast=True, use_psum_layout=True
        )

    def for_tokens(m: int) -> Callable[[Routed], torch.Tensor]:
        rows, _ = compute_aligned_M_and_alignment(m, model.top_k, model.experts, BLOCK, None)
        sorted_x = empty(rows, model.hidden, dtype=torch.uint8).zero_().view(E4M3)
        both, gated = empty(rows, 2 * model.width), empty(rows, model.width, dtype=E4M3)
        each, out = empty(rows, model.hidden), empty(m, model.hidden)

        def launch(tokens: Routed) -> torch.Tensor:
            values, scales, ends, places, _ = deepgemm_moe_permute(
                *(*_by_block(tokens.x), tokens.ids, model.experts, None, None),
                aq_out=sorted_x,
                use_psum_layout=True,
            )
            product((values, scales), both, first, ends)
            inner = silu_mul_per_token_group_quant_fp8_colmajor(
                both, gated, use_ue8m0=False, expert_ends=ends, expert_alignment=BLOCK
            )
            product(inner, each, second, ends)
            deepgemm_unpermute_and_reduce(each, tokens.ids, tokens.weights, places, None, out)
            return out

        return launch

    return for_tokens


def route(
    model: ExpertModel, x: torch.Tensor, weights: torch.Tensor, correction: torch.Tensor | None
) -> Pair:
    """cuBLAS and a top-k kernel. Gives the ids and their weights. DeepSeek's logits are f32."""
    if model.groups:
        logits = torch.mm(x, weights.T, out_dtype=torch.float32)
        shares, ids = torch.ops._moe_C.grouped_topk(
            *(logits, model.groups, model.kept_groups, model.top_k, True, model.scale),
            *(correction, SIGMOID, None),
        )
        return ids, shares
    kinds = torch.float32, torch.int32, torch.int32
    shares, ids, sources = (x.new_empty((len(x), model.top_k), dtype=kind) for kind in kinds)
    torch.ops._moe_C.topk_softmax(shares, ids, sources, torch.mm(x, weights.T), True, None, None)
    return ids, shares
