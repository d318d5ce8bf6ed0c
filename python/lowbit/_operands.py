"""What the calls of a layer and of an expert block share.

A launch struct has only addresses, so its `tensors` keeps their owners alive.
"""

import ctypes
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from . import _tensors
from ._library import Launch, LowbitError, MoeLaunch


def check_width(x: torch.Tensor, width: int) -> None:
    if x.dim() == 0 or x.shape[-1] != width:
        raise LowbitError(f"x is {list(x.shape)}, but must end in {width}")


def set_matrices(
    launch: Launch | MoeLaunch,
    device: torch.device,
    width: int,
    x: torch.Tensor,
    out: torch.Tensor,
    c: torch.Tensor | None,
    c_name: str = "c",
) -> None:
    """Starts a launch on the current stream. `width` is that of out and c."""
    shape = (*x.shape[:-1], width)
    launch.m, launch.stream = x.shape[:-1].numel(), _tensors.current_stream(device)
    launch.tensors = []
    for field, name, tensor in (("x", "x", x), ("y", "y", out), ("c", c_name, c)):
        if tensor is None:
            continue
        _tensors.check_device(name, tensor, device)
        if field != "x" and tensor.shape != shape:
            raise LowbitError(f"{name} is {list(tensor.shape)}, but must be {list(shape)}")
        launch.tensors.append(rows := _tensors.as_rows(tensor))
        setattr(launch, field, _tensors.matrix(name, rows))
    if out.numel() and launch.y.data != out.data_ptr():
        raise LowbitError("out must have dense rows that are evenly spaced")


def set_array(launch: Launch | MoeLaunch, field: str, tensor: torch.Tensor) -> None:
    launch.tensors.append(dense := tensor.contiguous())
    setattr(launch, field, dense.data_ptr())


def set_workspace(
    launch: Launch | MoeLaunch, device: torch.device, sizer: Callable[..., Any], *arguments: Any
) -> None:
    needed = ctypes.c_size_t()
    sizer(*arguments, ctypes.byref(needed))
    if needed.value:
        # PyTorch's allocator orders its reuse by stream, and inside a graph.
        set_array(launch, "workspace", torch.empty(needed.value, dtype=torch.uint8, device=device))
        launch.workspace_bytes = needed.value


class Norm(NamedTuple):
    """An RMSNorm of x. The weight is a copy on the host, in f32."""

    weight: torch.Tensor
    epsilon: float
    one_plus: bool

    def arguments(self) -> tuple[int, int, float, bool]:
        return self.weight.data_ptr(), len(self.weight), self.epsilon, self.one_plus

    def __reduce__(self) -> tuple[Any, ...]:
        # `torch.load` may map the weight to another device, and `norm` brings it back.
        return norm, (self.weight, len(self.weight), self.epsilon, self.one_plus)


def norm(weight: torch.Tensor, width: int, epsilon: float, one_plus: bool) -> Norm:
    if weight.shape != (width,) or not weight.is_floating_point():
        raise LowbitError(
            f"the norm's weight is {weight.dtype} {list(weight.shape)}, "
            f"but must be [{width}] floating-point numbers"
        )
    return Norm(weight.detach().to("cpu", torch.float32, copy=True).contiguous(), epsilon, one_plus)
