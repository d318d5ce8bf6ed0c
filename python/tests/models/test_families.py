"""Each family gives transformers' own logits."""

import json
import os
import subprocess

import pytest
import torch
from safetensors.torch import load_file, save_file
from samples import DENSE, MIXTURES, TOKENS, TOLERANCE, distance, load, logits, replaced, rounded
from tiny import auto_class

import lowbit


@pytest.mark.parametrize("family", DENSE + MIXTURES)
def test_a_known_family_is_quantised_on_the_way(saved, family, device):
    original, folder = saved(family)
    model = load(folder, quantize="int4", device=device)
    assert type(model) is type(original)
    expected = logits(rounded(original, replaced(model), "int4"))
    assert distance(expected, logits(original)) > 5 * TOLERANCE
    assert distance(logits(model), expected) < TOLERANCE
    unfused = load(folder, quantize="int4", device=device, fuse=False)
    assert distance(logits(unfused), expected) < TOLERANCE

    report = model.lowbit_report
    assert (report.halves, report.fused_halves) == (4, 3 if family == "qwen3_next" else 4)
    stored = load_file(folder / "model.safetensors").values()
    assert report.replaced_bytes + report.left_bytes == sum(each.nbytes for each in stored)
    left = [name for name, value in model.named_parameters() if value.dim() > 1]
    assert all(
        any(word in name for word in ("embed", "head", "conv", "vision", "modal")) for name in left
    )


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "qwen3_next", "deepseek_v3", "gpt_oss"])
def test_generating_with_a_cache_and_padding_gives_transformers_scores(saved, family, device):
    original, folder = saved(family)
    model, mask = load(folder, quantize="int8", device=device), torch.ones_like(TOKENS)
    mask[0, :3] = 0
    options = {"min_new_tokens": 3, "max_new_tokens": 3, "do_sample": False}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    actual = model.generate(TOKENS.to(device), attention_mask=mask.to(device), **options)
    reference = rounded(original, replaced(model), "int8")
    # Two tokens may all but tie, so the reference is given the same ones.
    tokens, mask = actual.sequences[:, :-1].cpu(), torch.nn.functional.pad(mask, (0, 2), value=1)
    with torch.no_grad():
        expected = reference(tokens, attention_mask=mask).logits[:, -3:]
    assert distance(torch.stack(actual.logits, 1).cpu(), expected) < TOLERANCE


@pytest.mark.parametrize("family", ["gpt2", "phi3", "falcon", "gpt_neox"])
def test_another_architecture_is_replaced_one_for_one(saved, family):
    original, folder = saved(family)
    model = load(folder, quantize="int4")
    assert len(replaced(model)) == 8 and model.lowbit_report.halves == 0
    assert distance(logits(model), logits(rounded(original, replaced(model), "int4"))) < TOLERANCE


def test_experts_that_are_left_get_a_warning(saved):
    original, folder = saved("olmoe")
    with pytest.warns(UserWarning, match="589,824 weights of experts stay unquantised"):
        model = load(folder, quantize="int4")
    assert "experts whose routing lowbit does not know" in str(model.lowbit_report)
    assert distance(logits(model), logits(rounded(original, replaced(model), "int4"))) < TOLERANCE


def quantize(folder, scheme, output):
    command = ["quantize", folder, "--scheme", scheme, "--output", output]
    subprocess.run([os.environ["LOWBIT_PROGRAM"], *command], check=True, capture_output=True)
    return output


def transformers_logits(original, folder, dtype=torch.float32):
    # Its ternary layer would take minutes to compile.
    with torch.compiler.set_stance("force_eager"):
        model = auto_class(original.config).from_pretrained(folder, dtype=dtype)
        logits(model)  # The first pass unpacks the weights.
        return logits(torch.nn.Module.float(model))


@pytest.mark.parametrize(
    "family, scheme, tolerance",
    [
        ("llama", "int4", TOLERANCE),
        ("gemma3", "int8", TOLERANCE),
        ("mixtral", "int4", TOLERANCE),
        ("qwen2_moe", "int8", TOLERANCE),
        ("deepseek_v3", "int4", TOLERANCE),
        # These round each layer's x too, and have the tolerances of `lowbit quantize`'s own tests.
        ("qwen3", "fp8", 0.1),
        ("bitnet", "ternary", 0.05),
    ],
)
def test_a_quantised_folder_gives_what_transformers_loads(
    saved, tmp_path, family, scheme, tolerance
):
    original, plain = saved(family)
    folder = quantize(plain, scheme, tmp_path / "model")
    model = load(folder)
    assert model.lowbit_report.fused_halves == 4
    assert distance(logits(model), transformers_logits(original, folder)) < tolerance


def test_gpt_oss_as_published_has_mxfp4_experts_and_plain_attention(saved, tmp_path):
    original, plain = saved("gpt_oss")
    tensors, generator = load_file(plain / "model.safetensors"), torch.Generator().manual_seed(0)
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, k, n = tensors.pop(name).shape
        for part, values, tail in [("blocks", (0, 256), (16,)), ("scales", (120, 122), ())]:
            shape = (experts, n, k // 32, *tail)
            tensors[f"{name}_{part}"] = torch.randint(*values, shape, generator=generator).byte()
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    config = json.loads((plain / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "mxfp4", "dequantize": True}
    (tmp_path / "config.json").write_text(json.dumps(config))

    model = load(tmp_path)
    assert replaced(model) == ["model.layers.0.mlp", "model.layers.1.mlp"]
    assert distance(logits(model), transformers_logits(original, tmp_path)) < TOLERANCE
    assert len(replaced(load(tmp_path, quantize="int8"))) == 10


def test_quantised_experts_of_an_unknown_family_are_refused(saved, tmp_path):
    folder = quantize(saved("olmoe")[1], "int4", tmp_path / "model")
    with pytest.raises(
        lowbit.LowbitError, match="does not know the routing of OlmoeSparseMoeBlock"
    ):
        load(folder)
