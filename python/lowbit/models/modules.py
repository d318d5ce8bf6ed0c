"""lowbit's layer and block, as a transformers model calls them."""

import warnings
from collections.abc import Iterator
from typing import Any

import torch

from .._library import LowbitError, NoSuchTensor
from ..linear import Linear
from ..moe import Moe
from .parallel import Ranks

WHOLE = (
    "inside an expert block that lowbit runs as a whole, so no adapter or other module can change "
    "it; merge an adapter before you quantise"
)
NEVER_CALLED = (
    "this module is inside an expert block that lowbit runs as a whole, so its hooks never run"
)


class RowParallel(Linear):
    """One rank's columns of a layer. It gives the sum of all ranks' results."""

    ranks: Ranks

    def forward(self, x: torch.Tensor, **operands: Any) -> torch.Tensor:
        return self.ranks.sum(super().forward(x, **operands))


class ColumnParallel(Linear):
    """One rank's rows of a layer. It gives all ranks' results, side by side."""

    ranks: Ranks

    def forward(self, x: torch.Tensor, **operands: Any) -> torch.Tensor:
        return self.ranks.gather(super().forward(x, **operands))


class Sealed(torch.nn.Module):
    """Its submodules are only names, so it refuses to have one replaced."""

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.__dict__.get("_modules", ()):
            raise LowbitError(f"`{name}` is {WHOLE}")
        super().__setattr__(name, value)


class Absorbed(Sealed):
    """The name of a module that a block has replaced.

    Without it, PEFT would find nothing there, and apply the rest of an adapter without a word.
    """

    def __init__(self, original: torch.nn.Module) -> None:
        super().__init__()
        self.parameter_names = [name for name, _ in original.named_parameters(recurse=False)]
        for name, child in original.named_children():
            self.add_module(name, Absorbed(child))

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, torch.nn.Parameter]]:
        """PEFT looks for stacked experts so. The model's own list does not come through here."""
        for name in [] if recurse else self.parameter_names:
            yield name, torch.nn.Parameter(torch.empty(0), requires_grad=False)

    def __getattr__(self, name: str) -> Any:
        if name in self.__dict__.get("parameter_names", ()):
            raise NoSuchTensor(f"`{name}` is {WHOLE}")
        return super().__getattr__(name)

    def register_forward_hook(self, *values: Any, **options: Any) -> Any:
        warnings.warn(NEVER_CALLED, stacklevel=2)
        return super().register_forward_hook(*values, **options)

    def register_forward_pre_hook(self, *values: Any, **options: Any) -> Any:
        warnings.warn(NEVER_CALLED, stacklevel=2)
        return super().register_forward_pre_hook(*values, **options)


class Block(Sealed, Moe):
    """A whole block, or with `ranks` one rank's part, which gives the sum of all."""

    ranks: Ranks | None = None
    # gpt-oss's decoder layer unpacks a pair, and drops the second.
    gives_pair = False

    def absorb(self, original: torch.nn.Module) -> None:
        self._modules.update((name, Absorbed(child)) for name, child in original.named_children())

    @property
    def experts(self) -> Any:
        """In a transformers model this is a module, and not a count."""
        return self._modules["experts"]

    def forward(self, x: torch.Tensor, **operands: Any) -> Any:
        y = super().forward(x, **operands)
        y = y if self.ranks is None else self.ranks.sum(y)
        return (y, None) if self.gives_pair else y
