"""Reads the weights of a model's modules, whole or as one rank's part, and checks their sizes."""

import contextlib
from collections.abc import Iterator
from typing import Any

from .._library import LowbitError
from ..checkpoint import Checkpoint, Sizes
from ..moe_weights import MoeWeights
from ..weights import Weights
from .parallel import BlockSizes, Cut
from .plan import Job, Request, shape_of


@contextlib.contextmanager
def blaming(job: Job) -> Iterator[None]:
    try:
        yield
    except LowbitError as error:
        raise LowbitError(f"`{job.stored}`: {error}", error.status) from None


class Reader:
    """`skeleton` has the modules that the weights are for."""

    def __init__(self, checkpoint: Checkpoint, skeleton: Any, request: Request) -> None:
        self.checkpoint, self.skeleton, self.request = checkpoint, skeleton, request

    def sizes(self, job: Job) -> Sizes:
        with blaming(job):
            sizes = self.checkpoint.sizes(job.stored, **self._quantizer(job))
        self._check(job, sizes)
        return sizes

    def block_sizes(self, job: Job, by_expert: bool) -> BlockSizes:
        if by_expert:
            return BlockSizes(self._expert_count(job), 1)
        block = self.block(job, None)
        return BlockSizes(block.width, block.width_multiple())

    def layer(self, job: Job, cut: Cut | None) -> Weights:
        """Before a cut, `sizes` has checked the whole."""
        if cut is not None:
            with blaming(job):
                return self.checkpoint.slice(
                    job.stored, cut.axis, cut.start, cut.end, **self._quantizer(job)
                )
        weights = self._quantized(job, self.checkpoint.linear(job.stored))
        self._check(job, weights)
        return weights

    def block(self, job: Job, cut: Cut | None) -> MoeWeights:
        if cut is None or cut.axis == "k":
            block = self._quantized(job, self.checkpoint.moe(job.stored))
            with blaming(job):
                return block if cut is None else block.slice_width(cut.start, cut.end)
        block = self.checkpoint.moe(job.stored, experts=(cut.start, cut.end))
        if block.experts != (needed := self._expert_count(job)):
            raise LowbitError(
                f"`{job.stored}` has {block.experts} experts, but the config gives it {needed}"
            )
        return self._quantized(job, block)

    def _expert_count(self, job: Job) -> int:
        return len(self.skeleton.get_submodule(job.module).experts.down_proj)

    def _quantizer(self, job: Job) -> dict[str, Any]:
        request = self.request
        return (
            {"quantize": request.scheme, "group_size": request.group_size} if job.quantize else {}
        )

    def _quantized(self, job: Job, weights: Any) -> Any:
        if not job.quantize:
            return weights
        with blaming(job):
            return weights.quantized(self.request.scheme, group_size=self.request.group_size)

    def _check(self, job: Job, whole: Weights | Sizes) -> None:
        module = self.skeleton.get_submodule(job.module)
        needed = tuple(module.weight.shape) if job.is_embedding else shape_of(module)
        if whole.shape != needed:
            raise LowbitError(f"`{job.stored}` is {whole.shape}, but the config makes it {needed}")
        if not job.is_embedding and module.bias is not None and not whole.has_bias:
            raise LowbitError(f"the model needs `{job.stored}.bias`, which the checkpoint lacks")
