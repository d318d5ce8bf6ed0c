"""Checks tensors, and turns them into the C library's arguments."""

import functools
from collections.abc import Mapping
from typing import Literal, TypeVar

import torch

from ._library import Handle, LowbitError, Matrix, library

Scaling = Literal["tensor", "token", "block"]
Activation = Literal["identity", "relu", "gelu", "silu", "relu_squared"]

ACTIVATIONS = {None: 0, "identity": 1, "relu": 2, "gelu": 3, "silu": 4, "relu_squared": 5}
HALVES = (torch.float16, torch.bfloat16)
DTYPES = {
    torch.float16: 1,
    torch.bfloat16: 2,
    torch.float32: 3,
    torch.float8_e4m3fn: 4,
    torch.int8: 5,
}
ID_DTYPES = {torch.int32: 6, torch.uint32: 7, torch.int64: 8}
SCALINGS = {None: 0, "tensor": 1, "token": 2, "block": 3}
STATIC_SCALING = 4
BLOCK = 128

Key = TypeVar("Key")


def constant(name: str, table: Mapping[Key, int], key: Key) -> int:
    if key not in table:
        raise LowbitError(f"{name} is {key!r}, but must be one of {list(table)}")
    return table[key]


def scaling_arguments(scaling: Scaling | float | None) -> tuple[int, float]:
    """A number is a static scale."""
    if isinstance(scaling, int | float):
        return STATIC_SCALING, scaling
    return constant("the scaling", SCALINGS, scaling), 1.0


def scaling_of(scales: torch.Tensor, rows: int, blocks: tuple[int, int]) -> int:
    """Tells from their shape what the scales cover."""
    if scales.numel() == 1:
        return SCALINGS["tensor"]
    is_grid = scales.dim() > 1 and (scales.shape[:-1].numel(), scales.shape[-1]) == blocks
    if is_grid and blocks != (rows, 1):
        return SCALINGS["block"]
    if scales.numel() == rows:
        return SCALINGS["token"]
    raise LowbitError(
        f"the scales are {list(scales.shape)}, but must be [1], [{rows}] or {list(blocks)}"
    )


def resolve(device: torch.device | str) -> torch.device:
    device = torch.device(device)
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda":
        raise LowbitError(f"lowbit runs on cuda and cpu devices, and not on {device}")
    return device if device.index is not None else torch.device("cuda", torch.cuda.current_device())


@functools.cache
def device_handle(device: torch.device) -> Handle:
    c = library()
    if device.type == "cpu":
        return Handle(c.lowbit_device_cpu, c.lowbit_device_free)
    return Handle(c.lowbit_device_cuda, c.lowbit_device_free, device.index)


def current_stream(device: torch.device) -> int | None:
    """`device` is resolved, so only a GPU has an index."""
    # `torch.cuda.current_stream` builds an object, which would cost as much as the rest of a call.
    return None if device.index is None else torch._C._cuda_getCurrentRawStream(device.index)


def check_device(name: str, tensor: torch.Tensor, device: torch.device) -> None:
    if tensor.device != device:
        raise LowbitError(f"{name} is on {tensor.device}, but the layer is on {device}")


def autocast(x: torch.Tensor) -> torch.Tensor:
    """x as autocast would give it to `nn.Linear`."""
    kind = "cuda" if x.is_cuda else "cpu"
    if torch.is_autocast_enabled(kind) and (x.dtype in HALVES or x.dtype == torch.float32):
        return x.to(torch.get_autocast_dtype(kind))
    return x


def as_rows(tensor: torch.Tensor) -> torch.Tensor:
    """`[..., C]` as a matrix of dense rows. It copies only where the strides leave no choice."""
    rows = tensor.reshape(tensor.shape[:-1].numel(), tensor.shape[-1])
    return rows if rows.stride(1) == 1 and rows.stride(0) >= rows.shape[1] else rows.contiguous()


def matrix(name: str, rows: torch.Tensor) -> Matrix:
    return Matrix(rows.data_ptr(), rows.stride(0), constant(f"{name}'s type", DTYPES, rows.dtype))


def address(tensor: torch.Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()
