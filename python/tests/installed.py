"""Runs a model through an installed wheel, for `.ci/wheel`."""

import sys
from pathlib import Path

import torch
import transformers

import lowbit

folder, tokens = sys.argv[1], torch.arange(3, 12)[None]
model = lowbit.from_pretrained(folder, quantize="int8", device="cpu")
assert Path(lowbit._library.library()._name).is_relative_to(Path(sys.prefix).resolve())
assert model.lowbit_report.fused_halves == 4
plain = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
with torch.no_grad():
    actual, expected = model(tokens).logits, plain(tokens).logits
# int8 and bf16 both round, which this model's large weights make much of.
assert 0 < (actual - expected).norm() < 0.05 * expected.norm()
assert model.generate(tokens, min_new_tokens=4, max_new_tokens=4).shape == (1, 13)
