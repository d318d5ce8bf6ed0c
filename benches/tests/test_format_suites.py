"""The `w8a8`, `w4a8`, `fp8-a16`, `plain` and `gguf` suites. `test_comparison.py` runs lowbit's side."""

import importlib.util
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from test_comparison import filled, run

from comparison import humming_jit
from comparison.case import GGUF_OPS, MIXED_OPS
from comparison.cases import SUITES, select
from comparison.gguf import GgufMatrix
from comparison.matrices import E4M3
from comparison.measures import against_own_integers
from comparison.models import LLAMA, MODELS
from comparison.report import summary
from comparison.results import Cell, Results
from comparison.runner import PROBLEMS
from comparison.targets import verdicts

CPU = torch.device("cpu")


def small_case(suite):
    return replace(SUITES[suite][0], m=5, n=64, k=512)


def quantiser(top):
    def quantise(codes, x, scales, _):
        values = x / scales.copy_(x.float().abs().amax(1, keepdim=True) / top)
        codes.copy_(values if codes.dtype == E4M3 else values.round())

    return quantise


def scaled_mm(out, x, weights, x_scales, w_scales, bias):
    assert x.dtype == weights.dtype and weights.T.is_contiguous()
    out.copy_(x.float() @ weights.float() * x_scales * w_scales.T)


def signed_nibbles(words):
    return torch.stack([words << shift >> 28 for shift in range(28, -1, -4)], 1).flatten(0, 1)


def w4a8_mm(x, codes, by_group, group, by_row, x_scales, out_type, schedule):
    assert x.dtype == by_group.dtype == E4M3
    weights = (codes * by_group.float().repeat_interleave(group, 0)).to(E4M3)
    return (x.float() @ weights.float() * x_scales * by_row.T).bfloat16()


@pytest.fixture
def cutlass_on_the_cpu(monkeypatch):
    """The real packing and calls, over stand-ins for vLLM's kernels."""
    kernels = SimpleNamespace(
        dynamic_scaled_int8_quant=quantiser(127),
        dynamic_per_token_scaled_fp8_quant=quantiser(448),
        cutlass_scaled_mm=scaled_mm,
        cutlass_encode_and_reorder_int4b=signed_nibbles,
        cutlass_pack_scale_fp8=lambda scales: scales,
        cutlass_w4a8_mm=w4a8_mm,
    )
    monkeypatch.setattr(torch.ops, "_C", kernels)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    for name in ("vllm", "vllm._C_stable_libtorch", "vllm.scalar_type"):
        monkeypatch.setitem(sys.modules, name, SimpleNamespace(scalar_types=None))
    # Not by `import`, which would leave these for tests that need vLLM to be missing.
    for name in ("vllm_glue", "vllm_products"):
        spec = importlib.util.find_spec(f"comparison.peers.{name}")
        monkeypatch.setitem(sys.modules, spec.name, importlib.util.module_from_spec(spec))
        spec.loader.exec_module(sys.modules[spec.name])
    return kernels


@pytest.mark.parametrize("suite", ["w8a8", "w4a8", "fp8-channel"])
def test_cutlass_gets_operands_that_give_the_product(suite, cutlass_on_the_cpu, tmp_path):
    case = small_case(suite)
    results = run([case], tmp_path / "out.json", without=["humming", "cublaslt"])
    assert results.time(case) and results.time(case, "cutlass"), results.rows


def test_the_looser_check_still_refuses_misread_codes(cutlass_on_the_cpu, tmp_path):
    cutlass_on_the_cpu.cutlass_encode_and_reorder_int4b = lambda words: signed_nibbles(words) | 1
    case = small_case("w4a8")
    results = run([case], tmp_path / "out.json", without=["humming"])
    assert "wrong result" in results.cell(case, "cutlass").failure


@pytest.mark.parametrize("suite", [*MIXED_OPS, "plain"])
def test_a_suite_has_the_format_that_it_is_named_after(suite):
    assert PROBLEMS[suite](small_case(suite), CPU).weights().format == suite


@pytest.mark.parametrize(
    "op, runs_as, bits",
    [
        ("q4_0", "int4", 4.5),
        ("q8_0", "int8", 8.5),
        ("q4_k", "q4_k", 4.5),
        ("q5_k", "q5_k", 5.5),
        ("q6_k", "q6_k", 6.5625),
    ],
)
def test_random_blocks_load_as_weights_of_a_trained_size(op, runs_as, bits):
    torch.manual_seed(0)
    matrix = GgufMatrix.random(op, 64, 512, CPU)
    weights, values = matrix.for_lowbit(), matrix.logical()
    assert (weights.format, weights.shape, matrix.nbytes) == (runs_as, (64, 512), 64 * 64 * bits)
    assert 0.01 < values.std() < 0.05 and abs(values.mean()) < values.std() / 5


def test_humming_compiles_each_product_ahead_for_its_type_of_x():
    for suite, (op, dtype) in MIXED_OPS.items():
        jobs = humming_jit.jobs_for(SUITES[suite])
        assert len(jobs) == 5 * 4 * 6 and (op, 4096, 4096, dtype, 1) in jobs
        assert op in humming_jit.WEIGHTS


def test_plain_has_each_models_head():
    assert len(set(SUITES["plain"])) == len(MODELS) * 5 * 6
    assert select(["plain"], [(128256, 4096)], models=[LLAMA])


@pytest.mark.parametrize("suite, prompt", [*((op, 1) for op in MIXED_OPS), ("plain", 0.95)])
def test_the_targets_against_peers(suite, prompt):
    def judged(decode, prompt):
        results = filled(suite, lowbit=1)
        for case, cells in results.rows.items():
            cells |= {peer: Cell(decode if case.m <= 16 else prompt) for peer in case.peers}
        return [each["verdict"] for each in verdicts(results)]

    assert judged(1.06, prompt + 0.01) == ["met", "met", "met"]
    assert judged(1.04, prompt - 0.01) == ["MISSED", "MISSED", "met"]
    assert judged(0.92, 2) == ["MISSED", "met", "MISSED"]


def gguf_results(decode, prompt):
    """Types with these shares of their best yardstick's bytes in the same time."""
    stored = {("int4", "g128"): 100, ("int4", "g32"): 110, ("int8", ""): 200}
    best, results = {"int4": 110, "int8": 200}, Results()
    for case in SUITES["gguf"]:
        share = decode if case.m <= 16 else prompt
        size = stored.get((case.op, case.form)) or share * best[GGUF_OPS[case.op]]
        results.rows[case] = {"lowbit": Cell(10, notes={"weight_bytes": size})}
    return results


def test_gguf_types_are_judged_for_each_byte_against_the_best_form():
    met, missed = gguf_results(0.91, 0.86), gguf_results(0.89, 0.84)
    assert [each["verdict"] for each in verdicts(met)] == ["met", "met"]
    assert [each["verdict"] for each in verdicts(missed)] == ["MISSED", "MISSED"]
    (line,) = (line for line in summary(met).splitlines() if line.startswith("gguf q6_k"))
    assert "int8 for each byte, M to 16 0.91x" in line and "above 16 0.86x" in line


def test_a_missing_yardstick_leaves_doubt():
    results = gguf_results(1, 1)
    yardstick = next(case for case in results.rows if case.form == "g32")
    del results.rows[yardstick]
    assert against_own_integers(results, replace(yardstick, op="q4_k", form="")) is None
    assert [each["verdict"] for each in verdicts(results)] == ["incomplete", "met"]
