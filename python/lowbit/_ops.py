"""lowbit's calls as PyTorch operators, so that tracers, compilers and autograd see them.

An operator names its packed weights by a string. A tensor on the host would do too, but then
Inductor would keep the operator out of CUDA graphs.
"""

import uuid
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch._C import (
    _are_functorch_transforms_active,
    _is_torch_function_mode_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from ._library import LowbitError

NO_GRADIENT = (
    "lowbit is for inference, and has no gradient; detach its input, or use torch.no_grad()"
)

_operators = torch.library.Library("lowbit", "DEF")
_engines: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()


def register(engine: object) -> str:
    """The key is random, so that a graph from another process cannot run the wrong weights."""
    key = uuid.uuid4().hex
    _engines[key] = engine
    return key


def engine_of(key: str) -> Any:
    engine = _engines.get(key)
    if engine is None:
        raise LowbitError(
            "this graph was traced from a lowbit layer that has since been freed, moved or "
            "reloaded, or that is in another process; keep the model, and trace it again"
        )
    return engine


def is_watched(*tensors: torch.Tensor | None) -> bool:
    """Whether anything must see the call. If not, it may skip the dispatcher, which is slow."""
    if is_compiling():
        return True
    if forward_ad._current_level >= 0:
        _refuse_tangents(tensors)
    if (
        _len_torch_dispatch_stack()
        or _is_torch_function_mode_enabled()
        or _are_functorch_transforms_active()
        or _is_tracing()
    ):
        return True
    for tensor in tensors:
        if tensor is not None and (
            type(tensor) is not torch.Tensor or (tensor.requires_grad and torch.is_grad_enabled())
        ):
            return True
    return False


def _refuse_tangents(tensors: tuple[torch.Tensor | None, ...]) -> None:
    """PyTorch would drop them without a word."""
    if any(
        each is not None and forward_ad.unpack_dual(each).tangent is not None for each in tensors
    ):
        raise LowbitError(NO_GRADIENT)


def _register(schema: str, real: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    name = _operators.define(schema)
    _operators.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"lowbit::{name}", fake, lib=_operators)
    return getattr(torch.ops.lowbit, name).default


def _refuse_gradient(gradient: torch.Tensor, shape: list[int], dtype: torch.dtype) -> torch.Tensor:
    raise LowbitError(NO_GRADIENT)


# A compiler traces the backward pass before anyone asks for it, so only running it may fail.
_no_gradient = _register(
    "no_gradient(Tensor gradient, SymInt[] shape, ScalarType dtype) -> Tensor",
    _refuse_gradient,
    lambda gradient, shape, dtype: gradient.new_empty(shape, dtype=dtype),
)


def _note_inputs(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
    ctx.forms = [
        (each.shape, each.dtype) if isinstance(each, torch.Tensor) else None for each in inputs
    ]


def _backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    return tuple(
        _no_gradient(gradients[-1], *form) if is_needed else None
        for form, is_needed in zip(ctx.forms, ctx.needs_input_grad, strict=True)
    )


def define(schema: str, real: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """An operator whose backward pass is an error."""
    operator = _register(schema, real, fake)
    torch.library.register_autograd(operator, _backward, setup_context=_note_inputs, lib=_operators)
    return operator


def fresh_output(
    x: torch.Tensor, initial: torch.Tensor | None, width: int, dtype: torch.dtype
) -> torch.Tensor:
    """Operators write nothing in place. Rows that a call leaves alone come from `initial`."""
    if initial is None:
        return x.new_empty((*x.shape[:-1], width), dtype=dtype)
    return initial.clone(memory_format=torch.contiguous_format)


def mark_written(out: torch.Tensor) -> torch.Tensor:
    """So that autograd notices, if it has saved the tensor for another operation."""
    if not out.is_inference():
        torch.autograd.graph.increment_version(out)
    return out
