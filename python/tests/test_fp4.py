"""MXFP4 and NVFP4 weights from a caller's own tensors."""

import pytest
import torch
from test_moe import assert_close

from lowbit import Clamped, Expert, Linear, LowbitError, Moe, MoeWeights, Weights

E4M3 = torch.float8_e4m3fn
SIZES = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
E2M1 = torch.tensor(SIZES + [-size for size in SIZES])
FORMS = ["mxfp4", "nvfp4", "nvfp4-by-row"]


def parts(form, n, k):
    """A constructor's arguments."""
    made = {"codes": torch.randint(256, (n, -(-k // 2)), dtype=torch.uint8), "k": k}
    made["bias"] = torch.randn(n)
    if form == "mxfp4":
        return made | {"scales": torch.randint(120, 124, (n, -(-k // 32)), dtype=torch.uint8)}
    global_scales = (torch.rand([n] if form == "nvfp4-by-row" else []) + 1) / 64
    scales = (4 * torch.rand(n, -(-k // 16))).to(E4M3)
    return made | {"scales": scales, "global_scales": global_scales}


def weights(given):
    return (Weights.nvfp4 if "global_scales" in given else Weights.mxfp4)(**given)


def product(given, x):
    """By the formats' definition, in f32."""
    columns = torch.arange(given["k"])
    values = E2M1[given["codes"][:, columns // 2] >> 4 * (columns % 2) & 15]
    scales = given["scales"].float()
    if "global_scales" in given:
        values *= scales[:, columns // 16] * given["global_scales"].view(-1, 1)
    else:
        values *= 2 ** (scales[:, columns // 32] - 127)
    return x.float() @ values.T + given["bias"]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("n, k", [(1, 1), (5, 77), (64, 256)])
def test_a_layer_follows_the_definition(device, form, n, k):
    given, x = parts(form, n, k), torch.randn(3, k).bfloat16()
    assert_close(Linear(weights(given), device)(x.to(device)), product(given, x))


@pytest.mark.parametrize("form", FORMS)
def test_experts_follow_the_definition(device, form):
    experts = [[parts(form, *shape) for shape in [(96, 64), (96, 64), (64, 96)]] for _ in range(3)]
    made = [Expert(*map(weights, three)) for three in experts]
    block = Moe(MoeWeights.from_experts(made, activation=Clamped(limit=1.0)), device)
    x, shares = torch.randn(4, 64).bfloat16(), torch.rand(4, 2)
    ids = torch.tensor([[0, 1], [2, 0], [1, 2], [2, 1]])
    expected = torch.zeros(4, 64)
    for at, (gate, up, down) in enumerate(experts):
        g, u = product(gate, x).clamp(max=1), product(up, x).clamp(-1, 1)
        share = (shares * (ids == at)).sum(1, keepdim=True)
        expected += share * product(down, (u + 1) * g * (1.702 * g).sigmoid())
    assert_close(block.forward_routed(*(each.to(device) for each in (x, ids, shares))), expected)


def test_scales_may_have_pytorchs_e8m0_type_and_any_strides(device):
    given, x = parts("mxfp4", 8, 96), torch.randn(2, 96).bfloat16()
    scales = given["scales"].T.contiguous().T.view(torch.float8_e8m0fnu)
    layer = Linear(Weights.mxfp4(given["codes"], scales, k=96), device)
    assert_close(layer(x.to(device)), product(given | {"bias": 0}, x))


def filled(value, *shape):
    return torch.full(shape, value, dtype=torch.uint8)


@pytest.mark.parametrize(
    "form, change, reason",
    [
        ("mxfp4", {"codes": filled(0, 4, 64)}, r"codes is \[4, 64\], but must be \[4, 32\]"),
        ("mxfp4", {"codes": filled(0, 4, 2, 16)}, "codes is .* but must be a matrix"),
        ("nvfp4", {"codes": filled(0, 4, 32).char()}, "codes is torch.int8, but must be .*uint8"),
        ("mxfp4", {"k": -1}, "k is -1"),
        ("nvfp4", {"k": 65}, r"codes is \[4, 32\], but must be \[4, 33\]"),
        ("mxfp4", {"scales": filled(127, 4, 4)}, r"scales is \[4, 4\], but must be \[4, 2\]"),
        ("mxfp4", {"scales": torch.ones(4, 2)}, "scales is torch.float32, but must be .*uint8"),
        ("mxfp4", {"scales": filled(255, 4, 2)}, "block-scale.*NaN"),
        ("mxfp4", {"scales": filled(254, 4, 2), "codes": filled(7, 4, 32)}, "f32 cannot hold"),
        ("nvfp4", {"scales": torch.ones(4, 2).to(E4M3)}, r"scales is .* but must be \[4, 4\]"),
        ("nvfp4", {"scales": filled(56, 4, 4)}, "scales is torch.uint8, but must be .*e4m3fn"),
        ("nvfp4", {"scales": filled(127, 4, 4).view(E4M3)}, "block-scale.*NaN"),
        ("nvfp4", {"global_scales": torch.ones(3)}, r"global_scales is \[3\], but must be \[4\]"),
        ("nvfp4", {"global_scales": torch.tensor(1)}, "global_scales is torch.int64"),
        ("nvfp4", {"global_scales": torch.tensor(torch.nan)}, "channel-scale.*NaN"),
        ("nvfp4", {"bias": torch.ones(5)}, r"bias is \[5\], but must be \[4\]"),
    ],
)
def test_bad_parts_are_refused_with_their_cause(form, change, reason):
    with pytest.raises(LowbitError, match=reason):
        weights(parts(form, 4, 64) | change)
