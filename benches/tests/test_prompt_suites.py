"""The suites of prompts and batches. `test_comparison.py` runs lowbit's side of each."""

import importlib.util
import sys
from dataclasses import replace
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch
from test_comparison import filled, run, script

from comparison import deepgemm_jit, humming_jit
from comparison.block_fp8 import by_block
from comparison.cases import DEFAULT_SUITES, PROMPT_SUITES, SUITES, by_layer, select
from comparison.forms import INT4_FORMS
from comparison.mlp import PASSES
from comparison.models import HELD_OUT
from comparison.peers import Rows
from comparison.reference import gated
from comparison.report import summary
from comparison.results import Cell, rivals
from comparison.runner import PROBLEMS
from comparison.targets import verdicts
from lowbit import Linear

CPU = torch.device("cpu")


def small_case(suite, **fields):
    """K has three blocks, which cuBLASLt needs padded."""
    return replace(SUITES[suite][0], **{"m": 12, "n": 256, "k": 384} | fields)


def by_columns(scales):
    """What a kernel sees that takes the scales for dense columns."""
    return scales.as_strided(scales.shape, (1, len(scales)))


def block_product(x, x_scales, weights, w_scales):
    assert x.is_contiguous() and weights.is_contiguous() and w_scales.is_contiguous()
    weights = Rows(weights, w_scales.repeat_interleave(128, 0)).logical()
    return (Rows(x, by_columns(x_scales)).logical() @ weights.T).bfloat16()


def scaled_mm(x, weights, x_scales, x_recipe, w_scales, w_recipe, output_dtype):
    blocks = x.shape[1] // 128
    assert (x_recipe.name, w_recipe.name) == ("BlockWise1x128", "BlockWise128x128")
    assert w_scales.stride() == (1, len(w_scales)) == (1, -(-blocks // 4) * 4)
    return block_product(x, x_scales, weights.T, w_scales[:blocks].T.contiguous())


def quantise(x, group, column_major_scales, use_ue8m0):
    assert group == 128 and column_major_scales and not use_ue8m0
    return by_block(x).with_column_scales()


def write_gated(both, values, scales):
    rows = by_block(gated(both.float(), "silu"))
    values.copy_(rows.values)
    by_columns(scales).copy_(rows.scales)


def cuda_pass(values, both, scales, group, bound, transposed):
    assert transposed
    write_gated(both, values, scales)


def persistent_pass(both, counts, values, scales, use_ue8m0, limit):
    assert counts.tolist() == [both.shape[1]] and scales.stride() == (scales.numel(), 1, counts[0])
    write_gated(both[0], values[0], scales[0])


class TritonPass:
    def __getitem__(self, grid):
        def launch(both, values, scales, ends, m, width, BLOCK_M, EXPERT_ALIGNMENT, **others):
            covered = grid[0] * BLOCK_M
            assert (min(covered, ends.item()) if EXPERT_ALIGNMENT else covered) == m == len(both)
            assert grid[1] * 256 == width and others["y_s_col_stride"] == scales.stride(1)
            write_gated(both, values, scales)

        return launch


@pytest.fixture
def peers_on_the_cpu(monkeypatch):
    """The real packing and calls, over stand-ins for the kernels that read scales as those do."""
    kernels = SimpleNamespace(
        cutlass_scaled_mm=lambda out, x, w, x_scales, w_scales, bias: out.copy_(
            block_product(x, x_scales, w.T, w_scales.T)
        ),
        silu_and_mul_per_block_quant=cuda_pass,
        persistent_masked_m_silu_mul_quant=persistent_pass,
    )
    vllm = SimpleNamespace(
        scalar_types=None,
        per_token_group_quant_fp8=quantise,
        _silu_mul_per_token_group_quant_fp8_colmajor=TritonPass(),
        deep_gemm=SimpleNamespace(
            set_pdl=lambda on: None,
            fp8_gemm_nt=lambda x, w, out, disable_ue8m0_cast: out.copy_(block_product(*x, *w)),
        ),
    )
    monkeypatch.setattr(torch.ops, "_C", kernels)
    monkeypatch.setattr(torch.nn.functional, "scaled_mm", scaled_mm)
    utilities = ".model_executor.layers.quantization.utils.fp8_utils"
    for name in ("", "._C_stable_libtorch", ".scalar_type", ".third_party", utilities):
        monkeypatch.setitem(sys.modules, f"vllm{name}", vllm)
    # Not by `import`, which would leave these for tests that need vLLM to be missing.
    for name in ("vllm_glue", "vllm_products", "vllm_blocks"):
        spec = importlib.util.find_spec(f"comparison.peers.{name}")
        monkeypatch.setitem(sys.modules, spec.name, importlib.util.module_from_spec(spec))
        spec.loader.exec_module(sys.modules[spec.name])
    return kernels


@pytest.mark.parametrize("dtype", ["e4m3", "bf16"])
def test_block_peers_get_operands_that_give_the_product(dtype, peers_on_the_cpu, tmp_path):
    case = small_case("prompts-block", dtype=dtype)
    results = run([case], tmp_path / "out.json", without=[])
    assert all(results.time(case, name) for name in ("lowbit", *case.peers)), results.rows


def test_scales_in_the_wrong_layout_fail_the_looser_check(peers_on_the_cpu, monkeypatch, tmp_path):
    monkeypatch.setattr(sys.modules["comparison.peers.vllm_blocks"], "quantise", by_block)
    case = small_case("prompts-block", dtype="bf16")
    results = run([case], tmp_path / "out.json", without=["lowbit"])
    assert all("wrong result" in results.cell(case, name).failure for name in case.peers)


@pytest.mark.parametrize("m", [12, 24])
@pytest.mark.parametrize("name", PASSES)
def test_the_peers_mlp_is_right_with_each_pass(name, m, peers_on_the_cpu, tmp_path):
    case = small_case("mlp", m=m)
    results = run([case], tmp_path / "out.json", without={"lowbit", *PASSES} - {name})
    cell = results.cell(case, "deepgemm")
    assert cell.microseconds and cell.notes == {"pass": name}, results.rows


def test_a_bad_pass_is_reported_and_never_chosen(peers_on_the_cpu, tmp_path):
    peers_on_the_cpu.silu_and_mul_per_block_quant = lambda *operands: None
    case = small_case("mlp")
    results = run([case], tmp_path / "out.json", without=["lowbit"])
    assert "wrong result" in results.cell(case, "cuda-pass").failure
    assert results.time(case, "deepgemm")


def test_every_block_peer_takes_every_case():
    for case in (*SUITES["prompts-block"], *SUITES["mlp"], *SUITES["block"]):
        assert case.m % 4 == case.n % 128 == case.k % 128 == 0


@pytest.mark.parametrize("op", ["int4", "block"])
def test_only_the_invariant_contender_is_invariant(op, monkeypatch):
    case = small_case("invariant", op=op)
    problem = PROBLEMS[op](case, CPU)
    problem.start(case)
    monkeypatch.setattr(Linear, "describe", lambda self, m: self._engine.batch_invariant)
    modes = [problem.contenders(name)[0].notes["kernel"] for name in ("invariant", "lowbit")]
    assert modes == [True, False]


@pytest.mark.parametrize("name", ["f16-zeros", "act-order"])
def test_a_contender_has_the_form_that_it_is_named_after(name):
    case = small_case("prompt-forms")
    (form,) = (form for form in INT4_FORMS if form.startswith("g128") and form.endswith(name))
    problem, alone = (PROBLEMS["int4"](each, CPU) for each in (case, replace(case, form=form)))
    problem.start(case)
    assert problem.contenders(name)[0].weight_bytes == alone.weight_bytes > problem.weight_bytes


def judged(results):
    return [each["verdict"] for each in verdicts(results)]


@pytest.mark.parametrize(
    "suite, mean, least",
    [
        ("prompts", 1.12, 0.98),
        ("prompts-block", 1.05, 0.97),
        ("prompts-fp8", 1.08, 0.97),
        ("mlp", 1.15, 1.05),
    ],
)
def test_the_targets_against_peers(suite, mean, least):
    def at(ratio):
        return judged(filled(suite, lowbit=1, **dict.fromkeys(SUITES[suite][0].peers, ratio)))

    kinds = len({case.dtype for case in SUITES[suite]})
    assert at(mean + 0.001) == ["met", "met"] * kinds
    assert at(mean - 0.001) == at(least + 0.001) == ["MISSED", "met"] * kinds
    assert at(least - 0.001) == ["MISSED", "MISSED"] * kinds


def test_forms_and_the_invariant_mode_are_judged_by_what_they_cost():
    results = filled("prompt-forms", lowbit=1, **{"f16-zeros": 1.07, "act-order": 1.16})
    assert judged(results) == ["met", "met", "MISSED", "MISSED"]
    case = SUITES["prompt-forms"][9]
    results.rows[case]["f16-zeros"] = Cell(1.2)
    assert judged(results)[:2] == ["met", "MISSED"] and verdicts(results)[1]["worst"] == case.label
    assert judged(filled("invariant", lowbit=1, invariant=1.14)) == ["met"]
    assert judged(filled("invariant", lowbit=1, invariant=1.16)) == ["MISSED"]
    assert not rivals(case) and not rivals(SUITES["invariant"][0])


def test_held_out_models_have_their_own_means():
    results = filled("prompts", lowbit=1, humming=2, marlin=2, machete=2)
    for case in select(["prompts"], models=HELD_OUT):
        results.rows[case]["machete"] = Cell(1.25)
    assert verdicts(results)[0]["held_out"] == pytest.approx(1.25)
    (line,) = (line for line in summary(results).splitlines() if "int4, held out" in line)
    assert "the fastest 1.25x" in line and "held out: 1.250" in summary(results)


def test_by_layer_leaves_no_weights_waiting():
    cases = select(PROMPT_SUITES)
    ordered = by_layer(cases)
    changes = sum(a.weights != b.weights for a, b in pairwise(ordered))
    assert set(ordered) == set(cases) and changes + 1 == 3 * 20 + 5
    assert set(PROMPT_SUITES) <= set(DEFAULT_SUITES)


def test_each_product_is_compiled_ahead_once(tmp_path):
    layers = deepgemm_jit.jobs_for(SUITES["prompts-block"])
    assert len(layers) == len(humming_jit.jobs_for(SUITES["prompts"])) == 20 * 7
    assert set(deepgemm_jit.jobs_for(SUITES["mlp"] + SUITES["moe"])) < set(layers)
    path = tmp_path / "out.json"
    ended = script("compare.py", "mlp", "--compile-only", "--device=cpu", f"--json={path}")
    assert ended.returncode == 0 and not path.exists()
