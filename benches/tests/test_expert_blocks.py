"""The suites of expert blocks on the CPU device, with small models and a stand-in for the peers."""

import sys
from types import SimpleNamespace

import pytest
import torch
from test_comparison import filled, run

from comparison import humming_jit, models, moe, traffic
from comparison.case import SWIGLU_MOE_OPS
from comparison.cases import SUITES, select
from comparison.models import ExpertModel
from comparison.reference import gated
from comparison.report import row_text
from comparison.results import Cell
from comparison.targets import verdicts

QWEN, DEEPSEEK = "Qwen3-30B-A3B", "DeepSeek-V3"
SMALL = {
    QWEN: ExpertModel(8, 2, 256, 128),
    DEEPSEEK: ExpertModel(16, 3, 256, 128, groups=4, kept_groups=2, scale=2.5),
}


@pytest.fixture
def small(monkeypatch):
    for name, model in SMALL.items():
        monkeypatch.setitem(models.EXPERT_MODELS, name, model)


def stand_in(monkeypatch, **functions):
    module = SimpleNamespace(**functions)
    monkeypatch.setitem(sys.modules, "comparison.peers.vllm_experts", module)


def token_by_token(model, gate_up, down):
    first, second = (each.logical().unflatten(0, (model.experts, -1)) for each in (gate_up, down))

    def launch(tokens):
        inner = gated(torch.einsum("mh,mtnh->mtn", tokens.x.float(), first[tokens.ids]), "silu")
        return torch.einsum("mti,mthi,mt->mh", inner, second[tokens.ids], tokens.weights).bfloat16()

    return lambda m: launch


def test_every_side_agrees_with_the_reference(small, monkeypatch, tmp_path):
    stand_in(monkeypatch, marlin=token_by_token, triton=token_by_token)
    cases = select(["moe"], ms=[1, 16], models=SMALL)
    assert {case.op for case in cases} == set(SWIGLU_MOE_OPS)
    results = run(cases, tmp_path / "out.json", without=["humming"])
    assert list(results.rows) == cases
    for cells in results.rows.values():
        assert len(cells) == 2 and all(c.microseconds and c.error for c in cells.values()), cells


def test_a_peer_that_drops_an_expert_has_no_time(small, monkeypatch, tmp_path):
    def forgetful(*weights):
        launch = token_by_token(*weights)(0)
        return lambda m: lambda t: launch(t._replace(ids=t.ids[:, 1:], weights=t.weights[:, 1:]))

    stand_in(monkeypatch, triton=forgetful)
    case = next(c for c in select(["moe"], ms=[4], models=[QWEN]) if c.op == "fp8-moe")
    results = run([case], tmp_path / "out.json", without=["humming"])
    assert results.time(case) and "wrong result" in results.cell(case, "triton").failure


@pytest.mark.parametrize("shift", [0, 1])
def test_the_routers_are_checked(small, monkeypatch, tmp_path, shift):
    def route(model, x, weights, correction):
        (ids, shares), _ = traffic.routed(model, (x @ weights.T).float(), correction)
        return ids.flip(1) + shift, shares.flip(1)

    stand_in(monkeypatch, route=route)
    cases = select(["router"], ms=[1, 16], models=SMALL)
    results = run(cases, tmp_path / "out.json", without=[])
    for case in cases:
        assert results.time(case) and results.time(case, "routed"), results.rows[case]
        assert bool(results.time(case, "cublas+topk")) == (shift == 0), results.rows[case]


def test_a_chain_ends_on_the_turn_that_is_checked(small):
    case = select(["moe"], ms=[1], models=[QWEN])[0]
    problem = moe.ExpertBlock(case, torch.device("cpu"))
    problem.start(case)
    problem.device = torch.device("cuda")
    copies = [lambda tokens, copy=copy: (copy, tuple(tokens.ids[0].tolist())) for copy in range(2)]
    contender = problem._in_turn(copies, 0, {})
    launches = [contender.launch(at) for at in range(contender.copies)]
    assert len(set(launches)) == len(launches) == 2 * 8 // 2
    assert launches[-1][1] == tuple(problem.turns[-1].ids[0].tolist())


@pytest.mark.parametrize("m", [1, 4, 512])
def test_turns_have_the_same_loads_on_other_experts(m):
    ids, _ = traffic.drawn(models.EXPERT_MODELS[QWEN], m, "skewed")
    turns = traffic.moved(ids, 128)
    loads = torch.stack([turn.flatten().bincount(minlength=128) for turn in turns])
    assert torch.equal(turns[0], ids) and (loads.sort().values == loads[0].sort().values).all()
    assert loads.count_nonzero(0).max() == 1 and loads.count_nonzero() > 64


def test_skewed_traffic_favours_a_few_experts():
    torch.manual_seed(0)
    busiest = {}
    for routing in ("even", "skewed"):
        ids, weights = traffic.drawn(models.EXPERT_MODELS[QWEN], 2048, routing)
        assert ids.sort().values.diff().all() and torch.allclose(weights.sum(1), torch.ones(2048))
        busiest[routing] = ids.flatten().bincount().max() / (ids.numel() / 128)
    assert busiest["even"] < 1.5 and busiest["skewed"] > 10


def test_the_suite_has_each_models_formats_and_peers():
    cases = SUITES["moe"]
    assert len(cases) == 5 * 6 * 2 and len({case.weights for case in cases}) == 5
    assert {(c.model, c.m) for c in cases if "deepgemm" in c.peers} == {
        (QWEN, m) for m in (128, 512, 2048)
    }
    assert len(humming_jit.jobs_for(cases)) == 5 * 6


def test_the_targets_are_judged():
    results = filled("moe", lowbit=10, humming=16, marlin=20, triton=20, deepgemm=20)
    assert [each["verdict"] for each in verdicts(results)] == ["met"] * 3
    mixtral = select(["moe"], ms=[1], models=[models.MIXTRAL])[0]
    results.rows[mixtral]["marlin"] = Cell(9)
    assert [each["verdict"] for each in verdicts(results)] == ["met", "met", "MISSED"]
    results.rows[SUITES["moe"][0]]["humming"] = Cell(14)
    assert verdicts(results)[0]["verdict"] == "MISSED"


@pytest.mark.parametrize("whole, verdict", [(19, "met"), (20, "met"), (24, "met"), (26, "MISSED")])
def test_the_router_is_judged_by_what_it_adds(whole, verdict):
    results = filled("router", lowbit=whole, routed=20, **{"cublas+topk": 5})
    assert [each["verdict"] for each in verdicts(results)] == [verdict]
    assert f"the router adds {whole - 20:.2f}" in row_text(results, SUITES["router"][0])
