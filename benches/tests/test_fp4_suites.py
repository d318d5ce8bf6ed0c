"""The `fp4` and `gpt-oss` suites on the CPU device. `test_comparison.py` runs the former's layers."""

from dataclasses import replace

import pytest
import torch
from test_comparison import filled, run
from test_expert_blocks import stand_in

from comparison import humming_jit, models
from comparison.case import FP4_OPS
from comparison.cases import SUITES, select
from comparison.matrices import Fp4Matrix
from comparison.results import Cell
from comparison.targets import verdicts

CPU = torch.device("cpu")
PADDED_HIDDEN, PADDED_WIDTH = 256, 128


@pytest.fixture
def small(monkeypatch):
    model = replace(models.EXPERT_MODELS[models.GPT_OSS], experts=8, hidden=160, width=96)
    monkeypatch.setitem(models.EXPERT_MODELS, models.GPT_OSS, model)


def padded_peer(limit=7, gate_up_bias=1, down_bias=1):
    """Takes the weights as Marlin does: interleaved, and padded."""

    def pack(model, gate_up, down):
        firsts = gate_up.interleaved(model.experts).chunks(model.experts)
        firsts = [each.padded(2 * PADDED_WIDTH, PADDED_HIDDEN) for each in firsts]
        seconds = [each.padded(PADDED_HIDDEN, PADDED_WIDTH) for each in down.chunks(model.experts)]

        def launch(tokens):
            x = torch.nn.functional.pad(tokens.x.float(), (0, PADDED_HIDDEN - model.hidden))
            y = torch.zeros_like(x)
            for expert, (first, second) in enumerate(zip(firsts, seconds, strict=True)):
                both = x @ first.logical().T + gate_up_bias * first.bias
                gate, up = both[:, ::2].clamp(max=limit), both[:, 1::2].clamp(-limit, limit)
                inner = (up + 1) * gate * (1.702 * gate).sigmoid()
                share = (tokens.weights * (tokens.ids == expert)).sum(1, keepdim=True)
                y += share * (inner @ second.logical().T + down_bias * second.bias)
            return y.bfloat16()[:, : model.hidden]

        return lambda m: launch

    return pack


def test_each_side_of_gpt_oss_agrees_with_the_reference(small, monkeypatch, tmp_path):
    stand_in(monkeypatch, marlin=padded_peer())
    cases = select(["gpt-oss"], ms=[1, 16])
    results = run(cases, tmp_path / "out.json", without=["humming"])
    assert list(results.rows) == cases
    for cells in results.rows.values():
        assert len(cells) == 2 and all(c.microseconds and c.error for c in cells.values()), cells


@pytest.mark.parametrize("omission", [{"limit": torch.inf}, {"gate_up_bias": 0}, {"down_bias": 0}])
def test_a_peer_without_the_clamp_or_a_bias_has_no_time(small, monkeypatch, tmp_path, omission):
    stand_in(monkeypatch, marlin=padded_peer(**omission))
    case = select(["gpt-oss"], ms=[1])[0]
    results = run([case], tmp_path / "out.json", without=["humming"])
    assert results.time(case) and "wrong result" in results.cell(case, "marlin").failure


@pytest.mark.parametrize("op, stored", [("mxfp4", 64 * (256 + 16)), ("nvfp4", 64 * (256 + 32) + 4)])
def test_a_matrix_has_its_formats_bytes_and_keeps_the_size_of_x(op, stored):
    matrix = Fp4Matrix.random(op, 64, 512, 1, CPU)
    assert (matrix.op, matrix.nbytes) == (op, stored)
    assert 0.5 < matrix.logical().norm(dim=1).mean() < 2


def test_the_suites_have_their_cases_and_humming_compiles_each_ahead():
    layers, blocks = SUITES["fp4"], SUITES["gpt-oss"]
    assert len(set(layers)) == len(humming_jit.jobs_for(layers)) == 5 * 4 * 2 * 6
    assert {case.op for case in layers} == set(FP4_OPS) <= set(humming_jit.WEIGHTS)
    assert [(c.m, c.routing) for c in blocks] == [(c.m, c.routing) for c in SUITES["moe"][:12]]
    assert len(humming_jit.jobs_for(blocks)) == 6
    assert all(set(case.peers) == {"humming", "marlin"} for case in layers + blocks)


@pytest.mark.parametrize("suite, decode, prompt", [("fp4", 1.2, 1), ("gpt-oss", 1.3, 1.05)])
def test_decoding_and_prompts_have_their_own_targets(suite, decode, prompt):
    def judged(decode, prompt, first=None):
        results = filled(suite, lowbit=1, humming=2)
        for case, cells in results.rows.items():
            cells["marlin"] = Cell(decode if case.m <= 16 else prompt)
        results.rows[SUITES[suite][0]]["humming"] = Cell(first or 2)
        return [each["verdict"] for each in verdicts(results)]

    assert judged(decode + 0.01, prompt + 0.01) == ["met", "met", "met"]
    assert judged(decode - 0.01, prompt + 0.01) == ["MISSED", "met", "met"]
    assert judged(decode + 0.01, prompt - 0.01) == ["met", "MISSED", "met"]
    assert judged(2, 2, first=0.92) == ["met", "met", "MISSED"]
