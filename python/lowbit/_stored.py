"""How weights on the host are saved, and found again when a layer is saved or moved."""

import abc
import ctypes
import functools
import weakref
from collections.abc import Callable
from typing import Any, ClassVar, Generic, Self, TypeVar

import torch

from ._library import BytesView, Handle, LowbitError, library


class Stored(abc.ABC):
    """What `Weights` and `MoeWeights` share. They never change."""

    # How their C functions begin.
    _PREFIX: ClassVar[str]
    _handle: Handle
    # Makes equal weights, from a checkpoint's files or from parts that are kept anyway.
    _remake: Callable[[], Any] | None = None
    # Raises if the handle reads files that have changed.
    _check_files: Callable[[], None] | None = None

    @abc.abstractmethod
    def __init__(self, create: Callable[..., Any], *arguments: Any) -> None: ...

    def _readable(self) -> Handle:
        if self._check_files is not None:
            self._check_files()
        return self._handle

    @classmethod
    def _function(cls, name: str) -> Any:
        return getattr(library(), f"{cls._PREFIX}_{name}")

    def _derived(self, name: str, *arguments: Any) -> Self:
        derived = type(self)(self._function(name), self._readable(), *arguments)
        derived._check_files = self._check_files
        if self._remake is not None:
            derived._remake = functools.partial(_derive_again, Kept(self), name, arguments)
        return derived

    def to_bytes(self) -> torch.Tensor:
        """A uint8 vector, from which `from_bytes` makes equal weights."""
        c, view = library(), BytesView()
        owner = Handle(self._function("to_bytes"), c.lowbit_bytes_free, self._readable())
        c.lowbit_bytes_view(owner, ctypes.byref(view))
        array: Any = (ctypes.c_uint8 * view.length).from_address(view.data)
        array.owner = owner
        return torch.frombuffer(array, dtype=torch.uint8)

    @classmethod
    def from_bytes(cls, data: torch.Tensor) -> Self:
        """Reads what `to_bytes` gave."""
        if data.dtype != torch.uint8 or data.dim() != 1 or data.is_meta:
            raise LowbitError(
                f"it is {data.dtype} {list(data.shape)} on {data.device}, "
                "but must be the uint8 vector that lowbit saves"
            )
        data = data.cpu().contiguous()
        return cls(cls._function("from_bytes"), data.data_ptr(), len(data))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self).from_bytes, (self.to_bytes(),)

    def __deepcopy__(self, memo: object) -> Self:
        return self


Kind = TypeVar("Kind", bound=Stored)


class Kept(Generic[Kind]):
    """A module's hold on its weights. Those that can be made again take no memory meanwhile."""

    def __init__(self, weights: Kind) -> None:
        self._remake = weights._remake
        self._held = weights if self._remake is None else None
        self._recent = weakref.ref(weights)

    def get(self) -> Kind:
        weights = self._recent()
        if weights is None:
            assert self._remake is not None, "weights that cannot be made again are held"
            weights = self._remake()
            self._recent = weakref.ref(weights)
        return weights

    def __reduce__(self) -> tuple[Any, ...]:
        return Kept, (self.get(),)


def _derive_again(source: Kept[Kind], name: str, arguments: tuple[Any, ...]) -> Kind:
    return source.get()._derived(name, *arguments)
