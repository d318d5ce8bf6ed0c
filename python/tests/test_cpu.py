import typing

import pytest
import torch

from lowbit import Linear, LowbitError, Weights
from lowbit.weights import Scheme

SCHEMES = typing.get_args(Scheme)


def quantize_and_run(scheme, weight, x):
    return Linear(Weights.quantize(weight, scheme), "cpu")(x)


def test_a_data_loaders_forked_workers_give_the_parents_results():
    torch.manual_seed(0)
    weight, x = torch.randn(512, 1024), torch.randn(40, 1024).bfloat16()
    expected = [quantize_and_run(scheme, weight, x) for scheme in SCHEMES]
    inherited = Linear(Weights.quantize(weight, "int4"), "cpu")
    loader = torch.utils.data.DataLoader(
        SCHEMES,
        batch_size=None,
        collate_fn=lambda scheme: (quantize_and_run(scheme, weight, x), inherited(x)),
        num_workers=2,
        multiprocessing_context="fork",
        timeout=120,
    )
    for (made_in_child, from_parent), y in zip(loader, expected, strict=True):
        assert y.any() and torch.equal(made_in_child, y)
        assert torch.equal(from_parent, inherited(x))


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_a_ternary_token_that_is_not_finite_gives_a_row_of_nan(bad):
    torch.manual_seed(0)
    weight, x = torch.randn(8, 64), torch.randn(3, 64).bfloat16()
    clean = quantize_and_run("ternary", weight, x)
    x[1, 5] = bad
    y = quantize_and_run("ternary", weight, x)
    assert y[1].isnan().all() and torch.equal(y[::2], clean[::2])


@pytest.mark.parametrize("scheme, dtype", [("ternary", torch.int8), ("fp8", torch.float8_e4m3fn)])
def test_8_bit_x_needs_its_scales(scheme, dtype):
    with pytest.raises(LowbitError, match="needs its scales"):
        quantize_and_run(scheme, torch.ones(8, 64), torch.ones(3, 64).to(dtype))


def test_experts_warn_that_they_take_a_missing_scale_as_1():
    layer = Linear([Weights.fp8(torch.ones(8, 32).to(torch.float8_e4m3fn), torch.ones(1))], "cpu")
    x, sums = torch.ones(2, 32).to(torch.float8_e4m3fn), torch.tensor([0, 2], dtype=torch.int32)
    with pytest.warns(UserWarning, match="no x_scales"):
        assert (layer(x, prefix_sums=sums) == 32).all()


def test_the_annotated_schemes_are_the_librarys():
    with pytest.raises(LowbitError, match=f"use one of {', '.join(SCHEMES)}$"):
        Weights.quantize(torch.ones(2, 4), "none")
