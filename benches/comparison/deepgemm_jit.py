"""Fills DeepGEMM's cache. Left alone, it stops a run for `nvcc` at each new shape and tile.

It compiles only what it launches, so this uses the GPU, and must not run beside a timing.
"""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

from .case import MLP_OP, MOE_OPS, Case

# Each has a CUDA context, and the operands of one product.
MOST_PROCESSES = 16


def jobs_for(cases: list[Case]) -> list[tuple[int, int, int]]:
    """Each dense product's M, N and K. By M, so that jobs which share a kernel are far apart."""
    jobs = set()
    for case in cases:
        if "deepgemm" in case.peers and case.op not in MOE_OPS:
            m, n, k = case.m, case.n, case.k
            jobs |= {(m, 2 * n, k), (m, k, n)} if case.op == MLP_OP else {(m, n, k)}
    return sorted(jobs)


def compile_all(cases: list[Case], device: str) -> None:
    """Whatever fails here fails again in its case, so this only prints the reasons."""
    count = min(os.cpu_count() or 1, MOST_PROCESSES)
    with ProcessPoolExecutor(count, multiprocessing.get_context("spawn")) as pool:
        launches = [pool.submit(_launch, device, *job) for job in jobs_for(cases)]
    for reason in {repr(error) for each in launches if (error := each.exception())}:
        print(f"DeepGEMM did not compile: {reason}")


def _launch(device: str, m: int, n: int, k: int) -> None:
    import torch

    from . import peers
    from .matrices import BLOCK, E4M3, Fp8Matrix

    def zeros(*shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.zeros(shape, dtype=dtype, device=device)

    torch.cuda.set_device(torch.device(device).index or 0)
    torch.cuda.empty_cache()
    matrix = Fp8Matrix(zeros(n, k, dtype=torch.uint8).view(E4M3), zeros(n // BLOCK, k // BLOCK))
    x = peers.Rows(zeros(m, k, dtype=torch.uint8).view(E4M3), zeros(k // BLOCK, m).T)
    peers.pack("deepgemm", matrix, "e4m3", 1)(0, x, zeros(m, n, dtype=torch.bfloat16))
    torch.cuda.synchronize()
