import gc
import shutil
import weakref
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from lowbit import Checkpoint, Linear, LowbitError, Moe, MoeWeights, Weights

DATA = Path(__file__).parents[2] / "formats/testdata"
LLAMA = DATA / "tiny-llama"
QKV = [f"model.layers.0.self_attn.{part}_proj" for part in "qkv"]


def test_names_and_tensors_are_the_files():
    model, stored = Checkpoint(LLAMA), load_file(LLAMA / "model.safetensors")
    matrices = {name.removesuffix(".weight") for name, each in stored.items() if each.dim() == 2}
    assert set(model.layer_names()) == matrices and model.moe_names() == []
    assert all(torch.equal(model.tensor(name), each) for name, each in stored.items())
    q = model.linear(QKV[0])
    assert (q.format, q.shape, q.has_bias) == ("plain", (64, 48), True)
    assert torch.equal(q.dequantize(torch.bfloat16), stored[f"{QKV[0]}.weight"])


def test_fused_and_sliced_layers_give_their_parts_results(device):
    model, x = Checkpoint(LLAMA), torch.randn(3, 48).to(device, torch.float16)
    parts = [model.linear(name).quantized("int4", group_size=16) for name in QKV]
    fused = Weights.fuse(parts)
    assert fused.k_multiple == 16
    assert torch.equal(fused.dequantize(), torch.cat([part.dequantize() for part in parts]))
    y = Linear(fused, device)(x)
    torch.testing.assert_close(Linear(fused.slice_n(64, 96), device)(x), y[:, 64:96])
    halves = [Linear(fused.slice_k(a, b), device)(x[:, a:b]) for a, b in [(0, 16), (16, 48)]]
    assert (sum(halves) - y).norm() < 2e-3 * y.norm()
    assert model.fused(QKV).shape == (128, 48)


def test_a_layer_keeps_no_copy_and_is_saved_after_its_files_are_deleted(tmp_path):
    folder = shutil.copytree(LLAMA, tmp_path / "model")
    weights = Checkpoint(folder).linear(QKV[0]).quantized("int8").slice_n(8, 24)
    layer, expected, alive = Linear(weights, "cpu"), weights.to_bytes(), weakref.ref(weights)
    del weights
    gc.collect()
    shutil.rmtree(folder)
    assert alive() is None and torch.equal(layer.state_dict()["weight"], expected)


def test_a_file_that_was_written_to_is_not_read_again(tmp_path):
    folder = shutil.copytree(DATA / "moe/mixtral-awq", tmp_path / "model")
    model = Checkpoint(folder)
    weights = model.moe(model.moe_names()[0])
    block = Moe(weights, "cpu")
    layer = Linear(model.linear(f"{model.moe_names()[0]}.experts.0.w1"), "cpu")
    (folder / "model.safetensors").write_bytes(b"")
    for call in (block.state_dict, layer.state_dict, lambda: weights.expert(1)):
        with pytest.raises(LowbitError, match="has been written to"):
            call()


def test_a_gguf_block_is_read():
    folder = DATA / "moe/qwen3-gguf"
    model = Checkpoint(folder / "model.gguf")
    x, y = (load_file(folder / f"{each}.safetensors")[each] for each in "xy")
    actual = Moe(model.moe(model.moe_names()[0]), "cpu")(x).float()
    assert (actual - y).norm() < 0.02 * y.float().norm()


@pytest.mark.parametrize(
    "call, reason",
    [
        (lambda model: Checkpoint("no/such/model"), "no/such/model"),
        (lambda model: model.linear("q_proj"), "no layer is named"),
        (lambda model: model.tensor("norm"), "no such tensor"),
        (lambda model: model.fused([QKV[0], "model.layers.0.mlp.down_proj"]), "K is 48 and 80"),
        (lambda model: model.linear(QKV[0]).slice_n(0, 65), "no slice of N"),
        (lambda model: model.linear(QKV[0]).slice_k(-1, 8), "from 0"),
        (lambda model: model.linear(QKV[0]).quantized("mxfp4").slice_k(0, 8), "multiples of 32"),
        (lambda model: model.slice(QKV[0], "n", 0, 65), "no slice of N = 64"),
        (lambda model: model.slice(QKV[0], "m", 0, 8), "axis is 'm'"),
        (lambda model: model.slice(QKV[0], "k", 0, 8, quantize="mxfp4"), "multiples of 32"),
        (lambda model: model.sizes(QKV[0], group_size=32), "quantize must be too"),
        (lambda model: Weights.from_bytes(torch.zeros(40, dtype=torch.uint8)), "damaged"),
    ],
)
def test_bad_input_is_explained(call, reason):
    with pytest.raises(LowbitError, match=reason):
        call(Checkpoint(LLAMA))


@pytest.mark.parametrize("scheme", [None, "int4", "int8", "ternary"])
@pytest.mark.parametrize("axis", ["n", "k"])
def test_a_slice_is_the_wholes_and_is_read_again_to_be_saved(axis, scheme):
    model, size = Checkpoint(LLAMA), 16 if scheme == "int4" else None
    whole = model.linear(QKV[0])
    whole = whole.quantized(scheme, group_size=size) if scheme else whole
    sizes = model.sizes(QKV[0], quantize=scheme, group_size=size)
    assert sizes == (whole.shape, whole.k_multiple, True)
    layer = Linear(model.slice(QKV[0], axis, 16, 48, quantize=scheme, group_size=size), "cpu")
    expected = getattr(whole, f"slice_{axis}")(16, 48)
    assert torch.equal(layer.state_dict()["weight"], expected.to_bytes())


@pytest.mark.parametrize("path", ["mixtral-awq", "qwen3-gguf/model.gguf"])
def test_a_ranks_part_of_a_block_is_what_cutting_it_in_memory_gives(path):
    model = Checkpoint(DATA / "moe" / path)
    block = model.moe(name := model.moe_names()[0])
    whole, unit = MoeWeights.from_bytes(block.to_bytes()), block.width_multiple()
    assert unit == block.expert(0).down.k_multiple
    for read, cut in [
        (model.moe(name, experts=(0, 2)), whole.slice_experts(0, 2)),
        (model.moe(name, experts=(2, 4)), whole.slice_experts(2, 4)),
        (block.slice_width(0, unit), whole.slice_width(0, unit)),
    ]:
        assert torch.equal(read.to_bytes(), cut.to_bytes())
