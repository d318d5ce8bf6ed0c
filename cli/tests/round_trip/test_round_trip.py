"""What `lowbit quantize` writes loads in transformers, with the weights that lowbit reported.

`.ci/transformers` runs this. LOWBIT_FAMILIES=a,b tests other model types.
"""

import copy
import os
import re
import subprocess

import pytest
import torch
from tiny import auto_class, random_model, small_config

FAMILIES = os.environ.get(
    "LOWBIT_FAMILIES",
    "qwen3,gemma3,granitemoe,mixtral,llama4,llama4_text,falcon,mamba,qwen2_moe,deepseek_v3,gpt_oss,jamba",
).split(",")
ROUTER = re.compile(r"\.(gate|router|shared_expert_gate)\.weight$")
# Of the logits, against the unquantised architecture with the same weights. The 4-bit and int schemes compute
# the same sums. The others also round each layer's x: fp8 by up to 1/16, and the rest to 8 bits.
TOLERANCES = {"int4": 1e-4, "int8": 1e-4, "fp8": 0.1, "ternary": 0.05, "mxfp4": 1e-4, "nvfp4": 1e-4, "w8a8": 0.05}


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def distance(actual, expected):
    return float((actual.float() - expected.float()).norm() / expected.float().norm())


def logits(model):
    return model(input_ids=torch.arange(3, 15)[None], use_cache=False).logits


def loaded_parameter(model, name):
    """A parameter of the unquantised architecture, as the quantised model holds it."""
    path, _, last = name.rpartition(".")
    module = model.get_submodule(path)
    if isinstance(module, torch.nn.ModuleList):  # Llama 4's experts
        parts = ["gate_proj", "up_proj"] if last == "gate_up_proj" else [last]
        slabs = [torch.cat([getattr(expert, part).weight for part in parts]) for expert in module]
        return torch.stack(slabs).mT
    if type(module).__name__ == "BitLinear" and last == "weight":
        x = torch.eye(module.in_features)
        return (module(x) - module(0 * x)).T
    return getattr(module, last)


def round_trip(folder, original, scheme, *options, **saving):
    """Gives the names of the parameters that quantising changed."""
    # A model of 4-bit floats loads in bf16, as its config says, which must not round what is left unquantised.
    in_bf16 = scheme.endswith("fp4")
    if in_bf16:
        for value in original.state_dict().values():
            value.copy_(value.bfloat16())
    original.save_pretrained(folder / "plain", **saving)
    command = ["quantize", folder / "plain", "--scheme", scheme, "--output", folder / "quantised"]
    program = os.environ["LOWBIT_PROGRAM"]
    report = subprocess.check_output([program, *command, *options], text=True)
    print(report)
    reported = float(re.search(r"largest error ([\d.]+)%", report)[1]) / 100

    loaded, problems = auto_class(original.config).from_pretrained(
        folder / "quantised", dtype="auto" if in_bf16 else original.dtype, output_loading_info=True
    )
    assert not any(problems.values()), problems
    # The first pass unpacks the weights.
    logits(loaded)
    actual = logits(torch.nn.Module.float(loaded))

    reference, changed = copy.deepcopy(original).float(), set()
    # A 16-bit model's weights are rounded once more as they are unpacked.
    rounding = torch.finfo(original.dtype).eps / 2 + 1e-5
    for name, parameter in reference.named_parameters():
        value = loaded_parameter(loaded, name)
        if not torch.equal(value, parameter):
            assert distance(value, parameter) <= reported + rounding, name
            parameter.copy_(value)
            changed.add(name)
    assert distance(actual, logits(reference)) <= TOLERANCES[scheme]
    assert changed and not any(ROUTER.search(name) or "embed" in name for name in changed)
    return changed


def matrices(model, pattern):
    parameters = model.named_parameters()
    return {name for name, value in parameters if value.dim() > 1 and re.search(pattern, name)}


@pytest.mark.parametrize("scheme", TOLERANCES)
@pytest.mark.parametrize("family", FAMILIES)
def test_family(tmp_path, family, scheme):
    round_trip(tmp_path, random_model(small_config(family)), scheme)


@pytest.mark.parametrize("original_format", [True, False], ids=["as published", "stacked"])
@pytest.mark.parametrize("scheme", ["int4", "mxfp4", "w8a8"])
@pytest.mark.parametrize("family", ["mixtral", "qwen2_moe", "llama4_text"])
def test_experts_are_quantised(tmp_path, family, scheme, original_format):
    model = random_model(small_config(family))
    changed = round_trip(tmp_path, model, scheme, save_original_format=original_format)
    assert changed == matrices(model, "_proj")


@pytest.mark.parametrize("scheme", ["int4", "fp8", "mxfp4", "w8a8"])
@pytest.mark.parametrize(
    ("family", "pattern", "left"),
    [
        ("qwen3", "layers.1.mlp", r"layers\.1\.mlp"),
        ("gemma3", "layers.0.*.q_proj", r"layers\.0\..*q_proj|vision|multi_modal"),
        ("mixtral", "layers.1.*.experts.2.w2", r"layers\.1\..*down_proj"),
        ("llama4_text", "layers.0.*.experts", r"layers\.0\..*\.experts"),
    ],
)
def test_skip(tmp_path, family, pattern, left, scheme):
    model = random_model(small_config(family))
    changed = round_trip(tmp_path, model, scheme, "--skip", pattern)
    assert changed == matrices(model, "_proj") - matrices(model, left)


@pytest.mark.parametrize(
    "options", ["int4 --symmetric", "int4 --group-size 32", "int8 --group-size 64", "fp8 --group-size 128"]
)
@pytest.mark.parametrize("family", ["qwen3", "mixtral", "falcon"])
def test_options_on_a_sharded_bf16_model(tmp_path, family, options):
    model = random_model(small_config(family, tie_word_embeddings=True))
    # Buffers, such as RoPE's frequencies, stay as a loaded model has them.
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16()
    round_trip(tmp_path, model, *options.split(), max_shard_size="200kB")
