"""Dry runs of `benches/whole_model.py`, which check its models and its plumbing, and no time."""

import argparse

import pytest
import torch
from samples import TOLERANCE, distance, load, logits
from transformers import AutoModelForCausalLM

import random_models
import whole_model


@pytest.mark.parametrize("name", ["tiny", "tiny-moe"])
def test_its_checkpoints_are_what_transformers_reads(tmp_path, name):
    torch.manual_seed(0)
    folder = random_models.int4_folder(random_models.CONFIGS[name](), tmp_path / name, "cpu")
    expected = logits(AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32))
    assert distance(logits(load(folder)), expected) < TOLERANCE


@pytest.mark.parametrize(
    "case, model, figure",
    [
        ("lowbit", "tiny-moe", "lowbit_share"),
        ("torch-int4", "tiny", "generate_tokens_a_second"),
        ("host-time", "tiny", "ratio"),
        ("load", "tiny", "peak_host_gb"),
    ],
)
def test_each_case_gives_its_figure(tmp_path, case, model, figure):
    torch.compiler.reset()
    options = {"device": "cpu", "folder": tmp_path, "tokens": 2, "head": None, "generate": True}
    with torch.no_grad():
        chosen = argparse.Namespace(case=case, model=model, in_this_process=True, **options)
        assert isinstance(whole_model.measure(chosen)[figure], float)
