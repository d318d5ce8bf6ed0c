"""Quantised embeddings stay packed, and a tied head shares them."""

import copy
import pickle

import pytest
import torch
from safetensors.torch import load_file, save_file
from samples import TOKENS, TOLERANCE, distance, load, logits, plain_model

from lowbit import LowbitError, Weights

INT8 = {"quantize": "int8"}


@torch.no_grad()
def write(folder, family, table="embed_tokens", **settings):
    """Saves a model with int8 embeddings in `packed`, and with their values in `plain`."""
    model = plain_model(family, **settings)
    weights = Weights.quantize(model.get_input_embeddings().weight, "int8")
    model.get_input_embeddings().weight.copy_(weights.dequantize())
    for name in ("plain", "packed"):
        model.save_pretrained(folder / name)
    tensors = load_file(folder / "packed/model.safetensors")
    (key,) = (key for key in tensors if key.endswith(f"{table}.weight"))
    tensors[key] = weights.to_bytes()
    save_file(tensors, folder / "packed/model.safetensors", {"format": "pt"})


@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma3_text", "gemma3"])
def test_they_give_their_values_logits_with_no_unpacked_copy(tmp_path, family, device):
    write(tmp_path, family)
    model, plain = (load(tmp_path / name, device=device, **INT8) for name in ("packed", "plain"))
    assert distance(logits(model), logits(plain)) < TOLERANCE
    assert "embeddings in int8" in str(model.lowbit_report)
    shape = plain.get_input_embeddings().weight.shape
    # An untied head stays PyTorch's.
    assert sum(each.shape == shape for each in model.parameters()) == (family == "llama")
    assert model.generate(TOKENS.to(device), max_new_tokens=2).shape[1] == TOKENS.shape[1] + 2
    assert model.float().get_input_embeddings()(TOKENS.to(device)).dtype == torch.float32


def test_a_tied_head_is_saved_once_and_follows_the_embeddings(tmp_path, device):
    write(tmp_path, "qwen3")
    model = load(tmp_path / "packed", device=device, **INT8)
    model.tie_weights()
    expected, state = logits(model), model.state_dict()
    assert not any("lm_head" in key for key in state)
    model.save_pretrained(tmp_path / "saved")
    others = [load(tmp_path / "saved", device=device), pickle.loads(pickle.dumps(model))]
    others += [copy.deepcopy(model), torch.compile(model, fullgraph=True, backend="aot_eager")]
    assert all(torch.equal(logits(other), expected) for other in others)

    zeros = Weights.quantize(torch.zeros(model.config.vocab_size, model.config.hidden_size), "int8")
    model.load_state_dict(state | {"model.embed_tokens.weight": zeros.to_bytes()})
    assert not model.lm_head(torch.ones(model.config.hidden_size, device=device)).any()
    assert torch.equal(logits(others[2]), expected)


def test_an_unknown_architecture_gets_them_unpacked(tmp_path):
    write(tmp_path, "gpt2", "wte")
    model = load(tmp_path / "packed", **INT8)
    assert torch.equal(logits(model), logits(load(tmp_path / "plain", **INT8)))
    assert "which are unpacked" in str(model.lowbit_report)


def test_a_token_beyond_the_table_is_an_error(tmp_path):
    write(tmp_path, "llama")
    model = load(tmp_path / "packed", **INT8)
    with pytest.raises(LowbitError, match="but the table has"):
        model(torch.tensor([[model.config.vocab_size]]))
