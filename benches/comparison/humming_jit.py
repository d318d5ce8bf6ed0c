"""Humming's settings, and a second process that compiles its kernels ahead of their cases.

Left alone, Humming compiles a kernel for every M at a layer's first call. We ask its heuristics
which one it would run for each M of ours, and compile only those.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from .case import BLOCK_OPS, MIXED_OPS, MOE_OPS, Case
from .models import EXPERT_MODELS, MODELS

WEIGHTS: dict[str, dict[str, Any]] = {
    "int4": {"dtype": "int4", "group_size": 128},
    "int4-zeros": {"dtype": "int4", "group_size": 128, "has_zero_point": True},
    "int8": {"dtype": "int8"},
    "ternary": {"dtype": "int2"},
    "fp8-channel": {"dtype": "float8e4m3"},
    "mxfp4": {"b_dtype": "float4e2m1", "bs_dtype": "float8e8m0", "weight_scale_group_size": 32},
    "nvfp4": {
        "b_dtype": "float4e2m1",
        "bs_dtype": "float8e4m3",
        "weight_scale_group_size": 16,
        "weight_scale_2_type": "tensor",
    },
}
INPUTS = {"int8": "int8", "e4m3": "float8e4m3"}
_compiler: subprocess.Popen[bytes] | None = None


def empty_layer(op: str, n: int, k: int, dtype: str) -> Any:
    import torch
    from humming.layer import HummingLayer

    return HummingLayer(
        shape_n=n,
        shape_k=k,
        weight_config=dict(WEIGHTS[op]),
        input_config={"dtype": INPUTS[dtype]} if dtype in INPUTS else None,
        pad_n_to_multiple=128,
        torch_dtype=torch.float16 if dtype == "f16" else torch.bfloat16,
    )


def tuning(config: Any, m: int) -> str:
    """What Humming's own table holds for M. The table's steps are powers of two, then eights."""
    from humming.tune import get_heuristics_config

    step = 1 << (m - 1).bit_length() if m <= 8 else -(-m // 8) * 8
    return json.dumps(get_heuristics_config(config, shape_m=step))


def jobs_for(cases: list[Case]) -> list[tuple[str, int, int, str, int]]:
    """Each product's operation, N, K, type of x and M; or a step between products, with no K.

    An expert block has neither N nor K, and its model in the type's place.
    """
    jobs = []
    for case in (case for case in cases if "humming" in case.peers):
        if case.op in MOE_OPS:
            jobs.append((case.op, 0, 0, case.model, case.m))
            continue
        if case.op not in BLOCK_OPS:
            op, dtype = MIXED_OPS.get(case.op, (case.op, case.dtype))
            jobs.append((op, case.n, case.k, dtype, case.m))
            continue
        model, (op, dtype) = MODELS[case.model], BLOCK_OPS[case.op]
        jobs += [(op, n, k, dtype, case.m) for n, k in model.layers]
        jobs.append((model.activation, model.mlp, 0, dtype, 1))
        if dtype == "e4m3":
            jobs.append(("quantise", model.query_width, 0, dtype, 1))
    return list(dict.fromkeys(jobs))


@contextlib.contextmanager
def in_background(cases: list[Case], device: str) -> Iterator[None]:
    """Humming's cache has locks, so a case that comes early waits for its kernel or builds it."""
    global _compiler
    if jobs := jobs_for(cases):
        _compiler = subprocess.Popen(
            [sys.executable, "-m", __name__, device, json.dumps(jobs)],
            cwd=Path(__file__).parents[1],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            process_group=0,
        )
    try:
        yield
    finally:
        stop()


def wait() -> None:
    if _compiler is not None:
        _compiler.wait()


def stop() -> None:
    """Ends the compiling process, and its workers."""
    if _compiler is not None and _compiler.poll() is None:
        os.killpg(_compiler.pid, signal.SIGKILL)
        _compiler.wait()


def _compile(device: str, jobs: list[tuple[str, int, int, str, int]]) -> None:
    import torch
    from humming.kernel.humming import HummingKernel
    from humming.transform import prepare_layer_config

    from .glue import empty_rows
    from .peers import humming_glue

    index = torch.device(device).index or 0
    torch.cuda.set_device(index)

    def repacker(op: str, dtype: str) -> None:
        torch.cuda.set_device(index)
        layer = empty_layer(op, 256, 256, dtype).cuda()
        layer.weight.zero_()
        layer.transform()

    def between(step: str, width: int, dtype: str) -> None:
        torch.cuda.set_device(index)
        out = empty_rows(1, width, dtype == "e4m3", torch.device("cuda", index))
        x = out.values.new_zeros(
            (1, width if step == "quantise" else 2 * width), dtype=torch.bfloat16
        )
        if step == "quantise":
            humming_glue.quantise(x, out)
        else:
            humming_glue.gate(x, step, out)

    configs = {}
    started: set[tuple[str, ...]] = set()
    # Two cores stay free for the timing process.
    with ThreadPoolExecutor(max(1, (os.cpu_count() or 1) - 2)) as pool:
        for op, n, k, dtype, m in jobs:
            if op in MOE_OPS:
                with contextlib.suppress(Exception):
                    from .peers.humming_experts import kernels_of

                    for each in set(kernels_of(op, EXPERT_MODELS[dtype], m, index)) - started:
                        started.add(each)
                        pool.submit(HummingKernel.prepare_kernels, *each, device=index)
                continue
            if op not in WEIGHTS:
                pool.submit(between, op, n, dtype)
                continue
            if (op, dtype) not in started:
                started.add((op, dtype))
                pool.submit(repacker, op, dtype)
            # Whatever fails here fails again in its case, which reports it.
            with contextlib.suppress(Exception):
                if (op, n, k, dtype) not in configs:
                    layer = empty_layer(op, n, k, dtype)
                    configs[op, n, k, dtype] = prepare_layer_config(
                        n,
                        k,
                        layer.weight_schema,
                        layer.input_schema,
                        pad_n_to_multiple=layer.pad_n_to_multiple,
                        torch_dtype=layer.torch_dtype,
                    )
                config = configs[op, n, k, dtype]
                kernel = (config.to_str(), tuning(config, m))
                if kernel not in started:
                    started.add(kernel)
                    pool.submit(HummingKernel.prepare_kernels, kernel[0], None, kernel[1], index)


if __name__ == "__main__":
    os.nice(10)
    try:
        _compile(sys.argv[1], json.loads(sys.argv[2]))
    except ImportError as error:
        sys.exit(f"Humming is missing ({error}); pip install humming-kernels")
