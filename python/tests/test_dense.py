"""The short way of an eager call gives what the general one does, whatever came before it."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from lowbit import Linear, LowbitError, Weights, _dense
from lowbit._library import Launch, Matrix

N, K = 24, 64


@pytest.fixture
def layer(device):
    return Linear(Weights.quantize(torch.randn(N, K), "int4"), device)


def tokens(layer, *shape, dtype=torch.bfloat16):
    return torch.randn(*shape, K).to(layer.device, dtype)


def general(layer, x, **operands):
    return layer(x, out=x.new_empty((*x.shape[:-1], N)), **operands)


def test_its_bytes_are_the_launch_struct():
    x, y, c = Matrix(2, 3, 4), Matrix(5, 6, 7), Matrix(8, 9, 10)
    launch = Launch(m=1, x=x, y=y, c=c, workspace=11, workspace_bytes=12, stream=13)
    packed = _dense.LAUNCH.pack(*range(1, 14))
    assert packed == ctypes.string_at(ctypes.byref(launch), ctypes.sizeof(launch))


@pytest.mark.parametrize("has_quick_allocator", [True, False])
def test_shapes_and_types_may_alternate(layer, monkeypatch, has_quick_allocator):
    if not has_quick_allocator:
        monkeypatch.delattr(torch._C._dynamo.guards, f"_empty_strided_{layer.device.type}")
    for shape in [(), (1,), (1, 1), (2, 3), (3, 2), (6,), (2, 0), (300,)] * 2:
        for dtype in (torch.float16, torch.bfloat16):
            x = tokens(layer, *shape, dtype=dtype)
            y, expected = layer._engine.dense.run(x, None), general(layer, x)
            assert (y.dtype, y.stride()) == (dtype, expected.stride()) and torch.equal(y, expected)


def test_a_known_shape_is_still_checked(layer):
    x, adding = tokens(layer, K), layer.with_options(beta=1)
    c = adding(x, c=layer(x))
    assert torch.equal(layer(x.T), general(layer, x.T.contiguous()))
    assert torch.equal(adding(x, c=c.T.contiguous().T), general(adding, x, c=c))
    assert layer(x.clone().requires_grad_()).grad_fn is not None
    with torch.autocast(layer.device.type, torch.float16):
        assert layer(x).dtype == torch.float16
    for call, reason in [
        (lambda: layer(x.to("meta")), "x is on meta"),
        (lambda: adding(x, c=c.to("meta")), "c is on meta"),
        (lambda: adding(x, c=c[1:]), rf"must be \[{K}, {N}\]"),
        (lambda: adding(x), "beta"),
    ]:
        with pytest.raises(LowbitError, match=reason):
            call()


def test_the_result_follows_inference_mode(layer):
    x = tokens(layer, 1)
    with torch.inference_mode():
        assert layer(x).is_inference()
    assert not layer(x).is_inference()


def test_threads_share_a_layer_that_keeps_few_shapes(layer):
    xs = [tokens(layer, 1 + at % (_dense.MOST_SHAPES + 9)) for at in range(300)]
    with ThreadPoolExecutor(threads := 4) as pool:
        ys = list(pool.map(layer, xs))
    assert all(torch.equal(y, general(layer, x)) for x, y in zip(xs, ys, strict=True))
    assert 0 < len(layer._engine.dense._plans) < _dense.MOST_SHAPES + threads


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_the_result_is_on_the_layers_gpu_and_not_the_current_one():
    layer = Linear(Weights.quantize(torch.randn(N, K), "int4"), "cuda:1")
    x = tokens(layer, 1)
    with torch.cuda.device(0):
        y = layer(x)
    assert y.device == layer.device and torch.equal(y, general(layer, x))
