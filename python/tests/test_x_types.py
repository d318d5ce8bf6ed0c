"""W8A8, W4A8, FP8 with 16-bit x and 16-bit layers, and looking rows up."""

import pytest
import torch

import lowbit
from lowbit import Linear, LowbitError, Weights

N, K = 40, 256


def seeded(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(sum(shape)))


def as_int8(x, scale, zero_point):
    return ((x / scale + zero_point).round().clamp(-128, 127) - zero_point) * scale


def as_e4m3(x):
    scale = x.abs().amax(-1, keepdim=True) / 448
    return (x / scale).to(torch.float8_e4m3fn).float() * scale


FORMS = {
    "w8a8": ("int8", (torch.int8,), lambda x: as_int8(x, x.abs().amax(-1, True) / 127.5, 0)),
    "w8a8 static": ("int8", (torch.int8, 0.03, -70), lambda x: as_int8(x, 0.03, -70)),
    "w4a8": ("int4", (torch.float8_e4m3fn,), as_e4m3),
    "fp8-a16": ("fp8", (torch.bfloat16,), lambda x: x),
    "int8": ("w8a8", (torch.float16,), lambda x: x),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_type_of_x_is_rounded_as_defined(device, form):
    scheme, arguments, rounded = FORMS[form]
    weights = Weights.quantize(seeded(N, K), scheme, bias=seeded(N)).with_x(*arguments)
    assert weights.format == form.split()[0]
    x = seeded(5, K).half()
    wanted = rounded(x.float()) @ weights.dequantize().T + seeded(N)
    y = lowbit.Linear(weights, device)(x.to(device)).float().cpu()
    assert (y - wanted).norm() < 1e-3 * wanted.norm()


@pytest.mark.parametrize(
    ("scheme", "arguments", "cause"),
    [
        ("int8", (torch.int8, 0.5, 128), "zero point is from -128"),
        ("int8", (torch.int8, "token", 3), "static scale"),
        ("int8", (torch.int8, "block"), "scaled by token"),
        ("int8", (torch.int8, 0.0), "above zero"),
        ("int8", (torch.float32,), "must be f16"),
        ("fp8", (torch.int8,), "no int8 x"),
        ("fp8", (torch.bfloat16, "token"), "takes no scaling"),
        ("ternary", (torch.int8,), "no choice of x"),
    ],
)
def test_what_no_format_does_is_refused(scheme, arguments, cause):
    with pytest.raises(LowbitError, match=cause):
        Weights.quantize(seeded(N, K), scheme).with_x(*arguments)


def test_a_16_bit_head_gives_f32_on_request(device):
    weight, x = seeded(N, K).bfloat16(), seeded(3, K).bfloat16()
    out = torch.empty(3, N, device=device)
    lowbit.Linear(Weights.plain(weight), device)(x.to(device), out=out)
    torch.testing.assert_close(out.cpu(), x.float() @ weight.float().T, rtol=0, atol=1e-3)


@pytest.mark.parametrize("scheme", ["int4", "fp8", "nvfp4"])
def test_a_layer_serves_as_embeddings(device, scheme):
    weights = Weights.quantize(seeded(N, K), scheme, bias=seeded(N))
    head, ids = lowbit.Linear(weights, device), torch.tensor([[39, 0, 7], [7, 1, 2]], device=device)
    table = weights.dequantize().to(device)
    torch.testing.assert_close(head.embed(ids.T, torch.float32), table[ids.T])
    compiled = torch.compile(head.embed, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(ids.int()), table[ids].bfloat16())
    assert head.embed(ids[:0]).shape == (0, 3, K)


def test_a_bad_id_is_refused_on_the_cpu_and_gives_nan_on_a_gpu(device):
    head = lowbit.Linear(Weights.quantize(seeded(N, K), "int8"), device)
    with pytest.raises(LowbitError, match="type of ids"):
        head.embed(torch.ones(2, device=device))
    ids = torch.tensor([3, N], device=device)
    if device == "cpu":
        with pytest.raises(LowbitError, match="the id 40, but the table has 40 rows"):
            head.embed(ids)
    else:
        assert head.embed(ids).isnan().all(-1).tolist() == [False, True]


def test_only_long_prompts_get_fp8_x(device):
    layer = Linear(Weights.quantize(torch.randn(64, 512), "int4"), device)
    x = torch.randn(40, 512).bfloat16().to(device)
    short, long = layer(x[:39]), layer(x).float()
    assert layer.fp8_prompts(40) is layer
    assert torch.equal(layer(x[:39]), short)
    assert 0.01 < (layer(x).float() - long).norm() / long.norm() < 0.04
    assert torch.equal(layer.fp8_prompts(None)(x).float(), long)
    with pytest.raises(LowbitError, match="only int4 and MXFP4 ones can"):
        Linear(Weights.quantize(torch.randn(8, 256), "int8"), device).fp8_prompts(1)
