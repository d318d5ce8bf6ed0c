"""The middle of a decode block, which is the same for every contender."""

import functools
from collections.abc import Callable

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from .models import HEAD, Model
from .reference import attended
from .timing import Contender, Fastest, copies_for

CONTEXT = 1024
# Those of PyTorch's fused kernels that take grouped queries.
BACK_ENDS = {"flash": SDPBackend.FLASH_ATTENTION, "cudnn": SDPBackend.CUDNN_ATTENTION}
# As many as the deepest of the models has blocks.
MOST_CACHES = 64
TOLERANCE = 1.5e-2


class Attention:
    """A small ordinary kernel in RoPE's place, and M sequences' attention over their own caches."""

    def __init__(self, model: Model, m: int, device: torch.device, fastest: Fastest) -> None:
        self.model, self.m, self.device = model, m, device
        self.rope = (torch.rand(model.query_width, device=device) + 0.5).bfloat16()
        cache = torch.randn((2, m, model.key_heads, CONTEXT, HEAD), device=device)
        # The mean over the context would shrink the output until no check could see it.
        cache[1] *= CONTEXT**0.5 / 2
        cache = cache.bfloat16()
        self.logical_cache, self.cache_bytes = cache.float(), cache.nbytes
        copies = min(copies_for(cache.nbytes, device), MOST_CACHES)
        self.caches = [tuple(cache.clone()) for _ in range(copies)]
        trials = {name: functools.partial(self.alone, name) for name in BACK_ENDS}
        self.back_end = fastest(("attention", model.query_heads, model.key_heads, m), trials)

    def reference(self, qkv: torch.Tensor) -> torch.Tensor:
        return attended(qkv[:, : self.model.query_width] * self.rope, *self.logical_cache)

    def kernels(self, back_end: str) -> Callable[[int, torch.Tensor], torch.Tensor]:
        """Gives a function of a block's place in its chain, and of its QKV."""
        m, width = self.m, self.model.query_width
        queries = torch.empty((m, width), dtype=torch.bfloat16, device=self.device)
        heads = queries.view(m, -1, 1, HEAD)

        def attend(place: int, qkv: torch.Tensor) -> torch.Tensor:
            torch.mul(qkv[:, :width], self.rope, out=queries)
            with sdpa_kernel(BACK_ENDS[back_end]):
                mixed = torch.nn.functional.scaled_dot_product_attention(
                    heads, *self.caches[place % len(self.caches)], enable_gqa=True
                )
            return mixed.reshape(m, width).contiguous()

        return attend

    def alone(self, back_end: str) -> Contender:
        attend, width = self.kernels(back_end), self.model.layers[0][0]
        qkv = torch.randn((self.m, width), device=self.device).bfloat16()
        return Contender(
            lambda copy: attend(copy, qkv),
            len(self.caches),
            self.cache_bytes,
            self.reference(qkv.float()),
            TOLERANCE,
            notes={"back_end": back_end},
        )
