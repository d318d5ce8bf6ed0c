import pickle

import pytest
import torch
from test_moe import H, Model

from lowbit import Linear, LowbitError, Moe, Weights


def assert_invariant(module, x):
    together = module(x)
    for tokens in ([0], [299, 7, 7], list(range(100, 170))):
        assert torch.equal(module(x[tokens]), together[tokens])


@pytest.mark.parametrize("scheme", ["int4", "fp8"])
def test_a_token_keeps_its_bits_in_a_layer(device, scheme):
    layer = Linear(Weights.quantize(torch.randn(256, 4096), scheme), device)
    assert layer.batch_invariant() is layer
    assert_invariant(layer.rms_norm(torch.randn(4096), 1e-6), torch.randn(300, 4096).half().to(device))


def test_a_token_keeps_its_bits_in_a_block(device):
    block = Moe(Model().weights(), device).batch_invariant()
    assert_invariant(block, torch.randn(300, H).half().to(device))


def test_the_setting_is_kept_and_refuses_a_scale_for_all_of_x(device):
    layer = Linear(Weights.quantize(torch.randn(8, 64), "fp8"), device)
    by_tensor = layer.with_options(x_scaling="tensor")
    with pytest.raises(LowbitError, match="cannot be batch-invariant"):
        by_tensor.batch_invariant()
    assert by_tensor(torch.ones(2, 64).half().to(device)).shape == (2, 8)

    copied = pickle.loads(pickle.dumps(layer.batch_invariant()))
    with pytest.raises(LowbitError, match="cannot be batch-invariant"):
        copied.with_options(x_scaling="tensor")
    copied.batch_invariant(False).with_options(x_scaling="tensor")
