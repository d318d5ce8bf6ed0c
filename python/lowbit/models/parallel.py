"""Splits a decoder layer over the ranks of `torch.distributed`."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn, Self

import torch
import torch.distributed as dist

from .._library import LowbitError
from ..checkpoint import Axis, Sizes
from .families import Family

OUTPUT, GATE, UP, DOWN = "self_attn.o_proj", "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"


@dataclass(frozen=True, eq=False)
class Ranks:
    rank: int
    count: int
    by_expert: bool
    group: Any

    def share(self, whole: int) -> tuple[int, int]:
        return self.rank * whole // self.count, (self.rank + 1) * whole // self.count

    def sum(self, part: torch.Tensor) -> torch.Tensor:
        dist.all_reduce(part, group=self.group)
        return part

    def gather(self, part: torch.Tensor) -> torch.Tensor:
        """All ranks' columns, side by side."""
        part = part.contiguous()
        parts = [torch.empty_like(part) for _ in range(self.count)]
        dist.all_gather(parts, part, group=self.group)
        return torch.cat(parts, -1)

    def gather_input(self, module: torch.nn.Module, inputs: tuple[torch.Tensor]) -> torch.Tensor:
        """A forward pre-hook."""
        return self.gather(inputs[0])

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> NoReturn:
        refuse_to_save()


def refuse_to_save(*arguments: object, **options: object) -> NoReturn:
    raise LowbitError(
        "this rank has only a part of the model; load it without `parallel` to save it"
    )


def join(parallel: str | None, group: Any) -> Ranks | None:
    if parallel is None:
        if group is not None:
            raise LowbitError("group is given, so parallel must be 'tensor' or 'expert'")
        return None
    if parallel not in ("tensor", "expert"):
        raise LowbitError(f"parallel is {parallel!r}, but must be 'tensor', 'expert' or None")
    if not dist.is_available() or not dist.is_initialized():
        raise LowbitError("parallel needs torch.distributed.init_process_group(), under torchrun")
    if dist.get_rank(group) < 0:
        raise LowbitError("this process is not in the group")
    return Ranks(dist.get_rank(group), dist.get_world_size(group), parallel == "expert", group)


class Cut(NamedTuple):
    """A rank's part of a layer. Of a block, "n" counts its experts, and "k" their width."""

    axis: Axis
    start: int
    end: int
    # The ranks' results add up.
    is_summed: bool = False
    # The ranks' results join side by side.
    is_gathered: bool = False


class BlockSizes(NamedTuple):
    """A block's experts or their width, whichever the ranks share, and the unit of a cut."""

    whole: int
    multiple: int


def split(
    layer: Any, family: Family, sizes: dict[str, Sizes], block: BlockSizes | None, ranks: Ranks
) -> dict[str, Cut]:
    """This rank's parts of lowbit's modules, which are named within the layer.

    An attention or an MLP with a layer that stays PyTorch's is whole on every rank.
    """
    attention: Any = getattr(layer, "self_attn", None)
    by_head = [f"self_attn.{name}" for name in family.by_head if getattr(attention, name, None)]
    pieces: dict[str, int] = {}
    cuts: dict[str, Cut] = {}
    halves = [(by_head, OUTPUT, family.inside_attention), ([GATE, UP], DOWN, family.inside_mlp)]
    for rows, last, norm in halves:
        if not {*rows, last} <= set(sizes):
            continue
        cuts |= {name: Cut("n", *ranks.share(sizes[name].shape[0])) for name in rows}
        (outputs, columns), multiple, _ = sizes[last]
        if norm is None:
            cuts[last] = Cut("k", *ranks.share(columns), is_summed=True)
            pieces |= _pieces(f"the columns of {last}", columns, multiple)
        else:
            # The norm needs all ranks' columns, so the last layer has them too, and is cut along N.
            body = layer.get_submodule(last.partition(".")[0])
            body.get_submodule(norm).register_forward_pre_hook(ranks.gather_input)
            cuts[last] = Cut("n", *ranks.share(outputs), is_gathered=True)
            pieces |= {f"columns of {last}": columns, f"rows of {last}": outputs}
        if last == OUTPUT:
            pieces["query heads"] = attention.config.num_attention_heads
            pieces["key-value heads"] = attention.config.num_key_value_heads
    if block is not None:
        cuts["mlp"] = Cut(
            "n" if ranks.by_expert else "k", *ranks.share(block.whole), is_summed=True
        )
        pieces |= (
            {"experts": block.whole} if ranks.by_expert else _pieces("an expert's width", *block)
        )
    _check(pieces, ranks.count)

    if OUTPUT in cuts and (sinks := getattr(attention, "sinks", None)) is not None:
        attention.sinks = torch.nn.Parameter(sinks[slice(*ranks.share(len(sinks)))].clone())
    return cuts


def _pieces(what: str, columns: int, multiple: int) -> dict[str, int]:
    if columns % multiple:
        return {f"piece of {what}, whose last group of {multiple} is short": 1}
    return {f"groups of {multiple} in {what}": columns // multiple}


def _check(pieces: dict[str, int], count: int) -> None:
    if cut := [f"{number} {what}" for what, number in pieces.items() if number % count]:
        most = math.gcd(*pieces.values())
        working = [str(each) for each in range(1, most + 1) if most % each == 0]
        raise LowbitError(
            f"{count} ranks cannot share {' or '.join(cut)}; "
            f"the numbers of ranks that would work are {', '.join(working)}"
        )
