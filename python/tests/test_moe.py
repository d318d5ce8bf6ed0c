import copy
import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from test_linear import ctype, needs_gpu

from lowbit import Clamped, Expert, Linear, LowbitError, Moe, MoeWeights, Router, Weights, _library

ROOT = Path(__file__).parents[2]
WRITTEN = ROOT / "formats/testdata/moe"
FAMILIES = ["mixtral-awq", "qwen2-ct-w4a16", "qwen3-ct-w4a16"]
FAMILIES += ["qwen3-fp8-block", "deepseek-v3-fp8-block"]
E, H, WIDTH, TOP_K = 8, 64, 32, 2
CHECKPOINT_STATUS = 6


def swiglu(gate, up):
    return up * torch.nn.functional.silu(gate)


class Model:
    """int8 experts, the last of which may be a shared one, and what they compute in f32."""

    def __init__(self):
        shapes = [(WIDTH, H), (WIDTH, H), (H, WIDTH)]
        codes = [
            [torch.randint(1, 256, s, dtype=torch.uint8) for s in shapes] for _ in range(E + 1)
        ]
        self.logical = [[(each.float() - 128) / 512 for each in three] for three in codes]
        *self.experts, self.shared = (Expert(*map(self.layer, three)) for three in codes)
        self.logits = (torch.randn(E, H) / 8).bfloat16()

    @staticmethod
    def layer(codes):
        return Weights.integer(codes, torch.full([len(codes)], 1 / 512), bits=8, k=codes.shape[1])

    def weights(self, **parts):
        return MoeWeights.from_experts(
            self.experts, **{"router": Router(self.logits, TOP_K)} | parts
        )

    def expert(self, at, x, gating=swiglu):
        gate, up, down = self.logical[at]
        return gating(x.float() @ gate.T, x.float() @ up.T) @ down.T

    def routed(self, x, ids, weights, gating=swiglu):
        shares = [torch.where(ids == at, weights, 0).sum(-1, keepdim=True) for at in range(E)]
        return sum(share * self.expert(at, x, gating) for at, share in enumerate(shares))

    def whole(self, x, gating=swiglu):
        best, ids = (x.float() @ self.logits.float().T).topk(TOP_K)
        return self.routed(x, ids, best.softmax(-1), gating)


@pytest.fixture
def model():
    torch.manual_seed(0)
    return Model()


def tokens(*leading):
    return torch.randn(*leading, H).bfloat16()


def assert_close(y, expected):
    """bf16 rounds down's input and y."""
    assert y.shape == expected.shape and expected.any()
    assert (y.cpu().float() - expected).norm() < 0.01 * expected.norm()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("leading", [(), (3,), (2, 40)])
def test_y_has_the_type_and_shape_of_x(device, model, dtype, leading):
    block, x = Moe(model.weights(), device), tokens(*leading)
    y = block(x.to(device, dtype))
    assert y.dtype == dtype and torch.equal(y, block(x.to(device, dtype)))
    assert_close(y, model.whole(x))


@pytest.mark.parametrize("dtype", [torch.int32, torch.uint32, torch.int64])
def test_the_callers_ids_may_repeat_or_be_padding(device, model, dtype):
    block, x = Moe(model.weights(router=None), device), tokens(2, 2)
    ids = torch.tensor([[[7, 0, 3], [1, 1, 1]], [[-1, 2, -1], [-1, -1, -1]]])
    weights = torch.rand(2, 2, 3).bfloat16().masked_fill(ids < 0, torch.nan)
    given = ids.int().view(dtype) if dtype == torch.uint32 else ids.to(dtype)
    y = block.forward_routed(x.to(device), given.to(device), weights.to(device))
    assert_close(y, model.routed(x, ids, weights.float()))
    flat = [each.view(4, 3).to(device) for each in (given, weights)]
    assert torch.equal(y, block.forward_routed(x.to(device), *flat))
    assert not y[1, 1].any() and not block.take_routing_fault()


def test_deepseeks_routing_and_shared_expert(device, model):
    x, correction = tokens(5), torch.randn(E) / 4
    settings = {"scoring": "sigmoid", "scale": 2.5, "groups": 4, "kept_groups": 2}
    router = Router(model.logits, 3, correction=correction, **settings)
    block = Moe(model.weights(router=router, shared=model.shared), device)
    scores = (x.float() @ model.logits.float().T).sigmoid()
    ranks = (scores + correction).view(5, 4, 2)
    dropped = ranks.sum(-1).topk(2, largest=False).indices[..., None].expand(5, 2, 2)
    ids = ranks.scatter(1, dropped, -torch.inf).view(5, E).topk(3).indices
    weights = scores.gather(1, ids)
    routed = model.routed(x, ids, 2.5 * weights / weights.sum(1, keepdim=True))
    assert_close(block(x.to(device)), routed + model.expert(E, x))


def test_gpt_osss_bias_and_clamp(device, model):
    def clamped(gate, up):
        gate = gate.clamp(max=0.5)
        return (up.clamp(-0.5, 0.5) + 1) * gate * (1.702 * gate).sigmoid()

    x, bias = tokens(5), torch.randn(E)
    router = Router(model.logits, TOP_K, bias=bias, normalize=False)
    block = Moe(model.weights(router=router, activation=Clamped(limit=0.5)), device)
    weights, ids = (x.float() @ model.logits.float().T + bias).softmax(-1).topk(TOP_K)
    assert_close(block(x.to(device)), model.routed(x, ids, weights, clamped))


def test_parts_add_up_with_the_shared_expert_once(device, model):
    x, weighting = tokens(6), (torch.randn(1, H) / 8).bfloat16()
    whole = model.weights(shared=model.shared, shared_weighting=weighting, activation="relu")

    def reglu(gate, up):
        return up * gate.relu()

    shared = (x.float() @ weighting.float().T).sigmoid() * model.expert(E, x, reglu)
    by_id = [whole.slice_experts(0, 3), whole.slice_experts(3, E)]
    by_width = [whole.slice_width(0, 16), whole.slice_width(16, WIDTH)]
    assert (by_width[1].experts, by_width[1].hidden_size, by_width[1].width) == (E, H, 16)
    for parts in ([whole], by_id, by_width):
        y = sum(Moe(part, device)(x.to(device).float()) for part in parts)
        assert_close(y, model.whole(x, reglu) + shared)


def test_the_norm_leaves_out_the_residual_and_earlier_copies(device, model):
    block, x, weight = Moe(model.weights(), device), 3 * tokens(4), torch.rand(H)
    earlier, halved = copy.deepcopy(block), block.with_options(beta=0.5)
    assert halved.rms_norm(weight, 1e-6, one_plus=True) is halved
    expected = model.whole(torch.nn.functional.rms_norm(x.float(), [H], 1 + weight, 1e-6))
    assert_close(halved(x.to(device)), expected)
    hidden = x.to(device).clone()
    assert halved(x.to(device), residual=hidden, out=hidden) is hidden
    assert_close(hidden, expected + x / 2)
    assert_close(halved.with_options()(x.to(device), residual=x.to(device)), expected + x)
    assert_close(earlier(x.to(device)), model.whole(x))


def test_strided_operands_and_no_tokens(device, model):
    block, wide = Moe(model.weights(), device), torch.randn(5, 3 * H).bfloat16()
    ids, weights = torch.randint(E, (TOP_K, 5)), torch.rand(TOP_K, 5)
    y = block.forward_routed(wide.to(device)[:, 3 : 3 + H], ids.to(device).T, weights.to(device).T)
    assert_close(y, model.routed(wide[:, 3 : 3 + H], ids.T, weights.T))
    none = [each.to(device)[:0] for each in (tokens(5), ids.T, weights.T)]
    assert block(none[0]).shape == block.forward_routed(*none).shape == (0, H)


def test_nan_stays_in_its_token(device, model):
    block, x = Moe(model.weights(), device), tokens(3).to(device)
    clean = block(x)
    x[1, 7] = torch.nan
    y = block(x)
    assert y[1].isnan().all() and torch.equal(y[::2], clean[::2])


@pytest.mark.parametrize("name", FAMILIES)
def test_a_checkpoint_gives_what_transformers_gave(device, name):
    load, folder = pytest.importorskip("safetensors.torch").load_file, WRITTEN / name
    case = json.loads((folder / "case.json").read_text())
    x, theirs = load(folder / "x.safetensors")["x"].to(device), load(folder / "y.safetensors")
    block, expected = Moe(MoeWeights.load(folder, case["block"]), device), theirs["y"].float()
    choices = [theirs[each].to(device) for each in ("ids", "weights")]
    assert block.top_k == choices[0].shape[-1]
    for y in (block(x), block.forward_routed(x, *choices)):
        assert (y.cpu().float() - expected).norm() < case["tolerance"] * expected.norm()


def test_damage_in_a_later_expert_is_the_checkpoints_fault(device, tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    shutil.copy(WRITTEN / "qwen3-ct-w4a16/config.json", tmp_path)
    tensors = safetensors.load_file(WRITTEN / "qwen3-ct-w4a16/model.safetensors")
    damaged = "model.layers.0.mlp.experts.2.up_proj.weight_scale"
    tensors[damaged] = torch.full_like(tensors[damaged], torch.nan)
    safetensors.save_file(tensors, tmp_path / "model.safetensors")
    weights = MoeWeights.load(tmp_path, "model.layers.0.mlp")
    with pytest.raises(LowbitError, match=damaged) as caught:
        Moe(weights, device)
    assert caught.value.status == CHECKPOINT_STATUS


@pytest.mark.parametrize(
    "bad, dtype", [(E, torch.int32), (-2, torch.int64), (2**32, torch.int64), (2**31, torch.uint32)]
)
def test_the_cpu_refuses_a_bad_id_and_writes_nothing(model, bad, dtype):
    block, out = Moe(model.weights(), "cpu"), torch.zeros(2, H)
    ids = torch.tensor([[0, 1], [bad, 2]], dtype=dtype)
    with pytest.raises(LowbitError, match=rf"ids\[1, 0\] is {bad}, but must be from -1 to 7"):
        block.forward_routed(tokens(2), ids, torch.ones(2, 2), out=out)
    assert not out.any()


@needs_gpu
def test_a_gpu_skips_a_bad_id_and_reports_it_once(model):
    block, x, ids = Moe(model.weights(), "cuda"), tokens(2), torch.tensor([[0, 1], [E, 2]])
    y = block.forward_routed(x.cuda(), ids.cuda(), torch.ones(2, 2).cuda())
    assert block.take_routing_fault() and not block.take_routing_fault()
    assert_close(y, model.routed(x, ids, torch.ones(2, 2)))


@needs_gpu
@pytest.mark.parametrize("m", [1, 16, 200])
def test_one_graph_serves_any_routing(model, m):
    block, x = Moe(model.weights(shared=model.shared), "cuda"), tokens(m).cuda()
    ids, weights = torch.zeros(m, TOP_K, dtype=torch.int64).cuda(), torch.rand(m, TOP_K).cuda()

    def both():
        return torch.cat([block(x, residual=x), block.forward_routed(x, ids, weights)])

    block.prepare(m)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = both()
    for _ in range(2):
        x.normal_()
        ids.random_(E)
        graph.replay()
        assert y.any() and torch.equal(y, both())


def test_a_compiled_model_of_layers_and_blocks_gives_the_same_bits(device, model):
    block, layer = Moe(model.weights(), device), Linear(Weights.quantize(tokens(H), "int8"), device)

    def step(x, ids, weights):
        return block.forward_routed(block(layer(2 * x), residual=x), ids, weights) + 1

    compiled = torch.compile(step, backend="aot_eager")
    for m in (3, 5, 7):
        inputs = [tokens(m), torch.randint(E, (m, TOP_K)), torch.rand(m, TOP_K)]
        inputs = [each.to(device) for each in inputs]
        assert torch.equal(compiled(*inputs), step(*inputs))


X, IDS, SHARES = torch.ones(2, H).half(), torch.zeros(2, 3).long(), torch.ones(2, 3)


@pytest.mark.parametrize(
    "call, reason",
    [
        (lambda block: block(X[:, 1:]), "must end in 64"),
        (lambda block: block(X.double()), "x's type is torch.float64"),
        (lambda block: block(X.to("meta")), "x is on meta"),
        (lambda block: block(X, residual=X[:1]), r"residual is \[1, 64\]"),
        (lambda block: block(X, out=X), "overlaps x"),
        (lambda block: block.forward_routed(X, IDS[:1], SHARES[:1]), r"must be \[2, top_k\]"),
        (lambda block: block.forward_routed(X, IDS, SHARES[:, :2]), r"must be \[2, 3\]"),
        (lambda block: block.forward_routed(X, SHARES, IDS), "floating-point"),
        (lambda block: block.forward_routed(X, IDS.short(), SHARES), "type of ids is torch.int16"),
        (lambda block: block.forward_routed(X, IDS.to("meta"), SHARES), "ids is on meta"),
        (lambda block: block.forward_routed(X, IDS[:, :0], SHARES[:, :0]), "top_k"),
        (lambda block: block.with_options(beta=torch.inf), "finite"),
        (lambda block: block.rms_norm(torch.ones(3), 1e-6), r"must be \[64\]"),
        (lambda block: block.prepare(-1), "from 0"),
    ],
)
def test_a_bad_call_is_explained(model, call, reason):
    with pytest.raises(LowbitError, match=reason):
        call(Moe(model.weights(), "cpu"))


@pytest.mark.parametrize(
    "make, reason",
    [
        (lambda m: Moe(m.weights(router=None), "cpu")(X), "no router"),
        (lambda m: MoeWeights.from_experts([]), "0 experts"),
        (lambda m: MoeWeights.from_experts([m.shared, m.shared[:2]]), "expert 1 must be three"),
        (lambda m: MoeWeights.from_experts([m.shared[::-1]]), "its up must be"),
        (lambda m: m.weights(router=Router(m.logits[1:], 2)), r"must be \[8, 64\]"),
        (lambda m: m.weights(router=Router(m.logits, 9)), "top_k"),
        (lambda m: m.weights(router=Router(m.logits, 2, scoring="max")), "scoring is 'max'"),
        (lambda m: m.weights(router=Router(m.logits, 2, groups=2)), "only sigmoid"),
        (lambda m: m.weights(router=Router(m.logits, 2, kept_groups=0)), "1 is the least"),
        (lambda m: m.weights(router=Router(m.logits, 2, correction=X[0])), "correction is"),
        (lambda m: m.weights(shared_weighting=X[:1]), "`shared_gate` is null"),
        (lambda m: m.weights(activation=Clamped(limit=0)), "above zero"),
        (lambda m: m.weights().slice_experts(4, 9), "4..9"),
        (lambda m: MoeWeights.load(WRITTEN / FAMILIES[0], "mlp"), "no expert block is named"),
    ],
)
def test_bad_weights_are_explained(model, make, reason):
    with pytest.raises(LowbitError, match=reason):
        make(model)


@pytest.mark.parametrize("struct", _library.Sized.__subclasses__())
def test_the_structs_match_the_header(struct):
    header = re.sub(r"//.*", "", (ROOT / "capi/include/lowbit.h").read_text())
    fields = re.search(rf"{{([^{{}}]*);\s*}} Lowbit{struct.__name__};", header)[1].split(";")
    declared = [(re.findall(r"\w+", field)[-1], ctype(field)) for field in fields]
    assert declared == [(field, kind.__name__) for field, kind in struct._fields_]
