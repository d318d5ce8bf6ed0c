"""An expert block's packed weights, and how a call reaches the C library."""

import ctypes
import dataclasses
import functools
from typing import Any, Self

import torch

from . import _operands, _ops, _tensors
from ._library import Handle, LowbitError, MoeLaunch, MoeOptions, MoeSizes, library, size
from ._module import Engine
from ._stored import Kept
from .moe_weights import MoeWeights


@dataclasses.dataclass(eq=False, kw_only=True)
class BlockEngine(Engine):
    weights: Kept[MoeWeights]
    experts: int
    hidden_size: int
    beta: float = 1.0
    fast_accumulation: bool = False
    dependent_launch: bool = True

    def _pack(self) -> Handle:
        c, on = library(), _tensors.device_handle(self.device)
        return Handle(c.lowbit_moe_new, c.lowbit_moe_free, on, self.weights.get()._readable())

    def _with_beta(self, block: Handle, beta: float) -> Handle:
        options = MoeOptions(
            beta=beta,
            fast_accumulation=self.fast_accumulation,
            no_dependent_launch=not self.dependent_launch,
        )
        c = library()
        return Handle(c.lowbit_moe_with_options, c.lowbit_moe_free, block, ctypes.byref(options))

    def _configure(self) -> Handle:
        """beta is a setting of the C library's blocks, so calls with a residual have their own."""
        c, block = library(), self._with_beta(self.packed, 0.0)
        if self.batch_invariant:
            block = Handle(c.lowbit_moe_batch_invariant, c.lowbit_moe_free, block, True)
        if self.norm is not None:
            c.lowbit_moe_rms_norm(block, *self.norm.arguments())
        self.with_residual = self._with_beta(block, self.beta)
        return block

    def entries(self) -> dict[str, Any]:
        return {"weight": self.weights}

    def with_entries(self, entries: dict[str, torch.Tensor]) -> Self:
        if "weight" not in entries:
            return self
        weights = MoeWeights.from_bytes(entries["weight"])
        if (weights.experts, weights.hidden_size) != (self.experts, self.hidden_size):
            raise LowbitError(
                f"it has {weights.experts} experts of hidden size {weights.hidden_size}, "
                f"but must have {self.experts} of {self.hidden_size}"
            )
        return dataclasses.replace(self, weights=Kept(weights))

    @functools.cached_property
    def sizes(self) -> MoeSizes:
        sizes = MoeSizes()
        library().lowbit_moe_sizes(self.handle, ctypes.byref(sizes))
        return sizes

    def top_k(self, given: int | None) -> int:
        if given is not None:
            return size("top_k", given)
        if not self.sizes.top_k:
            raise LowbitError("this block has no router, so use forward_routed, and give top_k")
        return self.sizes.top_k

    def run(
        self,
        x: torch.Tensor,
        out: torch.Tensor,
        ids: torch.Tensor | None,
        weights: torch.Tensor | None,
        residual: torch.Tensor | None,
    ) -> torch.Tensor:
        _operands.check_width(x, self.hidden_size)
        x = x.bfloat16() if x.dtype == torch.float32 else x
        block = self.handle
        block = block if residual is None else self.with_residual
        launch = MoeLaunch()
        _operands.set_matrices(launch, self.device, self.hidden_size, x, out, residual, "residual")
        if ids is not None and weights is not None:
            self._set_choices(launch, x, ids, weights)
        top_k = self.top_k(None if ids is None else launch.top_k)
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
        launch.id_dtype = _tensors.constant("the type of ids", _tensors.ID_DTYPES, ids.dtype)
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


def output(x: torch.Tensor, initial: torch.Tensor | None) -> torch.Tensor:
    return _ops.fresh_output(x, initial, x.shape[-1], x.dtype)


operator = _ops.define(
    "moe(str key, Tensor x, Tensor? initial, Tensor? ids, Tensor? weights, Tensor? residual) "
    "-> Tensor",
    lambda key, x, initial, *others: _ops.engine_of(key).run(x, output(x, initial), *others),
    lambda key, x, initial, *others: output(x, initial),
)
