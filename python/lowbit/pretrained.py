"""The entry point for whole models, which imports transformers only when it is called."""

import importlib.util
import os
from collections.abc import Collection
from typing import Any, Literal

import torch

from ._library import LowbitError
from .weights import Scheme


def from_pretrained(
    model: str | os.PathLike[str],
    *,
    device: torch.device | str | None = None,
    quantize: Scheme | None = None,
    group_size: int | None = None,
    skip: Collection[str] = ("lm_head",),
    dtype: torch.dtype | None = None,
    fuse: bool = True,
    parallel: Literal["tensor", "expert"] | None = None,
    group: Any = None,
    revision: str | None = None,
    attn_implementation: str | None = None,
    verbose: bool = True,
) -> Any:
    """The transformers model of a folder or a Hugging Face name, with lowbit's layers in it.

    Layers that are stored quantised run as they are. `quantize` does the plain ones too, but for
    those with a part of their name in `skip`. `device` is by default the current GPU, if any.

    `parallel` splits the model over the ranks of `group`, by default all of `torch.distributed`'s.
    `verbose` shows a progress bar and then `model.lowbit_report`.
    """
    if importlib.util.find_spec("transformers") is None:
        raise LowbitError("from_pretrained needs transformers: install lowbit[transformers]")
    from .models import load, plan
    from .models import parallel as ranks

    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    request = plan.Request(quantize, group_size, (skip,) if isinstance(skip, str) else tuple(skip))
    return load.load(
        load.locate(model, revision),
        request,
        device=device,
        dtype=dtype,
        fuse=fuse,
        ranks=ranks.join(parallel, group),
        attn_implementation=attn_implementation,
        verbose=verbose,
    )
