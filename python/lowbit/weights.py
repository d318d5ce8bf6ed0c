"""Quantised weights in host memory, from which layers are made."""

import ctypes
import functools
import os
from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch

from ._library import (
    Handle,
    IntWeights,
    LowbitError,
    WeightsSizes,
    c_text,
    described,
    library,
    pointers,
    size,
)
from ._stored import Kept, Stored
from ._tensors import (
    BLOCK,
    DTYPES,
    SCALINGS,
    Scaling,
    address,
    constant,
    scaling_arguments,
    scaling_of,
)

Scheme = Literal["int4", "int8", "ternary", "fp8", "sparse-fp8", "mxfp4", "nvfp4", "w8a8"]

# The columns that share a scale.
MXFP4_BLOCK, NVFP4_BLOCK = 32, 16
# So that a 16-bit result needs no f32 copy of its whole size.
ROWS_AT_ONCE = 1024


def _on_host(
    name: str, tensor: torch.Tensor | None, dtype: torch.dtype, *shape: int
) -> torch.Tensor | None:
    """Floats convert to one another. Integers must have their type, as a cast could wrap."""
    if tensor is None:
        return None
    if tensor.dtype != dtype and not (dtype == torch.float32 and tensor.is_floating_point()):
        raise LowbitError(f"{name} is {tensor.dtype}, but must be {dtype}")
    if [side for side in tensor.shape if side != 1] != [side for side in shape if side != 1]:
        raise LowbitError(f"{name} is {list(tensor.shape)}, but must be {list(shape)}")
    return tensor.detach().to("cpu", dtype).contiguous()


def _sides(name: str, tensor: torch.Tensor) -> tuple[int, int]:
    if tensor.dim() != 2:
        raise LowbitError(f"{name} is {list(tensor.shape)}, but must be a matrix")
    return tensor.shape[0], tensor.shape[1]


class Weights(Stored):
    """`[N, K]` weights with their scales and bias. Each constructor copies its tensors.

    `format` is a name such as "int4" or "plain". A cut of K at a multiple of `k_multiple` leaves
    every group of scales whole.
    """

    _PREFIX = "lowbit_weights"

    def __init__(self, create: Callable[..., Any], *arguments: Any) -> None:
        # `arguments` keeps the tensors alive while the library reads them.
        plain = [
            address(value) if isinstance(value, torch.Tensor) else value for value in arguments
        ]
        self._handle = Handle(create, library().lowbit_weights_free, *plain)
        sizes = WeightsSizes()
        library().lowbit_weights_sizes(self._handle, ctypes.byref(sizes))
        self.shape: tuple[int, int] = (sizes.n, sizes.k)
        self.k_multiple: int = sizes.k_multiple
        self.has_bias: bool = sizes.has_bias
        self.format: str = described(library().lowbit_weights_format, self._handle)

    def __repr__(self) -> str:
        return f"Weights({self.format}, {list(self.shape)})"

    @classmethod
    def fuse(cls, parts: Sequence["Weights"]) -> "Weights":
        """Layers that share an input as one, whose outputs are theirs side by side."""
        handles = pointers([part._handle for part in parts])
        fused = cls(library().lowbit_weights_fuse, len(parts), handles)
        fused._remake = functools.partial(_fuse_again, [Kept(part) for part in parts])
        return fused

    def slice_n(self, start: int, end: int) -> "Weights":
        """These output channels, for a column-parallel rank."""
        return self._derived("slice_n", size("start", start), size("end", end))

    def slice_k(self, start: int, end: int) -> "Weights":
        """These input channels. The ranks' results add up, and the slice from 0 has the bias."""
        return self._derived("slice_k", size("start", start), size("end", end))

    def quantized(self, scheme: Scheme, *, group_size: int | None = None) -> "Weights":
        """Plain weights, quantised by rounding to nearest."""
        return self._derived("quantized", c_text(scheme), size("group_size", group_size or 0))

    def with_x(
        self, dtype: torch.dtype, scaling: Scaling | float | None = None, zero_point: int = 0
    ) -> "Weights":
        """The same integer or dense FP8 weights, for an x that the tensor cores take in this type.

        int8 makes W8A8, e4m3 makes W4A8 or FP8, and a 16-bit type leaves x as it is. 8-bit x is
        scaled by token unless `scaling` is another rule, or a static scale.
        """
        if not -128 <= zero_point <= 127:
            raise LowbitError(f"a zero point is from -128 to 127, and not {zero_point}")
        rule = scaling_arguments("token" if scaling is None and dtype.itemsize == 1 else scaling)
        return self._derived("with_x", constant("x's type", DTYPES, dtype), *rule, zero_point)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """The `[N, K]` values that the weights stand for, without `act_scale`."""
        n, k = self.shape
        matrix = torch.empty(n, k, dtype=dtype, device="cpu")
        for start in range(0, n, ROWS_AT_ONCE):
            end = min(n, start + ROWS_AT_ONCE)
            rows = torch.empty(end - start, k, dtype=torch.float32, device="cpu")
            library().lowbit_weights_dequantize(self._handle, start, end, rows.data_ptr())
            matrix[start:end] = rows
        return matrix

    @classmethod
    def load(cls, path: str | os.PathLike[str], name: str) -> "Weights":
        """The layer `name` of a Hugging Face model folder or a `.safetensors` file."""
        return cls(library().lowbit_weights_load, c_text(path), c_text(name))

    @classmethod
    def quantize(
        cls,
        weight: torch.Tensor,
        scheme: Scheme,
        *,
        group_size: int | None = None,
        bias: torch.Tensor | None = None,
    ) -> "Weights":
        """Quantises f16, bf16 or f32 weights by rounding to nearest."""
        n, k = _sides("weight", weight)
        return cls(
            library().lowbit_weights_quantize,
            n,
            k,
            _on_host("weight", weight, weight.dtype, n, k),
            constant("weight's type", DTYPES, weight.dtype),
            c_text(scheme),
            size("group_size", group_size or 0),
            _on_host("bias", bias, torch.float32, n),
        )

    @classmethod
    def plain(cls, weight: torch.Tensor, *, bias: torch.Tensor | None = None) -> "Weights":
        """f16, bf16 or f32 weights as they are. Only the CPU runs them, but for a router's."""
        n, k = _sides("weight", weight)
        return cls(
            library().lowbit_weights_plain,
            n,
            k,
            _on_host("weight", weight, weight.dtype, n, k),
            constant("weight's type", DTYPES, weight.dtype),
            _on_host("bias", bias, torch.float32, n),
        )

    @classmethod
    def integer(
        cls,
        codes: torch.Tensor,
        scales: torch.Tensor,
        *,
        bits: Literal[4, 8],
        k: int,
        group_size: int | None = None,
        zero_points: torch.Tensor | None = None,
        zeros: torch.Tensor | None = None,
        group_index: torch.Tensor | None = None,
        act_scale: torch.Tensor | None = None,
        bias: torch.Tensor | None = None,
    ) -> "Weights":
        """`(code - zero_point) * scale + zero`, with `[N, groups]` of each of the last three.

        `codes` is uint8, and fills each byte from its lowest bit. Zero points are uint8, and
        default to `2 ** (bits - 1)`. `group_index` is GPTQ's `g_idx`, as int32.
        """
        n, _ = _sides("codes", codes)
        group_size = size("group_size", group_size or 0)
        groups = -(-size("k", k) // group_size) if group_size else 1
        tensors = {
            "codes": _on_host("codes", codes, torch.uint8, n, -(-k * bits // 8)),
            "scales": _on_host("scales", scales, torch.float32, n, groups),
            "zero_points": _on_host("zero_points", zero_points, torch.uint8, n, groups),
            "zeros": _on_host("zeros", zeros, torch.float32, n, groups),
            "group_index": _on_host("group_index", group_index, torch.int32, k),
            "act_scale": _on_host("act_scale", act_scale, torch.float32, k),
            "bias": _on_host("bias", bias, torch.float32, n),
        }
        addresses = {name: address(tensor) for name, tensor in tensors.items()}
        source = IntWeights(n=n, k=k, bits=bits, group_size=group_size, **addresses)
        return cls(library().lowbit_weights_int, ctypes.byref(source))

    @classmethod
    def ternary(
        cls, codes: torch.Tensor, scales: torch.Tensor, *, k: int, bias: torch.Tensor | None = None
    ) -> "Weights":
        """`codes` is uint8 with each weight plus 2 in two bits, lowest first. `scales` is `[N]`."""
        n, _ = _sides("codes", codes)
        return cls(
            library().lowbit_weights_ternary,
            n,
            size("k", k),
            _on_host("codes", codes, torch.uint8, n, -(-k // 4)),
            _on_host("scales", scales, torch.float32, n),
            _on_host("bias", bias, torch.float32, n),
        )

    @classmethod
    def fp8(
        cls,
        values: torch.Tensor,
        scales: torch.Tensor,
        *,
        sparse: bool = False,
        bias: torch.Tensor | None = None,
    ) -> "Weights":
        """e4m3 values with one scale, `[N]`, or one for each 128 x 128. `sparse` needs 2:4."""
        n, k = _sides("values", values)
        return cls(
            library().lowbit_weights_fp8,
            n,
            k,
            _on_host("values", values, torch.float8_e4m3fn, n, k),
            scaling_of(scales, n, (-(-n // BLOCK), -(-k // BLOCK))),
            _on_host("scales", scales, torch.float32, *scales.shape),
            _on_host("bias", bias, torch.float32, n),
            sparse,
        )

    @classmethod
    def mxfp4(
        cls, codes: torch.Tensor, scales: torch.Tensor, *, k: int, bias: torch.Tensor | None = None
    ) -> "Weights":
        """`codes` is uint8, with column 2j's e2m1 code in the low nibble of byte j.

        `scales` is e8m0, as uint8 or `float8_e8m0fnu`, with one for each 32 columns of a row.
        """
        n, _ = _sides("codes", codes)
        # Older versions of PyTorch lack the type.
        if scales.dtype == getattr(torch, "float8_e8m0fnu", None):
            scales = scales.view(torch.uint8)
        return cls(
            library().lowbit_weights_mxfp4,
            n,
            size("k", k),
            _on_host("codes", codes, torch.uint8, n, -(-k // 2)),
            _on_host("scales", scales, torch.uint8, n, -(-k // MXFP4_BLOCK)),
            _on_host("bias", bias, torch.float32, n),
        )

    @classmethod
    def nvfp4(
        cls,
        codes: torch.Tensor,
        scales: torch.Tensor,
        global_scales: torch.Tensor,
        *,
        k: int,
        bias: torch.Tensor | None = None,
    ) -> "Weights":
        """`codes` is as for `mxfp4`. `scales` is e4m3, with one for each 16 columns of a row.

        `global_scales` is one number or `[N]`, and multiplies too, so invert compressed-tensors'.
        """
        n, _ = _sides("codes", codes)
        scaling, count = ("tensor", 1) if global_scales.numel() == 1 else ("token", n)
        return cls(
            library().lowbit_weights_nvfp4,
            n,
            size("k", k),
            _on_host("codes", codes, torch.uint8, n, -(-k // 2)),
            _on_host("scales", scales, torch.float8_e4m3fn, n, -(-k // NVFP4_BLOCK)),
            SCALINGS[scaling],
            _on_host("global_scales", global_scales, torch.float32, count),
            _on_host("bias", bias, torch.float32, n),
        )


def _fuse_again(parts: Sequence[Kept[Weights]]) -> Weights:
    return Weights.fuse([part.get() for part in parts])
