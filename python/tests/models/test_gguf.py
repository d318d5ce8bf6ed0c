"""A GGUF file gives the logits of the model that it was written from, with its rounded weights."""

import copy

import gguf
import pytest
import torch
from samples import TOLERANCE, distance, load, logits, plain_model

from lowbit import LowbitError

Type = gguf.GGMLQuantizationType
ARCHITECTURES = {"mixtral": "llama", "qwen3_moe": "qwen3moe"}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "low_freq_factor": 1.0}
LLAMA3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 8192}


def original(family):
    settings = {
        "llama": {"attention_bias": False, "mlp_bias": False, "rope_parameters": dict(LLAMA3)}
        | {"max_position_embeddings": 131072},
        "qwen3_moe": {"norm_topk_prob": True},
    }
    return plain_model(family, **settings.get(family, {}))


def tensors_of(model, architecture):
    """Views of its parameters, by the file's names."""
    kind = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(kind, model.config.num_hidden_layers)
    for name, value in model.named_parameters():
        if value.dim() < 3:
            yield names.get_name(name, (".weight", ".bias")), value
        else:
            parts = ["gate", "up"] if "gate_up" in name else ["down"]
            for part, stack in zip(parts, value.chunk(len(parts), 1), strict=True):
                yield f"blk.{name.split('.')[2]}.ffn_{part}_exps.weight", stack


@torch.no_grad()
def write(model, path, stored_type=Type.Q4_0, architecture=None, change=lambda writer: None):
    """Gives a copy of the model with the values that the file has."""
    model, config = copy.deepcopy(model), model.config
    own = ARCHITECTURES.get(config.model_type, config.model_type)
    writer, head = (
        gguf.GGUFWriter(path, architecture or own),
        model.model.layers[0].self_attn.head_dim,
    )
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(theta := config.rope_parameters["rope_theta"])
    if hasattr(config, "num_experts_per_tok"):
        writer.add_expert_count(config.num_local_experts)
        writer.add_expert_used_count(config.num_experts_per_tok)
        writer.add_expert_feed_forward_length(model.model.layers[0].mlp.experts.down_proj.shape[2])
    if config.rope_parameters["rope_type"] == "llama3":
        plain = theta ** (-torch.arange(0, head, 2) / head)
        writer.add_tensor("rope_freqs.weight", (plain / model.model.rotary_emb.inv_freq).numpy())
    for name, value in tensors_of(model, own):
        kind = Type.F32 if value.dim() == 1 or "gate_inp" in name else stored_type
        stored = gguf.quantize(value.contiguous().numpy(), kind)
        value.copy_(torch.from_numpy(gguf.dequantize(stored, kind)))
        if own == "llama" and name.split(".")[-2] in ("attn_q", "attn_k"):
            # Each head's two halves alternate.
            order = torch.arange(len(stored)).view(-1, 2, head // 2).mT.flatten()
            stored = stored[order.numpy()]
        writer.add_tensor(name, stored, raw_dtype=kind)
    change(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return model


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "mixtral", "qwen3_moe"])
def test_a_quantised_file_gives_its_models_logits_and_is_saved(tmp_path, family, device):
    reference = write(original(family), tmp_path / "model.gguf")
    model = load(tmp_path / "model.gguf", device=device)
    assert type(model) is type(reference) and model.lowbit_report.fused_halves == 4
    assert distance(logits(model), logits(reference)) < TOLERANCE
    assert torch.equal(model.model.rotary_emb.inv_freq.cpu(), reference.model.rotary_emb.inv_freq)
    model.save_pretrained(tmp_path / "saved")
    assert torch.equal(logits(load(tmp_path / "saved", device=device)), logits(model))


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_a_16_bit_file_is_quantised_as_its_folder_is(tmp_path, family):
    model, options = original(family), {"quantize": "int8", "skip": ["lm_head", "layers.1"]}
    write(model, tmp_path / "model.gguf", Type.F16)
    model.save_pretrained(tmp_path / "folder")
    expected = logits(load(tmp_path / "folder", **options))
    assert torch.equal(logits(load(tmp_path / "model.gguf", **options)), expected)


def extra(name, length):
    return lambda writer: writer.add_tensor(name, torch.full((length,), 2.0).numpy())


@pytest.mark.parametrize(
    "options, reason",
    [
        ({"architecture": "gemma"}, "is 'gemma', but must be one of llama"),
        ({"change": extra("blk.0.attn_sinks.weight", 4)}, "tensor `blk.0.attn_sinks.weight`"),
        ({"change": extra("blk.0.ffn_up.bias", 192)}, "tensor `blk.0.ffn_up.bias`"),
        ({"change": extra("rope_freqs.weight", 16)}, "does not follow Llama 3's rule"),
        ({"change": lambda w: w.add_rope_scaling_type(gguf.RopeScalingType.YARN)}, "type` of yarn"),
    ],
)
def test_what_would_not_be_applied_is_refused(tmp_path, options, reason):
    write(original("qwen2"), tmp_path / "model.gguf", **options)
    with pytest.raises(LowbitError, match=reason):
        load(tmp_path / "model.gguf")
