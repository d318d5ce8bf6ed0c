"""What PyTorch does with a module either works on lowbit's, or is an error."""

import copy
import gc
import io
import pickle

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import lowbit
from lowbit import Expert, Linear, LowbitError, Moe, MoeWeights, Router, Weights

H = 64
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def quantized(scheme="int4", n=H, k=H):
    return Weights.quantize(torch.randn(n, k) / 8, scheme, bias=torch.randn(n))


class Model(torch.nn.Module):
    """Every kind of call: plain, gated with a norm, with c, with shared 8-bit x, and a block."""

    def __init__(self, device):
        super().__init__()
        self.plain = Linear(quantized(), device).with_options(beta=1, activation="gelu")
        self.gated = Linear(quantized("int8"), device, gate=quantized("int8"))
        self.gated.rms_norm(torch.rand(H), 1e-6)
        self.ternary = Linear(quantized("ternary"), device)
        experts = [Expert(quantized(), quantized(), quantized()) for _ in range(4)]
        weights = MoeWeights.from_experts(experts, router=Router(torch.randn(4, H), 2))
        self.block = Moe(weights, device).rms_norm(torch.rand(H), 1e-6)

    def forward(self, x):
        x = self.plain(self.gated(x), c=x)
        values, scales = lowbit.quantize_activations(x, torch.int8)
        return self.block(self.ternary(values, x_scales=scales), residual=x)


@pytest.fixture
def model(device):
    torch.compiler.reset()
    return Model(device)


def tokens(model, m=3):
    return torch.randn(2, m, H).to(model.plain.device, torch.bfloat16)


def assert_same(actual, model, counts=(3,), expected=None):
    for x in (tokens(model, m) for m in counts):
        y = (expected or model)(x)
        assert y.any() and torch.equal(actual(x), y)


def exported(model, x, **options):
    shapes = ({1: torch.export.Dim("tokens")},)
    return torch.export.export(model, (x,), dynamic_shapes=shapes, **options).module()


TRACERS = {
    "compile": lambda model, x: torch.compile(model, fullgraph=True, backend="aot_eager"),
    "inductor": lambda model, x: torch.compile(model, fullgraph=True),
    "export": exported,
    "strict export": lambda model, x: exported(model, x, strict=True),
    "jit.trace": lambda model, x: torch.jit.trace(model, x),
    "make_fx": lambda model, x: make_fx(model)(x),
    "make_fx before dispatch": lambda model, x: make_fx(model, pre_dispatch=True)(x),
    "symbolic make_fx": lambda model, x: make_fx(model, tracing_mode="symbolic")(x),
}


@pytest.mark.parametrize("tracer", TRACERS)
def test_a_trace_gives_the_same_bits_for_other_tokens(model, tracer):
    assert_same(TRACERS[tracer](model, tokens(model)), model, (3, 5))


@pytest.mark.parametrize("tracer", ["compile", "jit.trace", "make_fx"])
def test_a_trace_writes_out(model, tracer):
    def in_place(x):
        y = x.clone()
        model.plain(x, c=y, out=y)
        model.block(x, residual=y, out=y)
        return y

    assert_same(TRACERS[tracer](in_place, tokens(model)), model, expected=in_place)


def test_vmap_gives_each_examples_result(model):
    # A token's last bits may depend on the size of its batch.
    assert_same(
        torch.vmap(model.gated), model, expected=lambda x: torch.stack([*map(model.gated, x)])
    )


def test_a_trace_that_outlives_its_layer_is_an_error(device):
    x = torch.ones(1, H, dtype=torch.bfloat16, device=device)
    graph = make_fx(Linear(quantized(), device))(x)
    gc.collect()
    with pytest.raises(LowbitError, match="freed, moved or reloaded"):
        graph(x)


CALLS = {
    "x": lambda model, x: model.gated(x),
    "c": lambda model, x: model.plain(x.detach(), c=x),
    "out": lambda model, x: model.gated(x, out=torch.empty_like(x)),
    "scales": lambda model, x: lowbit.quantize_activations(x, torch.int8)[1],
    "block": lambda model, x: model.block(x),
    "residual": lambda model, x: model.block(x.detach(), residual=x),
    "compiled": lambda model, x: TRACERS["compile"](model, x)(x),
}


@pytest.mark.parametrize("call", CALLS)
def test_the_forward_pass_works_with_autograd_and_the_backward_pass_is_an_error(model, call):
    x = tokens(model)
    expected = CALLS[call](model, x)
    y = CALLS[call](model, x.requires_grad_())
    assert torch.equal(y, expected)
    # The second term is a residual path, along which a partial gradient could pass for the whole.
    with pytest.raises(LowbitError, match="has no gradient"):
        (y.sum() + x.sum()).backward()


@pytest.mark.parametrize("call", ["x", "block"])
def test_a_tangent_is_an_error(model, call):
    x = tokens(model)
    with pytest.raises(LowbitError, match="has no gradient"):
        torch.func.jvp(lambda x: CALLS[call](model, x) + x, (x,), (x,))


def test_autograd_notices_that_out_was_written(model):
    factor, out = tokens(model).requires_grad_(), tokens(model)
    loss = (factor * out).sum()
    model.gated(tokens(model), out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_state_dict_restores_another_model_and_its_compiled_form(model, device):
    other = Model(device)
    compiled, x = TRACERS["compile"](other, None), tokens(model)
    assert not torch.equal(compiled(x), model(x))
    torch.save(model.state_dict(), file := io.BytesIO())
    other.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert_same(other, model)
    assert_same(compiled, model)


def test_a_stack_of_experts_is_saved():
    a, b = (Linear([quantized("fp8"), quantized("fp8")], "cpu") for _ in range(2))
    b.load_state_dict(a.state_dict())
    x, sums = torch.randn(4, H).half(), torch.tensor([0, 1, 4], dtype=torch.int32)
    assert torch.equal(a(x, prefix_sums=sums), b(x, prefix_sums=sums))


@pytest.mark.parametrize(
    "change, reason",
    [
        (lambda state: state.pop("gated.gate"), "Missing key.*gated.gate"),
        (lambda state: state.update({"plain.bias": torch.ones(H)}), "Unexpected key.*plain.bias"),
        (lambda state: state.update({"plain.weight": torch.ones(H, H)}), "`plain`.*uint8 vector"),
        (lambda state: state.update({"plain.weight": quantized(n=8).to_bytes()}), r"is \[8, 64\]"),
        (lambda state: state.update({"block.weight": state["block.weight"][:-9]}), "truncated"),
    ],
)
def test_a_wrong_state_dict_is_explained(change, reason):
    model = Model("cpu")
    change(state := model.state_dict())
    with pytest.raises(RuntimeError, match=reason):
        model.load_state_dict(state)


def test_copies_and_pickles_outlive_the_original(device):
    model = Model(device)
    x = tokens(model)
    y, copies = model(x), [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    del model
    gc.collect()
    assert all(torch.equal(each(x), y) for each in copies)


def test_casts_change_nothing_and_other_devices_are_refused(model):
    before = copy.deepcopy(model)
    assert_same(model.half().float().to(model.plain.device), before)
    with pytest.raises(LowbitError, match="not on meta"):
        model.to("meta")


def test_a_move_packs_the_weights_for_the_new_device(monkeypatch):
    # A second name for the CPU stands in for a GPU.
    model, elsewhere = Model("cpu"), torch.device("cpu", 1)
    before = copy.deepcopy(model)
    with monkeypatch.context() as patch:
        patch.setattr(lowbit._tensors, "resolve", lambda device: elsewhere)
        assert {module.device for module in model.cpu().children()} == {elsewhere}
    assert model.cpu().block._engine.packed is not before.block._engine.packed
    assert_same(model, before)


@needs_gpu
def test_a_model_moves_to_a_gpu_and_back():
    model, x = Model("cpu"), torch.randn(3, H).bfloat16()
    y = model(x)
    assert (model.cuda()(x.cuda()).cpu() - y).norm() < 0.05 * y.norm()
    assert torch.equal(model.cpu()(x), y)


@needs_gpu
def test_inductors_cuda_graphs_replay_on_new_inputs():
    model = Model("cuda")
    compiled = torch.compile(model, fullgraph=True, mode="reduce-overhead")
    assert_same(compiled, model, (3,) * 4)
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_chooses_the_type(model, device, dtype):
    x = tokens(model).float()
    for module in (model.gated, model.block):
        with torch.autocast(device, dtype):
            y = module(x)
        assert y.dtype == dtype and torch.equal(y, module(x.to(dtype)))


def test_hooks_see_and_change_a_call(model):
    x = tokens(model)
    expected = -model.gated(x.flip(-1))
    model.gated.register_forward_pre_hook(lambda module, inputs: inputs[0].flip(-1))
    model.gated.register_forward_hook(lambda module, inputs, y: -y)
    assert torch.equal(model.gated(x), expected)


def test_code_that_reads_a_weight_is_told_what_to_do(model):
    assert not hasattr(model.plain, "weight")
    with pytest.raises(LowbitError, match="put the layer in skip"):
        torch.nn.functional.linear(tokens(model), model.plain.weight)


def test_replacing_warns_of_experts_that_it_leaves_and_hooks_that_it_drops():
    model = torch.nn.ModuleDict({"q": torch.nn.Linear(H, H, False), "experts": torch.nn.Module()})
    model.experts.down_proj = torch.nn.Parameter(torch.ones(3, H, H))
    model.q.register_forward_hook(print)
    with pytest.warns() as warnings:
        assert lowbit.replace_linears(model, "int4") == ["q"]
    experts, hooks = (str(each.message) for each in warnings)
    assert experts.startswith("75% of the model's bytes") and hooks.endswith("hooks of q")
