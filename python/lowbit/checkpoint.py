"""A model on disk, opened once for all of its layers."""

import ctypes
import functools
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Literal, NamedTuple

import torch

from ._library import Handle, LowbitError, StoredTensor, WeightsSizes, c_text, library, size
from ._tensors import DTYPES, constant
from .moe_weights import MoeWeights
from .weights import Scheme, Weights

LIST_LAYERS, LIST_BLOCKS, LIST_FILES = range(3)
STATUS_CHECKPOINT = 6
AXES = {"n": 0, "k": 1}
STORED_DTYPES = {code: dtype for dtype, code in DTYPES.items()} | {
    6: torch.int32,
    7: torch.uint32,
    8: torch.int64,
}


Axis = Literal["n", "k"]


class Sizes(NamedTuple):
    """What `Weights` have under the same names."""

    shape: tuple[int, int]
    k_multiple: int
    has_bias: bool


def _quantizer(scheme: Scheme | None, group_size: int | None) -> tuple[bytes | None, int]:
    if scheme is None and group_size is not None:
        raise LowbitError("group_size is given, so quantize must be too")
    return None if scheme is None else c_text(scheme), size("group_size", group_size or 0)


class Checkpoint:
    """A Hugging Face model folder, a `.safetensors` file or a GGUF file, memory-mapped.

    A layer that is made from it keeps no copy on the host, and reads the files again when it is
    saved or moved. They may be deleted or replaced meanwhile, but not written to.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        c = library()
        self._handle = Handle(c.lowbit_checkpoint_open, c.lowbit_checkpoint_free, c_text(path))
        self.path = Path(path)
        paths = [Path(name).absolute() for name in self._names(LIST_FILES)]
        self.files = [path for path in paths if path.suffix != ".json"]
        self._stamps = [file.stat() for file in self.files]

    def _names(self, which: int) -> list[str]:
        count, name, names = ctypes.c_size_t(), ctypes.c_char_p(), []
        library().lowbit_checkpoint_count(self._handle, which, ctypes.byref(count))
        for index in range(count.value):
            library().lowbit_checkpoint_name(self._handle, which, index, ctypes.byref(name))
            names.append(os.fsdecode(name.value or b""))
        return names

    def _check_files(self) -> None:
        """A mapping follows writes to its file, and reading past a new end kills the process."""
        for file, then in zip(self.files, self._stamps, strict=True):
            try:
                now = file.stat()
            except OSError:
                continue
            is_same_file = os.path.samestat(now, then)
            if is_same_file and (now.st_size, now.st_mtime_ns) != (then.st_size, then.st_mtime_ns):
                cause = f"{file} has been written to since it was opened, so load the model again"
                raise LowbitError(cause, STATUS_CHECKPOINT)

    def layer_names(self) -> list[str]:
        """Every matrix, embeddings and experts included."""
        return self._names(LIST_LAYERS)

    def moe_names(self) -> list[str]:
        """Every module that has experts."""
        return self._names(LIST_BLOCKS)

    def is_quantized(self, name: str) -> bool:
        """Whether a layer is, which seldom needs it to be read."""
        self._check_files()
        answer = ctypes.c_bool()
        library().lowbit_checkpoint_is_quantized(self._handle, c_text(name), ctypes.byref(answer))
        return answer.value

    def linear(self, name: str) -> Weights:
        """A layer's weights, scales and bias, exactly as they are stored."""
        self._check_files()
        weights = Weights(library().lowbit_checkpoint_linear, self._handle, c_text(name))
        weights._remake = functools.partial(self.linear, name)
        return weights

    def sizes(
        self, name: str, *, quantize: Scheme | None = None, group_size: int | None = None
    ) -> Sizes:
        """What is needed to choose a `slice`. It reads only the layer's scales and first row."""
        self._check_files()
        sizes, quantizer = WeightsSizes(), _quantizer(quantize, group_size)
        library().lowbit_checkpoint_sizes(
            self._handle, c_text(name), *quantizer, ctypes.byref(sizes)
        )
        return Sizes((sizes.n, sizes.k), sizes.k_multiple, sizes.has_bias)

    def slice(
        self,
        name: str,
        axis: Axis,
        start: int,
        end: int,
        *,
        quantize: Scheme | None = None,
        group_size: int | None = None,
    ) -> Weights:
        """What `slice_n` or `slice_k` makes of a layer, without reading the rest of it.

        With `quantize`, a plain layer's slice has the codes and scales that it has in the whole.
        """
        self._check_files()
        cut = constant("axis", AXES, axis), size("start", start), size("end", end)
        read, quantizer = library().lowbit_checkpoint_slice, _quantizer(quantize, group_size)
        weights = Weights(read, self._handle, c_text(name), *cut, *quantizer)
        weights._remake = functools.partial(
            self.slice, name, axis, start, end, quantize=quantize, group_size=group_size
        )
        return weights

    def fused(self, names: Iterable[str]) -> Weights:
        """Layers that share an input, such as q, k and v, as one."""
        return Weights.fuse([self.linear(name) for name in names])

    def moe(self, name: str, *, experts: tuple[int, int] | None = None) -> MoeWeights:
        """An expert block, with the routing that the config gives it.

        `experts` is the start and end of a `slice_experts`, and nothing of another is read.
        """
        self._check_files()
        if experts is None:
            weights = MoeWeights(library().lowbit_checkpoint_moe, self._handle, c_text(name))
        else:
            read, ids = (
                library().lowbit_checkpoint_moe_experts,
                (size("experts", at) for at in experts),
            )
            weights = MoeWeights(read, self._handle, c_text(name), *ids)
        weights._remake = functools.partial(self.moe, name, experts=experts)
        weights._check_files = self._check_files
        return weights

    def _stored(self, name: str) -> StoredTensor:
        self._check_files()
        stored = StoredTensor()
        library().lowbit_checkpoint_tensor(self._handle, c_text(name), ctypes.byref(stored))
        return stored

    def tensor(self, name: str) -> torch.Tensor:
        """A copy of a tensor, such as a norm's weight."""
        stored = self._stored(name)
        if stored.dtype not in STORED_DTYPES:
            raise LowbitError(f"`{name}` has none of the types {list(STORED_DTYPES.values())}")
        tensor = torch.empty(stored.dimensions(), dtype=STORED_DTYPES[stored.dtype], device="cpu")
        ctypes.memmove(tensor.data_ptr(), stored.data, stored.bytes)
        return tensor
