"""The C library, as `capi/include/lowbit.h` declares it. A test holds the two together."""

import ctypes
import functools
import os
import weakref
from collections.abc import Callable, Sequence
from ctypes import c_bool, c_char_p, c_float, c_int, c_size_t, c_uint32, c_void_p
from pathlib import Path
from typing import Any

LIBRARY_FILE = "liblowbit_c.so"
STATUS_INVALID = 1


class LowbitError(RuntimeError):
    """A call into lowbit failed. `status` is its `LowbitStatus`."""

    def __init__(self, message: str, status: int = STATUS_INVALID) -> None:
        super().__init__(message)
        self.status = status


class NoSuchTensor(LowbitError, AttributeError):
    """A module lacks a tensor that the one it replaced had. `hasattr` takes it as a no."""


def _fields(**types: Any) -> list[tuple[str, Any]]:
    return list(types.items())


class Matrix(ctypes.Structure):
    _fields_ = _fields(data=c_void_p, stride=c_size_t, dtype=c_uint32)


class IntWeights(ctypes.Structure):
    _fields_ = _fields(
        n=c_size_t,
        k=c_size_t,
        bits=c_uint32,
        codes=c_void_p,
        group_size=c_size_t,
        scales=c_void_p,
        zero_points=c_void_p,
        zeros=c_void_p,
        group_index=c_void_p,
        act_scale=c_void_p,
        bias=c_void_p,
    )


class Options(ctypes.Structure):
    _fields_ = _fields(
        alpha=c_float,
        beta=c_float,
        out_scale=c_float,
        activation=c_uint32,
        x_scaling=c_uint32,
        static_scale=c_float,
        fast_accumulation=c_bool,
        dependent_launch=c_bool,
    )


class Launch(ctypes.Structure):
    _fields_ = _fields(
        m=c_size_t,
        x=Matrix,
        y=Matrix,
        c=Matrix,
        x_scales=c_void_p,
        x_scaling=c_uint32,
        prefix_sums=c_void_p,
        counts=c_void_p,
        workspace=c_void_p,
        workspace_bytes=c_size_t,
        stream=c_void_p,
    )


class LayerSizes(ctypes.Structure):
    _fields_ = _fields(n=c_size_t, k=c_size_t, device_bytes=c_size_t)


class Quantize(ctypes.Structure):
    _fields_ = _fields(
        m=c_size_t,
        k=c_size_t,
        x=Matrix,
        values=Matrix,
        scales=c_void_p,
        scaling=c_uint32,
        static_scale=c_float,
        stream=c_void_p,
    )


class Sized(ctypes.Structure):
    """A struct whose first field is its own size."""

    def __init__(self, **fields: Any) -> None:
        super().__init__(size=ctypes.sizeof(self), **fields)


class Router(Sized):
    _fields_ = _fields(
        size=c_size_t,
        weights=c_void_p,
        top_k=c_size_t,
        scoring=c_uint32,
        scale=c_float,
        normalize=c_bool,
        correction=c_void_p,
        groups=c_size_t,
        kept_groups=c_size_t,
    )


class MoeParts(Sized):
    _fields_ = _fields(
        size=c_size_t,
        experts=c_size_t,
        gates=c_void_p,
        ups=c_void_p,
        downs=c_void_p,
        router=c_void_p,
        shared_gate=c_void_p,
        shared_up=c_void_p,
        shared_down=c_void_p,
        shared_weighting=c_void_p,
        gating=c_uint32,
        activation=c_uint32,
        limit=c_float,
        alpha=c_float,
    )


class MoeWeightsSizes(Sized):
    _fields_ = _fields(size=c_size_t, experts=c_size_t, hidden=c_size_t, width=c_size_t)


class MoeOptions(Sized):
    _fields_ = _fields(
        size=c_size_t, fast_accumulation=c_bool, no_dependent_launch=c_bool, beta=c_float
    )


class Lookup(Sized):
    _fields_ = _fields(
        size=c_size_t, m=c_size_t, ids=c_void_p, id_dtype=c_uint32, y=Matrix, stream=c_void_p
    )


class MoeLaunch(Sized):
    _fields_ = _fields(
        size=c_size_t,
        m=c_size_t,
        x=Matrix,
        y=Matrix,
        c=Matrix,
        ids=c_void_p,
        id_dtype=c_uint32,
        weights=c_void_p,
        top_k=c_size_t,
        workspace=c_void_p,
        workspace_bytes=c_size_t,
        stream=c_void_p,
    )


class MoeSizes(Sized):
    _fields_ = _fields(
        size=c_size_t, experts=c_size_t, hidden=c_size_t, top_k=c_size_t, device_bytes=c_size_t
    )


class WeightsSizes(Sized):
    _fields_ = _fields(size=c_size_t, n=c_size_t, k=c_size_t, k_multiple=c_size_t, has_bias=c_bool)


class StoredTensor(Sized):
    _fields_ = _fields(
        size=c_size_t, data=c_void_p, bytes=c_size_t, shape=c_void_p, rank=c_size_t, dtype=c_uint32
    )

    def dimensions(self) -> list[int]:
        return list((c_size_t * self.rank).from_address(self.shape))


class BytesView(Sized):
    _fields_ = _fields(size=c_size_t, data=c_void_p, length=c_size_t)


_P, _N = c_void_p, c_size_t

# The arguments of each function that returns a status.
CHECKED: dict[str, list[Any]] = {
    "lowbit_device_cuda": [_N, _P],
    "lowbit_device_cpu": [_P],
    "lowbit_device_describe": [_P, _P, _N],
    "lowbit_weights_int": [_P, _P],
    "lowbit_weights_ternary": [_N, _N, _P, _P, _P, _P],
    "lowbit_weights_fp8": [_N, _N, _P, c_uint32, _P, _P, c_bool, _P],
    "lowbit_weights_mxfp4": [_N, _N, _P, _P, _P, _P],
    "lowbit_weights_nvfp4": [_N, _N, _P, _P, c_uint32, _P, _P, _P],
    "lowbit_weights_quantize": [_N, _N, _P, c_uint32, _P, _N, _P, _P],
    "lowbit_weights_plain": [_N, _N, _P, c_uint32, _P, _P],
    "lowbit_weights_with_x": [_P, c_uint32, c_uint32, c_float, c_int, _P],
    "lowbit_weights_load": [_P, _P, _P],
    "lowbit_weights_sizes": [_P, _P],
    "lowbit_weights_format": [_P, _P, _N],
    "lowbit_weights_dequantize": [_P, _N, _N, _P],
    "lowbit_weights_fuse": [_N, _P, _P],
    "lowbit_weights_slice_n": [_P, _N, _N, _P],
    "lowbit_weights_slice_k": [_P, _N, _N, _P],
    "lowbit_weights_quantized": [_P, _P, _N, _P],
    "lowbit_weights_to_bytes": [_P, _P],
    "lowbit_weights_from_bytes": [_P, _N, _P],
    "lowbit_bytes_view": [_P, _P],
    "lowbit_checkpoint_open": [_P, _P],
    "lowbit_checkpoint_count": [_P, c_uint32, _P],
    "lowbit_checkpoint_name": [_P, c_uint32, _N, _P],
    "lowbit_checkpoint_is_quantized": [_P, _P, _P],
    "lowbit_checkpoint_linear": [_P, _P, _P],
    "lowbit_checkpoint_moe": [_P, _P, _P],
    "lowbit_checkpoint_sizes": [_P, _P, _P, _N, _P],
    "lowbit_checkpoint_slice": [_P, _P, c_uint32, _N, _N, _P, _N, _P],
    "lowbit_checkpoint_moe_experts": [_P, _P, _N, _N, _P],
    "lowbit_checkpoint_tensor": [_P, _P, _P],
    "lowbit_layer_new": [_P, _P, _P, _P],
    "lowbit_layer_experts": [_P, _N, _P, _P, _P],
    "lowbit_layer_with_options": [_P, _P, _P],
    "lowbit_layer_batch_invariant": [_P, c_bool, _P],
    "lowbit_layer_block_scaled_output": [_P, _P],
    "lowbit_layer_launch_scaled": [_P, _P, _P],
    "lowbit_layer_fp8_prompts": [_P, _N, _P],
    "lowbit_layer_rms_norm": [_P, _P, _N, c_float, c_bool],
    "lowbit_layer_sizes": [_P, _P],
    "lowbit_layer_describe": [_P, _N, _P, _N],
    "lowbit_layer_prepare": [_P, _N],
    "lowbit_layer_workspace_bytes": [_P, _N, _P],
    "lowbit_layer_lookup": [_P, _P],
    "lowbit_layer_launch": [_P, _P],
    "lowbit_layer_take_routing_fault": [_P, _P],
    "lowbit_moe_weights_new": [_P, _P],
    "lowbit_moe_weights_load": [_P, _P, _P],
    "lowbit_moe_weights_slice_experts": [_P, _N, _N, _P],
    "lowbit_moe_weights_slice_width": [_P, _N, _N, _P],
    "lowbit_moe_weights_sizes": [_P, _P],
    "lowbit_moe_weights_width_multiple": [_P, _P],
    "lowbit_moe_weights_layer": [_P, _N, c_uint32, _P],
    "lowbit_moe_weights_quantized": [_P, _P, _N, _P],
    "lowbit_moe_weights_to_bytes": [_P, _P],
    "lowbit_moe_weights_from_bytes": [_P, _N, _P],
    "lowbit_moe_new": [_P, _P, _P],
    "lowbit_moe_with_options": [_P, _P, _P],
    "lowbit_moe_batch_invariant": [_P, c_bool, _P],
    "lowbit_moe_rms_norm": [_P, _P, _N, c_float, c_bool],
    "lowbit_moe_sizes": [_P, _P],
    "lowbit_moe_describe": [_P, _N, _N, _P, _N],
    "lowbit_moe_prepare": [_P, _N, _N],
    "lowbit_moe_workspace_bytes": [_P, _N, _N, _P],
    "lowbit_moe_launch": [_P, _P],
    "lowbit_moe_take_routing_fault": [_P, _P],
    "lowbit_quantize": [_P, _P],
    "lowbit_bench_read": [_P, _P, _N, _P, _N, _P, _P],
}
UNCHECKED: dict[str, list[Any]] = {
    "lowbit_device_free": [_P],
    "lowbit_weights_free": [_P],
    "lowbit_bytes_free": [_P],
    "lowbit_checkpoint_free": [_P],
    "lowbit_layer_free": [_P],
    "lowbit_moe_weights_free": [_P],
    "lowbit_moe_free": [_P],
    "bitlinear_int8xint2": [_P, _P, _P, _P, _P, c_int, c_int, c_int, _P],
}


def _library_path() -> str:
    """$LOWBIT_LIBRARY, else the wheel's, else a checkout's release build, else the loader's."""
    package = Path(__file__).resolve().parent
    places = [*package.glob("_native*.so"), package.parents[1] / "target/release" / LIBRARY_FILE]
    found = next((str(place) for place in places if place.exists()), LIBRARY_FILE)
    return os.environ.get("LOWBIT_LIBRARY") or found


@functools.cache
def library() -> ctypes.CDLL:
    try:
        loaded = ctypes.CDLL(_library_path())
    except OSError as error:
        raise LowbitError(
            f"cannot load lowbit's C library ({error}); build it with "
            f"`cargo build --release -p lowbit-c`, and set LOWBIT_LIBRARY to {LIBRARY_FILE}"
        ) from error
    loaded.lowbit_last_error.restype = c_char_p

    def check(status: Any, *_: Any) -> Any:
        if status:
            raise last_error(status)

    for name, arguments in (CHECKED | UNCHECKED).items():
        function = getattr(loaded, name)
        function.argtypes, function.restype = arguments, None
        if name in CHECKED:
            function.restype, function.errcheck = c_int, check
    return loaded


def last_error(status: int) -> LowbitError:
    """For the call that has just failed on this thread."""
    return LowbitError(library().lowbit_last_error().decode(), status)


class Handle:
    """Owns what `create` makes. ctypes takes it wherever a pointer goes."""

    def __init__(self, create: Callable[..., Any], free: Callable[..., Any], *arguments: Any):
        self._as_parameter_ = c_void_p()
        create(*arguments, ctypes.byref(self._as_parameter_))
        # At exit the driver may be gone already, and the process frees everything anyway.
        weakref.finalize(self, free, self._as_parameter_).atexit = False

    def __deepcopy__(self, memo: object) -> "Handle":
        return self  # What a handle names never changes once a layer holds it.


def pointers(handles: Sequence[Handle]) -> Any:
    """A C array. It does not keep the handles alive."""
    return (c_void_p * len(handles))(*(each._as_parameter_ for each in handles))


def c_text(text: str | os.PathLike[str]) -> bytes:
    encoded = os.fsencode(text)
    if b"\0" in encoded:
        raise LowbitError(f"{text!r} holds a NUL character")
    return encoded


def size(name: str, value: int) -> int:
    """ctypes would wrap a number that does not fit."""
    if not 0 <= value < 2**63:
        raise LowbitError(f"{name} is {value}, but must be from 0 to 2^63 - 1")
    return value


def described(function: Callable[..., Any], *arguments: Any) -> str:
    text = ctypes.create_string_buffer(512)
    function(*arguments, text, len(text))
    return text.value.decode()
