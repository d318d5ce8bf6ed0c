"""Everything but the GPU's own part, with the CPU device and small shapes."""

import argparse
import json
import math
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from comparison import fp8, integer
from comparison.case import BLOCK_OPS, MOE_OPS, Case
from comparison.cases import SUITES, select
from comparison.report import summary
from comparison.results import Cell, Results
from comparison.runner import Runner
from comparison.targets import TARGETS, verdicts
from comparison.timing import Contender

BENCHES = Path(__file__).parents[1]
NEED_A_GPU = ["humming", "torch-int4", "read", "drop-in", "cusparselt", "cublaslt+pass"]
NEED_A_GPU += ["marlin", "machete", "cutlass", "deepgemm"]
WHOLE_BLOCKS = (*BLOCK_OPS, *MOE_OPS)
LAYER_SUITES = [name for name in SUITES if all(c.op not in WHOLE_BLOCKS for c in SUITES[name])]


def run(cases, path, without=NEED_A_GPU, deadline=math.inf):
    options = argparse.Namespace(device="cpu", samples=2, json=path, without=without)
    results = Results()
    Runner(options, results, deadline).run(cases)
    return results


def script(name, *arguments):
    command = [sys.executable, BENCHES / name, *arguments]
    return subprocess.run(command, check=False, capture_output=True, text=True)


def filled(suite, **times):
    return Results(rows={c: {name: Cell(t) for name, t in times.items()} for c in SUITES[suite]})


@pytest.mark.parametrize("suite", LAYER_SUITES)
def test_each_kind_of_case_agrees_with_its_reference(suite, tmp_path):
    k = 512 if suite == "gguf" else 384  # A K-quant's block has 256 columns.
    small = (replace(case, m=min(case.m, 2) * 20, n=256, k=k) for case in SUITES[suite])
    cases = list(dict.fromkeys(small))
    without = NEED_A_GPU + ["cublaslt"] * (suite in ("block", "prompts-block", "fp8-channel"))
    results = run(cases, tmp_path / "out.json", without)
    assert list(results.rows) == cases
    for cells in results.rows.values():
        assert all(cell.microseconds and cell.error for cell in cells.values()), cells
    assert Results.load(tmp_path / "out.json") == results


def test_a_failing_peer_costs_only_its_cell(tmp_path):
    case = Case("int4", "int4", 1, 64, 128, "bf16", ("read", "cublas"))
    results = run([case], tmp_path / "out.json", without=[])
    assert "needs a GPU" in results.cell(case, "read").failure
    assert results.time(case) and results.time(case, "cublas")
    assert "FAILED read" in summary(results)


def test_a_wrong_result_has_no_time(tmp_path, monkeypatch):
    monkeypatch.setattr(integer.WeightOnly, "logical", lambda self: self.normal(self.n, self.k))
    case = Case("int4", "int4", 1, 64, 128, "bf16")
    results = run([case], tmp_path / "out.json")
    assert results.time(case) is None and "wrong result" in results.cell(case).failure
    assert results.lowbit_failed()


@pytest.mark.parametrize("planted", [0.0, math.nan])
def test_one_bad_element_fails_the_check(planted):
    expected = torch.ones(1000, 1000)
    result = expected.clone()
    result[7, 7] = planted
    with pytest.raises(ArithmeticError):
        Contender(lambda copy: result, 1, 1, expected, 4e-3).check(result)


def test_no_case_starts_after_the_deadline(tmp_path):
    assert not run(SUITES["int4"], tmp_path / "out.json", deadline=0).rows


def test_bitnet_packing_follows_its_definition():
    codes = torch.randint(4, (32, 96), dtype=torch.uint8)
    for index, word in enumerate(integer.bitnet_packed(codes).view(torch.int32).flatten().tolist()):
        tile, j = divmod(index, 32)
        row, column = tile // 3 * 16 + 8 * (j // 16) + j % 8, tile % 3 * 32 + 16 * (j % 16 // 8)
        fields = [word >> 8 * (e % 4) + 2 * (e // 4) & 3 for e in range(16)]
        assert fields == codes[row, column : column + 16].tolist()


def test_pruning_keeps_two_of_four_in_all_six_ways():
    kept = fp8.pruned(torch.ones(16, 256).to(fp8.E4M3)).float().view(-1, 4)
    assert kept.sum(1).eq(2).all() and len(kept.unique(dim=0)) == 6


def test_every_target_has_cases():
    assert all(target.judge(Results())["cases"] for target in TARGETS)


def test_targets_are_met_missed_or_incomplete():
    results = filled("batch", lowbit=10, humming=11)
    assert [each["verdict"] for each in verdicts(results)] == ["met", "met"]
    case = SUITES["batch"][3]
    results.rows[case]["humming"] = Cell(9)
    each, mean = verdicts(results)
    assert (each["verdict"], each["worst"], mean["verdict"]) == ("MISSED", case.label, "met")
    results.rows[case]["humming"] = Cell(failure="planted")
    assert [each["verdict"] for each in verdicts(results)] == ["incomplete", "incomplete"]


def test_the_faster_peer_counts():
    results = filled("int4", lowbit=10, humming=20, **{"torch-int4": 9})
    assert verdicts(results)[0]["value"] == pytest.approx(0.9)


def test_a_cliff_is_found():
    results = filled("sweep", lowbit=10)
    assert verdicts(results)[0]["verdict"] == "met"
    (case,) = select(["sweep"], [(6144, 4096)], [33])
    results.rows[case]["lowbit"] = Cell(10.6)
    assert verdicts(results)[0]["worst"] == case.label and "MISSED" in summary(results)


def test_the_command_runs_resumes_and_reports(tmp_path):
    path = tmp_path / "out.json"
    common = ["ternary", "--device=cpu", "--shape=2560x2560", "--samples=1", f"--json={path}"]
    assert script("compare.py", *common, "--dtype=bf16").returncode == 0
    resumed = script("compare.py", *common, "--resume", "--without", *NEED_A_GPU)
    assert resumed.returncode == 0 and "M=1 bf16" not in resumed.stdout
    assert len(json.loads(path.read_text())["rows"]) == 3
    path.write_text(path.read_text().replace('"device": "cpu"', '"device": "another card"'))
    assert "is from another card" in script("compare.py", *common, "--resume").stderr
    assert "M=1 bf16" in script("compare.py", "--report", f"--json={path}").stdout


def test_each_side_runs_alone_and_the_two_are_joined(tmp_path):
    theirs, ours = tmp_path / "theirs.json", tmp_path / "ours.json"
    common = ["fp8", "--device=cpu", "--shape=4096x4096", "--m=1", "--samples=1"]
    ended = script("compare.py", *common, "--only=peers", f"--json={theirs}", "--tracebacks")
    assert ended.returncode == 0 and "cutlass at fp8 4096x4096 M=1" in ended.stdout
    assert script("compare.py", *common, f"--peers-from={theirs}", f"--json={ours}").returncode == 0
    first, second = Results.load(theirs), Results.load(ours)
    assert len(first.rows) == 2
    for case, cells in first.rows.items():
        assert "lowbit" not in cells and second.time(case)
        assert second.time(case, "cublaslt") == cells["cublaslt"].microseconds > 0
    replacing = script("compare.py", *common, f"--peers-from={theirs}", f"--json={theirs}")
    assert replacing.returncode == 2 and Results.load(theirs) == first


@pytest.mark.parametrize(
    "arguments, reason",
    [
        (["int5"], "no suite named"),
        (["int4", "--m=7"], "no case"),
        (["--shape=4"], "--shape"),
        (["--model=mistral"], "no model's name starts"),
        (["--only=peers", "--peers-from=x"], "not allowed"),
    ],
)
def test_bad_usage_is_explained(arguments, reason):
    ended = script("compare.py", *arguments)
    assert ended.returncode == 2 and reason in ended.stderr


@pytest.mark.parametrize("chart, suite", [("sweep", "sweep"), ("overview", "decode")])
def test_charts_are_drawn_or_say_what_is_missing(chart, suite, tmp_path):
    path, picture = tmp_path / "in.json", tmp_path / "out.svg"
    Results().save(path)
    assert "the file has no" in script("plot.py", chart, path, "--output", picture).stderr
    filled(suite, lowbit=10, humming=11).save(path)
    assert script("plot.py", chart, path, "--output", picture).returncode == 0
    assert "Humming" in picture.read_text()
