"""A loaded model does what any transformers model does, or refuses."""

import copy
import json
import pickle
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from samples import TOKENS, TOLERANCE, distance, load, logits, replaced, rounded
from torch.utils._python_dispatch import TorchDispatchMode

import lowbit
from lowbit import LowbitError


@pytest.fixture(params=["llama", "qwen2_moe"])
def model(request, saved):
    torch.compiler.reset()
    return load(saved(request.param)[1], quantize="int4")


@pytest.fixture
def llama(saved):
    torch.compiler.reset()
    return load(saved("llama")[1], quantize="int4")


class Recorder(TorchDispatchMode):
    """Counts lowbit's calls, and finds the largest tensor that is made."""

    calls = largest = 0

    def __torch_dispatch__(self, operator, types, values=(), options=None):
        result = operator(*values, **options or {})
        self.calls += operator.namespace == "lowbit"
        if isinstance(result, torch.Tensor) and not (result.is_meta or operator.is_view):
            self.largest = max(self.largest, result.numel() * ("set_" not in str(operator)))
        return result


def calls(model):
    with Recorder() as recorder:
        logits(model)
    return recorder.calls


def test_a_decoder_layer_is_four_calls_and_its_joined_parts_are_not_packed_too(llama):
    assert calls(llama) == 2 * 4
    layers = {name for name, each in llama.named_modules() if isinstance(each, lowbit.Linear)}
    packed = {name for name in layers if llama.get_submodule(name)._engine.is_packed()}
    assert {name.rpartition(".")[2] for name in packed} == {"o_proj", "down_proj"}


@pytest.mark.parametrize("family", ["llama", "mixtral", "gpt_oss"])
def test_pytorch_makes_nothing_of_a_replaced_matrixs_size(saved, family, monkeypatch):
    # A mode sees only its own thread.
    monkeypatch.setenv("HF_DEACTIVATE_ASYNC_LOAD", "1")
    original, folder = saved(family)
    with Recorder() as recorder:
        load(folder, quantize="int4")
    assert recorder.largest == original.lm_head.weight.numel() < 128 * 128


@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma3", "mixtral", "gpt_oss", "gpt2"])
def test_a_saved_model_loads_again_with_the_same_bits(saved, tmp_path, family):
    original, folder = saved(family)
    model = load(folder, quantize="int4")
    model.save_pretrained(tmp_path, max_shard_size="200kB")
    again = load(tmp_path)
    assert sorted(replaced(again)) == sorted(replaced(model))
    assert torch.equal(logits(again), logits(model))
    # Alone, transformers must not fill the layers at random.
    with pytest.raises(RuntimeError, match="mismatch"):
        type(original).from_pretrained(tmp_path)


def test_a_model_is_saved_over_its_own_folder(llama, tmp_path):
    llama.save_pretrained(tmp_path)
    model = load(tmp_path)
    for _ in range(2):
        model.save_pretrained(tmp_path)
    assert torch.equal(logits(model), logits(llama))
    assert torch.equal(logits(load(tmp_path)), logits(llama))


@pytest.mark.filterwarnings("ignore:.*bytes are experts")
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_a_model_whose_layers_were_replaced_is_saved_whole(saved, tmp_path, family):
    model = type(saved(family)[0]).from_pretrained(saved(family)[1], dtype=torch.float16)
    names = lowbit.replace_linears(model, "int8")
    model.save_pretrained(tmp_path)
    with pytest.warns(UserWarning) if family == "qwen3_moe" else torch.no_grad():
        again = load(tmp_path, fuse=False)
    assert sorted(replaced(again)) == sorted(names) and torch.equal(logits(again), logits(model))


def test_copies_and_pickles_are_fused_too(model):
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(logits(other), logits(model)) and calls(other) == calls(model)


def test_a_state_dict_reaches_the_fused_layers_of_a_compiled_model(saved, llama):
    other = load(saved("llama")[1], quantize="int8")
    other.model.layers[0].input_layernorm.weight.data.mul_(2)
    other.compile(fullgraph=True, backend="eager")
    assert not torch.equal(logits(other), logits(llama))
    other.load_state_dict(llama.state_dict())
    assert torch.equal(logits(other), logits(llama))


def test_compiling_and_exporting_keep_the_fused_calls(model):
    expected = logits(model)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert torch.equal(logits(compiled), expected)
    program = torch.export.export(model, (), {"input_ids": TOKENS, "use_cache": False})
    assert sum("lowbit" in str(node.target) for node in program.graph.nodes) == calls(model)
    assert torch.equal(program.module()(input_ids=TOKENS, use_cache=False).logits.float(), expected)


def test_a_static_cache_generates_in_one_graph(saved, device):
    model, options = load(saved("llama")[1], quantize="int4", device=device), {"max_new_tokens": 4}
    expected = model.generate(TOKENS.to(device), **options)
    config = transformers.CompileConfig(fullgraph=True)
    if device == "cpu":
        config = transformers.CompileConfig(fullgraph=True, backend="eager", mode=None)
        config._compile_all_devices = True
    actual = model.generate(
        TOKENS.to(device), cache_implementation="static", compile_config=config, **options
    )
    assert hasattr(model, "_compiled_call") and torch.equal(actual, expected)


@pytest.mark.parametrize(
    "name", ["input_layernorm", "self_attn", "self_attn.k_proj", "self_attn.o_proj", "mlp"]
)
def test_a_hook_inside_a_fused_layer_takes_effect_until_it_is_removed(saved, model, name):
    def halve(module, inputs, y):
        return (y[0] / 2, *y[1:]) if isinstance(y, tuple) else y / 2

    reference = rounded(saved(model.config.model_type)[0], replaced(model), "int4")
    before = logits(model)
    reference.model.layers[0].get_submodule(name).register_forward_hook(halve)
    with model.model.layers[0].get_submodule(name).register_forward_hook(halve):
        assert distance(logits(model), logits(reference)) < TOLERANCE
        assert distance(logits(model), before) > 5 * TOLERANCE
    assert torch.equal(logits(model), before)


def test_a_changed_norm_or_module_takes_effect(saved, llama):
    reference = rounded(saved("llama")[0], replaced(llama), "int4")
    for each in (llama, reference):
        with torch.no_grad():
            each.model.layers[0].post_attention_layernorm.weight.mul_(2)
        attention = each.model.layers[1].self_attn
        attention.v_proj = torch.nn.Sequential(attention.v_proj, torch.nn.Tanh())
        each.model.layers[0].self_attn.scaling *= 2
    assert distance(logits(llama), logits(reference)) < TOLERANCE


def test_a_layer_is_fused_again_when_its_module_is_put_back(llama):
    layer, expected = llama.model.layers[0], logits(llama)
    layer.input_layernorm = torch.nn.Sequential(norm := layer.input_layernorm)
    assert calls(llama) == 2 * 4 + 2
    layer.input_layernorm = norm
    assert calls(llama) == 2 * 4 and torch.equal(logits(llama), expected)


def test_hidden_states_and_attentions_are_recorded(saved):
    original, folder = saved("llama")
    model = load(folder, quantize="int4", attn_implementation="eager")
    reference = rounded(original, replaced(model), "int4")
    reference.set_attn_implementation("eager")
    options = {"output_hidden_states": True, "output_attentions": True}
    with torch.no_grad():
        actual, expected = model(TOKENS, **options), reference(TOKENS, **options)
    for name in ("hidden_states", "attentions"):
        assert distance(torch.stack(actual[name]), torch.stack(expected[name])) < TOLERANCE
    assert calls(model) == 2 * 4


def test_other_types_and_autocast_are_within_bf16s_rounding(saved, llama):
    expected, wide = logits(llama), load(saved("llama")[1], quantize="int4", dtype=torch.float32)
    with torch.autocast("cpu"):
        results = [logits(wide), logits(llama)]
    results += [logits(wide), logits(llama.bfloat16())]
    assert all(0 < distance(each, expected) < 8 * TOLERANCE for each in results)


@pytest.mark.parametrize("trained", ["embed_tokens", "layers.1.input_layernorm"])
def test_training_is_an_error(model, trained):
    model.requires_grad_(False).lm_head.requires_grad_()
    model.model.get_submodule(trained).requires_grad_()
    loss = model(TOKENS, labels=TOKENS).loss
    with pytest.raises(LowbitError, match="has no gradient"):
        loss.backward()


def test_router_logits_are_refused(saved):
    with pytest.raises(LowbitError, match="no router logits"):
        load(saved("mixtral")[1], quantize="int4")(TOKENS, output_router_logits=True)


@pytest.mark.parametrize(
    "targets", [["q_proj", "lm_head"], ["o_proj"], ["gate_proj"], "all-linear"]
)
def test_an_adapter_for_lowbits_layers_is_refused(llama, targets):
    with pytest.raises(ValueError, match="not supported|No `target_modules`"):
        peft.get_peft_model(llama, peft.LoraConfig(target_modules=targets))


@pytest.mark.parametrize("family, target", [("llama", "v_proj"), ("qwen2_moe", "down_proj")])
def test_a_saved_adapter_is_refused_too(saved, tmp_path, family, target):
    original, folder = saved(family)
    config = peft.LoraConfig(target_modules=[target, "lm_head"], init_lora_weights=False)
    peft.get_peft_model(copy.deepcopy(original), config).save_pretrained(tmp_path)
    with pytest.raises((ValueError, LowbitError), match="not supported|adapter"):
        peft.PeftModel.from_pretrained(load(folder, quantize="int4"), tmp_path)
    with pytest.raises((ValueError, LowbitError), match="not supported|adapter"):
        load(folder, quantize="int4").load_adapter(tmp_path)


@pytest.mark.parametrize(
    "family, targets",
    [
        ("gpt_oss", {"target_parameters": ["mlp.experts.down_proj"]}),
        ("mixtral", {"target_parameters": ["gate.weight"]}),
        ("mixtral", {"target_modules": ["lm_head", "w2"]}),
        ("qwen2_moe", {"modules_to_save": ["shared_expert_gate"]}),
    ],
)
def test_an_adapter_that_reaches_inside_a_block_is_refused(saved, family, targets):
    config = peft.LoraConfig(**{"target_modules": ["lm_head"]} | targets)
    with pytest.raises((ValueError, LowbitError), match="not supported|runs as a whole"):
        peft.get_peft_model(load(saved(family)[1], quantize="int4"), config)


def test_a_hook_inside_a_block_gets_a_warning(saved):
    router = load(saved("mixtral")[1], quantize="int4").model.layers[0].mlp.gate
    with pytest.warns(UserWarning, match="hooks never run"):
        router.register_forward_hook(print)


def test_an_adapter_for_layers_that_were_left_takes_effect(saved):
    original, folder = saved("llama")
    model = load(folder, quantize="int4", skip=["lm_head", "v_proj"])
    before = logits(model)
    config = peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False)
    reference = peft.get_peft_model(rounded(original, replaced(model), "int4"), config)
    model = peft.get_peft_model(model, config)
    peft.set_peft_model_state_dict(model, peft.get_peft_model_state_dict(reference))
    assert distance(logits(model), logits(reference)) < TOLERANCE
    assert distance(logits(model), before) > 5 * TOLERANCE


def test_the_report_and_the_bar_are_shown(saved, capsys):
    model = load(saved("llama")[1], quantize="int8", skip=["layers.1.mlp"], verbose=True)
    shown = capsys.readouterr().err
    assert "lowbit: 100%" in shown and shown.endswith(f"{model.lowbit_report}\n")
    assert "3 of 4 attentions and MLPs fused" in shown and "3  layers in skip" in shown
    assert isinstance(model.lm_head, lowbit.Linear)


def test_a_plain_model_without_a_scheme_gets_a_warning(saved):
    original, folder = saved("mixtral")
    with pytest.warns(UserWarning, match="lowbit runs none of it"):
        model = load(folder, dtype=torch.float32)
    assert torch.equal(logits(model), logits(original))


@pytest.mark.parametrize(
    "options, reason",
    [
        ({"quantize": "int5"}, "use one of int4"),
        ({"quantize": "fp8", "group_size": 7}, "no group size of 7"),
        ({"group_size": 32}, "quantize must be too"),
        ({"quantize": "int4", "skip": ["qproj"]}, "skip has 'qproj'"),
        ({"quantize": "int4", "skip": ["down_proj"]}, "replaced or left as a whole"),
        ({"quantize": "int4", "skip": ["model", "lm_head"]}, "quantised already or is left out"),
        ({"dtype": torch.float64}, "dtype is torch.float64"),
        ({"device": "meta"}, "not on meta"),
        ({"revision": "main"}, "no revision"),
        ({"parallel": "tensor"}, "init_process_group"),
        ({"parallel": "pipeline"}, "must be 'tensor'"),
    ],
)
def test_bad_options_are_explained(saved, options, reason):
    with pytest.raises(LowbitError, match=reason):
        load(saved("qwen2_moe")[1], **options)


@pytest.mark.parametrize(
    "dropped",
    ["model.norm.weight", "layers.1.mlp.up_proj.weight", "layers.0.self_attn.q_proj.bias"],
)
def test_a_missing_tensor_is_an_error(saved, tmp_path, dropped):
    folder = shutil.copytree(saved("llama")[1], tmp_path / "model")
    tensors = load_file(saved("llama")[1] / "model.safetensors")
    kept = {name: value for name, value in tensors.items() if not name.endswith(dropped)}
    save_file(kept, folder / "model.safetensors")
    with pytest.raises(LowbitError, match=f"needs `.*{dropped}`"):
        load(folder, quantize="int4")


def test_a_wrong_or_missing_config_is_an_error(saved, tmp_path):
    config = shutil.copytree(saved("llama")[1], tmp_path / "model") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"intermediate_size": 64}))
    with pytest.raises(LowbitError, match=r"is \(128, 192\), but the config makes it \(128, 64\)"):
        load(config.parent, quantize="int4")
    config.unlink()
    with pytest.raises(LowbitError, match="no config.json"):
        load(config.parent)
    with pytest.raises(LowbitError, match="no file or folder"):
        load(tmp_path / "nothing")
