"""A decoder layer that runs its fused halves, and its own modules where it cannot."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ClassVar, Self

import torch

from .families import FAMILIES, Family
from .halves import Attention, Mlp


class Fused(torch.nn.Module):
    """It comes before one of transformers' decoder layers among a class's bases."""

    _family: ClassVar[Family]
    # The base's parameters after the hidden states.
    _option_names: ClassVar[tuple[str, ...]]
    _attention: Attention
    _mlp: Mlp

    def _refresh(self) -> None:
        attention, mlp = self.__dict__.get("_attention"), self.__dict__.get("_mlp")
        if attention is None or not attention.is_current(self):
            self._attention = Attention(self, self._family, attention)
        if mlp is None or not mlp.is_current(self):
            self._mlp = Mlp(self, self._family, mlp)

    def fused_halves(self) -> list[Attention | Mlp]:
        return [half for half in (self._attention, self._mlp) if half.last is not None]

    def forward(self, hidden_states: torch.Tensor, *values: Any, **options: Any) -> torch.Tensor:
        for at, value in enumerate(values):
            options[self._option_names[at]] = value
        is_compiling = torch.compiler.is_compiling()
        if not is_compiling:
            self._refresh()
        family, x = self._family, hidden_states

        half: Attention | Mlp = self._attention
        if half.can_run(x) and (not is_compiling or half.has_same_modules(self)):
            y = self._attention.run(x, options)
            x = y if half.adds_residual else self._added(x, y, family.after_attention)
        else:
            x = self._added(
                x, self._attend(self.input_layernorm(x), options), family.after_attention
            )

        half = self._mlp
        if half.can_run(x) and (not is_compiling or half.has_same_modules(self)):
            y = self._mlp.run(x)
            return y if half.adds_residual else self._added(x, y, family.after_mlp)
        y = self.mlp(getattr(self, family.before_mlp)(x))
        return self._added(x, y[0] if isinstance(y, tuple) else y, family.after_mlp)

    def _attend(self, x: torch.Tensor, options: dict[str, Any]) -> torch.Tensor:
        if "self_attn" in self._modules:
            return self.self_attn(hidden_states=x, **options)[0]
        # Most of Qwen3-Next's layers have a recurrence instead, which knows no positions.
        others = {
            name: value for name, value in options.items() if not name.startswith("position_")
        }
        return self.linear_attn(hidden_states=x, **others)

    def _added(self, residual: torch.Tensor, y: torch.Tensor, norm: str | None) -> torch.Tensor:
        return residual + (y if norm is None else getattr(self, norm)(y))

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        self._refresh()
        return self

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """Its class has no name to be found by, and its halves are made again."""
        state: Any = self.__getstate__()
        del state["_attention"], state["_mlp"]
        return _blank, (type(self).__bases__[1],), state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._refresh()


@functools.cache
def _fused_class(base: type) -> type:
    """transformers finds decoder layers by their class and its name, so both must still match."""
    names = tuple(inspect.signature(vars(base)["forward"]).parameters)[2:]
    members = {"_family": FAMILIES[base.__name__], "_option_names": names, "__module__": __name__}
    return type(base.__name__, (Fused, base), members)


def _blank(base: type) -> Any:
    return object.__new__(_fused_class(base))


def _refresh_after_loading(layer: Fused, keys: object) -> None:
    layer._refresh()


def fuse(layer: Any) -> Fused:
    """Changes one of `FAMILIES` in place."""
    base: type = type(layer)
    layer.__class__ = _fused_class(base)
    layer.register_load_state_dict_post_hook(_refresh_after_loading)
    layer._refresh()
    return layer
