"""The decode block on the CPU device, with a small model and a stand-in for the peers' kernels."""

import argparse
import math
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from comparison import attention, decode, glue, humming_jit, peers, reference
from comparison.case import BLOCK_OPS, Case
from comparison.cases import SUITES, select
from comparison.forms import INT4_FORMS
from comparison.matrices import IntMatrix
from comparison.models import LLAMA, MODELS, Model, named
from comparison.peers import Rows
from comparison.report import summary
from comparison.results import Cell, Results, rivals
from comparison.runner import Runner
from comparison.targets import verdicts
from comparison.timing import Chain

CPU = torch.device("cpu")
SMALL = {"silu": Model(256, 384, 4, 2), "gelu": Model(128, 256, 2, 2, "gelu", one_plus=True)}


def store(values, out):
    if out.scales is not None:
        values = values / out.scales.copy_(values.abs().amax(1, keepdim=True) / 448)
    out.values.copy_(values)
    return out


def norm(x, residual, weight, epsilon, out):
    total = residual.add_(x).float()
    return store(torch.nn.functional.rms_norm(total, weight.shape, weight.float(), epsilon), out)


def plain_product(matrix, dtype, copies):
    weights = matrix.logical()
    return lambda copy, x, out: (x.logical() @ weights.T).bfloat16()


@pytest.fixture
def stand_ins(monkeypatch):
    """In place of Marlin and of the Triton kernels."""
    kernels = SimpleNamespace(
        marlin=plain_product,
        norm=norm,
        gate=lambda both, activation, out: store(reference.gated(both.float(), activation), out),
        quantise=lambda x, out: store(x.float(), out),
    )
    for module in ("triton_glue", "vllm_products"):
        monkeypatch.setitem(sys.modules, f"comparison.peers.{module}", kernels)
    for name, model in SMALL.items():
        monkeypatch.setitem(MODELS, name, model)
    monkeypatch.setattr(attention, "CONTEXT", 64)
    return kernels


def block(op, model="silu", m=3):
    return Case("decode", op, m, 1, 1, "bf16", ("marlin", "attention", "four-layers"), model=model)


def run(cases, path, without=("vllm-glue", "humming", "cudnn")):
    options = argparse.Namespace(device="cpu", samples=2, json=path / "out.json", without=without)
    Runner(options, results := Results(), math.inf).run(cases)
    return results


@pytest.mark.parametrize("model", SMALL)
@pytest.mark.parametrize("op", BLOCK_OPS)
def test_every_contender_agrees_with_the_reference(op, model, stand_ins, tmp_path):
    (cells,) = run([block(op, model)], tmp_path).rows.values()
    assert len(cells) == 4 and all(cell.error for cell in cells.values()), cells
    assert cells["marlin"].notes["gate"] == "triton-glue"


@pytest.mark.parametrize("name", ["lowbit", "marlin"])
@pytest.mark.parametrize("op", BLOCK_OPS)
def test_a_long_chain_stays_near_its_reference_and_a_short_one_fails(op, name, stand_ins):
    torch.manual_seed(0)
    problem = decode.Decode(case := block(op), CPU)
    problem.fastest = lambda key, names: "flash" if "flash" in names else "triton-glue"
    problem.start(case)
    chain = Chain(*problem.contenders(name), 0, None)
    chain.launches = 4
    chain.sample(0)
    chain.launches = 24
    with pytest.raises(ArithmeticError):
        chain.check()
    chain.sample(0)
    assert chain.check() > 0


@pytest.mark.parametrize("fault", ["activation", "keys", "attention"])
def test_a_wrong_step_is_caught(fault, stand_ins, monkeypatch, tmp_path):
    def faulty(matrix, dtype, copies):
        weights = matrix.logical()
        if fault == "keys" and matrix.shape == SMALL["silu"].layers[0]:
            weights[-1] = 0
        if fault == "attention" and matrix.shape == SMALL["silu"].layers[1]:
            weights[:, :128] = 0
        return lambda copy, x, out: (x.logical() @ weights.T).bfloat16()

    stand_ins.marlin = faulty
    if fault == "activation":
        monkeypatch.setattr(
            glue.Glue, "gate", lambda self, both: Rows(reference.gated(both, "gelu"))
        )
    results = run([case := block("int4-decode")], tmp_path)
    assert "wrong result" in results.cell(case, "marlin").failure


def test_a_bad_small_kernel_is_reported_and_never_chosen(stand_ins, monkeypatch, tmp_path):
    idle = SimpleNamespace(norm=lambda x, *_: Rows(x), gate=lambda both, activation, out: 1 / 0)
    monkeypatch.setitem(sys.modules, "comparison.peers.vllm_glue", idle)
    results = run([case := block("int4-decode")], tmp_path, without=["humming", "cudnn"])
    assert results.cell(case, "vllm-glue").failure
    notes = results.cell(case, "marlin").notes
    assert results.time(case, "marlin") and notes["norm"] == notes["gate"] == "triton-glue"


def test_small_kernels_are_chosen_once_for_each_shape(stand_ins, monkeypatch, tmp_path):
    trials, real = [], glue._trial
    monkeypatch.setattr(glue, "_trial", lambda *each: trials.append(each) or real(*each))
    run([block("int4-decode"), block("int8-decode"), block("int8-decode", m=1)], tmp_path)
    assert len(trials) == 4


def test_every_peer_of_a_block_is_known_and_humming_compiles_ahead():
    cases = select(["decode", "decode-int8", "decode-fp8"], ms=[4], models=named("llama"))
    assert {name for case in cases for name in rivals(case)} <= peers.PRODUCTS.keys()
    jobs = humming_jit.jobs_for(cases)
    assert ("fp8-channel", 28672, 4096, "e4m3", 4) in jobs and ("silu", 14336, 0, "bf16", 1) in jobs


def test_llama_has_the_layers_of_the_older_suites():
    assert set(MODELS[LLAMA].layers) < {(case.n, case.k) for case in SUITES["int4"]}


@pytest.mark.parametrize("name", INT4_FORMS)
def test_a_form_is_what_its_name_says(name):
    matrix = IntMatrix.random(INT4_FORMS[name], 16, 256, 0.01, CPU)
    assert f"g{matrix.group}" == name.split("-")[0]
    assert matrix.scales.equal(matrix.scales.half().float())
    assert matrix.scales.equal(matrix.scales.bfloat16().float()) == ("f16" not in name)
    assert (matrix.zero_points is not None) == ("zeros" in name)
    assert (matrix.group_index is not None) == ("act-order" in name)


def judged(results, words):
    (verdict,) = (each for each in verdicts(results) if words in each["target"])
    return verdict


def test_the_strongest_peer_is_named_and_a_missing_one_leaves_doubt():
    times = {"lowbit": 10, "humming": 15, "marlin": 14, "machete": 20, "torch-int4": 16}
    times |= {"attention": 1, "four-layers": 2}
    results = Results(rows={c: {n: Cell(t) for n, t in times.items()} for c in SUITES["decode"]})
    mean = judged(results, "mean >=")
    assert (mean["verdict"], mean["strongest"]) == ("met", {"marlin": 15})
    assert mean["value"] == pytest.approx(1.4) and "marlin in 15" in summary(results)
    results.rows[SUITES["decode"][4]]["machete"] = Cell(failure="planted")
    assert judged(results, "mean >=")["verdict"] == "incomplete"
    assert judged(results, "M=1, the fastest")["verdict"] == "met"


@pytest.mark.parametrize("card, verdict", [("H100", "MISSED"), ("H200", "met")])
def test_the_share_of_the_read_rate_is_judged_for_its_card(card, verdict):
    (case,) = select(["decode"], ms=[1], models=[LLAMA])
    cells = {
        "four-layers": Cell(40, notes={"weight_bytes": 120e6}),
        "read-rate": Cell(500, notes={"weight_bytes": 2e9}),
    }
    results = Results({"device": f"cuda (NVIDIA {card})"}, {case: cells})
    share = judged(results, "read rate")
    assert share["verdict"] == verdict and share["value"] == pytest.approx(0.75)
    assert "75% of 4.00 TB/s" in summary(results)


def test_forms_are_judged_by_their_time_for_each_byte():
    rows = {case: {"lowbit": Cell(10, notes={"weight_bytes": 100})} for case in SUITES["forms"]}
    results, case = Results(rows=rows), replace(SUITES["forms"][0], form="g32-f16")
    rows[case]["lowbit"] = Cell(11, notes={"weight_bytes": 109})
    assert judged(results, "small groups")["verdict"] == "met"
    rows[case]["lowbit"] = Cell(11, notes={"weight_bytes": 100})
    rows[replace(case, form="g128-f16-act-order")]["lowbit"] = rows[case]["lowbit"]
    assert judged(results, "small groups")["worst"] == case.label
    assert judged(results, "small groups")["verdict"] == "MISSED"
    assert judged(results, "act-order")["verdict"] == "met"
