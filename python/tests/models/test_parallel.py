"""Ranks on `torch.distributed` give the single model's logits."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from samples import TOKENS, TOLERANCE, distance, load, logits, plain_model

INT4 = {"quantize": "int4", "group_size": 32}
SPLITS = {
    f"{family} by {how}": (family, INT4 | {"parallel": how})
    for how, families in [
        ("tensor", ["llama", "qwen3", "gemma3_text", "qwen2_moe", "deepseek_v3", "gpt_oss"]),
        ("expert", ["mixtral", "qwen3_next", "deepseek_v3"]),
    ]
    for family in families
} | {"unfused": ("llama", INT4 | {"parallel": "tensor", "fuse": False})}
# Each rank loads these from a folder of its own, in which the other's weights are NaN.
SPOILT = ["llama by tensor", "qwen2_moe by tensor", "mixtral by expert", "deepseek_v3 by expert"]
REFUSALS = {
    "a group": ("llama", {"quantize": "int4", "group_size": 64, "parallel": "tensor"}),
    "a head": ("one head", INT4 | {"parallel": "tensor"}),
    "unknown": ("gpt2", INT4 | {"parallel": "tensor"}),
}


def run_ranks(work, cases, backend, count):
    (work / "cases.json").write_text(json.dumps(cases))
    command = [sys.executable, Path(__file__).with_name("rank.py"), work, backend]
    settings = {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"}
    settings |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    ranks = [
        subprocess.Popen([*command, str(rank), str(count)], env=os.environ | settings)
        for rank in range(count)
    ]
    try:
        assert [rank.wait(timeout=900) for rank in ranks] == [0] * count
    finally:
        for rank in ranks:
            rank.kill()
    assert not (work / "part").exists()
    return [torch.load(work / f"{rank}.pt") for rank in range(count)]


def spoil(folder, copy, other, by_expert):
    """A rank may look at the first row of a layer that it shares, and that is all."""
    tensors = load_file(shutil.copytree(folder, copy) / "model.safetensors")
    routed = [name for name in tensors if ".experts." in name]
    ids = {name: int(name.split(".experts.")[1].split(".")[0]) for name in routed}
    for name, value in tensors.items():
        layer = name.split(".")[-2]
        if value.dim() != 2 or "shared_expert" in name:
            continue
        if by_expert and name in ids:
            if 2 * ids[name] // (max(ids.values()) + 1) == other:
                value.fill_(torch.nan)
        elif layer in ("o_proj", "down_proj"):
            value[1:].chunk(2, 1)[other].fill_(torch.nan)
        elif layer in ("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj"):
            value.chunk(2)[other][1 - other :].fill_(torch.nan)
    assert sum(each.isnan().sum() for each in tensors.values()) > 10_000
    save_file(tensors, copy / "model.safetensors", {"format": "pt"})


@pytest.fixture(scope="module")
def results(saved, tmp_path_factory):
    work = tmp_path_factory.mktemp("ranks")
    plain_model("llama", num_key_value_heads=1).save_pretrained(work / "one head")
    cases = {
        name: (str(work / family if family == "one head" else saved(family)[1]), options)
        for name, (family, options) in (SPLITS | REFUSALS).items()
    }
    cases["bitnet"] = str(saved("bitnet")[1]), {"quantize": "ternary", "parallel": "tensor"}
    for name in SPOILT:
        family, options = SPLITS[name]
        for rank in range(2):
            spoil(
                saved(family)[1], work / f"{name} {rank}", 1 - rank, options["parallel"] == "expert"
            )
        cases[f"spoilt {name}"] = str(work / f"{name} RANK"), options
    return run_ranks(work, cases, "gloo", 2)


@pytest.mark.parametrize("case", SPLITS)
def test_two_ranks_give_the_single_models_logits(saved, results, case):
    single = load(saved(SPLITS[case][0])[1], **INT4)
    whole = sum(each.nbytes for each in single.state_dict().values() if each.dtype == torch.uint8)
    first, second = (rank[case] for rank in results)
    assert torch.equal(first["logits"], second["logits"])
    for rank in (first, second):
        assert distance(rank["logits"], logits(single)) < TOLERANCE
        assert distance(rank["hooked"], logits(single)) < TOLERANCE
        assert torch.equal(rank["tokens"], single.generate(TOKENS, max_new_tokens=2))
        assert "only a part of the model" in rank["saving"]
        # Some layers are whole on each rank: DeepSeek's first projections, and Qwen's recurrence.
        assert rank["bytes"] < (0.95 if "next" in case else 0.65) * whole


def test_bitnet_gives_the_single_models_bits_since_no_sum_is_split(saved, results):
    single = load(saved("bitnet")[1], quantize="ternary", fuse=False)
    whole = sum(each.nbytes for each in single.state_dict().values() if each.dtype == torch.uint8)
    for rank in results:
        assert torch.equal(rank["bitnet"]["logits"], logits(single))
        assert rank["bitnet"]["bytes"] < 0.65 * whole


@pytest.mark.parametrize("case", SPOILT)
def test_a_rank_does_not_read_the_others_weights(results, case):
    """The quantiser would refuse a NaN."""
    for rank in results:
        assert torch.equal(rank[f"spoilt {case}"]["logits"], rank[case]["logits"])


@pytest.mark.parametrize(
    "case, reason",
    [
        ("a group", "2 ranks cannot share 3 groups of 64 in the columns of mlp.down_proj; the"),
        ("a head", "1 key-value heads; the numbers of ranks that would work are 1"),
        ("unknown", "can split no layer of this GPT2LMHeadModel"),
    ],
)
def test_a_split_that_cannot_work_is_an_error_on_each_rank(results, case, reason):
    assert all(reason in rank[case] for rank in results)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_one_rank_on_nccl_gives_the_single_models_logits(saved, tmp_path):
    folder = saved("qwen2_moe")[1]
    cases = {how: (str(folder), INT4 | {"parallel": how}) for how in ("tensor", "expert")}
    (results,) = run_ranks(tmp_path, cases, "nccl", 1)
    expected = logits(load(folder, **INT4))
    assert all(distance(results[how]["logits"], expected) < TOLERANCE for how in cases)
