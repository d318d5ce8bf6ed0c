"""What makes a layer or a block an ordinary module: saving, loading, copying and moving."""

import abc
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Generic, Self, TypeVar

import torch

from . import _operands, _ops, _tensors
from ._library import LowbitError

NORM_ENTRY = "norm_weight"


@dataclasses.dataclass(eq=False, kw_only=True)
class Engine(abc.ABC):
    """Weights with their settings, for one device. It never changes, so a module's copies share it.

    The weights are packed when they are first needed.
    """

    device: torch.device
    norm: _operands.Norm | None = None
    batch_invariant: bool = False

    def __post_init__(self) -> None:
        self.key = _ops.register(self)

    @abc.abstractmethod
    def _pack(self) -> Any: ...

    @abc.abstractmethod
    def entries(self) -> dict[str, Any]:
        """The weights that a `state_dict` holds, by name, each as it is kept."""

    @abc.abstractmethod
    def with_entries(self, entries: dict[str, torch.Tensor]) -> Self:
        """With the weights of a `state_dict`, which must have the same sizes."""

    @functools.cached_property
    def packed(self) -> Any:
        return self._pack()

    def is_packed(self) -> bool:
        return "packed" in vars(self)

    def ready(self, pack: bool = True) -> Self:
        """Makes any error of packing or of the settings show now."""
        if pack:
            _ = self.handle
        return self

    @functools.cached_property
    def handle(self) -> Any:
        return self._configure()

    @abc.abstractmethod
    def _configure(self) -> Any: ...

    def with_settings(self, **settings: Any) -> Self:
        """On the same packed weights."""
        engine = dataclasses.replace(self, **settings)
        engine.packed = self.packed
        return engine.ready()

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        # As a tensor, the device follows `torch.load`'s `map_location`.
        place = torch.zeros(1, device=fields.pop("device"))
        return _unpickle, (type(self), place, fields, self.is_packed())


def _unpickle(
    kind: type[Engine], place: torch.Tensor, fields: dict[str, Any], pack: bool
) -> Engine:
    return kind(device=_tensors.resolve(place.device), **fields).ready(pack)


Kind = TypeVar("Kind", bound=Engine)


class Module(torch.nn.Module, Generic[Kind]):
    """Its packed weights are not tensors, so `state_dict` gives its logical ones, as bytes."""

    def __init__(self, engine: Kind) -> None:
        super().__init__()
        self._engine = engine

    @classmethod
    def _over(cls, engine: Kind) -> Self:
        module = cls.__new__(cls)
        Module.__init__(module, engine)
        return module

    @property
    def device(self) -> torch.device:
        return self._engine.device

    def batch_invariant(self, invariant: bool = True) -> Self:
        """Makes a token's bits depend only on that token and the weights, and returns the module.

        Call it before `prepare`, and before any graph captures the module.
        """
        self._engine = self._engine.with_settings(batch_invariant=invariant)
        return self

    def _get_name(self) -> str:
        """So that a printed model tells these from PyTorch's."""
        return f"lowbit.{type(self).__name__}"

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        engine = self._engine
        device = _tensors.resolve(fn(torch.empty(0, device=engine.device)).device)
        if device != engine.device:
            self._engine = dataclasses.replace(engine, device=device).ready(engine.is_packed())
        return super()._apply(fn, recurse)

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name, kept in self._engine.entries().items():
            destination[prefix + name] = kept.get().to_bytes()
        if self._engine.norm is not None:
            destination[prefix + NORM_ENTRY] = self._engine.norm.weight.clone()

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        engine, others = self._engine, dict(state_dict)
        names = [*engine.entries(), *([] if engine.norm is None else [NORM_ENTRY])]
        given = {name: others.pop(prefix + name) for name in names if prefix + name in others}
        missing_keys.extend(prefix + name for name in names if name not in given)
        super()._load_from_state_dict(
            others, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )
        if not given:
            return
        try:
            weight, loaded = given.pop(NORM_ENTRY, None), engine.with_entries(given)
            if weight is not None and (norm := engine.norm) is not None:
                norm = _operands.norm(weight, len(norm.weight), norm.epsilon, norm.one_plus)
                loaded = dataclasses.replace(loaded, norm=norm)
            self._engine = loaded.ready(engine.is_packed())
        except LowbitError as error:
            error_msgs.append(f"cannot load the lowbit module `{prefix.rstrip('.')}`: {error}")
