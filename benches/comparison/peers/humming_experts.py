"""Humming's expert block, with the launches that vLLM makes when it has all the experts."""

import functools
import json
from collections.abc import Callable
from typing import Any

import torch
from humming import ops
from humming.forward import humming_forward, may_process_input
from humming.schema import HummingInputSchema, HummingWeightSchema
from humming.transform import prepare_and_transform_humming_tensors, prepare_layer_config
from humming.tune import get_heuristics_config

from ..humming_jit import WEIGHTS
from ..matrices import E4M3, Fp4Matrix, Fp8Matrix, IntMatrix, Matrix
from ..models import CLAMP_ALPHA, CLAMP_LIMIT, ExpertModel
from . import Experts, Routed

# For each operation, the schemas of the weights and of x.
SCHEMAS: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "int4-moe": ({"b_dtype": "uint4", "weight_scale_group_size": 128}, {}),
    "fp8-moe": (
        {"b_dtype": "float8e4m3", "weight_scale_group_size": 128, "weight_scale_group_size_n": 128},
        {"a_dtype": "float8e4m3", "input_scale_group_size": 128},
    ),
    "mxfp4-moe": (WEIGHTS["mxfp4"], {}),
}
COMPUTE = json.dumps({"use_batch_invariant": False, "use_f16_accum": False, "gemm_type": "indexed"})
SWIGLU = {
    "activation_type": "binary_split",
    "activation_impl": "b * __fdividef(a, 1.f + __expf(-a))",
}
CLAMPED = {
    "activation_type": "binary_interleaved",
    "activation_impl": (
        f"(fminf(fmaxf(b, -{CLAMP_LIMIT}f), {CLAMP_LIMIT}f) + 1.f) * __fdividef("
        f"fminf(a, {CLAMP_LIMIT}f), 1.f + __expf(-{CLAMP_ALPHA}f * fminf(a, {CLAMP_LIMIT}f)))"
    ),
}


def _layer(op: str, experts: int, n: int, k: int, device: torch.device | int) -> dict[str, Any]:
    weights, x = SCHEMAS[op]
    return {
        "shape_n": n,
        "shape_k": k,
        "weight_schema": HummingWeightSchema(**weights),
        "input_schema": HummingInputSchema(**x),
        "num_experts": experts,
        "pad_n_to_multiple": 256,
        "pad_k_to_multiple": 128,
        "has_bias": op == "mxfp4-moe",
        "torch_dtype": torch.bfloat16,
        "device": device,
    }


def _tuning(config: Any, rows: int) -> dict[str, Any]:
    """The entry of Humming's own table. Given only that one, it compiles only that one."""
    table = get_heuristics_config(layer_config=config, gemm_type="indexed")
    return next(entry for low, high, entry in table if low < rows <= high)


def kernels_of(op: str, model: ExpertModel, m: int, device: int) -> list[tuple[str, str, str]]:
    """The arguments that compile each product's kernel ahead."""
    layers = (_layer(op, model.experts, n, k, device) for n, k in model.products)
    configs = (prepare_layer_config(**layer) for layer in layers)
    return [(c.to_str(), COMPUTE, json.dumps(_tuning(c, m * model.top_k))) for c in configs]


def _packed(matrix: Matrix, experts: int) -> tuple[Any, dict[str, torch.Tensor]]:
    bias: dict[str, torch.Tensor] = {}
    if isinstance(matrix, Fp4Matrix):
        op, words, scales, bias = "mxfp4-moe", matrix.words(), matrix.scales, {"bias": matrix.bias}
    elif isinstance(matrix, IntMatrix):
        op, words, scales = "int4-moe", matrix.words(), matrix.scales.bfloat16()
    else:
        op, words, scales = "fp8-moe", matrix.values.view(torch.int32), matrix.scales
    stored = {"weight": words, "weight_scale": scales} | bias
    stored = {name: tensor.unflatten(0, (experts, -1)).clone() for name, tensor in stored.items()}
    layer = _layer(op, experts, matrix.shape[0] // experts, matrix.shape[1], words.device)
    config, tensors = prepare_and_transform_humming_tensors(stored, **layer)
    locks = words.new_zeros(ops.get_stream_k_locks_numel(words.device))
    return config, tensors | {"locks": locks}


def _input(config: Any, x: torch.Tensor, out: torch.Tensor, **options: str) -> dict[str, Any]:
    x, by_group, by_token = may_process_input(config, x, outputs=out, **options)
    scales = by_group if config.input_quant_mode.has_group_scale else by_token
    return {"inputs": x, "input_scale": scales}


def humming(model: ExpertModel, gate_up: Matrix, down: Matrix) -> Experts:
    from vllm.model_executor.layers.fused_moe.moe_align_block_size import moe_align_block_size
    from vllm.model_executor.layers.fused_moe.moe_fused_mul_sum import moe_fused_mul_sum

    from . import vllm_experts  # noqa: F401 (it registers the kernels that these two call)

    if isinstance(gate_up, Fp4Matrix):
        gate_up = gate_up.interleaved(model.experts)
    activation = CLAMPED if model.clamped else SWIGLU
    layers = [_packed(matrix, model.experts) for matrix in (gate_up, down)]
    x_dtype = E4M3 if isinstance(down, Fp8Matrix) else torch.bfloat16
    empty = functools.partial(torch.empty, dtype=torch.bfloat16, device=down.scales.device)

    def for_tokens(m: int) -> Callable[[Routed], torch.Tensor]:
        rows = m * model.top_k
        tunings = [_tuning(config, rows) for config, _ in layers]
        tiles = [tuning["block_shape"][0] for tuning in tunings]
        quantised, gated = (
            empty(s, dtype=x_dtype) for s in [(m, model.hidden), (rows, model.width)]
        )
        both, each = empty(rows, 2 * model.width), empty(rows, model.hidden)
        out = empty(m, model.hidden)

        def launch(tokens: Routed) -> torch.Tensor:
            aligned = {
                tile: moe_align_block_size(
                    tokens.ids, tile, model.experts, None, ignore_invalid_experts=True
                )
                for tile in dict.fromkeys(tiles)
            }

            def product(at: int, x: dict[str, Any], y: torch.Tensor, top_k: int) -> None:
                sorted_ids, expert_ids, padded = aligned[tiles[at]]
                humming_forward(
                    layers[at][0],
                    outputs=y,
                    top_k=top_k,
                    valid_shape_m=rows,
                    sorted_ids=sorted_ids,
                    expert_ids=expert_ids,
                    num_tokens_padded=padded,
                    compute_config=COMPUTE,
                    tuning_config=json.dumps(tunings[at]),
                    **x,
                    **layers[at][1],
                )

            x = (
                _input(layers[0][0], tokens.x, quantised)
                if x_dtype == E4M3
                else {"inputs": tokens.x}
            )
            product(0, x, both, model.top_k)
            product(1, _input(layers[1][0], both, gated, **activation), each, 1)
            return moe_fused_mul_sum(each.view(m, model.top_k, -1), tokens.weights, out, tokens.ids)

        return launch

    return for_tokens
