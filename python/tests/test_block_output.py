import pytest
import torch

from lowbit import Linear, LowbitError, Weights, quantize_activations

N, K = 256, 384


@pytest.fixture
def gated(device):
    up, gate = (Weights.quantize(torch.randn(N, K) / 8, "fp8") for _ in range(2))
    return Linear(up, device, gate=gate).batch_invariant()


def same(ours, theirs):
    return all(torch.equal(a.view(torch.uint8), b.view(torch.uint8)) for a, b in zip(ours, theirs, strict=True))


@pytest.mark.parametrize("tokens", [(3,), (2, 70)])
def test_it_is_the_quantised_output(gated, device, tokens):
    x = torch.randn(*tokens, K).bfloat16().to(device)
    expected = quantize_activations(gated(x), torch.float8_e4m3fn, "block")
    out = gated.forward_quantized(x)
    assert out[0].shape == (*tokens, N)
    assert same(out, expected)

    out = tuple(torch.zeros_like(each) for each in out)
    gated.forward_quantized(x, out=out)
    assert same(out, expected)
    compiled = torch.compile(gated.forward_quantized, fullgraph=True, backend="aot_eager")
    assert same(compiled(x), expected)


def test_wrong_outputs_and_layers_are_refused(gated, device):
    x = torch.randn(3, K).bfloat16().to(device)
    values, scales = gated.forward_quantized(x)
    for out, words in [
        ((values, scales[:2]), r"but must be torch.float32 \[3, 2\]"),
        ((values, scales.half()), "out's scales are torch.float16"),
        ((values, scales.T.contiguous().T), "must be contiguous"),
        ((values.bfloat16(), scales), "an output with block scales needs"),
    ]:
        with pytest.raises(LowbitError, match=words):
            gated.forward_quantized(x, out=out)
    with pytest.raises(LowbitError, match="only a gated layer"):
        Linear(Weights.quantize(torch.randn(N, K), "fp8"), device).forward_quantized(x)
