"""A model's usual call of a layer, on contiguous 16-bit tensors, in as little host time as may be.

When a model decodes eagerly, the GPU waits for the host. So whatever depends only on x's shape and
type is worked out once.
"""

import ctypes
import functools
import math
import struct
from collections.abc import Callable

import torch

from ._library import Handle, last_error, library
from ._tensors import DTYPES, HALVES

# A `Launch` without scales or routing. Filling that struct field by field is far slower.
LAUNCH = struct.Struct("N" + "PNI" * 3 + "0P32xPNP")
# Each length of prompt is a shape of its own.
MOST_SHAPES = 64

Sides = tuple[int, ...]
Allocator = Callable[[Sides, Sides, torch.dtype], torch.Tensor]
# M, the type's code, y's shape and strides, and the workspace's bytes. A bare tuple unpacks fastest.
Plan = tuple[int, int, Sides, Sides, int]


def _public_allocator(device: torch.device) -> Allocator:
    return lambda shape, strides, dtype: torch.empty_strided(
        shape, strides, dtype=dtype, device=device
    )


def _quick_allocator(device: torch.device) -> Allocator:
    """Inductor's, which passes the dispatcher by. It allocates on the current GPU."""
    guards = torch._C._dynamo.guards
    return getattr(guards, f"_empty_strided_{device.type}", None) or _public_allocator(device)


class DenseCalls:
    """Threads may share it, since a call keeps its operands to itself."""

    def __init__(self, layer: Handle, device: torch.device, n: int, k: int) -> None:
        self._layer, self._device, self._n, self._k = layer, device, n, k
        self._plans: dict[tuple[torch.Size, torch.dtype], Plan] = {}
        self._allocate, self._allocate_anywhere = (
            _quick_allocator(device),
            _public_allocator(device),
        )
        self._gpu = device.index if device.type == "cuda" else None
        # Indexing gives the function without `argtypes` and `errcheck`, which would triple its cost.
        self._launch = functools.partial(library()["lowbit_layer_launch"], layer._as_parameter_)

    def _plan(self, shape: torch.Size, dtype: torch.dtype) -> Plan | None:
        if not (shape and shape[-1] == self._k and dtype in HALVES):
            return None
        m, needed = math.prod(shape[:-1]), ctypes.c_size_t()
        library().lowbit_layer_workspace_bytes(self._layer, m, ctypes.byref(needed))
        y = torch.empty((*shape[:-1], self._n), device="meta")
        plan = m, DTYPES[dtype], tuple(y.shape), y.stride(), needed.value
        if len(self._plans) >= MOST_SHAPES:
            self._plans.clear()
        self._plans[shape, dtype] = plan
        return plan

    def run(self, x: torch.Tensor, c: torch.Tensor | None) -> torch.Tensor | None:
        """None if the call is not of this kind, or if its tensors are wrong."""
        dtype, device = x.dtype, self._device
        plan = self._plans.get((x.shape, dtype)) or self._plan(x.shape, dtype)
        if plan is None or x.device != device or not x.is_contiguous():
            return None
        m, code, shape, strides, needed = plan
        if c is None:
            c_address = c_code = 0
        elif c.shape == shape and c.dtype is dtype and c.device == device and c.is_contiguous():
            c_address, c_code = c.data_ptr(), code
        else:
            return None

        allocate, gpu, stream = self._allocate, self._gpu, 0
        if gpu is not None:
            stream = torch._C._cuda_getCurrentRawStream(gpu)
            if torch._C._cuda_getDevice() != gpu:
                allocate = self._allocate_anywhere
        y, scratch, n = allocate(shape, strides, dtype), 0, self._n
        if needed:
            # PyTorch's allocator orders its reuse by stream, and inside a graph.
            workspace = allocate((needed,), (1,), torch.uint8)
            scratch = workspace.data_ptr()
        operands = LAUNCH.pack(
            m,
            x.data_ptr(), self._k, code,
            y.data_ptr(), n, code,
            c_address, n, c_code,
            scratch, needed, stream,
        )  # fmt: skip
        if status := self._launch(operands):
            raise last_error(status)
        return y
