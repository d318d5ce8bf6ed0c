"""The forms in which checkpoints store integer weights."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Form:
    bits: int = 4
    # None for a scale for each channel.
    group: int | None = 128
    # Whether scales use all of f16's mantissa. Otherwise they are exact in bf16 too.
    f16_scales: bool = False
    zero_points: bool = False
    act_order: bool = False


OP_FORMS = {"int4": Form(), "int4-zeros": Form(zero_points=True), "int8": Form(8, None)}

INT4_FORMS = {
    "g128": Form(),
    "g128-f16": Form(f16_scales=True),
    "g128-f16-zeros": Form(f16_scales=True, zero_points=True),
    "g64": Form(group=64),
    "g64-f16-zeros": Form(group=64, f16_scales=True, zero_points=True),
    "g32": Form(group=32),
    "g32-f16": Form(group=32, f16_scales=True),
    "g32-f16-zeros": Form(group=32, f16_scales=True, zero_points=True),
    "g128-f16-act-order": Form(f16_scales=True, act_order=True),
}
