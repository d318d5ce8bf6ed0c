"""The expert block."""

import copy
import ctypes

import torch

from . import _block_engine, _operands, _ops, _tensors
from ._block_engine import BlockEngine
from ._library import described, library, size
from ._module import Module
from ._stored import Kept
from .moe_weights import MoeWeights


class Moe(Module[BlockEngine]):
    """A mixture of experts for inference: the router, the experts, and their weighted sum.

    It runs on the current stream, and never waits for a GPU. After `prepare` or a warm-up, one
    CUDA graph serves any routing. A backward pass through it is an error. It keeps its
    `MoeWeights`, to be saved or moved.
    """

    def __init__(self, weights: MoeWeights, device: torch.device | str) -> None:
        engine = BlockEngine(
            device=_tensors.resolve(device),
            weights=Kept(weights),
            experts=weights.experts,
            hidden_size=weights.hidden_size,
        )
        super().__init__(engine.ready())

    @property
    def experts(self) -> int:
        return self._engine.experts

    @property
    def hidden_size(self) -> int:
        return self._engine.hidden_size

    @property
    def top_k(self) -> int | None:
        return self._engine.sizes.top_k or None

    @property
    def device_bytes(self) -> int:
        return self._engine.sizes.device_bytes

    def with_options(
        self, *, beta: float = 1.0, fast_accumulation: bool = False, dependent_launch: bool = True
    ) -> "Moe":
        """A block with these packed weights and any norm. `beta` multiplies a call's residual."""
        block = copy.deepcopy(self)
        block._engine = self._engine.with_settings(
            beta=beta, fast_accumulation=fast_accumulation, dependent_launch=dependent_launch
        )
        return block

    def rms_norm(self, weight: torch.Tensor, epsilon: float, *, one_plus: bool = False) -> "Moe":
        """As `Linear.rms_norm`: x is normalised before the router, and a residual is not."""
        norm = _operands.norm(weight, self.hidden_size, epsilon, one_plus)
        self._engine = self._engine.with_settings(norm=norm)
        return self

    def prepare(self, max_tokens: int, top_k: int | None = None) -> None:
        """Loads every kernel that up to `max_tokens` need. `top_k` defaults to the router's."""
        engine = self._engine
        for block in (engine.handle, engine.with_residual):
            library().lowbit_moe_prepare(block, size("max_tokens", max_tokens), engine.top_k(top_k))

    def describe(self, tokens: int, top_k: int | None = None) -> str:
        """Which kernels run this many tokens."""
        sizes = size("tokens", tokens), self._engine.top_k(top_k)
        return described(library().lowbit_moe_describe, self._engine.handle, *sizes)

    def take_routing_fault(self) -> bool:
        """Whether a call on a GPU had an id that is neither -1 nor an expert's. It clears the mark.

        It waits for the current stream, so no graph can capture it. Blocks that share packed
        weights share the mark.
        """
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()
        fault = ctypes.c_bool()
        library().lowbit_moe_take_routing_fault(self._engine.handle, ctypes.byref(fault))
        return fault.value

    def forward(
        self,
        x: torch.Tensor,
        *,
        residual: torch.Tensor | None = None,
        out: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """`[..., H]` to `[..., H]`, in the type of `out`, else of x. An f32 x is computed as bf16.

        `residual` is added, and may be `out`. Of a block's parts, give it to only one.
        """
        return self._run(x, None, None, residual, out)

    def forward_routed(
        self,
        x: torch.Tensor,
        ids: torch.Tensor,
        weights: torch.Tensor,
        *,
        residual: torch.Tensor | None = None,
        out: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """As `forward`, with the caller's unsorted `[..., top_k]` experts and weights.

        `ids` are int32, uint32 or int64, and -1 means no expert. The CPU refuses any other id out
        of range. On a GPU that counts as -1, and `take_routing_fault` reports it.
        """
        return self._run(x, ids, weights, residual, out)

    def _run(
        self,
        x: torch.Tensor,
        ids: torch.Tensor | None,
        weights: torch.Tensor | None,
        residual: torch.Tensor | None,
        out: torch.Tensor | None,
    ) -> torch.Tensor:
        engine, others = self._engine, (ids, weights, residual)
        x = _tensors.autocast(x) if out is None else x
        if _ops.is_watched(x, out, *others):
            y = _block_engine.operator(engine.key, x, out, *others)
            return y if out is None else out.copy_(y)
        if out is None:
            _operands.check_width(x, engine.hidden_size)
            return engine.run(x, _block_engine.output(x, None), *others)
        return _ops.mark_written(engine.run(x, out, *others))

    def extra_repr(self) -> str:
        sizes = (
            f"hidden_size={self.hidden_size}, experts={self._engine.experts}, top_k={self.top_k}"
        )
        return f"{sizes}, {self.device}"
