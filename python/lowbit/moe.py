"""The expert block."""

import copy
import ctypes
from typing import Any

import torch

from . import _operands, _tensors
from ._library import (
    Handle,
    LowbitError,
    MoeLaunch,
    MoeOptions,
    MoeSizes,
    described,
    library,
    size,
)
from .moe_weights import MoeWeights

ID_DTYPES = {torch.int32: 6, torch.uint32: 7, torch.int64: 8}


def _derived(block: Handle, **options: Any) -> Handle:
    c, struct = library(), MoeOptions(**options)
    return Handle(c.lowbit_moe_with_options, c.lowbit_moe_free, block, ctypes.byref(struct))


class Moe(torch.nn.Module):
    """A mixture of experts for inference: the router, the experts, and their weighted sum.

    It stays on the device for which it was made, has no gradient, and is not in `state_dict`.
    It runs on the current stream, and never waits for a GPU. After `prepare` or a warm-up, one
    CUDA graph serves any routing.
    """

    def __init__(self, weights: MoeWeights, device: torch.device | str) -> None:
        super().__init__()
        self.device = _tensors.resolve(device)
        c, on = library(), _tensors.device_handle(self.device)
        self._options: dict[str, Any] = {"beta": 1.0}
        self._adopt(Handle(c.lowbit_moe_new, c.lowbit_moe_free, on, weights._handle))

    def _adopt(self, block: Handle) -> None:
        """beta is a setting of the C library's blocks, so calls with a residual have their own."""
        self._with_residual = _derived(block, **self._options)
        self._handle = _derived(block, **self._options | {"beta": 0.0})
        sizes = MoeSizes()
        library().lowbit_moe_sizes(block, ctypes.byref(sizes))
        self.experts: int = sizes.experts
        self.hidden_size: int = sizes.hidden
        self.top_k: int | None = sizes.top_k or None
        self.device_bytes: int = sizes.device_bytes

    def with_options(
        self, *, beta: float = 1.0, fast_accumulation: bool = False, dependent_launch: bool = True
    ) -> "Moe":
        """A block with these packed weights and any norm. `beta` multiplies a call's residual."""
        block = copy.deepcopy(self)
        block._options = {
            "beta": beta,
            "fast_accumulation": fast_accumulation,
            "no_dependent_launch": not dependent_launch,
        }
        block._adopt(self._handle)
        return block

    def rms_norm(self, weight: torch.Tensor, epsilon: float, *, one_plus: bool = False) -> "Moe":
        """As `Linear.rms_norm`: x is normalised before the router, and a residual is not."""
        values = _operands.norm_weight(weight, self.hidden_size)
        # Copies of this block share its handles, so a new one gets the norm.
        block = _derived(self._handle)
        library().lowbit_moe_rms_norm(block, values.data_ptr(), len(values), epsilon, one_plus)
        self._adopt(block)
        return self

    def prepare(self, max_tokens: int, top_k: int | None = None) -> None:
        """Loads every kernel that up to `max_tokens` need. `top_k` defaults to the router's."""
        for block in (self._handle, self._with_residual):
            library().lowbit_moe_prepare(block, size("max_tokens", max_tokens), self._top_k(top_k))

    def describe(self, tokens: int, top_k: int | None = None) -> str:
        """Which kernels run this many tokens."""
        sizes = size("tokens", tokens), self._top_k(top_k)
        return described(library().lowbit_moe_describe, self._handle, *sizes)

    def _top_k(self, given: int | None) -> int:
        if given is not None:
            return size("top_k", given)
        if self.top_k is None:
            raise LowbitError("this block has no router, so use forward_routed, and give top_k")
        return self.top_k

    def take_routing_fault(self) -> bool:
        """Whether a call on a GPU had an id that is neither -1 nor an expert's. It clears the mark.

        It waits for the current stream, so no graph can capture it. Blocks that share packed
        weights share the mark.
        """
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()
        fault = ctypes.c_bool()
        library().lowbit_moe_take_routing_fault(self._handle, ctypes.byref(fault))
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
        return self._run(x, None, residual, out)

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
        return self._run(x, (ids, weights), residual, out)

    # Dynamo would trace into ctypes, and pass it symbolic sizes.
    @torch.compiler.disable
    def _run(
        self,
        x: torch.Tensor,
        choices: tuple[torch.Tensor, torch.Tensor] | None,
        residual: torch.Tensor | None,
        out: torch.Tensor | None,
    ) -> torch.Tensor:
        _operands.check_width(x, self.hidden_size)
        if out is None:
            out = torch.empty(x.shape, dtype=x.dtype, device=self.device)
        x = x.bfloat16() if x.dtype == torch.float32 else x
        block = self._handle if residual is None else self._with_residual
        launch = MoeLaunch()
        _operands.set_matrices(launch, self.device, self.hidden_size, x, out, residual, "residual")
        if choices is not None:
            self._set_choices(launch, x, *choices)
        top_k = self._top_k(None) if choices is None else launch.top_k
        sizer = library().lowbit_moe_workspace_bytes
        _operands.set_workspace(launch, self.device, sizer, block, launch.m, top_k)
        library().lowbit_moe_launch(block, ctypes.byref(launch))
        return out

    def _set_choices(
        self, launch: MoeLaunch, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor
    ) -> None:
        _tensors.check_device("ids", ids, self.device)
        _tensors.check_device("weights", weights, self.device)
        # Engines often flatten their tokens for the router.
        if ids.dim() == 0 or ids.shape[:-1] not in (x.shape[:-1], (launch.m,)):
            needed = "".join(f"{side}, " for side in x.shape[:-1])
            raise LowbitError(f"ids is {list(ids.shape)}, but must be [{needed}top_k]")
        if weights.shape != ids.shape or not weights.is_floating_point():
            raise LowbitError(
                f"weights is {weights.dtype} {list(weights.shape)}, "
                f"but must be {list(ids.shape)} floating-point numbers"
            )
        launch.top_k = ids.shape[-1]
        launch.id_dtype = _tensors.constant("the type of ids", ID_DTYPES, ids.dtype)
        if self.device.type == "cpu":
            self._check_ids(ids)
        _operands.set_array(launch, "ids", ids)
        _operands.set_array(launch, "weights", weights.float())

    def _check_ids(self, ids: torch.Tensor) -> None:
        # PyTorch cannot compare uint32, whose largest value has the bits of -1 and means it.
        signed = ids.view(torch.int32) if ids.dtype == torch.uint32 else ids
        if len(bad := ((signed < -1) | (signed >= self.experts)).nonzero()):
            place = bad[0].tolist()
            raise LowbitError(
                f"ids{place} is {ids[tuple(place)].item()}, "
                f"but must be from -1 to {self.experts - 1}"
            )

    def extra_repr(self) -> str:
        sizes = f"hidden_size={self.hidden_size}, experts={self.experts}, top_k={self.top_k}"
        return f"{sizes}, {self.device}"
