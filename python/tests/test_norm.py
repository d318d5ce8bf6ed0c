import copy
import typing

import pytest
import torch

from lowbit import Linear, LowbitError, Weights, quantize_activations
from lowbit.weights import Scheme

N, K = 24, 256


def layer_and_x(device, scheme="int8", m=3):
    layer = Linear(Weights.quantize(torch.randn(N, K), scheme), device)
    return layer, (30 * torch.randn(m, K)).bfloat16().to(device)


@pytest.mark.parametrize("one_plus", [False, True])
@pytest.mark.parametrize("m", [3, 40])
@pytest.mark.parametrize("scheme", typing.get_args(Scheme))
def test_it_matches_a_separate_norm(device, scheme, m, one_plus):
    layer, x = layer_and_x(device, scheme, m)
    weight = torch.nn.Parameter(torch.randn(K, 2).bfloat16().to(device))[:, 0]
    normed = torch.nn.functional.rms_norm(x.float(), [K], weight.float() + one_plus, 500.0)
    expected = layer(normed.detach())
    assert layer.rms_norm(weight, 500.0, one_plus=one_plus) is layer
    assert (layer(x).float() - expected).norm() < 0.03 * expected.norm()


def test_options_and_the_norm_keep_each_other(device):
    layer, x = layer_and_x(device)
    weight = torch.randn(K)
    first = layer.with_options(alpha=2.0, activation="relu").rms_norm(weight, 1e-6)
    y = layer.rms_norm(weight, 1e-6)(x)
    assert torch.equal(first(x), 2 * y.relu())
    assert torch.equal(layer.with_options(alpha=2.0)(x), 2 * y)
    assert torch.equal(first.with_options()(x), y)


def test_a_new_norm_replaces_the_old_one_but_not_in_copies(device):
    layer, x = layer_and_x(device)
    plain, y = copy.deepcopy(layer), layer(x)
    once = copy.deepcopy(layer.rms_norm(torch.ones(K), 0.0))
    layer.rms_norm(torch.full([K], 2.0), 0.0)
    assert torch.equal(layer(x), 2 * once(x)) and torch.equal(plain(x), y)
    assert layer.device_bytes == plain.device_bytes + (4 * K if device == "cuda" else 0)


@pytest.mark.parametrize(
    "weight, epsilon, words",
    [
        (torch.ones(K - 1), 1e-6, f"must be \\[{K}\\]"),
        (torch.ones(2, K // 2), 1e-6, f"must be \\[{K}\\]"),
        (torch.ones(K, dtype=torch.int32), 1e-6, "floating-point"),
        (torch.full([K], torch.nan), 1e-6, "must be finite"),
        (torch.ones(K), -1e-6, "epsilon"),
        (torch.ones(K), torch.inf, "epsilon"),
    ],
)
def test_a_bad_norm_leaves_the_layer_as_it_was(device, weight, epsilon, words):
    layer, x = layer_and_x(device)
    y = layer.rms_norm(torch.randn(K), 1e-6)(x)
    with pytest.raises(LowbitError, match=words):
        layer.rms_norm(weight, epsilon)
    assert torch.equal(layer(x), y) and torch.equal(layer.with_options()(x), y)


def test_quantised_x_is_refused(device):
    layer, x = layer_and_x(device, "ternary")
    values, scales = quantize_activations(x, torch.int8)
    with pytest.raises(LowbitError, match="quantised already"):
        layer.rms_norm(torch.ones(K), 1e-6)(values, x_scales=scales)
