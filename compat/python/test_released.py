"""What the released Python package promised, besides `python/tests/test_linear.py`."""

import ctypes
import inspect
import operator

import pytest

import lowbit
from lowbit import _library

SIZES = {
    "Matrix": 24,
    "LayerSizes": 24,
    "Options": 28,
    "Launch": 136,
    "Quantize": 88,
    "IntWeights": 88,
}
# Each field's bytes.
LAYOUTS = {
    "Matrix": "data:0-8 stride:8-16 dtype:16-20",
    "LayerSizes": "n:0-8 k:8-16 device_bytes:16-24",
    "Options": "alpha:0-4 beta:4-8 out_scale:8-12 activation:12-16 x_scaling:16-20 "
    "static_scale:20-24 fast_accumulation:24-25 dependent_launch:25-26",
    "Launch": "m:0-8 x:8-32 y:32-56 c:56-80 x_scales:80-88 x_scaling:88-92 prefix_sums:96-104 "
    "counts:104-112 workspace:112-120 workspace_bytes:120-128 stream:128-136",
    "Quantize": "m:0-8 k:8-16 x:16-40 values:40-64 scales:64-72 scaling:72-76 "
    "static_scale:76-80 stream:80-88",
    "IntWeights": "n:0-8 k:8-16 bits:16-20 codes:24-32 group_size:32-40 scales:40-48 "
    "zero_points:48-56 zeros:56-64 group_index:64-72 act_scale:72-80 bias:80-88",
}

SIGNATURES = {
    "LowbitError": "message status=1",
    "Linear": "weights device * gate=None",
    "Linear.from_linear": "linear scheme * group_size=None",
    "Linear.with_options": "self * activation=None alpha=1.0 beta=0.0 out_scale=1.0 x_scaling=None "
    "fast_accumulation=False dependent_launch=True",
    "Linear.prepare": "self max_tokens",
    "Linear.describe": "self tokens",
    "Linear.take_routing_fault": "self",
    "Linear.forward": "self x * x_scales=None c=None prefix_sums=None counts=None out=None",
    "Weights.load": "path name",
    "Weights.quantize": "weight scheme * group_size=None bias=None",
    "Weights.integer": "codes scales * bits k group_size=None zero_points=None zeros=None "
    "group_index=None act_scale=None bias=None",
    "Weights.ternary": "codes scales * k bias=None",
    "Weights.fp8": "values scales * sparse=False bias=None",
    "quantize_activations": "x dtype scaling='token'",
    "replace_linears": "model scheme * group_size=None skip=('lm_head',)",
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_structs_layout_is_frozen(name):
    struct = getattr(_library, name)
    fields = {field: getattr(struct, field) for field, _ in struct._fields_}
    spans = " ".join(f"{field}:{at.offset}-{at.offset + at.size}" for field, at in fields.items())
    assert (ctypes.sizeof(struct), spans) == (SIZES[name], LAYOUTS[name])


@pytest.mark.parametrize("name", SIGNATURES)
def test_a_call_keeps_its_parameters_and_new_ones_are_optional(name):
    positional, _, keywords = (part.split() for part in SIGNATURES[name].partition("*"))
    parameters = inspect.signature(operator.attrgetter(name)(lowbit)).parameters.values()
    today = {
        each.name if each.default is each.empty else f"{each.name}={each.default!r}": each
        for each in parameters
    }
    by_position = [text for text, each in today.items() if each.kind is each.POSITIONAL_OR_KEYWORD]
    assert by_position[: len(positional)] == positional
    assert set(keywords) <= set(today)
    assert all("=" in text for text in set(today) - {*positional, *keywords})
