"""Matches a checkpoint's layers to a model's modules, and decides which lowbit runs."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.pytorch_utils import Conv1D

from .._library import LowbitError
from ..checkpoint import Checkpoint
from ..weights import Scheme
from .embedding import is_lookup
from .families import BLOCKS, FAMILIES, class_name

ROUTERS = {"gate", "router", "shared_expert_gate"}
TOWERS = ("vision", "visual", "image", "audio", "multi_modal_projector", "mm_projector")
# Subclasses of `nn.Linear` that compute nothing else.
PLAIN_SUBCLASSES = {"FalconLinear"}

UNQUANTISED = "layers that are not quantised"
EMBEDDINGS = "embeddings"
UNKNOWN_EXPERTS = "experts whose routing lowbit does not know"


class Request(NamedTuple):
    scheme: Scheme | None
    group_size: int | None
    skip: tuple[str, ...]


class Job(NamedTuple):
    """A module to replace. With `quantize`, its stored weights are plain."""

    stored: str
    module: str
    is_block: bool
    quantize: bool
    is_embedding: bool = False


@dataclass
class Plan:
    jobs: list[Job] = field(default_factory=list)
    # By stored name: why a layer or a block stays PyTorch's.
    left: dict[str, str] = field(default_factory=dict)
    # By module name: the heads that are not stored, and the quantised embeddings that they share.
    tied_heads: dict[str, str] = field(default_factory=dict)
    # Stored names of quantised embeddings whose `weight` the model may read.
    unpacked: set[str] = field(default_factory=set)
    # Stored names of quantised layers that the model lacks, such as DeepSeek's extra prediction.
    unused: set[str] = field(default_factory=set)


def shape_of(module: Any) -> tuple[int, int] | None:
    """`[N, K]`, if it is a linear layer and no more."""
    if type(module) is torch.nn.Linear or class_name(module) in PLAIN_SUBCLASSES:
        return module.out_features, module.in_features
    return (module.nf, module.nx) if type(module) is Conv1D else None


def has_part(name: str, part: str) -> bool:
    return f".{part}." in f".{name}."


class Planner:
    """`model` is on the meta device."""

    def __init__(self, model: Any, checkpoint: Checkpoint, request: Request) -> None:
        self.model, self.checkpoint, self.request = model, checkpoint, request
        self.modules = dict(model.named_modules(remove_duplicate=False))
        self.keys = {f"{name}.weight": True for name in self.modules}
        conversions = get_model_conversion_mapping(model)
        self.renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
        self.converters = [each for each in conversions if isinstance(each, WeightConverter)]
        self.result = Plan()

    def plan(self) -> Plan:
        for part in set(self.request.skip) - {"lm_head"}:
            if not any(has_part(name, part) for name in self.modules):
                raise LowbitError(f"skip has {part!r}, which is no whole part of a module's name")
        blocks: dict[str, list[str]] = {name: [] for name in self.checkpoint.moe_names()}
        others: list[str] = []
        for name in self.checkpoint.layer_names():
            blocks.get(name.partition(".experts.")[0], others).append(name)
        taken = tuple(f"{name}." for name, experts in blocks.items() if self._block(name, experts))
        for name in others:
            if not name.startswith(taken):
                self._layer(name)
        self._tie_heads({self._module_name(name)[0] for name in others})
        if self.request.scheme and not any(job.quantize for job in self.result.jobs):
            raise LowbitError(
                f"quantize is {self.request.scheme!r}, but each layer is quantised already or is "
                "left out; start from a plain model, or leave quantize out"
            )
        return self.result

    def _module_name(self, stored: str) -> tuple[str, bool]:
        """transformers renames modules as it loads, and reshapes some, which this also tells."""
        key, prefix = f"{stored}.weight", self.model.base_model_prefix
        renamed, converter = rename_source_key(
            key, self.renamings, self.converters, prefix, self.keys
        )
        if renamed not in self.keys and key in self.keys:
            return stored, False
        return renamed.removesuffix(".weight"), converter is not None

    def _is_skipped(self, name: str) -> bool:
        is_head = self.modules[name] is self.model.get_output_embeddings()
        skip = self.request.skip
        return any(has_part(name, part) for part in skip) or (is_head and "lm_head" in skip)

    def _block(self, stored: str, experts: list[str]) -> bool:
        """Whether this settles its other layers too, such as the router's."""
        name = self._module_name(stored)[0]
        # A saved block has no layers of its own.
        is_quantized = not experts or any(map(self.checkpoint.is_quantized, experts))
        if name not in self.modules and is_quantized:
            self.result.unused.add(stored)
            return True
        if class_name(self.modules.get(name)) not in BLOCKS:
            return self._unknown_block(stored, name, experts, is_quantized)
        is_skipped = self._is_skipped(name) or self._is_skipped(f"{name}.experts")
        inner = [each for each in self.modules if each.startswith(f"{name}.")]
        quantize = self.request.scheme is not None and not is_quantized and not is_skipped
        if quantize and (part := next(filter(self._is_skipped, inner), None)):
            raise LowbitError(f"skip covers `{part}`, but a block is replaced or left as a whole")
        if is_quantized or quantize:
            self.result.jobs.append(Job(stored, name, True, quantize))
            return True
        self.result.left[f"{stored}.experts"] = "experts that are not quantised"
        return False

    def _unknown_block(
        self, stored: str, name: str, experts: list[str], is_quantized: bool
    ) -> bool:
        if experts and shape_of(self.modules.get(self._module_name(experts[0])[0])):
            for layer in experts:
                self._layer(layer)
        elif is_quantized:
            raise LowbitError(
                f"`{stored}` has quantised experts, but lowbit does not know the routing of "
                f"{type(self.modules[name]).__name__}; it knows {', '.join(BLOCKS)}"
            )
        else:
            self.result.left[f"{stored}.experts"] = UNKNOWN_EXPERTS
        return False

    def _layer(self, stored: str) -> None:
        name, is_reshaped = self._module_name(stored)
        module = self.modules.get(name)
        is_linear = shape_of(module) is not None and not is_reshaped
        if not self.checkpoint.is_quantized(stored):
            if reason := self._reason_to_leave(name, is_linear):
                self.result.left[stored] = reason
            else:
                self.result.jobs.append(Job(stored, name, False, True))
        elif is_linear:
            self.result.jobs.append(Job(stored, name, False, False))
        elif self._is_only_looked_up(module):
            self.result.jobs.append(Job(stored, name, False, False, is_embedding=True))
        elif isinstance(module, torch.nn.Embedding):
            self.result.unpacked.add(stored)
        elif module is None and not is_reshaped:
            self.result.unused.add(stored)
        else:
            use = (
                "reshapes it as it loads" if is_reshaped else f"has a {type(module).__name__} there"
            )
            raise LowbitError(f"`{stored}` is quantised, but transformers {use}")

    def _is_only_looked_up(self, module: Any) -> bool:
        """That is known of the tokens' embeddings, in the architectures that lowbit knows."""
        return (
            is_lookup(module)
            and any(class_name(each) in FAMILIES for each in self.modules.values())
            and module is self.model.get_input_embeddings()
        )

    def _tie_heads(self, stored_modules: set[str]) -> None:
        tables = {job.module for job in self.result.jobs if job.is_embedding}
        for pair in self.model.all_tied_weights_keys.items():
            head, table = (key.removesuffix(".weight") for key in pair)
            if table in tables and head not in stored_modules:
                self.result.tied_heads[head] = table

    def _reason_to_leave(self, name: str, is_linear: bool) -> str | None:
        module, parts = self.modules.get(name), name.split(".")
        if isinstance(module, torch.nn.Embedding):
            return EMBEDDINGS
        if parts[-1] in ROUTERS or "router" in parts:
            return "routers"
        if not is_linear:
            return "matrices that are not linear layers"
        if self.request.scheme is None:
            return UNQUANTISED
        if self._is_skipped(name):
            return "layers in skip"
        tied = self.model.all_tied_weights_keys
        if f"{name}.weight" in tied or f"{name}.weight" in tied.values():
            return "tied layers"
        if any(word in name for word in TOWERS):
            return "layers for images or sound"
        return None
